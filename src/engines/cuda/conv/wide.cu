// The main kernels for wide filters on contiguous tokens, where each row of the batch is one sequence.
#include "engines/cuda/conv/window.cuh"

namespace verglas::cuda_engine::convolution {
namespace {

// The bias's gradient is that of a tap whose inputs are all one.
enum Row : uint8_t { kX, kForwardRows, kDz = kForwardRows, kOnes, kBackwardRows };

__device__ Tensor<3> channels_first(Tensor<3> x) {
  const int64_t token_stride = x.strides[1];
  x.strides[1] = x.strides[2];
  x.strides[2] = token_stride;
  return x;
}

// Fills `taps` and the row of x, and returns the sums before the activation.
__device__ Quad convolve(const WindowBlock& block, const Filter& filter, const Tensor<3>& x, float* taps) {
  Quad inputs[1];
  block.load(inputs, channels_first(x), block.channel);
  const float bias = filter.bias_at(block.channel);
  for (int lag = threadIdx.x; lag < filter.width; lag += blockDim.x) taps[lag] = filter.tap(block.channel, lag);
  inputs[0].store(block.own(kX));
  __syncthreads();
  return apply_taps<-1>(block.own(kX), taps, filter.width, bias);
}

__global__ void __launch_bounds__(kMostWindowThreads)
    conv_forward(ForwardArguments a, const __grid_constant__ Windows windows) {
  __shared__ __align__(gpu::kVectorBytes) float taps[CausalConv1d::kMaxWidth];
  const WindowBlock block(windows, kForwardRows);
  const Quad z = convolve(block, a.filter, a.x, taps);
  block.store(Quad::of([&](int i) { return a.filter.activate(z[i]); }), channels_first(a.y), block.channel);
}

__global__ void __launch_bounds__(kMostWindowThreads)
    conv_backward(BackwardArguments a, const __grid_constant__ Windows windows) {
  __shared__ __align__(gpu::kVectorBytes) float taps[CausalConv1d::kMaxWidth];
  const WindowBlock block(windows, kBackwardRows);
  const int width = a.filter.width;
  Quad dy[1];
  block.load(dy, channels_first(a.dy), block.channel);
  const Quad z = convolve(block, a.filter, a.x, taps);
  Quad::of([&](int i) {
    const int64_t t = block.token() + i;
    return t < a.reach.first || t >= a.sizes.tokens ? 0 : dy[0][i] * a.filter.slope(z[i]);
  }).store(block.own(kDz));
  Quad::of([](int) { return 1.0F; }).store(block.own(kOnes));
  __syncthreads();
  block.store(apply_taps<1>(block.own(kDz), taps, width), channels_first(a.dx), block.channel);
  if (!a.sums_weights) return;

  const int groups = ceil_div(width, kQuad);
  for (int group = threadIdx.x / 32; group <= groups; group += blockDim.x / 32) {
    const bool is_bias = group == groups;
    block.correlate(
        kDz, is_bias ? kOnes : kX, is_bias ? 0 : kQuad * group, is_bias ? 1 : width,
        [&](int lag, float sum) { a.part_row(block.part, is_bias ? width : width - 1 - lag)[block.channel] = sum; });
  }
}

template <class Arguments>
MainKernel<Arguments> main_kernel_of(void (*kernel)(Arguments, Windows), const Windows& windows, int rows) {
  return {.detail = concat("windows of ", windows.size),
          .launch = [=](const Call& call,
                        const Arguments& a) { gpu::launch(kernel, windows.grid(rows), call, a, windows); },
          .parts = windows.parts()};
}

}  // namespace

MainKernel<ForwardArguments> forward_wide(const Sizes& s) {
  return main_kernel_of(conv_forward, {s, s.width - 1, false}, kForwardRows);
}

MainKernel<BackwardArguments> backward_wide(const Sizes& s) {
  return main_kernel_of(conv_backward, {s, s.width - 1, true}, kBackwardRows);
}

}  // namespace verglas::cuda_engine::convolution
