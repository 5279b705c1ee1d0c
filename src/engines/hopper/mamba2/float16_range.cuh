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

/// The larger magnitude. An infinity does not count, or one token's overflow would flush the others to zero.
__device__ inline float finite_magnitude(float2 x) {
  // It becomes a NaN, which `fmaxf` drops.
  return fmaxf(fmaxf(fabsf(fmaf(x.x, 0, x.x)), fabsf(fmaf(x.y, 0, x.y))), 0);
}

/// Of magnitudes.
__device__ inline float largest_in_warp(float x) {
  return __int_as_float(__reduce_max_sync(gpu::kAllLanes, __float_as_int(x)));
}
__device__ inline float largest_in_warpgroup(float x, float (&of_warps)[4], int barrier) {
  x = largest_in_warp(x);
  named_barrier_sync(barrier, kWarpgroupThreads);
  if (lane_index() == 0) of_warps[threadIdx.x / 32 % 4] = x;
  named_barrier_sync(barrier, kWarpgroupThreads);
  return fmaxf(fmaxf(of_warps[0], of_warps[1]), fmaxf(of_warps[2], of_warps[3]));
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
