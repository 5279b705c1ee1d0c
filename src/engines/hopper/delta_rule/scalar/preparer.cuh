// The scalar feed's preparers: they make all that does not depend on the state.
#pragma once

#include "engines/hopper/delta_rule/norms.cuh"
#include "engines/hopper/delta_rule/scalar/feed.cuh"

namespace verglas::hopper::delta_rule {

/// Calls `emit(j, block)` with this warp's blocks of diag(factor) (scores * D), up to the diagonal, where
/// D[i][j] = 2^(high[i] - low[j]). The part of the last block that is above the diagonal is garbage.
template <class T, class Emit>
__device__ void decayed_blocks(const Sums& scores, int warp, LaneRows factor, LaneRows high, const PerToken& low,
                               Emit emit) {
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
class Preparer {
 public:
  using T = typename Config::T;

  __device__ Preparer(const KeyInputs& in, ScalarFeed<Config>& feed, const Task<Config>& task, int index, int warp)
      : in_(in), feed_(feed), task_(task), index_(index), warp_(warp) {}

  __device__ void run() {
    const PendingPair first_gates = fetch_gates(index_);
    // The blocks above the diagonal are never written again.
    clear(feed_.t[index_]);
    clear(feed_.p[index_]);
    write_gates(first_gates, index_);
    for (unsigned step = index_; step < task_.steps(); step += kTurn) prepare(step);
  }

 private:
  static constexpr int kTurn = ScalarFeed<Config>::kGroups, kStages = ScalarFeed<Config>::kStages;
  // U carries a factor rk, for which fp16 has no room. It has the precision to normalise K in place instead.
  static constexpr bool kRewritesKeys = std::is_same_v<T, gpu::fp16>;
  static constexpr bool kKeepsNormInT = Config::kSweep != Sweep::states;

  __device__ void prepare(unsigned step) {
    recompute_from(warp_, index_);
    const int stage = step % kStages;
    const ChunkGates& gates = feed_.gates[stage];

    Sums gram;
    feed_.loaded[stage].wait(step / kStages);
    wgmma_begin();
    multiply_by_transpose<T>(gram, feed_.k[stage], feed_.k[stage]);
    wgmma_commit();
    const LaneRows q_norm = in_.normalise && Config::kReadsQ ? inverse_norms<T>(feed_.q[stage], warp_) : LaneRows{1, 1};
    const LaneRows rq = for_rows([&](int e) { return in_.scale * q_norm[e]; });
    sync();
    const LaneRows g = gates.log_decay.rows(warp_);
    const LaneRows beta = gates.beta.rows(warp_);
    wgmma_wait<0>(gram);

    const LaneRows measured = inverse_norms(gram, warp_);
    const LaneRows norm = in_.normalise ? measured : LaneRows{1, 1};
    const LaneRows rk = kRewritesKeys ? LaneRows{1, 1} : norm;
    const LaneRows shrink = balance(in_.normalise, measured);
    const LaneRows grow = for_rows([&](int e) { return __fdividef(1, shrink[e]); });
    scratch().shifted.set_rows(warp_, for_rows([&](int e) { return g[e] - __log2f(norm[e] * shrink[e]); }));
    scratch().t_columns.set_rows(warp_,
                                 for_rows([&](int e) { return Config::kReverse ? grow[e] : grow[e] * beta[e]; }));
    write_factors(feed_.factors[stage], rq, rk, beta, g, gates.log_decay.last());
    sync();
    const PendingPair next_gates = fetch_gates(step + kTurn);
    Block inverse[kBlocks] = {};
    write_n(inverse[0], gram, for_rows([&](int e) { return -beta[e] * norm[e] * grow[e]; }), g);
    if (kRewritesKeys && in_.normalise) {
      scale_rows<T>(feed_.k[stage], warp_, norm);
      fence_for_async_readers();
    }
    sync();
    invert_row(inverse, scratch().blocks, warp_);
    write_gates(next_gates, step + kTurn);

    feed_.consumed[index_].wait(step / kTurn - 1);
    Sums scores;
    if constexpr (Config::kReadsQ) {
      wgmma_begin();
      multiply_by_transpose<T>(scores, feed_.q[stage], feed_.k[stage]);
      wgmma_commit();
    }
    scaled_inverse<T>(inverse, warp_, for_rows([&](int e) { return kKeepsNormInT ? rk[e] * shrink[e] : shrink[e]; }),
                      scratch().t_columns,
                      [&](int j, const Block& block) { store_block(&feed_.t[index_], warp_, j, block); });
    if constexpr (Config::kReadsQ) {
      wgmma_wait<0>(scores);
      write_p(scores, rq, gates.log_decay);
    }
    fence_for_async_readers();
    feed_.prepared[index_].arrive();
  }

  // Warps 0 and 1 have the least of each triangle, so they take g and beta, a turn ahead.
  __device__ PendingPair fetch_gates(unsigned step) const {
    PendingPair pair;
    if (warp_ < 2 && step < task_.steps()) pair.fetch(warp_ == 0 ? in_.g : in_.beta, task_.chunk(step), task_.v_head);
    return pair;
  }

  __device__ void write_gates(const PendingPair& pair, unsigned step) {
    if (step >= task_.steps()) return;
    ChunkGates& gates = feed_.gates[step % kStages];
    const int tokens = task_.chunk(step).size;
    if (warp_ == 0) {
      gates.log_decay.lane_pair() = summed_log_decays(pair.read<T>(in_.g), tokens, in_.activations, task_.v_head);
    } else if (warp_ == 1) {
      gates.beta.lane_pair() = betas(pair.read<T>(in_.beta), tokens, in_.activations);
    }
  }

  // The matrix to invert, with its diagonal blocks already inverted.
  __device__ void write_n(Block& diagonal, const Sums& gram, LaneRows weight, LaneRows g) {
    decayed_blocks<gpu::fp16>(gram, warp_, weight, g, scratch().shifted, [&](int j, const Block& block) {
      if (j < warp_) scratch().blocks.store(warp_, j, block);
      copy(diagonal, block);
    });
    invert_diagonal(diagonal);
    scratch().blocks.store(warp_, warp_, diagonal);
  }

  __device__ void write_factors(ScalarFactors& factors, LaneRows rq, LaneRows rk, LaneRows beta, LaneRows g,
                                float total) {
    factors.erase.set_rows(
        warp_, for_rows([&](int e) { return (Config::kReverse ? beta[e] * rk[e] : rk[e]) * gpu::fast_exp2(g[e]); }));
    factors.read.set_rows(warp_, for_rows([&](int e) { return rq[e] * gpu::fast_exp2(g[e]); }));
    factors.carry.set_rows(warp_,
                           for_rows([&](int e) { return (kKeepsNormInT ? 1 : rk[e]) * gpu::fast_exp2(total - g[e]); }));
    if (warp_ == 0 && lane_index() == 0) factors.decay = gpu::fast_exp2(total);
  }

  __device__ void write_p(const Sums& scores, LaneRows rq, const PerToken& log_decay) {
    decayed_blocks<T>(scores, warp_, rq, log_decay.rows(warp_), log_decay, [&](int j, Block& block) {
      if (j == warp_) keep_lower(block, 0);
      store_block(&feed_.p[index_], warp_, j, block);
    });
  }

  __device__ PreparerScratch& scratch() const { return feed_.scratch[index_]; }
  __device__ void sync() const { sync_threads(1 + index_, kWarpgroupThreads); }

  const KeyInputs& in_;
  ScalarFeed<Config>& feed_;
  Task<Config> task_;
  unsigned index_, warp_;
};

template <class Config>
__device__ void ScalarFeed<Config>::run(const KeyInputs& in, const SweepArguments& /*args*/, const Task<Config>& task,
                                        int group, int warp) {
  if (warp == kBlocks - 1) {
    for (int step = group; step < kStages; step += kGroups) start_loading(in, task, step);
  }
  Preparer<Config>(in, *this, task, group, warp).run();
}

}  // namespace verglas::hopper::delta_rule
