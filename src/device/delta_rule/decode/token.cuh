// A token's operands. Thread i of a block has key channel i, and value i of the block's.
#pragma once

#include "device/delta_rule/decode/place.cuh"

namespace verglas::gpu::delta_rule::decode {

/// What a block knows of a token. q and k are not yet normalised, and are zero past the last key.
struct Vectors {
  /// `query` is decay * q, and `eraser` decay * b * k: both apply to the state before its decay.
  alignas(16) float query[kMostKeys], eraser[kMostKeys], key[kMostKeys], decay[kMostKeys];
  /// For each of the block's values: what multiplies `key` in the update.
  alignas(16) float update[DeltaRule::kMaxHeadSize];
  /// q . q, k . k and q . k, each in one part from each warp of keys.
  alignas(16) float products[4][kMostKeys / 32];
};

/// A reduce-scatter: lane l gets the warp's sum of x[l Count / 32]. Each pass halves what a lane holds.
template <int Count, int Distance = 16>
__device__ float scattered_sum(const float (&x)[Count]) {
  if constexpr (Count == 1) {
    return lane_sum<2 * Distance>(x[0]);
  } else {
    const bool upper = (threadIdx.x & Distance) != 0;
    float kept[Count / 2];
#pragma unroll
    for (int i = 0; i < Count / 2; ++i) {
      const float low = x[i], high = x[i + Count / 2];
      kept[i] = (upper ? high : low) + __shfl_xor_sync(kAllLanes, upper ? low : high, Distance);
    }
    return scattered_sum<Count / 2, Distance / 2>(kept);
  }
}

/// What a value's thread keeps of a token.
struct Column {
  /// w * v.
  float z;
  /// The norm's weight times its gate.
  float factor;
};

/// This thread's elements, which are zero where it has none.
struct Qkv {
  float q, k, v;
};

/// The loads of a token's operands other than q, k and v: the gates, their parameters, and the norm's weight and gate.
class Gates {
 public:
  __device__ void aim(const Arguments& a, const Place& at, int batch, int token) {
    if (const int c = at.key(a); at.warp_has_keys()) {
      g_.address = a.g.at(batch, token, at.head, c), b_.address = a.b.at(batch, token, at.head, c);
      bias_.address = a.dt_bias.at(0, 0, at.head, c), log_rate_.address = a.A_log.at(0, 0, at.head, 0);
    }
    if (const int c = at.column(); at.warp_has_values()) {
      w_.address = a.w.at(batch, token, at.head, c);
      gate_.address = a.norm.gate.at(batch, token, at.head, c), weight_.address = a.norm.weight.at(0, 0, 0, c);
    }
  }

  __device__ void prefetch(const Arguments& a, const Place& at) const {
    if (at.warp_has_keys()) g_.prefetch(a.g), b_.prefetch(a.b), bias_.prefetch(a.dt_bias), log_rate_.prefetch(a.A_log);
    if (at.warp_has_values()) w_.prefetch(a.w), gate_.prefetch(a.norm.gate), weight_.prefetch(a.norm.weight);
  }

  __device__ void fetch(const Arguments& a, const Place& at) {
    if (at.warp_has_keys()) g_.fetch(a.g), b_.fetch(a.b), bias_.fetch(a.dt_bias), log_rate_.fetch(a.A_log);
    if (at.warp_has_values()) w_.fetch(a.w), gate_.fetch(a.norm.gate), weight_.fetch(a.norm.weight);
  }

  /// Activates the gates, and writes all of `vectors` except `update`. The warps that have keys call this.
  __device__ void share_keys(const Arguments& a, const Place& at, float q, float k, Vectors& vectors) const {
    const unsigned c = at.thread;
    const float rate = fast_exp2(kLog2E * a.A_log.value(log_rate_.bits));
    const float decay = fast_exp2(kLog2E * a.log_decay(a.g.value(g_.bits) + a.dt_bias.value(bias_.bits), rate));
    vectors.query[c] = decay * q, vectors.eraser[c] = decay * a.strength(kB, a.b.value(b_.bits)) * k;
    vectors.key[c] = k, vectors.decay[c] = decay;
    const float sum = scattered_sum({q * q, k * k, q * k, 0});
    if (c % 8 == 0) vectors.products[c % 32 / 8][c / 32] = sum;
  }

  __device__ Column column(const Arguments& a, float v) const {
    const float z = v * a.strength(kW, a.w.value(w_.bits));
    if (!a.norm.y) return {z, 0};
    const float gate = a.norm.gate.value(gate_.bits), opening = sigmoid(gate) * (a.norm.silu ? gate : 1);
    return {z, (a.norm.weight.value(weight_.bits) + a.norm.weight_offset) * (a.norm.gate ? opening : 1)};
  }

 private:
  Element g_, b_, bias_, log_rate_, w_, gate_, weight_;
};

}  // namespace verglas::gpu::delta_rule::decode
