// What a sweep needs of one chunk with a scalar gate: all that does not depend on the state.
//
// G is the prefix sum of a chunk's log decays, L[i][j] = exp(G[i] - G[j]), and rq and rk are the factors that scale and
// normalise the rows of Q and K. Q and K reach the tensor cores as they are stored, and K also serves as E, so every
// factor goes onto the products instead:
//
//   T = diag(rk) inverse(I + diag(beta rk) strict_lower(K K' * L) diag(rk)) diag(beta)
//   P = diag(rq) lower(Q K' * L)
//
// The backward pass needs dZ as it is, so there beta moves from T to `erase`. It also needs U without its factor beta,
// so its forward sweep moves that and rk to `carry`, and has beta on the columns of the matrix that it inverts.
// Where T stays in fp16, the factors of its rows move to `carry` and to the columns of P.
#pragma once

#include "engines/hopper/delta_rule/inverse.cuh"
#include "engines/hopper/delta_rule/norms.cuh"
#include "engines/hopper/delta_rule/scan/sweep.cuh"

namespace verglas::hopper::delta_rule {

struct ScalarFactors {
  PerToken erase;  // rk exp G
  PerToken read;   // rq exp G
  PerToken carry;  // exp(G[63] - G)
  PerToken grow;   // see kSolvesInFp16
  float decay;     // exp G[63]
  Ones write;
};

struct ChunkGates {
  PerToken log_decay;  // G, in base 2
  PerToken beta;

  /// Warps 0 and 1 have the least of each triangle, so they take g and beta.
  __device__ static PendingPair fetch(const KeyInputs& in, Chunk chunk, int head, int warp) {
    PendingPair pair;
    if (warp < 2) pair.fetch(warp == 0 ? in.g : in.beta, chunk, head);
    return pair;
  }

  template <class T>
  __device__ void write(const KeyInputs& in, const PendingPair& pair, Chunk chunk, int head, int warp) {
    if (warp == 0) {
      log_decay.lane_pair() = summed_log_decays(pair.read<T>(in.g), chunk.size, in.activations, head);
    } else if (warp == 1) {
      beta.lane_pair() = betas(pair.read<T>(in.beta), chunk.size, in.activations);
    }
  }
};

/// A preparer's own.
struct PreparerScratch {
  LowerBlocks blocks;
  /// The factors of the columns: of the matrix to invert, as G - log2(factor), and of T.
  PerToken shifted, t_columns;
  PerToken rq;
};

/// U carries a factor rk, for which fp16 has no room. It has the precision to normalise K in place instead.
template <class T>
constexpr bool kRewritesKeys = std::is_same_v<T, gpu::fp16>;
/// The same holds for rq dO.
template <class Config>
constexpr bool kRewritesQueries = kRewritesKeys<typename Config::T> && Config::kReverse;

/// The last warp has the longest row of the inverse and the first has none, so the first can take the norms of both,
/// and leave the gates until the end. Beside two scans a preparer has no registers for that.
template <class Config>
constexpr bool kEvensOut = Config::kValuePanels == 1 && Config::kReadsQ;

/// One thread calls this. It arrives at `done`.
template <class Config, class Keys>
__device__ void start_loading_q_and_k(const KeyInputs& in, Chunk chunk, int q_head, int k_head, Keys& q, Keys& k,
                                      Barrier& done) {
  done.arrive_expecting((Config::kReadsQ ? 2 : 1) * sizeof k);
  in.k.load(k, chunk, k_head, done);
  if constexpr (Config::kReadsQ) in.q.load(q, chunk, q_head, done);
}

/// Calls `emit(j, block)` with this warp's blocks of diag(factor) (scores * D), up to the diagonal, where
/// D[i][j] = 2^(high[i] - low[j]). The part of the last block that is above the diagonal is garbage.
template <class T, class Emit>
__device__ void decayed_blocks(const Sums& scores, int warp, LaneRows factor, LaneRows high, const PerToken& low,
                               Emit emit) {
  LaneColumns next = low.columns(0);
#pragma unroll
  for (int j = 0; j < kBlocks; ++j) {
    if (j > warp) break;
    // No load moves across the branch by itself.
    const LaneColumns column = next;
    if (j + 1 < kBlocks) next = low.columns(j + 1);
    Block block;
    round_block<T>(block, [&](int e) { return scores[8 * j + e] * factor[e] * gpu::fast_exp2(high[e] - column[e]); });
    emit(j, block);
  }
}

/// One warpgroup calls `measure_keys`, `invert`, `measure_queries` if it reads Q, and `emit` in turn. The first makes
/// its writes to `gates` visible.
template <class Config>
class Preparation {
 public:
  using T = typename Config::T;
  using Keys = Panel[Config::kKeyPanels];

  /// `barrier` is a named barrier of the warpgroup.
  __device__ Preparation(const KeyInputs& in, Keys& q, Keys& k, const ChunkGates& gates, PreparerScratch& scratch,
                         int warp, int barrier)
      : in_(in), q_(q), k_(k), gates_(gates), scratch_(scratch), warp_(warp), barrier_(barrier) {}

  __device__ void measure_keys(ScalarFactors& factors) {
    wgmma_begin();
    multiply_by_transpose<T>(gram_, k_, k_);
    wgmma_commit();
    sync();
    g_ = gates_.log_decay.rows(warp_);
    beta_ = gates_.beta.rows(warp_);
    wgmma_wait<0>(gram_);

    const LaneRows measured = inverse_norms(gram_, warp_);
    norm_ = in_.normalise ? measured : LaneRows{1, 1};
    const LaneRows balanced = balance(in_.normalise, measured);
    const LaneRows reciprocal = for_rows([&](int e) { return __fdividef(1, balanced[e]); });
    shrink_ = kBetaLast ? reciprocal : balanced;
    grow_ = kBetaLast ? balanced : reciprocal;
    scratch_.shifted.set_rows(warp_, for_rows([&](int e) { return g_[e] - __log2f(norm_[e] * shrink_[e]); }));
    PerToken& columns = kSolvesInFp16<Config> ? factors.grow : scratch_.t_columns;
    columns.set_rows(
        warp_, for_rows([&](int e) { return Config::kSweep == Sweep::outputs ? grow_[e] * beta_[e] : grow_[e]; }));
    write_factors(factors, gates_.log_decay.last());
    sync();
  }

  __device__ void invert() {
    const LaneRows weight = for_rows([&](int e) { return -(kBetaLast ? 1 : beta_[e]) * norm_[e] * grow_[e]; });
    if constexpr (kBetaLast) scale_columns(gram_, gates_.beta);
    decayed_blocks<gpu::fp16>(gram_, warp_, weight, g_, scratch_.shifted, [&](int j, const Block& block) {
      if (j < warp_) scratch_.blocks.store(warp_, j, block);
      copy(inverse_[0], block);
    });
    invert_diagonal(inverse_[0]);
    scratch_.blocks.store(warp_, warp_, inverse_[0]);
    if (kRewritesKeys<T> && in_.normalise) {
      scale_rows<T>(k_, warp_, norm_);
      fence_for_async_readers();
    }
    sync();
    invert_row(inverse_, scratch_.blocks, warp_);
  }

  __device__ void measure_queries(ScalarFactors& factors) {
    if constexpr (kEvensOut<Config>) {
#pragma unroll 1
      for (int block = warp_; block < kBlocks && warp_ < kBlocks - 1; block += kBlocks - 1)
        measure_query_rows(factors, block);
      sync();
    } else {
      measure_query_rows(factors, warp_);
      kRewritesQueries<Config> ? sync() : __syncwarp();
    }
  }

  /// Each function is given `(j, block)` for this warp's blocks of its matrix, up to the diagonal.
  template <class StoreT, class StoreP>
  __device__ void emit(StoreT store_t, StoreP store_p) {
    Sums scores;
    if constexpr (Config::kReadsQ) {
      wgmma_begin();
      multiply_by_transpose<T>(scores, q_, k_);
      wgmma_commit();
    }
    emit_t(store_t);
    if constexpr (Config::kReadsQ) {
      wgmma_wait<0>(scores);
      const PerToken& columns = kSolvesInFp16<Config> ? scratch_.shifted : gates_.log_decay;
      decayed_blocks<T>(scores, warp_, scratch_.rq.rows(warp_), gates_.log_decay.rows(warp_), columns,
                        [&](int j, Block& block) {
                          if (j == warp_) keep_lower(block, 0);
                          store_p(j, block);
                        });
    }
  }

 private:
  static constexpr bool kBetaLast = Config::kSweep == Sweep::states;

  __device__ float rk(int e) const { return kRewritesKeys<T> ? 1 : norm_[e]; }
  // The factor rk shrink is shared between the rows of T and `carry`.
  __device__ float in_t(int e) const { return kBetaLast ? shrink_[e] : rk(e) * shrink_[e]; }
  __device__ float in_carry(int e) const {
    return kSolvesInFp16<Config> ? rk(e) * shrink_[e] : kBetaLast ? rk(e) * beta_[e] : 1;
  }

  __device__ void write_factors(ScalarFactors& factors, float total) const {
    factors.erase.set_rows(
        warp_, for_rows([&](int e) { return (Config::kReverse ? beta_[e] * rk(e) : rk(e)) * gpu::fast_exp2(g_[e]); }));
    factors.carry.set_rows(warp_, for_rows([&](int e) { return in_carry(e) * gpu::fast_exp2(total - g_[e]); }));
    if (warp_ == 0 && lane_index() == 0) factors.decay = gpu::fast_exp2(total);
  }

  __device__ void measure_query_rows(ScalarFactors& factors, int block) {
    const LaneRows norm = in_.normalise ? inverse_norms<T>(q_, block) : LaneRows{1, 1};
    const LaneRows g = gates_.log_decay.rows(block);
    if (kRewritesQueries<Config> && in_.normalise) {
      scale_rows<T>(q_, block, norm);
      fence_for_async_readers();
    }
    const LaneRows rq = for_rows([&](int e) { return kRewritesQueries<Config> ? in_.scale : in_.scale * norm[e]; });
    scratch_.rq.set_rows(block, rq);
    factors.read.set_rows(block, for_rows([&](int e) { return rq[e] * gpu::fast_exp2(g[e]); }));
  }

  template <class Store>
  __device__ void emit_t(Store store) const {
    if constexpr (kSolvesInFp16<Config>) {
#pragma unroll
      for (int d = 0; d < kBlocks; ++d) {
        if (d <= warp_) store(warp_ - d, inverse_[d]);
      }
    } else {
      scaled_inverse<T>(inverse_, warp_, for_rows([&](int e) { return in_t(e); }), scratch_.t_columns, store);
    }
  }

  __device__ void sync() const { sync_threads(barrier_, kWarpgroupThreads); }

  const KeyInputs& in_;
  Keys &q_, &k_;
  const ChunkGates& gates_;
  PreparerScratch& scratch_;
  int warp_, barrier_;
  Sums gram_;
  Block inverse_[kBlocks] = {};
  LaneRows g_, beta_, norm_, shrink_, grow_;
};

}  // namespace verglas::hopper::delta_rule
