// A warp's 16 channels of a vector gate in the gradient kernel: from inputs to decays, and from dg back to the inputs.
// All blocks are transposed. The loops stay rolled, since that kernel is long enough to outgrow the instruction cache.
#pragma once

#include "engines/hopper/delta_rule/gradients/arguments.cuh"
#include "engines/hopper/delta_rule/vector/decays.cuh"

namespace verglas::hopper::delta_rule {

/// Each thread's own floats, by block of tokens.
struct ThreadValues {
  float4 halves[kFragments][2][kGradientThreads];

  __device__ void load(Values& x, int block) const {
    const float4 low = halves[block][0][threadIdx.x], high = halves[block][1][threadIdx.x];
    const Values all = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    assign(x, [&](int e) { return all[e]; });
  }
  __device__ void store(int block, const Values& x) {
    halves[block][0][threadIdx.x] = {x[0], x[1], x[2], x[3]};
    halves[block][1][threadIdx.x] = {x[4], x[5], x[6], x[7]};
  }
};

template <class T>
class ChannelGates {
 public:
  __device__ ChannelGates(const KeyInputs& in, const GateTiles<T>& g, const ChunkTask& task, int warp)
      : in_(in),
        g_(g),
        tokens_(task.chunk.size),
        warp_(warp),
        rate_(in.activations.rate(task.head)),
        bias_(for_rows([&](int e) { return channel(e) < in.keys ? in.activations.bias(task.head, channel(e)) : 0; })) {}

  __device__ void write_decays(ThreadValues& decays) const {
#pragma unroll 1
    for (int block = 0; block < kFragments; ++block) {
      Values x;
      g_.template read<true>(x, block, warp_);
      to_log_decays(x, in_.activations, rate_, bias_, [&](int e) { return is_real(block, e); });
      assign(x, [&](int e) { return gpu::fast_exp2(x[e]); });
      decays.store(block, x);
    }
  }

  /// Replaces the inputs by their gradients. `sums`, if not null, receives each channel's part for dt_bias and A_log.
  __device__ void write_gradients(const ThreadValues& decays, const ThreadValues& d_gates, float2* sums) const {
    LaneRows d_bias = {}, d_rate = {};
#pragma unroll 1
    for (int block = 0; block < kFragments; ++block) {
      Values decay, d_g, input;
      decays.load(decay, block);
      d_gates.load(d_g, block);
      g_.template read<true>(input, block, warp_);
      in_.activations.with_known_gate([&](const Activations& known) {
        assign(d_g, [&](int e) {
          // Every term of dg has its token's decay as a factor. Where that is zero, only rounding is left.
          const float d = is_real(block, e) && decay[e] != 0 ? d_g[e] : 0;
          const float2 gradients = known.gate_gradients(d, input[e] + bias_[e], rate_);
          d_bias.values[e / 2 % 2] += gradients.x;
          d_rate.values[e / 2 % 2] += gradients.y;
          return gradients.x;
        });
      });
      g_.write_transposed(block, warp_, d_g);
    }
    if (sums == nullptr) return;
#pragma unroll
    for (int e = 0; e < 4; e += 2) {
      const float2 sum{gpu::lane_sum<4>(d_bias[e]), gpu::lane_sum<4>(d_rate[e])};
      if (lane_index() % 4 == 0) sums[channel(e)] = sum;
    }
  }

 private:
  __device__ int channel(int e) const { return warp_ * kFragmentSize + row_of(e); }
  __device__ bool is_real(int block, int e) const { return block * kFragmentSize + column_of(e) < tokens_; }

  const KeyInputs& in_;
  GateTiles<T> g_;
  int tokens_, warp_;
  float rate_;
  LaneRows bias_;
};

}  // namespace verglas::hopper::delta_rule
