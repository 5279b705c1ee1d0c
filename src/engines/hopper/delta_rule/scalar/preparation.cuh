// Prepares one chunk with a scalar gate: computes T, P and the diagonal factors of `ChunkOperands`, none of which
// depends on the state.
//
// G is the prefix sum of the chunk's log decays, and L[i][j] = exp(G[i] - G[j]). rq and rk are the factors that scale
// and normalise the rows of Q and K. Q and K reach the tensor cores as they are stored, and K also serves as E, so all
// factors are applied to the MMAs' results instead. rk includes the balancing factor s, and b is beta / s^2:
//
//   A = diag(rk) strict_lower(K K' * L) diag(rk)
//   P = diag(rq) lower(Q K' * L) diag(rk)
//
// The gradient of beta needs U without its factor b, and dZ without it too. So a forward scan has T = inverse(I + A b),
// and applies b after T. A reverse scan has T = inverse(I + b A).
#pragma once

#include "engines/hopper/delta_rule/inverse.cuh"
#include "engines/hopper/delta_rule/norms.cuh"
#include "engines/hopper/delta_rule/scan/scan.cuh"

namespace verglas::hopper::delta_rule {

/// The diagonal factors of `ChunkOperands`.
struct ScalarFactors {
  PerToken write;     // s
  PerToken erase;     // rk exp G, and in reverse times b
  PerToken strength;  // b
  PerToken read;      // rq exp G
  PerToken carry;     // rk exp(G[63] - G), and forwards times b
  float decay;        // exp G[63]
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

/// P and `carry` have a factor rk, which could take them out of fp16's range. So an fp16 call normalises K in shared
/// memory instead. bfloat16 lacks the precision for that.
template <class T>
constexpr bool kRewritesKeys = std::is_same_v<T, gpu::fp16>;
/// The same holds for rq dO in a reverse scan, so there an fp16 call also normalises Q.
template <class Config>
constexpr bool kRewritesQueries = kRewritesKeys<typename Config::T> && Config::kReverse;

/// The shared memory that one preparing warpgroup keeps to itself.
template <class T>
struct PreparerScratch {
  LowerFragments fragments[kInverseTerms<T>];
  /// The factors of the columns of the matrix to invert and of P, each as G - log2(factor).
  PerToken columns[kRewritesKeys<T> ? 2 : 1];
  PerToken rq;

  __device__ PerToken& n_columns() { return columns[0]; }
  __device__ PerToken& p_columns() { return columns[kRewritesKeys<T> ? 1 : 0]; }
};

/// Load balancing within the warpgroup. Warp 3 has the longest row of the inverse and warp 0 has none, so warp 0
/// computes the query norms of both, and writes the next gates last. With two consumers, a producer has too few
/// registers for this.
template <class Config>
constexpr bool kEvensOut = Config::kValueTiles == 1;

/// One thread calls this. It arrives at `done`.
template <class Config, class Keys>
__device__ void start_loading_q_and_k(const KeyInputs& in, Chunk chunk, int q_head, int k_head, Keys& q, Keys& k,
                                      Barrier& done) {
  done.arrive_expecting((Config::kReadsQ ? 2 : 1) * sizeof k);
  in.k.load(k, chunk, k_head, done);
  if constexpr (Config::kReadsQ) in.q.load(q, chunk, q_head, done);
}

/// Calls `emit(j, values)` with this warp's fragments of scores * D, up to the diagonal, where D[i][j] = 2^(high[i] -
/// low[j]). The part of the last fragment that is above the diagonal is garbage.
template <class Emit>
__device__ void decayed_fragments(const Accumulators& scores, int warp, LaneRows high, const PerToken& low, Emit emit) {
  LaneColumns next = low.columns(0);
#pragma unroll
  for (int j = 0; j < kFragments; ++j) {
    if (j > warp) break;
    // The compiler does not move a load above the branch, so the next fragment's factors are loaded early by hand.
    const LaneColumns column = next;
    if (j + 1 < kFragments) next = low.columns(j + 1);
    Values x;
    assign(x, [&](int e) { return scores[8 * j + e] * gpu::fast_exp2(high[e] - column[e]); });
    emit(j, x);
  }
}

/// One warpgroup calls `measure_keys`, `invert`, `measure_queries` and `emit`, in that order.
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

  /// Computes K K', takes the keys' norms from its diagonal, and writes all factors except `read`.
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
    balance_ = balance(in_.normalise, measured);
    if (!in_.normalise) beta_ = for_rows([&](int e) { return __fdividef(beta_[e], balance_[e] * balance_[e]); });
    log_rk_ = for_rows([&](int e) { return gpu::fast_log2(norm_[e] * balance_[e]); });
    scratch_.n_columns().set_rows(warp_, for_rows([&](int e) { return g_[e] - log_rk_[e]; }));
    if constexpr (kRewritesKeys<T>)
      scratch_.p_columns().set_rows(warp_, for_rows([&](int e) { return g_[e] - gpu::fast_log2(balance_[e]); }));
    write_factors(factors, gates_.log_decay.last());
    sync();
  }

  /// Forms A from K K', and leaves this warp's 16 rows of T in its registers.
  __device__ void invert(const ScalarFactors& factors) {
    const LaneRows high = for_rows([&](int e) { return g_[e] + log_rk_[e]; });
    decayed_fragments(gram_, warp_, high, scratch_.n_columns(), [&](int j, const Values& a) {
      const LaneColumns by_column = Config::kReverse ? LaneColumns{} : factors.strength.columns(j);
      const TwoTermFragment<kInverseTerms<T>> fragment(
          [&](int e) { return -a[e] * (Config::kReverse ? beta_[e] : by_column[e]); });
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

  /// Computes rq, and writes the factor `read`.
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

  /// Computes P, and hands out T and P. Each function is given `(j, fragment)` for this warp's fragments of its matrix,
  /// up to the diagonal. `await_room` comes before either, while the MMA runs.
  template <class AwaitRoom, class StoreT, class StoreP>
  __device__ void emit(const ScalarFactors& factors, AwaitRoom await_room, StoreT store_t, StoreP store_p) {
    Accumulators scores;
    wgmma_fence();
    multiply_by_transpose<T>(scores, q_, k_);
    wgmma_commit();
    await_room();
    emit_inverse(inverse_, warp_, store_t);
    wgmma_wait<0>(scores);
    const LaneRows rq = scratch_.rq.rows(warp_);
    decayed_fragments(scores, warp_, gates_.log_decay.rows(warp_), scratch_.p_columns(), [&](int j, const Values& p) {
      Fragment fragment;
      const LaneColumns b = kStrengthIsInP<Config> ? factors.strength.columns(j) : Ones().columns(j);
      round_fragment<T>(fragment, [&](int e) { return rq[e] * b[e] * p[e]; });
      if (j == warp_) keep_lower(fragment, 0);
      store_p(j, fragment);
    });
  }

 private:
  __device__ void write_factors(ScalarFactors& factors, float total) const {
    const LaneRows rk = for_rows([&](int e) { return kRewritesKeys<T> ? balance_[e] : norm_[e] * balance_[e]; });
    const LaneRows with_beta = for_rows([&](int e) { return rk[e] * beta_[e]; });
    const LaneRows erase = Config::kReverse ? with_beta : rk, carry = Config::kReverse ? rk : with_beta;
    factors.erase.set_rows(warp_, for_rows([&](int e) { return erase[e] * gpu::fast_exp2(g_[e]); }));
    factors.carry.set_rows(warp_, for_rows([&](int e) { return carry[e] * gpu::fast_exp2(total - g_[e]); }));
    if constexpr (!Config::kReverse) {
      factors.strength.set_rows(warp_, beta_);
      factors.write.set_rows(warp_, balance_);
    }
    if (warp_ == 0 && lane_index() == 0) factors.decay = gpu::fast_exp2(total);
  }

  __device__ void measure_query_rows(ScalarFactors& factors, int fragment_row) {
    const LaneRows norm = !in_.normalise                 ? LaneRows{1, 1}
                          : std::is_same_v<T, gpu::bf16> ? rounded_inverse_norms<4>(q_, fragment_row)
                                                         : inverse_norms<T>(q_, fragment_row);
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
  // `beta_` is b once the keys are measured.
  LaneRows g_, beta_, norm_, balance_, log_rk_;
};

}  // namespace verglas::hopper::delta_rule
