// Powers of two that keep an MMA's computed operand within the range of float16. The accumulator takes the same factor
// before the MMA and its inverse after, so nothing is rounded twice. bfloat16 has float32's range, and needs none.
#pragma once

#include "device/unroll.cuh"
#include "engines/hopper/tile/fragments.cuh"

namespace verglas::hopper::mamba2 {

template <class T>
constexpr bool kNeedsScales = std::is_same_v<T, gpu::fp16>;

/// The power of two that brings `largest` to just under 2^`Bits`. It is at most 2^48, which leaves an accumulator room.
template <int Bits>
__device__ float scale_for(float largest) {
  constexpr int kBias = 127, kMantissaBits = 23, kMostBits = 48;
  const int bits = (__float_as_int(largest) >> kMantissaBits) - kBias + 1;
  return __int_as_float((min(max(Bits - bits, 1 - kBias), kMostBits) + kBias) << kMantissaBits);
}

/// The largest magnitude in each of the lane's rows of an accumulator, whose elements are `value(i)`.
template <int Count, class Value>
__device__ LaneRows largest_in_rows(const Value& value) {
  float largest[2] = {};
  gpu::unrolled<Count>([&](int i) { largest[i / 2 % 2] = fmaxf(largest[i / 2 % 2], fabsf(value(i))); });
  return {gpu::lane_max<4>(largest[0]), gpu::lane_max<4>(largest[1])};
}

/// A scale for each of the lane's rows of an accumulator that is about to be rounded to T.
template <class T, int Count, class Value>
__device__ LaneRows row_scales(const Value& value) {
  if constexpr (kNeedsScales<T>) {
    const LaneRows largest = largest_in_rows<Count>(value);
    return for_rows([&](int e) { return scale_for<15>(largest[e]); });
  } else {
    return {1, 1};
  }
}

__device__ inline LaneRows inverse_of_scales(LaneRows scales) {
  return for_rows([&](int e) { return gpu::inverse_power_of_two(scales[e]); });
}

}  // namespace verglas::hopper::mamba2
