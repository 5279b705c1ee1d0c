// Scales X' by a factor for each token, on its way to the MMA that updates a state.
#pragma once

#include <cuda/std/array>

#include "device/unroll.cuh"
#include "engines/hopper/tile/fragments.cuh"

namespace verglas::hopper::mamba2::scan {

/// A value for each of the lane's tokens.
using Columns = cuda::std::array<LaneColumns, kFragments>;

__device__ inline Columns columns_of(const PerToken& x) {
  return {x.columns(0), x.columns(1), x.columns(2), x.columns(3)};
}

/// The factors of a pair of tokens, as `scale_values` takes them. In bfloat16 they become the sum of two pairs of
/// bfloat16, so that scaling a pair takes two instructions and not five. float16 lacks the range for the smaller term.
template <class T>
__device__ float2 as_scaling(float2 factors) {
  if constexpr (std::is_same_v<T, gpu::bf16>) {
    const uint32_t high = gpu::pack<T>(factors.x, factors.y);
    const float2 rounded = gpu::unpack<T>(high);
    return {__uint_as_float(high), __uint_as_float(gpu::pack<T>(factors.x - rounded.x, factors.y - rounded.y))};
  } else {
    return factors;
  }
}

template <class T>
__device__ uint32_t scale_pair(uint32_t x, float2 scaling) {
  if constexpr (std::is_same_v<T, gpu::bf16>) {
    const auto pair = [](auto bits) { return reinterpret_cast<const __nv_bfloat162&>(bits); };
    const __nv_bfloat162 product = __hfma2(pair(x), pair(scaling.x), __hmul2(pair(x), pair(scaling.y)));
    return reinterpret_cast<const uint32_t&>(product);
  } else {
    const float2 values = gpu::unpack<T>(x);
    return gpu::pack<T>(values.x * scaling.x, values.y * scaling.y);
  }
}

template <class T>
__device__ void scale_values(FragmentRow& scaled, const FragmentRow& x, const Columns& scaling) {
  gpu::unrolled<4 * kFragments>([&](int n) {
    const int j = n / 4, i = n % 4;
    scaled[j][i] = scale_pair<T>(x[j][i], {scaling[j][2 * i], scaling[j][2 * i + 1]});
  });
}

}  // namespace verglas::hopper::mamba2::scan
