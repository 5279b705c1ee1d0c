// The main kernels for contiguous tokens. A warp owns a span of one channel, and a lane one vector of tokens at a time.
// `Width` is the number of taps in registers. A filter must reach no further than the vector before, so eight taps in
// float32 take vectors in pairs.
#include "engines/cuda/conv/taps.cuh"

namespace verglas::cuda_engine::convolution {
namespace {

// The vectors that a lane loads before it uses the first.
constexpr int kForwardLoads = 4, kBackwardLoads = 2;
constexpr int kMostBackwardSteps = 32;

// Eight float32 tokens, with the interface of a `Vector`.
struct VectorPair {
  static constexpr int kHalf = Vector<float>::kSize, kSize = 2 * kHalf;
  Vector<float> low, high;

  template <class Value>
  __device__ static VectorPair of(const Value& value) {
    return {Vector<float>::of(value), Vector<float>::of([&](int i) { return value(kHalf + i); })};
  }
  __device__ float operator[](int i) const { return i < kHalf ? low[i] : high[i - kHalf]; }
};

// The tokens that a lane takes at a time.
template <class T, int Width>
using TokensOf = std::conditional_t<Width <= Vector<T>::kSize, Vector<T>, VectorPair>;

template <class T, int Width>
constexpr int kBackwardBlocksPerSm = Width == kTunedWidth ? 6
                                     : sizeof(T) == 2     ? 5
                                                          : 4;

// One channel of one row. Unless the line is known to be `Whole` vectors, those that are misaligned or cross an end are
// moved element by element.
template <class T, bool Whole>
struct Line {
  static constexpr int kSize = Vector<T>::kSize;
  T* data;
  int tokens;

  __device__ bool is_whole(int t) const {
    if (Whole) return has(t);
    return t >= 0 && t + kSize <= tokens && reinterpret_cast<uintptr_t>(data + t) % gpu::kVectorBytes == 0;
  }
  __device__ bool has(int t) const { return static_cast<unsigned>(t) < static_cast<unsigned>(tokens); }

  __device__ Vector<T> load(int t) const {
    if (is_whole(t)) return Vector<T>::load(data + t);
    if (Whole || t + kSize <= 0 || t >= tokens) return {};
    return Vector<T>::of([&](int i) { return has(t + i) ? static_cast<float>(data[t + i]) : 0.0F; });
  }

  __device__ void store(int t, const Vector<T>& values) const {
    if (is_whole(t)) return values.store(data + t);
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if (!Whole && has(t + i)) data[t + i] = static_cast<T>(values[i]);
    }
  }

  template <class Tokens>
  __device__ Tokens load_as(int t) const {
    if constexpr (Tokens::kSize == kSize) {
      return load(t);
    } else {
      return {load(t), load(t + kSize)};
    }
  }

  __device__ void store(int t, const VectorPair& values) const {
    store(t, values.low);
    store(t + kSize, values.high);
  }
};

// A vector of inputs with the one before it.
template <class Tokens>
struct Inputs {
  Tokens before, own;

  __device__ float operator[](int i) const { return i < 0 ? before[Tokens::kSize + i] : own[i]; }
  template <int Width>
  __device__ float sum(const Taps<1, Width>& taps, int i, int reach) const {
    return taps.sum(0, reach, [&](int lag) { return (*this)[i - lag]; });
  }
};

// How each line is divided into spans. A step is one vector for each lane.
struct Spans {
  int64_t per_line, total;
  int steps;

  Spans(const Sizes& s, int64_t vector, bool whole, int loads, int most_steps) {
    const int64_t line_steps = ceil_div(s.tokens + (whole ? 0 : vector - 1), 32 * vector);
    per_line = ceil_div(line_steps, most_steps);
    total = s.batch * s.channels * per_line;
    steps = static_cast<int>(ceil_div(ceil_div(line_steps, std::max<int64_t>(per_line, 1)), loads) * loads);
  }
};

template <class T, bool Whole, int Width>
struct Work {
  static constexpr int kSize = TokensOf<T, Width>::kSize, kStep = 32 * kSize;
  int64_t batch, channel, span;
  int tokens, lane;
  /// The span's first token. A line's first span starts early if that puts x's vectors on aligned addresses.
  int begin;

  __device__ Work(const Spans& spans, const Sizes& s, const Tensor<3>& x)
      : tokens(static_cast<int>(s.tokens)), lane(threadIdx.x % 32) {
    const int64_t warp = thread_number() / 32, line = warp / spans.per_line;
    span = warp - line * spans.per_line;
    batch = line / s.channels;
    channel = line - batch * s.channels;
    const auto phase = static_cast<int>(reinterpret_cast<uintptr_t>(of(x).data) % gpu::kVectorBytes / sizeof(T));
    begin = static_cast<int>(span) * spans.steps * kStep - (Whole ? 0 : phase);
  }

  __device__ Line<T, Whole> of(const Tensor<3>& x) const { return {x.as<T>() + x.offset(batch, 0, channel), tokens}; }
  __device__ int token(int step) const { return begin + step * kStep + lane * kSize; }

  // Calls `use(reach_of)` for the vector at t. Most vectors reach all the way, and need no mask for each token.
  template <class Use>
  __device__ auto with_reach(const Reach& reach, int t, const Use& use) const {
    if (reach.is_full(batch, t, kSize)) return use([&](int) { return max(reach.most, 1); });
    return use([&](int i) { return reach.at(batch, t + i); });
  }
};

template <class Tokens, class T, bool Whole>
__device__ Inputs<Tokens> load_inputs(const Line<T, Whole>& x, int t) {
  return {x.template load_as<Tokens>(t - Tokens::kSize), x.template load_as<Tokens>(t)};
}

template <class T, bool Whole, int Width>
__global__ void __launch_bounds__(kThreads) conv_forward(ForwardArguments a, Spans spans) {
  using Tokens = TokensOf<T, Width>;
  if (thread_number() / 32 >= spans.total) return;
  const Work<T, Whole, Width> work(spans, a.sizes, a.x);
  Inputs<Tokens> x[kForwardLoads];
#pragma unroll
  for (int step = 0; step < kForwardLoads; ++step) x[step] = load_inputs<Tokens>(work.of(a.x), work.token(step));
  const Taps<1, Width> taps(a.filter, work.channel);
#pragma unroll
  for (int step = 0; step < kForwardLoads; ++step) {
    const int t = work.token(step);
    if (t >= work.tokens) break;
    work.of(a.y).store(t, work.with_reach(a.reach, t, [&](const auto& reach_of) {
      return Tokens::of([&](int i) {
        const int reach = reach_of(i);
        return reach == Reach::kNone ? 0 : a.filter.activate(x[step].sum(taps, i, reach));
      });
    }));
  }
}

// What a vector of outputs sends back.
template <class T, int Width>
struct Gradients {
  /// dx of the tokens that it reaches before the vector, then of its own.
  float dx[Width - 1 + TokensOf<T, Width>::kSize] = {};
};

template <int Width>
struct WeightSums {
  float dweight[Width] = {}, dbias = 0;
};

template <class T, bool Whole, int Width, class Tokens>
__device__ Gradients<T, Width> differentiate(const BackwardArguments& a, const Work<T, Whole, Width>& work,
                                             const Taps<1, Width>& taps, int t, const Inputs<Tokens>& x,
                                             const Tokens& dy, WeightSums<Width>& sums) {
  constexpr int kHistory = Width - 1;
  Gradients<T, Width> result;
  work.with_reach(a.reach, t, [&](const auto& reach_of) {
#pragma unroll
    for (int i = 0; i < Tokens::kSize; ++i) {
      const int reach = reach_of(i);
      const float dz = dy[i] * a.filter.slope(x.sum(taps, i, reach));
      if (reach >= 0) sums.dbias += dz;
#pragma unroll
      for (int lag = 0; lag < Width; ++lag) {
        if (lag > reach) continue;
        result.dx[kHistory + i - lag] = fmaf(taps.weight[lag][0], dz, result.dx[kHistory + i - lag]);
        sums.dweight[lag] = fmaf(x[i - lag], dz, sums.dweight[lag]);
      }
    }
  });
  return result;
}

// The span is walked from its end, because a vector's dx needs terms from the vector after it: the next lane's, or for
// the last lane, the first lane's of the step before.
template <class T, bool Whole, int Width>
__global__ void __launch_bounds__(kThreads, kBackwardBlocksPerSm<T, Width>)
    conv_backward(BackwardArguments a, Spans spans) {
  using Tokens = TokensOf<T, Width>;
  constexpr int kSize = Tokens::kSize, kHistory = Width - 1;
  if (thread_number() / 32 >= spans.total) return;
  const Work<T, Whole, Width> work(spans, a.sizes, a.x);
  const Line<T, Whole> x_line = work.of(a.x), dy_line = work.of(a.dy);
  const Taps<1, Width> taps(a.filter, work.channel);

  Gradients<T, Width> later;
  if (const int t = work.token(spans.steps); work.lane == 0 && t < work.tokens) {
    WeightSums<Width> of_next_span;
    later = differentiate(a, work, taps, t, load_inputs<Tokens>(x_line, t), dy_line.template load_as<Tokens>(t),
                          of_next_span);
  }
  WeightSums<Width> sums;
  for (int first = spans.steps - kBackwardLoads; first >= 0; first -= kBackwardLoads) {
    Inputs<Tokens> x[kBackwardLoads];
    Tokens dy[kBackwardLoads];
#pragma unroll
    for (int i = kBackwardLoads - 1; i >= 0; --i) {
      x[i] = load_inputs<Tokens>(x_line, work.token(first + i));
      dy[i] = dy_line.template load_as<Tokens>(work.token(first + i));
    }
#pragma unroll
    for (int i = kBackwardLoads - 1; i >= 0; --i) {
      const int t = work.token(first + i);
      Gradients<T, Width> own = differentiate(a, work, taps, t, x[i], dy[i], sums);
#pragma unroll
      for (int j = 0; j < kHistory; ++j) {
        own.dx[kSize + j] += __shfl_sync(gpu::kAllLanes, work.lane == 0 ? later.dx[j] : own.dx[j], work.lane + 1);
      }
      work.of(a.dx).store(t, Tokens::of([&](int j) { return own.dx[kHistory + j]; }));
      later = own;
    }
  }

  const auto store_sum = [&](float value, int row) {
    value = gpu::lane_sum(value);
    if (work.lane == 0) a.part_row(work.batch * spans.per_line + work.span, row)[work.channel] = value;
  };
#pragma unroll
  for (int lag = 0; lag < Width; ++lag) {
    if (lag < a.filter.width) store_sum(sums.dweight[lag], a.filter.width - 1 - lag);
  }
  store_sum(sums.dbias, a.filter.width);
}

struct Kernels {
  void (*forward)(ForwardArguments, Spans);
  void (*backward)(BackwardArguments, Spans);
  int lane_tokens;
};

Kernels kernels_for(const Sizes& s, DType dtype, bool whole) {
  return with_type_and_taps(dtype, s.width, [&]<class T, int Width>(T, std::integral_constant<int, Width>) {
    constexpr int kSize = TokensOf<T, Width>::kSize;
    if (whole) return Kernels{conv_forward<T, true, Width>, conv_backward<T, true, Width>, kSize};
    return Kernels{conv_forward<T, false, Width>, conv_backward<T, false, Width>, kSize};
  });
}

template <class Arguments>
MainKernel<Arguments> main_kernel_of(void (*kernel)(Arguments, Spans), const Sizes& s, const Spans& spans) {
  const auto launch = [=](const Call& call, const Arguments& a) {
    gpu::launch(kernel, grid_of(32 * spans.total), call, a, spans);
  };
  return {.detail = "along time", .launch = launch, .parts = s.batch * spans.per_line};
}

}  // namespace

MainKernel<ForwardArguments> forward_along_time(const Sizes& s, DType dtype, bool whole) {
  const Kernels kernels = kernels_for(s, dtype, whole);
  return main_kernel_of(kernels.forward, s, Spans(s, kernels.lane_tokens, whole, kForwardLoads, kForwardLoads));
}

MainKernel<BackwardArguments> backward_along_time(const Sizes& s, DType dtype, bool whole) {
  const Kernels kernels = kernels_for(s, dtype, whole);
  return main_kernel_of(kernels.backward, s, Spans(s, kernels.lane_tokens, whole, kBackwardLoads, kMostBackwardSteps));
}

}  // namespace verglas::cuda_engine::convolution
