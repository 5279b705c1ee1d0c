// Prepares one chunk with a scalar gate: computes T, P and the diagonal factors of `ChunkOperands`, none of which
// depends on the state.
//
// G is the prefix sum of the chunk's log decays, and L[i][j] = exp(G[i] - G[j]). rq and rk are the factors that scale
// and normalise the rows of Q and K. Q and K reach the tensor cores as they are stored, and K also serves as E, so all
// factors are applied to the MMAs' results instead. With s from `balance`:
//
//   T = inverse(I + diag(beta rk / s) strict_lower(K K' * L) diag(rk s))
//   P = diag(rq) lower(Q K' * L) diag(rk s)
//
// The backward pass needs U without its factor beta. So for its forward scan, beta moves from the rows of the inverted
// matrix to the columns, and from `write` and `erase` to `carry`. s and 1 / s then change places.
#pragma once

#include "engines/hopper/delta_rule/inverse.cuh"
#include "engines/hopper/delta_rule/norms.cuh"
#include "engines/hopper/delta_rule/scan/scan.cuh"

namespace verglas::hopper::delta_rule {

struct ScalarFactors {
  PerToken write;  // beta / s
  PerToken erase;  // beta / s rk exp G
  PerToken read;   // rq exp G
  PerToken carry;  // s rk exp(G[63] - G)
  float decay;     // exp G[63]

  // Shared memory has no room for more vectors, so these take the place of one that their scan does not use.
  __device__ const PerToken& to_u() const { return read; }     // s
  __device__ const PerToken& to_d_z() const { return write; }  // 1 / s
};

struct ChunkGates {
  PerToken log_decay;  // G, in base 2
  PerToken beta;

  /// Warps 0 and 1 have the fewest fragments of each triangular matrix, so they load g and beta.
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

/// The shared memory that one preparing warpgroup keeps to itself.
template <class T>
struct PreparerScratch {
  LowerFragments fragments[kInverseTerms<T>];
  /// The factors of the columns of the matrix to invert and of P, each as G - log2(factor).
  PerToken n_columns, p_columns;
  PerToken rq;
};

/// P and `carry` have a factor rk, which could take them out of fp16's range. So an fp16 call normalises K in shared
/// memory instead. bfloat16 lacks the precision for that.
template <class T>
constexpr bool kRewritesKeys = std::is_same_v<T, gpu::fp16>;
/// The same holds for rq dO in a reverse scan, so there an fp16 call also normalises Q.
template <class Config>
constexpr bool kRewritesQueries = kRewritesKeys<typename Config::T> && Config::kReverse;

/// Load balancing within the warpgroup. Warp 3 has the longest row of the inverse and warp 0 has none, so warp 0
/// computes the query norms of both, and writes the next gates last. With two consumers, a producer has too few
/// registers for this.
template <class Config>
constexpr bool kEvensOut = Config::kValueTiles == 1 && Config::kReadsQ;

/// One thread calls this. It arrives at `done`.
template <class Config, class Keys>
__device__ void start_loading_q_and_k(const KeyInputs& in, Chunk chunk, int q_head, int k_head, Keys& q, Keys& k,
                                      Barrier& done) {
  done.arrive_expecting((Config::kReadsQ ? 2 : 1) * sizeof k);
  in.k.load(k, chunk, k_head, done);
  if constexpr (Config::kReadsQ) in.q.load(q, chunk, q_head, done);
}

/// Calls `emit(j, values)` with this warp's fragments of diag(factor) (scores * D), up to the diagonal, where
/// D[i][j] = 2^(high[i] - low[j]). The part of the last fragment that is above the diagonal is garbage.
template <class Emit>
__device__ void decayed_fragments(const Accumulators& scores, int warp, LaneRows factor, LaneRows high,
                                  const PerToken& low, Emit emit) {
  LaneColumns next = low.columns(0);
#pragma unroll
  for (int j = 0; j < kFragments; ++j) {
    if (j > warp) break;
    // The compiler does not move a load above the branch, so the next fragment's factors are loaded early by hand.
    const LaneColumns column = next;
    if (j + 1 < kFragments) next = low.columns(j + 1);
    Values x;
    assign(x, [&](int e) { return scores[8 * j + e] * factor[e] * gpu::fast_exp2(high[e] - column[e]); });
    emit(j, x);
  }
}

/// One warpgroup calls `measure_keys`, `invert`, `measure_queries` if the scan reads Q, and `emit`, in that order.
/// `measure_keys` has the barrier that publishes the warpgroup's earlier writes to `gates`.
template <class Config>
class Preparation {
 public:
  using T = typename Config::T;
  using Keys = SmemTile[Config::kKeyTiles];

  /// `barrier` is a named barrier of the warpgroup.
  __device__ Preparation(const KeyInputs& in, Keys& q, Keys& k, const ChunkGates& gates, PreparerScratch<T>& scratch,
                         int warp, int barrier)
      : in_(in), q_(q), k_(k), gates_(gates), scratch_(scratch), warp_(warp), barrier_(barrier) {}

  __device__ void measure_keys(ScalarFactors& factors) {
    wgmma_fence();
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
    scratch_.n_columns.set_rows(warp_, for_rows([&](int e) { return g_[e] - __log2f(norm_[e] * shrink_[e]); }));
    if constexpr (kRewritesKeys<T>)
      scratch_.p_columns.set_rows(warp_, for_rows([&](int e) { return g_[e] - __log2f(shrink_[e]); }));
    write_factors(factors, gates_.log_decay.last());
    sync();
  }

  __device__ void invert() {
    const LaneRows weight = for_rows([&](int e) { return -write(e) * norm_[e]; });
    if constexpr (kBetaLast) scale_columns(gram_, gates_.beta);
    decayed_fragments(gram_, warp_, weight, g_, scratch_.n_columns, [&](int j, const Values& n) {
      const TwoTermFragment<kInverseTerms<T>> fragment([&](int e) { return n[e]; });
      if (j < warp_) fragment.store(scratch_.fragments, warp_, j);
      copy(inverse_[0], fragment.terms[0]);
    });
    invert_diagonal(inverse_[0]);
    scratch_.fragments[0].store(warp_, warp_, inverse_[0]);
    if (kRewritesKeys<T> && in_.normalise) {
      scale_rows<T>(k_, warp_, norm_);
      fence_proxy_async();
    }
    sync();
    invert_row(inverse_, scratch_.fragments, warp_);
  }

  __device__ void measure_queries(ScalarFactors& factors) {
    if constexpr (kEvensOut<Config>) {
#pragma unroll 1
      for (int fragment_row = warp_; fragment_row < kFragments && warp_ < kFragments - 1;
           fragment_row += kFragments - 1)
        measure_query_rows(factors, fragment_row);
      sync();
    } else {
      measure_query_rows(factors, warp_);
      kRewritesQueries<Config> ? sync() : __syncwarp();
    }
  }

  /// Each function is given `(j, fragment)` for this warp's fragments of its matrix, up to the diagonal.
  template <class StoreT, class StoreP>
  __device__ void emit(StoreT store_t, StoreP store_p) {
    Accumulators scores;
    if constexpr (Config::kReadsQ) {
      wgmma_fence();
      multiply_by_transpose<T>(scores, q_, k_);
      wgmma_commit();
    }
    emit_inverse(inverse_, warp_, store_t);
    if constexpr (Config::kReadsQ) {
      wgmma_wait<0>(scores);
      const PerToken& columns = kRewritesKeys<T> ? scratch_.p_columns : scratch_.n_columns;
      decayed_fragments(scores, warp_, scratch_.rq.rows(warp_), gates_.log_decay.rows(warp_), columns,
                        [&](int j, const Values& p) {
                          Fragment fragment;
                          round_fragment<T>(fragment, [&](int e) { return p[e]; });
                          if (j == warp_) keep_lower(fragment, 0);
                          store_p(j, fragment);
                        });
    }
  }

 private:
  static constexpr bool kBetaLast = Config::kKind == ScanKind::states;

  __device__ float rk(int e) const { return kRewritesKeys<T> ? 1 : norm_[e]; }
  __device__ float write(int e) const { return kBetaLast ? grow_[e] : beta_[e] * grow_[e]; }
  __device__ float carry(int e) const { return (kBetaLast ? beta_[e] * rk(e) : rk(e)) * shrink_[e]; }

  __device__ void write_factors(ScalarFactors& factors, float total) const {
    factors.write.set_rows(warp_, Config::kReverse ? grow_ : for_rows([&](int e) { return write(e); }));
    factors.erase.set_rows(warp_, for_rows([&](int e) { return write(e) * rk(e) * gpu::fast_exp2(g_[e]); }));
    factors.carry.set_rows(warp_, for_rows([&](int e) { return carry(e) * gpu::fast_exp2(total - g_[e]); }));
    if constexpr (kBetaLast) factors.read.set_rows(warp_, shrink_);
    if (warp_ == 0 && lane_index() == 0) factors.decay = gpu::fast_exp2(total);
  }

  __device__ void measure_query_rows(ScalarFactors& factors, int fragment_row) {
    const LaneRows norm = in_.normalise ? inverse_norms<T>(q_, fragment_row) : LaneRows{1, 1};
    const LaneRows g = gates_.log_decay.rows(fragment_row);
    if (kRewritesQueries<Config> && in_.normalise) {
      scale_rows<T>(q_, fragment_row, norm);
      fence_proxy_async();
    }
    const LaneRows rq = for_rows([&](int e) { return kRewritesQueries<Config> ? in_.scale : in_.scale * norm[e]; });
    scratch_.rq.set_rows(fragment_row, rq);
    factors.read.set_rows(fragment_row, for_rows([&](int e) { return rq[e] * gpu::fast_exp2(g[e]); }));
  }

  __device__ void sync() const { named_barrier_sync(barrier_, kWarpgroupThreads); }

  const KeyInputs& in_;
  Keys &q_, &k_;
  const ChunkGates& gates_;
  PreparerScratch<T>& scratch_;
  int warp_, barrier_;
  Accumulators gram_;
  Fragment inverse_[kFragments] = {};
  LaneRows g_, beta_, norm_, shrink_, grow_;
};

}  // namespace verglas::hopper::delta_rule
