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

/// Where the gate is applied, if there is one.
enum class Gate : uint8_t { none, after, before };

template <class O, class Inputs>
Gate gate_of(const O& op, const Inputs& in) {
  return !in.gate ? Gate::none : op.norm_before_gate ? Gate::after : Gate::before;
}

/// Calls `use` with `gate` as a compile-time constant.
template <class Use>
auto with_gate(Gate gate, const Use& use) {
  if (gate == Gate::none) return use(std::integral_constant<Gate, Gate::none>{});
  if (gate == Gate::after) return use(std::integral_constant<Gate, Gate::after>{});
  return use(std::integral_constant<Gate, Gate::before>{});
}

/// One element's share of the backward pass, before the row's sums are known. With u what is normalised, and r = 1 /
/// rms:
///   du = r (dunit - u r^2 mean(dunit u))      dweight += r u dweighted
/// A gate after the norm has the gradient r u dgated. One before it has du dgated, and then dx = du opening.
struct Terms {
  float u, dweighted, dunit, dgated, opening;
};

struct Gradients {
  float dx, dgate;
};

struct Formula {
  gpu::Tensor<1> weight;
  float eps, weight_offset, inverse_width;
  bool silu;
  /// Row r has the weights from (r mod groups) times its width.
  int64_t groups;

  template <class O, class Inputs>
  Formula(const O& op, const Inputs& in)
      : weight(in.weight),
        eps(static_cast<float>(op.eps)),
        weight_offset(op.zero_centered || !in.weight ? 1 : 0),
        inverse_width(1 / static_cast<float>(in.x.shape[-1])),
        silu(op.gate_activation == GateActivation::silu),
        groups(rms::weight_groups(in)) {}

  __device__ float weight_at(int64_t i) const { return (weight ? weight.at(i) : 0) + weight_offset; }
  /// r.
  __device__ float scale(float sum_of_squares) const { return rsqrtf(fmaf(sum_of_squares, inverse_width, eps)); }

  __device__ Opening open(float z) const {
    const float s = gpu::sigmoid(z);
    return silu ? Opening{z * s, gpu::silu_slope(z)} : Opening{s, s * (1 - s)};
  }

  __device__ Terms terms(Gate gate, float x, float dy, float w, float z) const {
    const auto [value, slope] = gate == Gate::none ? Opening{} : open(z);
    if (gate == Gate::before) return {x * value, dy, dy * w, x * slope, value};
    return {x, dy * value, dy * value * w, dy * w * slope, 1};
  }
  /// `along` is the row's sum of dunit u.
  __device__ Gradients gradients(Gate gate, const Terms& terms, float r, float along) const {
    const float du = r * fmaf(-terms.u * r, along * inverse_width * r, terms.dunit);
    return gate == Gate::before ? Gradients{du * terms.opening, du * terms.dgated}
                                : Gradients{du, terms.u * r * terms.dgated};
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

/// The operands of a problem or a call, with each group of channels as a row.
template <class O>
auto operands_of(const O& op, const auto& source) {
  return std::pair{rms::in_groups(op, source.template inputs<O>()), rms::in_groups(op, source.template outputs<O>())};
}

// These take rows of whole vectors, up to 16 KiB, and refuse others.
Decision configure_vectorised_forward(const Problem& problem);
Decision configure_vectorised_backward(const Problem& problem);
// These take rows of whole vectors of any length.
Decision configure_wide_forward(const Problem& problem);
Decision configure_wide_backward(const Problem& problem);

}  // namespace verglas::cuda_engine::norms
