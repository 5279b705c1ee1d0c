// What the convolution's kernels take as arguments.
//
// The work is split in two. A main kernel covers all tokens in parallel and knows nothing of sequences or states: it
// only asks how far back each token may reach. The kernels in states.cu then redo the few tokens that see a state.
#pragma once

#include "device/launch.cuh"
#include "device/slots.cuh"
#include "device/vector.cuh"
#include "ops/conv/columns.h"

namespace verglas::cuda_engine::convolution {

using conv::Sizes;
using gpu::ceil_div;
using gpu::Tensor;
using gpu::Vector;

/// The tuned kernels hold one of these numbers of taps in registers.
constexpr int kTunedWidth = 4, kMostTunedWidth = 8;
constexpr int kThreads = 128;

/// Enough blocks for `threads` threads.
inline gpu::Grid grid_of(int64_t threads) { return {.blocks = dim3(ceil_div(threads, kThreads)), .threads = kThreads}; }

__device__ inline int64_t thread_number() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }

struct Filter {
  Tensor<2> weight;
  Tensor<1> bias;
  int width;
  bool silu;
  /// Whether the weight is dense and aligned, and the bias is dense and aligned in the same dtype.
  bool dense;

  template <class Inputs>
  Filter(ConvActivation activation, const Inputs& in)
      : weight(in.weight),
        bias(in.bias),
        width(static_cast<int>(in.weight.shape[1])),
        silu(activation == ConvActivation::silu),
        dense(is_dense(in.weight) && (!in.bias || (is_dense(in.bias) && in.bias.dtype == in.weight.dtype))) {}

  static bool is_dense(const TensorSpec& x) { return x.is_contiguous() && x.alignment >= gpu::kVectorBytes; }

  /// The weight of the input `lag` tokens back.
  __device__ float tap(int64_t c, int lag) const { return weight.at(c, width - 1 - lag); }
  __device__ float bias_at(int64_t c) const { return bias ? bias.at(c) : 0; }

  __device__ float activate(float z) const { return silu ? gpu::silu(z) : z; }
  __device__ float slope(float z) const { return silu ? gpu::silu_slope(z) : 1; }
};

/// How many earlier tokens an output reads: at most W-1, and fewer at the start of a sequence.
struct Reach {
  /// The reach of a token that is left out: its output is zero and its gradient ignored.
  static constexpr int kNone = -1;

  /// [B,T]. Without it each row is a sequence, and its tokens before `first` are left out.
  const int16_t* table;
  int64_t tokens;
  int first, most;

  template <class Index>
  __device__ int at(int64_t batch, Index t) const {
    if (t < first || t >= static_cast<Index>(tokens)) return kNone;
    return table != nullptr ? table[batch * tokens + t] : static_cast<int>(min(t, static_cast<Index>(most)));
  }

  /// Whether `count` tokens from t all reach as far as they can.
  __device__ bool is_full(int64_t batch, int t, int count) const {
    if (t < most || t + count > static_cast<int>(tokens)) return false;
    if (table == nullptr) return true;
    bool all = true;
#pragma unroll
    for (int i = 0; i < count; ++i) all &= table[batch * tokens + t + i] == most;
    return all;
  }
};

struct ForwardArguments {
  Sizes sizes;
  Filter filter;
  Reach reach;
  Tensor<3> x, y;
};

struct BackwardArguments {
  Sizes sizes;
  Filter filter;
  Reach reach;
  Tensor<3> x, dy, dx;
  /// [parts, W+1, C]: partial sums of dweight and, last, dbias.
  float* parts;
  float* scratch;
  /// Whether anything reads `parts`. Kernels that get those sums almost for free write them all the same.
  bool sums_weights;

  __device__ float* part_row(int64_t part, int row) const {
    return parts + (part * (sizes.width + 1) + row) * sizes.channels;
  }
};

/// A main kernel that is configured for one problem.
template <class Arguments>
struct MainKernel {
  std::string detail;
  std::function<void(const Call&, const Arguments&)> launch;
  /// Backward only: the parts that it writes, and the floats of scratch that it needs.
  int64_t parts = 0, scratch = 0;
};

// Widths up to 8, with whole vectors of channels.
MainKernel<ForwardArguments> forward_across_channels(const Sizes& s, DType dtype, const DeviceInfo& device);
MainKernel<BackwardArguments> backward_across_channels(const Sizes& s, DType dtype, const DeviceInfo& device);
// Widths up to 8, for tokens that lie side by side; `whole` if every line is whole, aligned vectors.
MainKernel<ForwardArguments> forward_along_time(const Sizes& s, DType dtype, bool whole);
MainKernel<BackwardArguments> backward_along_time(const Sizes& s, DType dtype, bool whole);
// Any width, for tokens that lie side by side, with no table of reaches.
MainKernel<ForwardArguments> forward_wide(const Sizes& s);
MainKernel<BackwardArguments> backward_wide(const Sizes& s);
// Any width and strides.
MainKernel<ForwardArguments> forward_any(const Sizes& s, const TensorSpec& x);
MainKernel<BackwardArguments> backward_any(const Sizes& s, const TensorSpec& x, const DeviceInfo& device);

}  // namespace verglas::cuda_engine::convolution
