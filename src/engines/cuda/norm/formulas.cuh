// The arithmetic of RMS norm, which its kernels share.
#pragma once

#include "device/launch.cuh"
#include "device/tensor.cuh"
#include "device/vector.cuh"
#include "ops/norm/rows.h"

namespace verglas::cuda_engine::norms {

/// The factor that a gate applies, and its derivative.
struct Opening {
  float value = 1, slope = 0;
};

/// One element's share of the backward pass, before the row's sums are known. With r = 1 / rms:
///   dx = r (dunit - x r^2 mean(dunit x))      dweight += r x dweighted      dgate = r x dgated
struct Terms {
  float dweighted, dunit, dgated;
};

struct Formula {
  gpu::Tensor<1> weight;
  float eps, weight_offset, inverse_width;
  bool silu;

  template <class O, class Inputs>
  Formula(const O& op, const Inputs& in)
      : weight(in.weight),
        eps(static_cast<float>(op.eps)),
        weight_offset(op.zero_centered || !in.weight ? 1 : 0),
        inverse_width(1 / static_cast<float>(in.x.shape[-1])),
        silu(op.gate_activation == GateActivation::silu) {}

  __device__ float weight_at(int64_t i) const { return (weight ? weight.at(i) : 0) + weight_offset; }
  /// r.
  __device__ float scale(float sum_of_squares) const { return rsqrtf(fmaf(sum_of_squares, inverse_width, eps)); }

  __device__ Opening open(float z) const {
    const float s = gpu::sigmoid(z);
    return silu ? Opening{z * s, gpu::silu_slope(z)} : Opening{s, s * (1 - s)};
  }

  __device__ static Terms terms(float dy, float w, const Opening& gate) {
    return {dy * gate.value, dy * gate.value * w, dy * w * gate.slope};
  }
  /// `along` is the row's sum of dunit x.
  __device__ float dx(float x, float dunit, float r, float along) const {
    return r * fmaf(-x * r, along * inverse_width * r, dunit);
  }
};

/// The threads that share a row: a power of two up to a warp, or whole warps. A block consists of whole groups, and all
/// its threads must call `sum` together.
class Group {
 public:
  __device__ explicit Group(int size) : size_(size), first_warp_(threadIdx.x / size * size / 32) {}

  template <int Count>
  __device__ void sum(float (&values)[Count]) {
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2) {
      if (distance >= size_) continue;
      for (float& value : values) value += __shfl_xor_sync(gpu::kAllLanes, value, distance);
    }
    if (size_ <= 32) return;
    // Two buffers in turn, so that one barrier for each row is enough.
    __shared__ float of_warps[2][Count][32];
    const int lane = threadIdx.x % 32;
    for (int i = 0; i < Count && lane == 0; ++i) of_warps[turn_][i][threadIdx.x / 32] = values[i];
    __syncthreads();
    for (int i = 0; i < Count; ++i) {
      values[i] = gpu::lane_sum(lane < size_ / 32 ? of_warps[turn_][i][first_warp_ + lane] : 0);
    }
    turn_ ^= 1;
  }

 private:
  int size_, first_warp_, turn_ = 0;
};

// These take rows of whole vectors, up to 16 KiB, and refuse others.
Decision configure_vectorised_forward(const Problem& problem);
Decision configure_vectorised_backward(const Problem& problem);
// These take rows of whole vectors of any length.
Decision configure_wide_forward(const Problem& problem);
Decision configure_wide_backward(const Problem& problem);

}  // namespace verglas::cuda_engine::norms
