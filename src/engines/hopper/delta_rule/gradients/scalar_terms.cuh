// The computing warps of the gradient kernel for a scalar gate, by the equations in arguments.cuh. A task is one chunk
// of one key head, and loops over that head's value heads. Each warpgroup accumulates half of the channels of dq and
// dk. Warpgroup 0 also computes dP, and warpgroup 1 dA.
//
// As in the scans, the factors that scale and normalise the rows are applied to the MMAs' results. The terms of dg that
// come from pairs of tokens are taken from float32 scores, so that those which should cancel do.
#pragma once

#include "engines/hopper/delta_rule/gradients/kernel.cuh"
#include "engines/hopper/delta_rule/norms.cuh"

namespace verglas::hopper::delta_rule {

/// Parts of one head's dg, by token, and the gradient of its beta.
struct GateTerms {
  /// The terms of the suffix sum: each warpgroup's row sums, less each warp's column sums.
  PerToken rows[2], columns[kGradientWarps];
  /// `prefix` has each warpgroup's terms of the exclusive prefix sum.
  PerToken prefix[2], d_beta;
  /// Each warp's part of exp(G[63]) sum(S * D), which every token gains.
  float kept[kGradientWarps];
};

template <int KeyTiles>
struct ScalarShared {
  /// The accumulators have room for `kHead` keys, and more take a second pass over the results.
  static constexpr int kPassTiles = std::min(KeyTiles, kHeadTiles), kPasses = KeyTiles / kPassTiles;
  static constexpr int kStages = kPasses > 1 ? 2 : 3, kKeyBuffers = KeyTiles == 1 ? 2 : 1;

  /// q and k, which their gradients overwrite.
  SmemTile rows[kKeyBuffers][2][KeyTiles];
  /// dP and dA + dA', with their decays and the factors of both rows.
  SmemTile pairs[2];
  Results<kPassTiles * kChunk> results[kStages];
  HeadQueue heads;
  GateTerms terms;
  /// For q and for k: the inverse norms; the factor on the MMAs' results, which for k includes what balancing does to
  /// beta; and each warpgroup's part of the dot product with the gradient.
  PerToken norms[2], weights[2], dots[2][2];
  float largest_pairs[kGradientWarps];
  Pipeline<kStages> result_pipeline;
  Pipeline<2> key_pipeline;
  Pipeline<1> term_pipeline;

  __device__ void init_barriers() {
    heads.init();
    result_pipeline.init(1, kGradientThreads);
    key_pipeline.init(1, kGradientThreads);
    term_pipeline.init(kGradientThreads, 32);
  }
};

template <class T, int KeyTiles>
class ScalarTerms {
  using Shared = ScalarShared<KeyTiles>;
  /// A warpgroup's keys in one pass, as fragments, and its accumulators for them.
  static constexpr int kCount = Shared::kPassTiles * kFragments / 2;
  using Gradient = float[8 * kCount];

 public:
  __device__ ScalarTerms(const KeyInputs& in, const GradientArguments& args, Shared& shared)
      : in_(in), args_(args), shared_(shared), group_(warp_index() / kFragments), warp_(warp_index() % kFragments) {}

  __device__ void run() {
    // dP's fragments above the diagonal are never written again.
    if (group_ == 0) clear(shared_.pairs[0]);
    for (; !shared_.heads.is_end(head_turn_); ++task_turn_) run_task();
  }

 private:
  // The norms could take dP and dA out of fp16's range, so an fp16 call normalises Q and K in shared memory instead.
  static constexpr bool kRewritesRows = std::is_same_v<T, gpu::fp16>;
  enum Which : int { kQ, kK };

  // One head's MMAs with the states, summed over V: `read` is dO S', `erased` is dZ S', and `carried` is R D'. The
  // trace of `kept` is this warp's part of sum(S * D).
  struct StateAccumulators {
    Gradient read, erased, carried;
    FragmentAccumulators kept;
  };

  // Sums dq and dk over the group's value heads, and then takes them back through the norms. With K above `kHead`, the
  // first pass's accumulators are parked in the workspace during the second.
  __device__ void run_task() {
    Gradient gradients[2];
    LaneRows dots[2] = {};
#pragma unroll 1
    for (int pass = 0; pass < Shared::kPasses; ++pass) {
#pragma unroll
      for (int i = 0; i < 8 * kCount; ++i) gradients[kQ][i] = gradients[kK][i] = 0;
      for (int member = 0; member < in_.group; ++member, ++head_turn_)
        add_head(pass, pass == 0 && member == 0, gradients[kQ], gradients[kK]);
#pragma unroll
      for (int which = kQ; which <= kK; ++which) {
        const LaneRows part = row_dots(which, pass, gradients[which]);
        dots[which] = for_rows([&](int e) { return dots[which][e] + part[e]; });
      }
      if (pass + 1 < Shared::kPasses) for_each_parked(gradients, [](float4& held, float4& parked) { parked = held; });
    }
#pragma unroll
    for (int which = kQ; which <= kK; ++which) shared_.dots[which][group_].set_rows(warp_, dots[which]);
    sync_computing_warps();
#pragma unroll 1
    for (int pass = Shared::kPasses - 1; pass >= 0; --pass) {
      write_gradient(kQ, pass, gradients[kQ]);
      write_gradient(kK, pass, gradients[kK]);
      if (pass > 0) for_each_parked(gradients, [](float4& held, float4& parked) { held = parked; });
    }
    fence_proxy_async();
    shared_.key_pipeline.consumer_release(task_turn_);
  }

  // Adds one value head's terms to dq and dk, stores its dv, and hands its terms of dg and dbeta to `finish_gates`.
  __device__ void add_head(int pass, bool is_first, Gradient& d_q, Gradient& d_k) {
    Head& head = shared_.heads.acquire(head_turn_);
    find_place();
    // The keys are still loading, so they are measured as late as possible. dv needs their lengths.
    if (is_first && !in_.normalise) {
      measure_rows();
      sync_computing_warps();
    }
    Accumulators pairs = {}, scores;
    StateAccumulators of_states{};
    multiply_results(head, pass, pairs, of_states);
    if (is_first && in_.normalise) measure_rows();

    const MatrixScales scales = head.scales.in<T>();
    const float pair_units = scales.u * (group_ == 0 ? 1 : scales.d_z), total = head.log_decay.last();
    const float kept = trace(of_states.kept) * (scales.state * scales.d_state) * gpu::fast_exp2(total);
    wgmma_wait<0>(pairs, of_states.read, of_states.erased, of_states.carried);
    shared_.result_pipeline.consumer_release(step_ - 1);
    post_largest_pair(pairs, pair_units);
    find_place();
    // The other warpgroup may still be measuring its rows, or multiplying the pairs of the head before.
    sync_computing_warps();

    // The terms that come from the states: the first of dQ, the first of dE, and Y. Each also gives a term of dg.
    const LaneRows g = head.log_decay.rows(warp_), beta = head.beta.rows(warp_);
    const LaneRows q_weight = shared_.weights[kQ].rows(warp_), k_weight = shared_.weights[kK].rows(warp_);
    const LaneRows key = for_rows([&](int e) { return beta[e] * k_weight[e]; });
    const LaneRows since = for_rows([&](int e) { return scales.state * gpu::fast_exp2(g[e]); });
    const LaneRows read =
        add_scaled(d_q, of_states.read, kQ, pass, for_rows([&](int e) { return since[e] * q_weight[e]; }));
    const LaneRows erased =
        add_scaled(d_k, of_states.erased, kK, pass, for_rows([&](int e) { return -scales.d_z * since[e] * key[e]; }));
    const LaneRows carried =
        add_scaled(d_k, of_states.carried, kK, pass,
                   for_rows([&](int e) { return scales.u * scales.d_state * key[e] * gpu::fast_exp2(total - g[e]); }));

    // The terms that come from pairs of tokens. dP and dA go through shared memory, since both warpgroups multiply by
    // both. dq and dk take on the pairs' fp16 scale until those MMAs are done.
    const LaneRows d_beta = group_ == 1 ? diagonal(pairs, warp_) : LaneRows{};
    const float pair_scale = choose_pair_scale();
    write_pairs(pairs, head, g, for_rows([&](int e) { return pair_units * (group_ == 0 ? q_weight[e] : -key[e]); }),
                pair_scale);
    shared_.heads.release(head_turn_);
    scale(d_q, gpu::inverse_power_of_two(pair_scale));
    scale(d_k, gpu::inverse_power_of_two(pair_scale));
    fence_proxy_async();
    start_scores(scores, pass);
    sync_computing_warps();
    start_pair_mmas(d_q, d_k, pass);

    // The gates' terms are written while those MMAs run.
    GateTerms& terms = shared_.terms;
    shared_.term_pipeline.producer_acquire(head_turn_);
    terms.prefix[group_].set_rows(warp_, carried);
    if (group_ == 1) {
      terms.d_beta.set_rows(warp_, for_rows([&](int e) {
                              return d_beta[e] * pair_units * (in_.normalise ? 1 : k_weight[e] * k_weight[e]);
                            }));
    }
    if (lane_index() == 0) terms.kept[group_ * kFragments + warp_] = kept;
    wgmma_wait<1>(scores);
    post_pair_terms(pairs, scores, for_rows([&](int e) { return read[e] + erased[e]; }));
    shared_.term_pipeline.producer_commit(head_turn_);
    wgmma_wait<0>(d_q, d_k);
    scale(d_q, pair_scale);
    scale(d_k, pair_scale);
  }

  // Recomputes the warp's position opaquely, so that nothing derived from it holds registers through the loop over V.
  __device__ void find_place() {
    const unsigned warp = uniform(gpu::opaque_thread_index() / 32);
    group_ = warp / kFragments, warp_ = warp % kFragments;
  }

  // Computes the inverse norms and the row factors: those of q in warpgroup 0, and those of k in warpgroup 1.
  __device__ void measure_rows() const {
    shared_.key_pipeline.consumer_wait(task_turn_);
    const LaneRows norm = inverse_norms_by_mma<T>(rows(group_), warp_);
    shared_.norms[group_].set_rows(warp_, norm);
    shared_.weights[group_].set_rows(warp_, for_rows([&](int e) {
                                       const float applied = in_.normalise && !kRewritesRows ? norm[e] : 1;
                                       if (group_ == kQ) return in_.scale * applied;
                                       return in_.normalise ? applied : fmaxf(__fdividef(1, norm[e]), 1);
                                     }));
    if (kRewritesRows && in_.normalise) {
      scale_rows<T>(rows(group_), warp_, norm);
      fence_proxy_async();
    }
  }

  // The mainloop over V. It leaves its last MMAs in flight, and their stage unreleased.
  __device__ void multiply_results(Head& head, int pass, Accumulators& pairs, StateAccumulators& of_states) {
    const int first_group = group_ * 2 * kCount;
    wgmma_fence(pairs, of_states.read, of_states.erased, of_states.carried);
    int tile = 0;
    do {
      auto& results = shared_.results[step_ % Shared::kStages];
      shared_.result_pipeline.consumer_wait(step_);
      if (head.scales.in<T>().differ) {
        unify_scales(results, args_, head.task, tile, head.scales);
        sync_computing_warps();
      }
      // These come first, because loads from shared memory crawl while the wgmmas read it.
      // dv overwrites dZ, which a later pass would load again.
      if (pass == Shared::kPasses - 1) write_d_v(head, results.d_z, tile);
      if (warp_ < kCount) results.template add_state_dots<T>(of_states.kept, (group_ * kCount + warp_) * kFragmentSize);
      wgmma_fence();
      results.template start_pairs<T>(pairs, group_);
#pragma unroll
      for (int step = 0; step < kFragments; ++step) {
        wgmma<T>(of_states.read, along_rows(&results.d_o, step), across_rows(results.state + first_group, step));
        wgmma<T>(of_states.erased, along_rows(&results.d_z, step), across_rows(results.state + first_group, step));
        wgmma<T>(of_states.carried, across_rows(results.u, step), across_rows(results.d_state + first_group, step));
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (tile > 0) shared_.result_pipeline.consumer_release(step_ - 1);
      ++step_;
    } while (++tile < args_.forward.value_tiles);
  }

  __device__ void write_d_v(Head& head, const SmemTile& d_z_tile, int tile) const {
    const ValueVectors<T> vecs(args_, head.task, tile);
#pragma unroll
    for (int i = 0; i < vecs.kPasses; ++i) {
      Values d_z;
      vecs.read(d_z, d_z_tile, i);
      const float length = in_.normalise ? 1 : shared_.weights[kK][vecs.token(i)];
      const float factor = head.beta[vecs.token(i)] * length * head.scales.in<T>().d_z;
      vecs.store(args_.d_v, i, [&](int e) { return factor * d_z[e]; });
    }
  }

  // In fp16, dP and dA are divided by a power of two for the whole block, so that they fit.
  __device__ void post_largest_pair(const Accumulators& pairs, float units) const {
    if constexpr (!kRewritesRows) return;
    float largest = 0;
#pragma unroll
    for (const float pair : pairs) largest = fmaxf(largest, fabsf(pair));
    largest *= group_ == 0 ? units * fabsf(in_.scale) : units;
    const uint32_t of_warp = __reduce_max_sync(gpu::kAllLanes, __float_as_uint(largest));
    if (lane_index() == 0) shared_.largest_pairs[group_ * kFragments + warp_] = __uint_as_float(of_warp);
  }

  __device__ float choose_pair_scale() const {
    if constexpr (!kRewritesRows) return 1;
    // This leaves room for the two factors beta.
    constexpr float kScaledLargest = 0x1p11F;
    const uint32_t of_block =
        __reduce_max_sync(gpu::kAllLanes, __float_as_uint(shared_.largest_pairs[lane_index() % kGradientWarps]));
    return fmaxf(gpu::power_of_two_below(__uint_as_float(of_block)) / kScaledLargest, kLeastScale<T>);
  }

  // Applies the decays and the factors to the triangle of `pairs`, and stores it: dP in warpgroup 0, and dA + dA' in
  // warpgroup 1. In `pairs` it leaves what dg needs, the pairs with a decay between them. That excludes the diagonal,
  // and in GDP two updates of one token.
  __device__ void write_pairs(Accumulators& pairs, const Head& head, LaneRows g, LaneRows factor,
                              float pair_scale) const {
    const auto start_of_token = [&](int e) {
      const int row = warp_ * kFragmentSize + row_of(e);
      return args_.updates == 1 ? row : row - (head.task.chunk.begin + row) % args_.updates;
    };
    const int starts[2] = {start_of_token(0), start_of_token(2)};
#pragma unroll
    for (int j = 0; j < kFragments; ++j) {
      if (j > warp_) break;
      const LaneColumns earlier = head.log_decay.columns(j), beta = head.beta.columns(j);
      const LaneColumns weight = shared_.weights[kK].columns(j);
      Values x;
      assign(x, [&](int e) {
        const float pair = pairs[8 * j + e] * factor[e] * (beta[e] * weight[e]) * gpu::fast_exp2(g[e] - earlier[e]);
        pairs[8 * j + e] = j * kFragmentSize + column_of(e) < starts[e / 2 % 2] ? pair : 0;
        return pair;
      });
      Fragment fragment;
      round_fragment<T>(fragment, [&](int e) { return x[e] * gpu::inverse_power_of_two(pair_scale); });
      // dP has a diagonal, and dA has none.
      if (j == warp_) keep_lower(fragment, -group_);
      if (group_ == 1 && j == warp_) {
        fragment[0] |= gpu::transpose_8x8(fragment[0]);
        fragment[2] = gpu::transpose_8x8(fragment[1]);
        fragment[3] |= gpu::transpose_8x8(fragment[3]);
      } else if (group_ == 1) {
        store_fragment<true>(&shared_.pairs[1], j, warp_, fragment);
      }
      store_fragment(&shared_.pairs[group_], warp_, j, fragment);
    }
  }

  // Each pair adds its term to the suffix sum at its later token, and takes it back at its earlier one.
  __device__ void post_pair_terms(Accumulators& pairs, const Accumulators& scores, LaneRows from_state) const {
#pragma unroll
    for (int i = 0; i < 8 * kFragments; ++i) pairs[i] = i / 8 <= warp_ ? pairs[i] * scores[i] : 0;
    const LaneRows sums = row_sums([&](int j, int e) { return pairs[8 * j + e]; });
    shared_.terms.rows[group_].set_rows(warp_, for_rows([&](int e) { return from_state[e] + sums[e]; }));
    shared_.terms.columns[group_ * kFragments + warp_].lane_pair() =
        column_sums([&](int j, int e) { return pairs[8 * j + e]; });
  }

  // This pass's part of Q K' in warpgroup 0, and of K K' in warpgroup 1.
  __device__ void start_scores(Accumulators& scores, int pass) const {
    const int tile = pass * Shared::kPassTiles;
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < Shared::kPassTiles * kFragments; ++step)
      wgmma<T>(scores, along_rows(rows(group_) + tile, step), along_rows(rows(kK) + tile, step), step > 0);
    wgmma_commit();
  }

  // dq += dP K, and dk += dP' Q + (dA + dA') K.
  __device__ void start_pair_mmas(Gradient& d_q, Gradient& d_k, int pass) const {
    const auto own_keys = [&](int which, int step) {
      return across_rows(own_tile(which, pass), step).plus_bytes(own_column(0) * 32);
    };
    wgmma_fence(d_q, d_k);
#pragma unroll
    for (int step = 0; step < kFragments; ++step) {
      wgmma<T>(d_q, along_rows(&shared_.pairs[0], step), own_keys(kK, step));
      wgmma<T>(d_k, across_rows(&shared_.pairs[0], step), own_keys(kQ, step));
      wgmma<T>(d_k, along_rows(&shared_.pairs[1], step), own_keys(kK, step));
    }
    wgmma_commit();
  }

  // The dot product of each row of q or k with that row of `acc`, over this warpgroup's channels.
  __device__ LaneRows row_dots(int which, int pass, const Gradient& acc) const {
    Values x;
    return row_sums<kCount>([&](int j, int e) {
      if (e == 0) load_values<T>(x, own_tile(which, pass), warp_, own_column(j));
      return x[e] * acc[8 * j + e];
    });
  }

  // gradient += diag(factor) term. Returns the dot product of each row of q or k with what that row gained.
  __device__ LaneRows add_scaled(Gradient& gradient, const Gradient& term, int which, int pass, LaneRows factor) const {
#pragma unroll
    for (int i = 0; i < 8 * kCount; ++i) gradient[i] += factor[i % 8] * term[i];
    const LaneRows dots = row_dots(which, pass, term);
    return for_rows([&](int e) { return factor[e] * dots[e]; });
  }

  // With y = x r, `gradient` is r dy, and dx = r dy - x r^2 (x . r dy). It replaces x.
  __device__ void write_gradient(int which, int pass, const Gradient& gradient) const {
    const LaneRows r = shared_.norms[which].rows(warp_);
    const LaneRows first = shared_.dots[which][0].rows(warp_), second = shared_.dots[which][1].rows(warp_);
    const LaneRows outer = kRewritesRows && in_.normalise ? r : LaneRows{1, 1};
    const LaneRows along =
        for_rows([&](int e) { return in_.normalise ? (kRewritesRows ? 1 : r[e] * r[e]) * (first[e] + second[e]) : 0; });
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
      Values x;
      load_values<T>(x, own_tile(which, pass), warp_, own_column(j));
      assign(x, [&](int e) { return outer[e] * (gradient[8 * j + e] - x[e] * along[e]); });
      store_values<T>(own_tile(which, pass), warp_, own_column(j), x);
    }
  }

  template <class Copy>
  __device__ void for_each_parked(Gradient (&gradients)[2], Copy copy) const {
#pragma unroll
    for (int i = 0; i < 4 * kCount; ++i) {
      float* four = gradients[i / (2 * kCount)] + i % (2 * kCount) * 4;
      float4 held{four[0], four[1], four[2], four[3]};
      copy(held, args_.first_pass.gradients[blockIdx.x][i][threadIdx.x]);
      four[0] = held.x, four[1] = held.y, four[2] = held.z, four[3] = held.w;
    }
  }

  // The four lanes of a quad hold the same diagonal entries.
  __device__ static float trace(const FragmentAccumulators& x) {
    const LaneRows entries = fragment_diagonal(x);
    return gpu::lane_sum(entries[0] + entries[2]) / 4;
  }

  __device__ auto& rows(int which) const { return shared_.rows[task_turn_ % Shared::kKeyBuffers][which]; }
  // Where this warpgroup's fragment j of q or k lies.
  __device__ SmemTile* own_tile(int which, int pass) const {
    return rows(which) + (KeyTiles == 1 ? 0 : pass * kHeadTiles + group_);
  }
  __device__ int own_column(int j) const { return KeyTiles == 1 ? group_ * kCount + j : j; }

  const KeyInputs& in_;
  const GradientArguments& args_;
  Shared& shared_;
  int group_, warp_;
  // The tasks, the heads and the stages of results that have been taken so far.
  unsigned task_turn_ = 0, head_turn_ = 0, step_ = 0;
};

}  // namespace verglas::hopper::delta_rule
