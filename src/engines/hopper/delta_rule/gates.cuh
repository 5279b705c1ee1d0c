// The scalar gates of a chunk, read and activated by one warp. A lane has tokens 2 lane and 2 lane + 1.
#pragma once

#include "device/tensor.cuh"
#include "engines/hopper/delta_rule/chunk_map.cuh"

namespace verglas::hopper::delta_rule {

/// How raw gates become g and beta.
struct Activations {
  gpu::Tensor<1> A_log;
  gpu::Tensor<2> dt_bias;
  bool gate, bounded;
  float lower_bound;
  /// beta is this times the sigmoid of its input; 0 leaves the input as it is.
  float beta_range;

  __device__ float rate(int head) const { return A_log ? __expf(A_log.at(head)) : 1; }
  __device__ float log_decay(float biased, float rate) const {
    return bounded ? lower_bound * gpu::sigmoid(rate * biased) : -rate * gpu::softplus(biased);
  }
  __device__ float beta(float input) const { return beta_range != 0 ? beta_range * gpu::sigmoid(input) : input; }
};

/// Each token's decay is at least 2 to this power, where it is already zero in float32. A steeper gate would erase the
/// precision of the sums after it, and -inf would give NaN.
constexpr float kGateFloor = -128;

__device__ inline float floored(float log2_decay) { return log2_decay < kGateFloor ? kGateFloor : log2_decay; }

/// Two scalars in flight from global memory. Nothing waits for them until they are read.
class PendingPair {
 public:
  __device__ void fetch(const gpu::Tensor<3>& x, Chunk chunk, int head) {
    const int64_t offset = x.offset(chunk.batch, chunk.begin + 2 * lane_index(), head);
    const auto as = [&](const auto* data) {
      if (2 * lane_index() < chunk.size) bits_[0] = __ldg(data + offset);
      if (2 * lane_index() + 1 < chunk.size) bits_[1] = __ldg(data + offset + x.strides[1]);
    };
    x.dtype == DType::float32 ? as(x.as<uint32_t>()) : as(x.as<uint16_t>());
  }

  template <class T>
  __device__ float2 read(const gpu::Tensor<3>& x) const {
    if (x.dtype == DType::float32) return {__uint_as_float(bits_[0]), __uint_as_float(bits_[1])};
    return {gpu::unpack<T>(bits_[0]).x, gpu::unpack<T>(bits_[1]).x};
  }

 private:
  uint32_t bits_[2] = {};
};

/// A token past the end of the chunk's `tokens` neither decays nor writes.
__device__ inline float2 real_only(float2 x, int tokens) {
  return {2 * lane_index() < tokens ? x.x : 0, 2 * lane_index() + 1 < tokens ? x.y : 0};
}

__device__ inline float2 betas(float2 input, int tokens, const Activations& activations) {
  return real_only({activations.beta(input.x), activations.beta(input.y)}, tokens);
}

__device__ inline float signed_root(float x) { return copysignf(gpu::fast_sqrt(fabsf(x)), x); }

/// Inclusive prefix sums over the 64 tokens.
__device__ inline float2 prefix_sum(float2 x) {
  float through_lane = x.x + x.y;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const float before = __shfl_up_sync(gpu::kAllLanes, through_lane, distance);
    if (lane_index() >= distance) through_lane += before;
  }
  const float before = __shfl_up_sync(gpu::kAllLanes, through_lane, 1);
  return {x.x + (lane_index() > 0 ? before : 0), through_lane};
}

/// G, in base 2.
__device__ inline float2 summed_log_decays(float2 g, int tokens, const Activations& activations, int head) {
  if (activations.gate) {
    const float rate = activations.rate(head);
    const float bias = activations.dt_bias ? activations.dt_bias.at(head) : 0;
    g = {activations.log_decay(g.x + bias, rate), activations.log_decay(g.y + bias, rate)};
  }
  return prefix_sum(real_only({floored(g.x * gpu::kLog2E), floored(g.y * gpu::kLog2E)}, tokens));
}

}  // namespace verglas::hopper::delta_rule
