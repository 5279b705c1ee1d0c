// A warp's 16 channels of a vector gate in the gradient kernel: from inputs to decays, and from dg back to the inputs.
// All blocks are transposed.
#pragma once

#include "engines/hopper/delta_rule/gradients/results.cuh"
#include "engines/hopper/delta_rule/vector/gate_tiles.cuh"

namespace verglas::hopper::delta_rule {

template <class T>
class ChannelGates {
 public:
  __device__ ChannelGates(const KeyInputs& in, const GateTiles<T>& g, const GradientTask& task, int warp)
      : in_(in),
        g_(g),
        tokens_(uniform(task.chunk.size)),
        warp_(warp),
        rate_(in.activations.rate(task.head)),
        bias_(for_rows([&](int e) { return in.activations.bias(task.head, min(channel(e), in.keys - 1)); })) {}

  /// It may be negative, or above 16.
  __device__ int real_tokens(int block) const { return tokens_ - block * kFragmentSize; }

  __device__ void load_log_decays(Values& x, int block) const {
    g_.template read<true>(x, block, warp_);
    to_log_decays(x, in_.activations, rate_, bias_, real_tokens(block));
  }

  /// Replaces a block of the inputs by their gradients.
  __device__ void write_gradients(int block, Values& d_g) {
    if (real_tokens(block) < kFragmentSize)
      assign(d_g, [&](int e) { return column_of(e) < real_tokens(block) ? d_g[e] : 0; });
    if (in_.activations.gate) {
      Values input;
      g_.template read<true>(input, block, warp_);
      in_.activations.with_known_gate([&](const Activations& known) {
        assign(d_g, [&](int e) {
          const float2 gradients = known.gate_gradients(d_g[e], input[e] + bias_[e], rate_);
          d_bias_.values[e / 2 % 2] += gradients.x;
          d_rate_.values[e / 2 % 2] += gradients.y;
          return gradients.x;
        });
      });
    }
    g_.write_transposed(block, warp_, d_g);
  }

  /// Stores each channel's part of the gradients of dt_bias and A_log.
  __device__ void store_sums(float2* sums) const {
#pragma unroll
    for (int e = 0; e < 4; e += 2) {
      const float2 sum{gpu::lane_sum<4>(d_bias_[e]), gpu::lane_sum<4>(d_rate_[e])};
      if (lane_index() % 4 == 0) sums[channel(e)] = sum;
    }
  }

 private:
  __device__ int channel(int e) const { return warp_ * kFragmentSize + row_of(e); }

  const KeyInputs& in_;
  GateTiles<T> g_;
  int tokens_, warp_;
  float rate_;
  LaneRows bias_, d_bias_{}, d_rate_{};
};

}  // namespace verglas::hopper::delta_rule
