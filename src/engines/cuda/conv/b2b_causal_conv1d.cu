// The back-to-back convolution, with every intermediate of a window in shared memory.
#include "device/sum_parts.h"
#include "engines/cuda/conv/window.cuh"
#include "engines/cuda/engine.h"

namespace verglas::cuda_engine {
namespace convolution {
namespace {

constexpr int kProjTaps = B2bCausalConv1d::kMaxProjWidth, kMixerTaps = B2bCausalConv1d::kMaxMixerWidth;

// There are three rows each of x and dp.
enum Row : uint8_t { kX = 0, kU = 3, kForwardRows = 4, kDMixed = 4, kDp = 5, kBackwardRows = 8 };

struct Arguments {
  Windows windows;
  Tensor<3> x;
  Tensor<2> proj, mixer;
  Tensor<1> skip;
  int proj_width, mixer_width;

  template <class Inputs>
  Arguments(const Inputs& in, const Windows& partition)
      : windows(partition),
        x(in.x),
        proj(in.weights_proj),
        mixer(in.weights_mixer),
        skip(in.skip_bias),
        proj_width(static_cast<int>(in.weights_proj.shape[1])),
        mixer_width(static_cast<int>(in.weights_mixer.shape[1])) {}
};

// By lag. The skip term is part of the mixer's lag 0.
struct alignas(gpu::kVectorBytes) SharedTaps {
  float proj[3][kProjTaps], mixer[kMixerTaps];

  __device__ void load(const Arguments& a, int64_t channel) {
    for (int lag = threadIdx.x; lag < a.mixer_width; lag += blockDim.x) {
      mixer[lag] = a.mixer.at(channel, a.mixer_width - 1 - lag) + (lag == 0 ? a.skip.at(channel) : 0);
    }
    // From the last thread down, so that other warps than the mixer's wait for these.
    for (int i = blockDim.x - 1 - threadIdx.x; i < 3 * kProjTaps; i += blockDim.x) {
      const int line = i / kProjTaps, lag = i % kProjTaps;
      if (lag < a.proj_width) proj[line][lag] = a.proj.at(3 * channel + line, a.proj_width - 1 - lag);
    }
  }
};

// A thread's quad of each forward intermediate, up to y = p[0] mixed.
struct Intermediates {
  Quad p[3], mixed;

  __device__ Intermediates(const Arguments& a, const WindowBlock& block, SharedTaps& taps) {
    taps.load(a, block.channel);
    Quad x[3];
    block.load(x, a.x, 3 * block.channel);
    for (int i = 0; i < 3; ++i) x[i].store(block.own(kX + i));
    __syncthreads();
    for (int i = 0; i < 3; ++i) p[i] = apply_taps<-1>(block.own(kX + i), taps.proj[i], a.proj_width);
    (p[1] * p[2]).store(block.own(kU));
    __syncthreads();
    mixed = apply_taps<-1>(block.own(kU), taps.mixer, a.mixer_width);
  }
};

__global__ void __launch_bounds__(kMostWindowThreads) b2b_forward(const __grid_constant__ Arguments a, Tensor<3> y) {
  __shared__ SharedTaps taps;
  const WindowBlock block(a.windows, kForwardRows);
  const Intermediates intermediates(a, block, taps);
  block.store(intermediates.p[0] * intermediates.mixed, y, block.channel);
}

// Each warp takes groups of four lags, of the mixer and then of the three projections.
__device__ void store_weight_sums(const Arguments& a, const WindowBlock& block, float* part) {
  const int64_t channels = a.windows.channels;
  float* dmixer = part + 3 * channels * a.proj_width + block.channel;
  const int mixer_groups = ceil_div(a.mixer_width, kQuad), proj_groups = ceil_div(a.proj_width, kQuad);
  for (int task = threadIdx.x / 32; task < mixer_groups + 3 * proj_groups; task += blockDim.x / 32) {
    if (task < mixer_groups) {
      block.correlate(kDMixed, kU, kQuad * task, a.mixer_width, [&](int lag, float sum) {
        dmixer[(a.mixer_width - 1 - lag) * channels] = sum;
        if (lag == 0) dmixer[a.mixer_width * channels] = sum;  // the skip bias's
      });
      continue;
    }
    const int line = (task - mixer_groups) % 3, group = (task - mixer_groups) / 3;
    block.correlate(kDp + line, kX + line, kQuad * group, a.proj_width, [&](int lag, float sum) {
      part[3 * ((a.proj_width - 1 - lag) * channels + block.channel) + line] = sum;
    });
  }
}

__global__ void __launch_bounds__(kMostWindowThreads)
    b2b_backward(const __grid_constant__ Arguments a, Tensor<3> dy, Tensor<3> dx, float* parts, int64_t columns) {
  __shared__ SharedTaps taps;
  const WindowBlock block(a.windows, kBackwardRows);
  Quad gradient[1];
  block.load(gradient, dy, block.channel);
  const auto [p, mixed] = Intermediates(a, block, taps);
  (gradient[0] * p[0]).store(block.own(kDMixed));
  (gradient[0] * mixed).store(block.own(kDp));
  __syncthreads();
  const Quad du = apply_taps<1>(block.own(kDMixed), taps.mixer, a.mixer_width);
  (du * p[2]).store(block.own(kDp + 1));
  (du * p[1]).store(block.own(kDp + 2));
  __syncthreads();
  for (int i = 0; i < 3; ++i) {
    block.store(apply_taps<1>(block.own(kDp + i), taps.proj[i], a.proj_width), dx, 3 * block.channel + i);
  }
  if (columns > 0) store_weight_sums(a, block, parts + block.part * columns);
}

Windows windows_of(const conv::B2bSizes& s, bool backward) {
  return {s, s.proj_width - 1 + s.mixer_width - 1, backward};
}

Decision configure_forward(const Problem& problem) {
  const conv::B2bSizes s = conv::b2b_sizes_of(problem.inputs<B2bCausalConv1d>());
  const Windows windows = windows_of(s, false);
  const auto run = [=](const Call& call) {
    gpu::launch(b2b_forward, windows.grid(kForwardRows), call, Arguments(call.inputs<B2bCausalConv1d>(), windows),
                Tensor<3>(call.outputs<B2bCausalConv1d>().y));
  };
  return Launch{.run = run, .detail = concat("windows of ", windows.size)};
}

Decision configure_backward(const Problem& problem) {
  const conv::B2bSizes s = conv::b2b_sizes_of(problem.inputs<B2bCausalConv1dBackward>());
  const Windows windows = windows_of(s, true);
  const bool sums_weights = problem.op<B2bCausalConv1dBackward>().output_d_weights;
  const int64_t count = windows.parts(),
                columns = sums_weights ? s.channels * (3 * s.proj_width + s.mixer_width + 1) : 0;
  const auto run = [=](const Call& call) {
    const auto in = call.inputs<B2bCausalConv1dBackward>();
    const auto out = call.outputs<B2bCausalConv1dBackward>();
    auto* parts = reinterpret_cast<float*>(call.workspace());
    gpu::launch(b2b_backward, windows.grid(kBackwardRows), call, Arguments(in, windows), Tensor<3>(in.d_y),
                Tensor<3>(out.d_x), parts, columns);
    gpu::sum_parts(call, parts, count, columns, {out.d_weights_proj, out.d_weights_mixer, out.d_skip_bias});
  };
  return Launch{.run = run,
                .workspace_bytes = count * columns * size_of(DType::float32),
                .detail = concat("windows of ", windows.size)};
}

}  // namespace
}  // namespace convolution

void add_b2b_causal_conv1d(std::vector<Kernel>& kernels) {
  kernels.push_back({std::string(B2bCausalConv1d::kName), {B2bCausalConv1d::kName}, convolution::configure_forward});
  kernels.push_back(
      {std::string(B2bCausalConv1dBackward::kName), {B2bCausalConv1dBackward::kName}, convolution::configure_backward});
}

}  // namespace verglas::cuda_engine
