// In float16 the scans leave S, U, D and dZ with a power-of-two scale for each value channel. The gradients sum over
// those channels, so each matrix is first brought to the largest of its scales. Usually they are all the same.
#pragma once

#include "engines/hopper/delta_rule/gradients/values.cuh"
#include "engines/hopper/delta_rule/scan/row_scale.cuh"

namespace verglas::hopper::delta_rule {

/// A true value is its matrix's scale times the one in shared memory.
struct MatrixScales {
  float state = 1, u = 1, d_state = 1, d_z = 1;
};

namespace detail {

/// The largest of the first `count` scales. Sets `differ` if another is smaller.
__device__ inline float largest_scale(const float (&scales)[kHead], int count, bool& differ) {
  uint32_t least = UINT32_MAX, most = 0;
  for (int i = lane_index(); i < count; i += 32) {
    least = min(least, __float_as_uint(scales[i]));
    most = max(most, __float_as_uint(scales[i]));
  }
  most = __reduce_max_sync(gpu::kAllLanes, most);
  differ |= __any_sync(gpu::kAllLanes, least < most) != 0;
  return __uint_as_float(most);
}

/// Multiplies the two fp16 values in `pair` by their scales over `common`.
__device__ inline void rescale_pair(uint32_t& pair, float first, float second, float common) {
  const float2 x = gpu::unpack<gpu::fp16>(pair);
  const float inverse = inverse_power_of_two(common);
  pair = gpu::pack<gpu::fp16>(x.x * (first * inverse), x.y * (second * inverse));
}

__device__ inline void rescale(ChunkState& state, const float (&scales)[kHead], float common) {
  for (int rows = warp_index(); rows < kHead / 8; rows += kGradientThreads / 32) {
    const float scale = scales[8 * rows + lane_index() / 4];
    for (auto& matrix : state.matrices[rows]) rescale_pair(matrix[lane_index()], scale, scale, common);
  }
}

__device__ inline void rescale(SmemTile (&tiles)[kHeadTiles], const float (&scales)[kHead], float common) {
  const int channel = threadIdx.x % (kHead / 2) * 2;
  for (int token = threadIdx.x / (kHead / 2); token < kChunk; token += kGradientThreads / (kHead / 2)) {
    std::byte* pair = tiles[channel / kChunk].bytes + swizzled(token, channel / 8) + channel % 8 * 2;
    rescale_pair(*reinterpret_cast<uint32_t*>(pair), scales[channel], scales[channel + 1], common);
  }
}

}  // namespace detail

/// The whole block calls this once the results have arrived. `values` is V.
template <class T>
__device__ MatrixScales unify_scales(ScanResults& results, int values) {
  if constexpr (!std::is_same_v<T, gpu::fp16>) return {};
  bool differ = false;
  const MatrixScales common{.state = detail::largest_scale(results.scales.state, values, differ),
                            .u = detail::largest_scale(results.scales.result, values, differ),
                            .d_state = detail::largest_scale(results.d_scales.state, values, differ),
                            .d_z = detail::largest_scale(results.d_scales.result, values, differ)};
  if (!differ) return common;
  detail::rescale(results.state, results.scales.state, common.state);
  detail::rescale(results.u, results.scales.result, common.u);
  detail::rescale(results.d_state, results.d_scales.state, common.d_state);
  detail::rescale(results.d_z, results.d_scales.result, common.d_z);
  fence_proxy_async();
  __syncthreads();
  return common;
}

}  // namespace verglas::hopper::delta_rule
