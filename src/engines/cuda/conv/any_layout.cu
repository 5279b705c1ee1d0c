// The main kernels for any width and any strides. A thread owns a run of tokens of one channel, reads its inputs
// through the cache, and uses each for several taps. Neighbouring threads follow whichever axis is contiguous.
#include "engines/cuda/conv/operands.cuh"

namespace verglas::cuda_engine::convolution {
namespace {

constexpr int kRun = 8, kGroup = 4;

// Threads as a [outer, lines, C] array, where `lines` runs along time.
struct Layout {
  int64_t outer, lines, channels;
  bool along_time;

  __host__ __device__ int64_t threads() const { return outer * lines * channels; }
};

struct Place {
  int64_t outer, line, channel;

  __device__ explicit Place(const Layout& layout) {
    const int64_t fast = layout.along_time ? layout.lines : layout.channels;
    const int64_t slow = layout.along_time ? layout.channels : layout.lines;
    const int64_t i = thread_number() % fast, rest = thread_number() / fast;
    outer = rest / slow;
    line = layout.along_time ? i : rest % slow;
    channel = layout.along_time ? rest % slow : i;
  }
};

// values[i] = x[batch, first + i, channel], or zero outside the row.
template <int Count>
__device__ void load_run(float (&values)[Count], const Tensor<3>& x, int64_t batch, int64_t first, int64_t channel,
                         int64_t tokens) {
  const int begin = static_cast<int>(gpu::clamp(-first, 0, Count));
  const int end = static_cast<int>(gpu::clamp(tokens - first, 0, Count));
  gpu::with_float_type(x.dtype, [&]<class T>(T) {
    const T* source = x.as<T>() + x.offset(batch, first, channel);
    T raw[Count];
#pragma unroll
    for (int i = 0; i < Count; ++i) raw[i] = begin <= i && i < end ? source[i * x.strides[1]] : T{};
#pragma unroll
    for (int i = 0; i < Count; ++i) values[i] = static_cast<float>(raw[i]);
  });
}

__device__ void store_run(const float (&values)[kRun], const Tensor<3>& x, const Place& at, int64_t tokens) {
  const int64_t first = at.line * kRun;
  gpu::with_float_type(x.dtype, [&]<class T>(T) {
    T* target = x.as<T>() + x.offset(at.outer, first, at.channel);
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (first + i < tokens) target[i * x.strides[1]] = static_cast<T>(values[i]);
    }
  });
}

template <int Count>
__device__ void load_reach(int (&values)[Count], const Reach& reach, int64_t batch, int64_t first) {
#pragma unroll
  for (int i = 0; i < Count; ++i) values[i] = reach.at(batch, first + i);
}

// The taps of lags `first` and up. Those past the width are never used.
__device__ void load_taps(float (&taps)[kGroup], const Filter& filter, int64_t channel, int first) {
  gpu::with_float_type(filter.weight.dtype, [&]<class W>(W) {
#pragma unroll
    for (int k = 0; k < kGroup; ++k) {
      const int column = max(filter.width - 1 - first - k, 0);
      taps[k] = static_cast<float>(filter.weight.as<W>()[filter.weight.offset(channel, column)]);
    }
  });
}

// Calls `visit(i, k, input)` for each token i of the run at t and each lag `first + k` in its reach, oldest first.
template <class Visit>
__device__ void for_each_term(const Tensor<3>& x, int64_t batch, int64_t t, int64_t channel, int64_t tokens,
                              const int (&reach)[kRun], int first, const Visit& visit) {
  float inputs[kRun + kGroup - 1];
  load_run(inputs, x, batch, t - first - (kGroup - 1), channel, tokens);
#pragma unroll
  for (int k = kGroup - 1; k >= 0; --k) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (first + k <= reach[i]) visit(i, k, inputs[i + kGroup - 1 - k]);
    }
  }
}

// Writes `finish(i, z)` for each token of the thread's run, or zero for one that is left out.
template <class Arguments, class Finish>
__device__ void convolve_run(const Arguments& a, const Place& at, const Tensor<3>& result, const Finish& finish) {
  const int64_t t = at.line * kRun;
  int reach[kRun];
  load_reach(reach, a.reach, at.outer, t);
  const float bias = a.filter.bias_at(at.channel);
  float z[kRun];
  for (float& value : z) value = bias;
  for (int first = (a.filter.width - 1) / kGroup * kGroup; first >= 0; first -= kGroup) {
    float taps[kGroup];
    load_taps(taps, a.filter, at.channel, first);
    for_each_term(a.x, at.outer, t, at.channel, a.sizes.tokens, reach, first,
                  [&](int i, int k, float input) { z[i] = fmaf(taps[k], input, z[i]); });
  }
#pragma unroll
  for (int i = 0; i < kRun; ++i) z[i] = reach[i] == Reach::kNone ? 0 : finish(i, z[i]);
  store_run(z, result, at, a.sizes.tokens);
}

__global__ void __launch_bounds__(kThreads) conv_forward(ForwardArguments a, Layout layout) {
  if (thread_number() >= layout.threads()) return;
  convolve_run(a, Place(layout), a.y, [&](int, float z) { return a.filter.activate(z); });
}

// dz: the gradient before the activation.
__global__ void __launch_bounds__(kThreads) conv_dz(BackwardArguments a, Layout layout, Tensor<3> dz) {
  if (thread_number() >= layout.threads()) return;
  const Place at(layout);
  float dy[kRun];
  load_run(dy, a.dy, at.outer, at.line * kRun, at.channel, a.sizes.tokens);
  convolve_run(a, at, dz, [&](int i, float z) { return dy[i] * a.filter.slope(z); });
}

__global__ void __launch_bounds__(kThreads) conv_dx(BackwardArguments a, Layout layout, Tensor<3> dz) {
  if (thread_number() >= layout.threads()) return;
  const Place at(layout);
  float dx[kRun] = {};
  for (int first = 0; first < a.filter.width; first += kGroup) {
    float taps[kGroup], later[kRun + kGroup - 1];
    int reach[kRun + kGroup - 1];
    load_taps(taps, a.filter, at.channel, first);
    load_reach(reach, a.reach, at.outer, at.line * kRun + first);
    load_run(later, dz, at.outer, at.line * kRun + first, at.channel, a.sizes.tokens);
#pragma unroll
    for (int k = 0; k < kGroup; ++k) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        if (first + k <= reach[i + k]) dx[i] = fmaf(taps[k], later[i + k], dx[i]);
      }
    }
  }
  store_run(dx, a.dx, at, a.sizes.tokens);
}

// Here `outer` is a group of lags, and a line is a part: every `lines`-th run of the batch.
__global__ void __launch_bounds__(kThreads) conv_dweight(BackwardArguments a, Layout layout, Tensor<3> dz) {
  if (thread_number() >= layout.threads()) return;
  const Place at(layout);
  const int first = static_cast<int>(at.outer) * kGroup, width = a.filter.width;
  const int64_t runs_per_row = ceil_div(a.sizes.tokens, kRun);
  float dweight[kGroup] = {}, dbias = 0;
  for (int64_t run = at.line; run < a.sizes.batch * runs_per_row; run += layout.lines) {
    const int64_t batch = run / runs_per_row, t = run % runs_per_row * kRun;
    int reach[kRun];
    float own[kRun];
    load_reach(reach, a.reach, batch, t);
    load_run(own, dz, batch, t, at.channel, a.sizes.tokens);
    for_each_term(a.x, batch, t, at.channel, a.sizes.tokens, reach, first,
                  [&](int i, int k, float input) { dweight[k] = fmaf(own[i], input, dweight[k]); });
#pragma unroll
    for (int i = 0; i < kRun; ++i) dbias += reach[i] == Reach::kNone ? 0 : own[i];
  }
#pragma unroll
  for (int k = 0; k < kGroup; ++k) {
    if (first + k < width) a.part_row(at.line, width - 1 - first - k)[at.channel] = dweight[k];
  }
  if (first == 0) a.part_row(at.line, width)[at.channel] = dbias;
}

Layout runs_of(const Sizes& s, const TensorSpec& x) {
  return {s.batch, ceil_div(s.tokens, kRun), s.channels, std::abs(x.strides[1]) < std::abs(x.strides[2])};
}

// A float32 [B,T,C] in the order that the threads follow.
Tensor<3> scratch_tensor(float* memory, const Sizes& s, bool along_time) {
  const int64_t row = s.tokens * s.channels;
  const Dims strides = along_time ? Dims{row, 1, s.tokens} : Dims{row, s.channels, 1};
  return Tensor<3>({memory, {.dtype = DType::float32, .shape = {s.batch, s.tokens, s.channels}, .strides = strides}});
}

}  // namespace

MainKernel<ForwardArguments> forward_any(const Sizes& s, const TensorSpec& x) {
  const auto launch = [runs = runs_of(s, x)](const Call& call, const ForwardArguments& a) {
    gpu::launch(conv_forward, grid_of(runs.threads()), call, a, runs);
  };
  return {.detail = "any layout", .launch = launch};
}

MainKernel<BackwardArguments> backward_any(const Sizes& s, const TensorSpec& x, const DeviceInfo& device) {
  constexpr int64_t kThreadsPerSm = 4096;
  const Layout runs = runs_of(s, x);
  const int64_t groups = ceil_div(s.width, kGroup);
  const int64_t wanted = ceil_div(device.processors * kThreadsPerSm, std::max<int64_t>(groups * s.channels, 1));
  const Layout parts{groups, std::min(ceil_div(wanted, 32) * 32, runs.outer * runs.lines), s.channels, runs.along_time};
  const auto launch = [=](const Call& call, const BackwardArguments& a) {
    // Without an activation, dz is dy.
    const Tensor<3> dz = a.filter.silu ? scratch_tensor(a.scratch, a.sizes, runs.along_time) : a.dy;
    if (a.filter.silu) gpu::launch(conv_dz, grid_of(runs.threads()), call, a, runs, dz);
    gpu::launch(conv_dx, grid_of(runs.threads()), call, a, runs, dz);
    if (a.sums_weights) gpu::launch(conv_dweight, grid_of(parts.threads()), call, a, parts, dz);
  };
  return {.detail = "any layout", .launch = launch, .parts = parts.lines, .scratch = x.elements()};
}

}  // namespace verglas::cuda_engine::convolution
