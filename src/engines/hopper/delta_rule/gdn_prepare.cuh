// The GDN forward's preparers: they load Q and K, and make all that does not depend on the state.
#pragma once

#include "engines/hopper/delta_rule/gdn_shared.cuh"
#include "engines/hopper/delta_rule/norms.cuh"

namespace verglas::hopper::delta_rule {

/// Calls `emit(j, block)` with this warp's blocks of diag(factor) (scores * D), up to the diagonal, where
/// D[i][j] = 2^(high[i] - low[j]). The part of the last block that is above the diagonal is garbage.
template <class T, class Emit>
__device__ void decayed_blocks(const float (&scores)[8 * kBlocks], int warp, LaneRows factor, LaneRows high,
                               const PerToken& low, Emit emit) {
#pragma unroll
  for (int j = 0; j < kBlocks; ++j) {
    if (j > warp) break;
    const LaneColumns column = low.columns(j);
    Block block;
    round_block<T>(block, [&](int e) { return scores[8 * j + e] * factor[e] * gpu::fast_exp2(high[e] - column[e]); });
    emit(j, block);
  }
}

template <class Config>
class GdnPreparer {
 public:
  using T = typename Config::T;

  __device__ GdnPreparer(const ForwardArguments& arguments, GdnShared<Config>& shared, const Task& task, int index,
                         int warp)
      : args_(arguments), shared_(shared), task_(task), index_(index), warp_(warp) {}

  __device__ void run() {
    start_loading_keys(index_);
    start_loading_keys(index_ + kTurn);
    const PendingPair first_gates = fetch_gates(index_);
    // The blocks above the diagonal are never written again.
    clear(shared_.t[index_]);
    clear(shared_.p[index_]);
    write_gates(first_gates, index_);
    for (int chunk = index_; chunk < task_.segment.chunks(); chunk += kTurn) prepare(chunk);
  }

 private:
  static constexpr int kTurn = Config::kPreparers;
  // U carries a factor rk, for which fp16 has no room. It has the precision to normalise K in place instead.
  static constexpr bool kRewritesKeys = std::is_same_v<T, gpu::fp16>;

  __device__ void prepare(unsigned chunk) {
    recompute_from(warp_, index_);
    const int stage = chunk % Config::kKeyStages;
    const ChunkGates& gates = shared_.gates[stage];

    float gram[8 * kBlocks];
    shared_.keys_loaded[stage].wait(chunk / Config::kKeyStages);
    wgmma_begin();
    multiply_by_transpose<T>(gram, shared_.k[stage], shared_.k[stage]);
    wgmma_commit();
    const LaneRows q_norm =
        args_.normalise && !Config::kSummary ? inverse_norms<T>(shared_.q[stage], warp_) : LaneRows{1, 1};
    const LaneRows rq = for_rows([&](int e) { return args_.scale * q_norm[e]; });
    sync();
    const LaneRows g = gates.log_decay.rows(warp_);
    const LaneRows root = gates.root.rows(warp_);
    wgmma_wait<0>(gram);

    const LaneRows k_norm = args_.normalise ? inverse_norms(gram, warp_) : LaneRows{1, 1};
    const LaneRows rk = kRewritesKeys ? LaneRows{1, 1} : k_norm;
    scratch().shifted.set_rows(warp_, for_rows([&](int e) { return g[e] - __log2f(k_norm[e] * fabsf(root[e])); }));
    sync();
    const PendingPair next_gates = fetch_gates(chunk + kTurn);
    Block inverse[kBlocks] = {};
    write_n(inverse[0], gram, for_rows([&](int e) { return -k_norm[e] * root[e]; }), g);
    write_factors(shared_.factors[stage], rq, rk, g, gates.log_decay.last());
    if (kRewritesKeys && args_.normalise) {
      scale_rows<T>(shared_.k[stage], warp_, k_norm);
      fence_for_async_readers();
    }
    sync();
    invert_row(inverse, scratch().blocks, warp_);
    write_gates(next_gates, chunk + kTurn);

    shared_.consumed[index_].wait(chunk / kTurn - 1);
    if (chunk >= kTurn) start_loading_keys(chunk + kTurn);
    float scores[8 * kBlocks];
    if constexpr (!Config::kSummary) {
      wgmma_begin();
      multiply_by_transpose<T>(scores, shared_.q[stage], shared_.k[stage]);
      wgmma_commit();
    }
    write_t(inverse, for_rows([&](int e) { return rk[e] * fabsf(root[e]); }), gates.root);
    if constexpr (!Config::kSummary) {
      wgmma_wait<0>(scores);
      write_p(scores, rq, gates.log_decay);
    }
    fence_for_async_readers();
    shared_.prepared[index_].arrive_as_warp();
  }

  __device__ void start_loading_keys(unsigned chunk) {
    if (warp_ != 0 || chunk >= task_.segment.chunks() || !elect_one()) return;
    const int stage = chunk % Config::kKeyStages;
    Barrier& loaded = shared_.keys_loaded[stage];
    loaded.arrive_expecting((Config::kSummary ? 1 : 2) * sizeof shared_.k[stage]);
    args_.k.load(shared_.k[stage], task_.segment.chunk(chunk), task_.k_head, loaded);
    if constexpr (!Config::kSummary) args_.q.load(shared_.q[stage], task_.segment.chunk(chunk), task_.q_head, loaded);
  }

  // Warps 0 and 1 have the least of each triangle, so they take g and beta, a turn ahead.
  __device__ PendingPair fetch_gates(int chunk) const {
    PendingPair pair;
    if (warp_ < 2) pair.fetch(warp_ == 0 ? args_.g : args_.beta, task_.segment.chunk(chunk), task_.v_head);
    return pair;
  }

  __device__ void write_gates(const PendingPair& pair, unsigned chunk) {
    ChunkGates& gates = shared_.gates[chunk % Config::kKeyStages];
    const int tokens = task_.segment.chunk(chunk).size;
    if (warp_ == 0) {
      gates.log_decay.lane_pair() = summed_log_decays(pair.read<T>(args_.g), tokens, args_.activations, task_.v_head);
    } else if (warp_ == 1) {
      const float2 beta = betas(pair.read<T>(args_.beta), tokens, args_.activations);
      gates.root.lane_pair() = {signed_root(beta.x), signed_root(beta.y)};
    }
  }

  // The matrix to invert, with its diagonal blocks already inverted.
  __device__ void write_n(Block& diagonal, const float (&gram)[8 * kBlocks], LaneRows weight, LaneRows g) {
    decayed_blocks<gpu::fp16>(gram, warp_, weight, g, scratch().shifted, [&](int j, const Block& block) {
      if (j < warp_) scratch().blocks.store(warp_, j, block);
      copy(diagonal, block);
    });
    keep_lower(diagonal, -1);
    invert_diagonal(diagonal);
    scratch().blocks.store(warp_, warp_, diagonal);
  }

  __device__ void write_factors(ScanFactors& factors, LaneRows rq, LaneRows rk, LaneRows g, float total) {
    factors.erase.set_rows(warp_, for_rows([&](int e) { return rk[e] * gpu::fast_exp2(g[e]); }));
    factors.read.set_rows(warp_, for_rows([&](int e) { return rq[e] * gpu::fast_exp2(g[e]); }));
    factors.carry.set_rows(warp_, for_rows([&](int e) { return gpu::fast_exp2(total - g[e]); }));
    if (warp_ == 0 && lane_index() == 0) factors.decay = gpu::fast_exp2(total);
  }

  __device__ void write_t(const Block (&inverse)[kBlocks], LaneRows weight, const PerToken& roots) {
#pragma unroll
    for (int d = 0; d < kBlocks; ++d) {
      if (d > warp_) break;
      const LaneColumns root = roots.columns(warp_ - d);
      Block block;
      round_block<T>(block, [&](int e) { return element<gpu::fp16>(inverse[d], e) * weight[e] * root[e]; });
      store_block(&shared_.t[index_], warp_, warp_ - d, block);
    }
  }

  __device__ void write_p(const float (&scores)[8 * kBlocks], LaneRows rq, const PerToken& log_decay) {
    decayed_blocks<T>(scores, warp_, rq, log_decay.rows(warp_), log_decay, [&](int j, Block& block) {
      if (j == warp_) keep_lower(block, 0);
      store_block(&shared_.p[index_], warp_, j, block);
    });
  }

  __device__ PreparerScratch& scratch() const { return shared_.scratch[index_]; }
  __device__ void sync() const { sync_threads(1 + index_, kWarpgroupThreads); }

  const ForwardArguments& args_;
  GdnShared<Config>& shared_;
  Task task_;
  unsigned index_, warp_;
};

}  // namespace verglas::hopper::delta_rule
