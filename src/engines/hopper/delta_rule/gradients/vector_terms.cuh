// The computing warps of the gradient kernel for a vector gate, by the equations in arguments.cuh. A task is one chunk
// of one value head. First the warpgroups multiply the scans' results: each has half of the keys, and dP or dA. Then
// each warp walks along the tokens with 16 channels, as channels.cuh describes.
#pragma once

#include "device/unroll.cuh"
#include "engines/hopper/delta_rule/gradients/anchored_walk.cuh"
#include "engines/hopper/delta_rule/gradients/kernel.cuh"
#include "engines/hopper/delta_rule/gradients/level_walk.cuh"
#include "engines/hopper/delta_rule/norms.cuh"

namespace verglas::hopper::delta_rule {

struct VectorShared {
  static constexpr int kStages = 2, kKeyTiles = 6 * kHeadTiles;

  /// The `KeyTiles` of two tasks, or of one if they are larger. Their gradients overwrite them.
  SmemTile keys[kKeyTiles];
  Results<kHead> results[kStages];
  PairGradients pairs;
  HeadQueue heads;
  /// See `Channels`. The units are by task, since a warp may measure the next one while others still write gradients.
  PerToken units[2][2], squared_length;
  /// Each warp's part of q . dq and of k . dk. The gradient of beta has one more part, from v.
  PerToken dots[2][kGradientWarps], d_beta[kGradientWarps + 1];
  Pipeline<kStages> result_pipeline;
  Pipeline<2> key_pipeline;
  Pipeline<1> term_pipeline;

  __device__ void init_barriers() {
    heads.init();
    result_pipeline.init(1, kGradientThreads);
    key_pipeline.init(1, kGradientThreads);
    term_pipeline.init(kGradientThreads, 32);
  }

  template <class T>
  __device__ static unsigned buffers(const KeyInputs& in) {
    return 2 * KeyTiles<T>::count(in) <= kKeyTiles ? 2 : 1;
  }
  template <class T>
  __device__ KeyTiles<T> tiles(const KeyInputs& in, unsigned buffer) {
    return {keys + buffer * (kKeyTiles / 2), in};
  }
};

template <class T>
class VectorTerms {
 public:
  __device__ VectorTerms(const KeyInputs& in, const GradientArguments& args, VectorShared& shared)
      : in_(in), args_(args), shared_(shared), warp_(warp_index()) {}

  __device__ void run() {
    for (; !shared_.heads.is_end(turn_); ++turn_) {
      warp_ = uniform(gpu::opaque_thread_index() / 32);
      run_task(shared_.heads.acquire(turn_));
    }
  }

 private:
  enum Which : int { kQ, kK };
  using Vectors = ValueVectors<T>;

  __device__ void run_task(Head& head) {
    Channels<T> channels{.in = in_,
                         .tiles = tiles(),
                         .gates = {in_, tiles().g(), head.task, warp_},
                         .pairs = shared_.pairs,
                         .q_unit = unit(kQ),
                         .k_unit = unit(kK),
                         .squared_length = shared_.squared_length,
                         .beta = head.beta,
                         .warp = warp_};
    ChannelGradients gradients{};
    multiply_results(head, gradients);
    sync_computing_warps();

    if (warp_ * kFragmentSize < in_.keys) {
      if (AnchoredWalk<T> walk(channels); walk.is_mild()) {
        walk.run(gradients);
      } else {
        LevelWalk<T>(channels).run(gradients);
      }
    }
    if (args_.parameters.data != nullptr)
      channels.gates.store_sums(args_.parameters.data + head.task.place(in_) * kHead);
    shared_.heads.release(turn_);
    if (!in_.has_b()) post_d_beta(gradients.d_e);
    if (in_.normalise) {
      for_q_and_k(gradients, [&](int which, const Accumulators& x) {
        shared_.dots[which][warp_].lane_pair() = column_dots(which, x);
      });
    }
    sync_computing_warps();
    for_q_and_k(gradients, [&](int which, const Accumulators& x) { write_gradient(which, x); });
    fence_proxy_async();
    shared_.key_pipeline.consumer_release(turn_);
  }

  // A loop, to spare the instruction cache.
  template <class Visit>
  __device__ static void for_q_and_k(const ChannelGradients& gradients, Visit visit) {
    Accumulators x;
    gpu::unrolled<8 * kFragments>([&](int i) { x[i] = gradients.d_q[i]; });
#pragma unroll 1
    for (int which = kQ; which <= kK; ++which) {
      visit(which, x);
      gpu::unrolled<8 * kFragments>([&](int i) { x[i] = gradients.d_k[i]; });
    }
  }

  __device__ void measure_rows() const {
    shared_.key_pipeline.consumer_wait(turn_);
    const bool is_key = group() == kK;
    const LaneRows norm = inverse_norms_by_mma<T>(tiles().rows(group()), row());
    const LaneRows factor = in_.normalise ? norm : is_key ? balance(false, norm) : LaneRows{1, 1};
    unit(group()).set_rows(row(), factor);
    if (is_key && !in_.normalise)
      shared_.squared_length.set_rows(row(), for_rows([&](int e) { return __fdividef(1, factor[e] * factor[e]); }));
  }

  // The mainloop over V, which also finishes dv and dw. Then it posts dP and dA.
  __device__ void multiply_results(Head& head, ChannelGradients& x) {
    // The keys may still be loading, so they are measured as late as possible. dv needs their lengths.
    if (!in_.normalise) {
      measure_rows();
      sync_computing_warps();
    }
    const int first_group = group() * kChunk / ColumnGroup::kWidth;
    Accumulators pairs = {};
    FragmentAccumulators kept;
    float d_beta[Vectors::kPasses] = {};
    wgmma_fence(pairs, x.d_q, x.d_e, x.d_k);
    int tile = 0;
    do {
      const Vectors vecs(args_, head.task, tile);
      uint4 v[Vectors::kPasses], w[Vectors::kPasses];
#pragma unroll
      for (int i = 0; i < Vectors::kPasses; ++i)
        v[i] = vecs.fetch(args_.v, i), w[i] = in_.has_b() ? vecs.fetch(args_.w, i) : uint4{};
      auto& results = shared_.results[step_ % VectorShared::kStages];
      shared_.result_pipeline.consumer_wait(step_);
      if (head.scales.in<T>().differ) {
        unify_scales(results, args_, head.task, tile, head.scales);
        sync_computing_warps();
      }
      wgmma_fence();
      results.template start_pairs<T>(pairs, group());
#pragma unroll
      for (int step = 0; step < kFragments; ++step) {
        wgmma<T>(x.d_q, across_rows(results.state + first_group, step), along_rows(&results.d_o, step));
        wgmma<T>(x.d_e, across_rows(results.state + first_group, step), along_rows(&results.d_z, step));
        wgmma<T>(x.d_k, across_rows(results.d_state + first_group, step), across_rows(results.u, step));
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (tile > 0) shared_.result_pipeline.consumer_release(step_ - 1);
#pragma unroll
      for (int i = 0; i < Vectors::kPasses; ++i) d_beta[i] += write_d_v(head, vecs, results.d_z, i, v[i], w[i]);
      results.template add_state_dots<T>(kept, warp_ * kFragmentSize);
      ++step_;
    } while (++tile < args_.forward.value_tiles);

    if (!in_.has_b()) post_d_beta_from_values(d_beta);
    if (in_.normalise) measure_rows();
    const MatrixScales scales = head.scales.in<T>();
    wgmma_wait<0>(pairs, x.d_q, x.d_e, x.d_k);
    shared_.result_pipeline.consumer_release(step_ - 1);
    write_pairs(pairs, scales.u * (group() == 0 ? 1 : -scales.d_z));
    scale(x.d_q, scales.state);
    scale(x.d_e, -scales.d_z * scales.state);
    scale(x.d_k, scales.u * scales.d_state);
    const LaneRows dots = fragment_diagonal(kept);
    x.kept = for_rows([&](int e) { return dots[e] * (scales.state * scales.d_state); });
  }

  // Returns the sum of dw. Past the end of the chunk or of V, dZ is zero.
  __device__ float write_d_v(Head& head, const Vectors& vecs, const SmemTile& d_z_tile, int pass, uint4 packed_v,
                             uint4 packed_w) const {
    const int token = vecs.token(pass);
    const float units = head.scales.in<T>().d_z * (in_.normalise ? 1 : __fdividef(1, unit(kK)[token]));
    const float factor = head.beta[token] * units;
    Values d_z, v, w;
    vecs.read(d_z, d_z_tile, pass);
    vecs.widen(v, packed_v);
    if (in_.has_b()) {
      vecs.widen(w, packed_w);
      if (in_.activations.beta_range != 0) {
        assign(v, [&](int e) { return v[e] * sigmoid_slope(w[e]); });
        assign(w, [&](int e) { return gpu::sigmoid(w[e]); });
      }
      vecs.store(args_.d_v, pass, [&](int e) { return w[e] * (factor * d_z[e]); });
      vecs.store(args_.d_w, pass, [&](int e) { return v[e] * (factor * d_z[e]); });
      return 0;
    }
    vecs.store(args_.d_v, pass, [&](int e) { return factor * d_z[e]; });
    float sum = 0;
#pragma unroll
    for (int e = 0; e < 8; ++e) sum += v[e] * d_z[e];
    return sum * units;
  }

  __device__ void post_d_beta_from_values(const float (&parts)[Vectors::kPasses]) const {
    shared_.term_pipeline.producer_acquire(turn_);
#pragma unroll
    for (int i = 0; i < Vectors::kPasses; ++i) {
      const float sum = gpu::lane_sum<Vectors::kPerToken>(parts[i]);
      if (Vectors::column() == 0) shared_.d_beta[kGradientWarps][Vectors::token(i)] = sum;
    }
  }

  __device__ void post_d_beta(const Accumulators& terms) const {
    const float2 sums = column_sums([&](int j, int e) { return terms[8 * j + e]; });
    const float2 square = in_.normalise ? float2{1, 1} : shared_.squared_length.lane_pair();
    shared_.d_beta[warp_].lane_pair() = {sums.x * square.x, sums.y * square.y};
    shared_.term_pipeline.producer_commit(turn_);
  }

  __device__ void write_pairs(const Accumulators& pairs, float factor) const {
    if (group() == 0) {
      const LaneRows own = diagonal(pairs, row());
      shared_.pairs.own.set_rows(row(), for_rows([&](int e) { return factor * own[e]; }));
    }
#pragma unroll
    for (int j = 0; j < kFragments; ++j) {
      if (j > row()) break;
      Fragment fragment;
      round_pair_operand(fragment, [&](int e) { return factor * pairs[8 * j + e]; });
      // dP has a diagonal, and dA has none.
      if (j == row()) keep_lower(fragment, -group());
      (group() == 0 ? shared_.pairs.d_p : shared_.pairs.d_a).store(row(), j, fragment);
    }
  }

  __device__ float2 column_dots(int which, const Accumulators& gradient) const {
    FragmentRow x;
    load_fragment_row<true>(x, tiles().rows(which), warp_);
    return column_sums([&](int j, int e) { return element<T>(x[j], e) * gradient[8 * j + e]; });
  }

  // With y = scale x r, dx = scale r (dy - x r^2 (x . dy)). It replaces x. The second term is the norm's.
  __device__ void write_gradient(int which, const Accumulators& gradient) const {
    SmemTile* rows = tiles().rows(which);
    const float scale = which == kQ ? in_.scale : 1;
    const float2 r = unit(which).lane_pair(), dot = in_.normalise ? total_pair(shared_.dots[which]) : float2{};
    const float2 along{r.x * r.x * dot.x, r.y * r.y * dot.y};
#pragma unroll
    for (int j = 0; j < kFragments; ++j) {
      const LaneColumns outer = unit(which).columns(j), inner = pair_as_columns(along, j);
      Values x;
      load_values<T, true>(x, rows, j, warp_);
      assign(x, [&](int e) { return scale * outer[e] * (gradient[8 * j + e] - x[e] * inner[e]); });
      store_values<T, true>(rows, j, warp_, x);
    }
  }

  __device__ KeyTiles<T> tiles() const { return shared_.tiles<T>(in_, turn_ & (VectorShared::buffers<T>(in_) - 1)); }
  __device__ PerToken& unit(int which) const { return shared_.units[turn_ % 2][which]; }
  __device__ int group() const { return static_cast<unsigned>(warp_) / kFragments; }
  __device__ int row() const { return warp_ & (kFragments - 1); }

  const KeyInputs& in_;
  const GradientArguments& args_;
  VectorShared& shared_;
  int warp_;
  // The tasks and the stages of results that have been taken so far.
  unsigned turn_ = 0, step_ = 0;
};

}  // namespace verglas::hopper::delta_rule
