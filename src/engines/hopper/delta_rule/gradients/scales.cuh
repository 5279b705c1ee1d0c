// In float16 the scans leave S, U, D and dZ with a power-of-two scale for each value channel. The gradients sum over
// those channels, so each matrix is first brought to the largest of its scales. Usually they are all the same.
#pragma once

#include "engines/hopper/delta_rule/gradients/results.cuh"
#include "engines/hopper/delta_rule/scan/row_scale.cuh"

namespace verglas::hopper::delta_rule {

/// A true value is its matrix's scale times the one in shared memory.
struct MatrixScales {
  float state, u, d_state, d_z;
  /// Whether some channel has a smaller scale than its matrix.
  bool differ;

  /// In bfloat16 the compiler then knows them to be 1.
  template <class T>
  __device__ MatrixScales in() const {
    return std::is_same_v<T, gpu::fp16> ? *this : MatrixScales{1, 1, 1, 1, false};
  }
};

namespace detail {

/// The largest scales of a scan's state and of its result. Sets `differ` if another is smaller.
__device__ inline float2 largest_scales(const SavedChunks& saved, const GradientTask& task, int values, bool& differ) {
  // The first half of the warp has the state's, four to a lane.
  const bool has_state = lane_index() < 16;
  uint32_t least = 255, most = 0;
  for (int tile = 0; tile * kChunk + lane_index() % 16 * 4 < values; ++tile) {
    const uint32_t four =
        reinterpret_cast<const uint32_t*>(&saved.scales_of(task.chunk_index, task.head, tile))[lane_index()];
#pragma unroll
    for (int i = 0; i < 4; ++i) least = min(least, four >> 8 * i & 255), most = max(most, four >> 8 * i & 255);
  }
  const uint32_t of_state = __reduce_max_sync(gpu::kAllLanes, has_state ? most : 0);
  const uint32_t of_result = __reduce_max_sync(gpu::kAllLanes, has_state ? 0 : most);
  differ |= __any_sync(gpu::kAllLanes, least < (has_state ? of_state : of_result)) != 0;
  return {ChunkScales::decode(of_state), ChunkScales::decode(of_result)};
}

/// Multiplies the two fp16 values in `pair` by their scales over `common`.
__device__ inline void rescale_pair(uint32_t& pair, uint32_t first, uint32_t second, float common) {
  const float2 x = gpu::unpack<gpu::fp16>(pair);
  const float inverse = gpu::inverse_power_of_two(common);
  pair =
      gpu::pack<gpu::fp16>(x.x * (ChunkScales::decode(first) * inverse), x.y * (ChunkScales::decode(second) * inverse));
}

template <int Count>
__device__ void rescale(ColumnGroup (&matrix)[Count], const uint8_t (&exponents)[kChunk], float common) {
  const uint32_t exponent = exponents[threadIdx.x / 4];
#pragma unroll 4
  for (ColumnGroup& group : matrix)
    rescale_pair(group.matrices[threadIdx.x / 32][lane_index()], exponent, exponent, common);
}

__device__ inline void rescale(SmemTile& tile, const uint8_t (&exponents)[kChunk], float common) {
  const int channel = 2 * lane_index();
  const uint32_t first = exponents[channel], second = exponents[channel + 1];
#pragma unroll 4
  for (int token = threadIdx.x / 32; token < kChunk; token += kGradientWarps)
    rescale_pair(*reinterpret_cast<uint32_t*>(tile.bytes + swizzled(token, channel / 8) + channel % 8 * 2), first,
                 second, common);
}

}  // namespace detail

/// One warp calls this.
template <class T>
__device__ MatrixScales common_scales(const GradientArguments& args, const GradientTask& task) {
  if constexpr (!std::is_same_v<T, gpu::fp16>) return {};
  bool differ = false;
  const float2 forward = detail::largest_scales(args.forward, task, args.values, differ);
  const float2 reverse = detail::largest_scales(args.reverse, task, args.values, differ);
  return {.state = forward.x, .u = forward.y, .d_state = reverse.x, .d_z = reverse.y, .differ = differ};
}

/// All computing warps call this on a stage whose scales differ. A barrier must follow.
template <int Keys>
__device__ void unify_scales(Results<Keys>& results, const GradientArguments& args, const GradientTask& task, int tile,
                             const MatrixScales& common) {
  const ChunkScales& forward = args.forward.scales_of(task.chunk_index, task.head, tile);
  const ChunkScales& reverse = args.reverse.scales_of(task.chunk_index, task.head, tile);
  detail::rescale(results.state, forward.state, common.state);
  detail::rescale(results.u, forward.result, common.u);
  detail::rescale(results.d_state, reverse.state, common.d_state);
  detail::rescale(results.d_z, reverse.result, common.d_z);
  fence_proxy_async();
}

}  // namespace verglas::hopper::delta_rule
