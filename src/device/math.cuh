// Elementary functions, conversions of pairs, and sums across lanes.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace verglas::gpu {

using bf16 = __nv_bfloat16;
using fp16 = __half;

constexpr unsigned kAllLanes = 0xFFFFFFFF;
constexpr float kLog2E = 1.4426950408889634F;

/// 2^x to 2 ulp in one instruction. Denormal results are zero.
__device__ inline float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

__device__ inline float fast_log2(float x) {
  float y;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

__device__ inline float fast_rsqrt(float x) {
  float y;
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

__device__ inline float sigmoid(float x) { return __fdividef(1.0F, 1.0F + fast_exp2(-kLog2E * x)); }

__device__ inline float silu(float x) { return x * sigmoid(x); }

__device__ inline float silu_slope(float x) {
  const float s = sigmoid(x);
  return fmaf(x * s, 1.0F - s, s);
}

/// log(1 + e^x). A NaN stays one.
__device__ inline float softplus(float x) { return fmaxf(x, 0.0F) + log1pf(fast_exp2(-kLog2E * fabsf(x))); }

/// Two floats rounded to T (bf16 or fp16), the first in the low half.
template <class T>
__device__ uint32_t pack(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  }
  return pair;
}

template <class T>
__device__ float2 unpack(uint32_t pair) {
  if constexpr (std::is_same_v<T, bf16>) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
  } else {
    return __half22float2(reinterpret_cast<const __half2&>(pair));
  }
}

/// The largest power of two that does not exceed x.
__device__ inline float power_of_two_below(float x) { return __uint_as_float(__float_as_uint(x) & 0x7F800000); }
/// Exactly 1 / x, for a power of two.
__device__ inline float inverse_power_of_two(float x) { return __uint_as_float((254 << 23) - __float_as_uint(x)); }

/// The sum over each aligned group of `Lanes` lanes, in all of them.
template <int Lanes = 32>
__device__ float lane_sum(float x) {
#pragma unroll
  for (int distance = Lanes / 2; distance > 0; distance /= 2) x += __shfl_xor_sync(kAllLanes, x, distance);
  return x;
}

/// Likewise, the maximum.
template <int Lanes>
__device__ float lane_max(float x) {
#pragma unroll
  for (int distance = 1; distance < Lanes; distance *= 2) x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, distance));
  return x;
}

/// The sum of x over the earlier lanes, or the later ones, within each aligned group of `Lanes`.
template <int Lanes, bool Later = false>
__device__ float sum_of_other_lanes(float x) {
  const int lane = static_cast<int>(threadIdx.x % Lanes), position = Later ? Lanes - 1 - lane : lane;
  const auto from = [&](int distance) {
    const float other =
        Later ? __shfl_down_sync(kAllLanes, x, distance, Lanes) : __shfl_up_sync(kAllLanes, x, distance, Lanes);
    return position >= distance ? other : 0;
  };
#pragma unroll
  for (int distance = 1; distance < Lanes; distance *= 2) x += from(distance);
  return from(1);
}

}  // namespace verglas::gpu
