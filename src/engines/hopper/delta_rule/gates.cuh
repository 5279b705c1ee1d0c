// The scalar gates of a chunk, read and activated by one warp. A lane has tokens 2 lane and 2 lane + 1.
#pragma once

#include "device/tensor.cuh"
#include "engines/hopper/tile/chunk_map.cuh"

namespace verglas::hopper::delta_rule {

__device__ inline float sigmoid_slope(float x) {
  const float e = gpu::fast_exp2(-gpu::kLog2E * fabsf(x));
  return __fdividef(e, (1 + e) * (1 + e));
}

/// How raw gates become g and beta.
struct Activations {
  gpu::Tensor<1> A_log;
  /// By head and channel.
  gpu::Tensor<2> dt_bias;
  bool gate, bounded;
  float lower_bound;
  /// beta is this times the sigmoid of its input; 0 leaves the input as it is.
  float beta_range;

  __device__ float bias(int head, int channel = 0) const { return dt_bias ? dt_bias.at(head, channel) : 0; }
  __device__ float log_rate(int head) const { return A_log ? A_log.at(head) : 0; }
  __device__ float rate(int head) const { return __expf(log_rate(head)); }
  /// Calls `use` with a copy of these options in which the kind of gate is a compile-time constant. With one branch
  /// around many values, the compiler can interleave their instructions.
  template <class Use>
  __device__ void with_known_gate(Use use) const {
    const auto as = [&](bool is_gate, bool is_bounded) {
      Activations known = *this;
      known.gate = is_gate, known.bounded = is_bounded;
      use(known);
    };
    !gate ? as(false, false) : bounded ? as(true, true) : as(true, false);
  }

  /// log2 of the decay, from the input plus its bias, times `factor`.
  __device__ float log2_decay(float biased, float rate, float factor = 1) const {
    if (!gate) return biased * (factor * gpu::kLog2E);
    if (bounded) return factor * lower_bound * gpu::kLog2E * gpu::sigmoid(rate * biased);
    const float x = biased * gpu::kLog2E;
    return -(factor * rate) * (fmaxf(x, 0) + gpu::fast_log2(1 + gpu::fast_exp2(-fabsf(x))));
  }

  /// The gradients of the gate's input and of A_log, from that of the log decay. A zero gradient stays zero even if the
  /// input is infinite.
  __device__ float2 gate_gradients(float d_g, float biased, float rate) const {
    if (!gate) return {d_g, 0};
    const float slope = bounded ? lower_bound * sigmoid_slope(rate * biased) : -gpu::sigmoid(biased);
    const float d_input = d_g * rate * slope;
    const float d_A_log = bounded ? d_input * biased : d_g * log2_decay(biased, rate) * (1 / gpu::kLog2E);
    return {d_input, d_input == 0 ? 0 : d_A_log};
  }

  /// The derivative of `beta` at its input.
  __device__ float beta_slope(float input) const { return beta_range != 0 ? beta_range * sigmoid_slope(input) : 1; }
  __device__ float beta(float input) const { return beta_range != 0 ? beta_range * gpu::sigmoid(input) : input; }
};

/// Each token's log2 decay is clamped from below to this, where the decay is already zero in float32. A steeper gate
/// would erase the precision of the prefix sums after it, and -inf would give NaN.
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

// Sums along the 64 tokens.
__device__ inline float2 exclusive_prefix_sum(float2 x) {
  const float before = gpu::sum_of_other_lanes<32>(x.x + x.y);
  return {before, before + x.x};
}
__device__ inline float2 prefix_sum(float2 x) {
  const float2 before = exclusive_prefix_sum(x);
  return {before.y, before.y + x.y};
}
__device__ inline float2 suffix_sum(float2 x) {
  const float after = gpu::sum_of_other_lanes<32, true>(x.x + x.y);
  return {after + x.y + x.x, after + x.y};
}

/// G, in base 2.
__device__ inline float2 summed_log_decays(float2 g, int tokens, const Activations& activations, int head) {
  const float rate = activations.rate(head), bias = activations.bias(head);
  const auto activated = [&](float input) { return floored(activations.log2_decay(input + bias, rate)); };
  return prefix_sum(real_only({activated(g.x), activated(g.y)}, tokens));
}

}  // namespace verglas::hopper::delta_rule
