// The end of a layer's down pass. A block counts each of its rows as arrived, and whichever block brings a token's last
// row sums them, in the order of the choices. So no block waits for another, and no result depends on their timing.
#pragma once

#include <cuda/atomic>

#include "device/moe/row_sum.cuh"
#include "engines/hopper/matmul/mixed_input/output.cuh"

namespace verglas::hopper::mixed_input {

/// In the up pass. The whole block calls this.
__device__ __forceinline__ void clear_arrivals(const Layer& layer) {
#pragma unroll 1
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < layer.arrival_count; i += gridDim.x * blockDim.x)
    layer.arrivals[i] = 0;
}

/// The part of a token's row of y that one column tile covers.
struct Segment {
  int token, column_tile;
};

/// Counts row `n % 8` of the block's work tile `n / 8`, if there is one. Returns whether it completes its segment.
__device__ __forceinline__ bool arrives_last(const Params& a, const Routing& routing, int row_tiles, uint32_t n,
                                             Segment& segment) {
  const Layer& layer = a.layer;
  const WorkTiles at = WorkTiles::at(a.partition, blockIdx.x + n / kMostLayerTokens * gridDim.x);
  const int r = n % kMostLayerTokens;
  if (at.row >= row_tiles || r >= routing.tile(at.row).rows) return false;
  segment = {static_cast<int>(layer.token_of(routing.choice(routing.tile(at.row).begin + r))), at.column};
  const int expected = routing.experts_of(segment.token, layer.top_k);
  cuda::atomic_ref<int, cuda::thread_scope_device> arrivals(
      layer.arrivals[segment.token * a.partition.column_tiles + at.column]);
  return arrivals.fetch_add(1, cuda::memory_order_acq_rel) + 1 == expected;
}

/// Sixteen lanes call this.
template <class T>
__device__ __forceinline__ void sum_segment(const Params& a, const Routing& routing, Segment segment) {
  const int own = threadIdx.x % 16 * 8, width = a.partition.tile_width, first = segment.token * a.layer.top_k;
  const auto row_of = [&](int j) { return routing.has_expert(first + j) ? first + j : Routing::kNone; };
  const Span at{0, segment.token, segment.column_tile * width + own, a.y.columns};
  if (own < width) moe::sum_rows<T, 1>(a.y, a.layer.y, at, a.layer.top_k, row_of);
}

/// The whole block calls this, once its rows are stored. The list of complete segments takes the place of the stages.
template <class T>
__device__ __forceinline__ void sum_complete_tokens(const Params& a, Shared& shared, int row_tiles) {
  const Routing& routing = shared.layer.routing;
  auto* complete = reinterpret_cast<Segment*>(&shared + 1);
  const uint32_t all = row_tiles * a.partition.column_tiles;
#pragma unroll 1
  for (uint32_t first = 0; blockIdx.x + first / kMostLayerTokens * gridDim.x < all; first += blockDim.x) {
    __syncthreads();
    Segment segment{};
    const bool is_last = arrives_last(a, routing, row_tiles, first + threadIdx.x, segment);
    if (is_last) complete[atomicAdd(&shared.layer.complete_count, 1)] = segment;
    const int count = __syncthreads_count(is_last);
    if (threadIdx.x == 0) shared.layer.complete_count = 0;
#pragma unroll 1
    for (int i = threadIdx.x / 16; i < count; i += blockDim.x / 16) sum_segment<T>(a, routing, complete[i]);
  }
}

/// A token with no valid expert is in no work tile, so its row of y is zeroed here. The whole block calls this.
__device__ __forceinline__ void clear_tokens_without_experts(const Layer& layer, const Routing& routing) {
#pragma unroll 1
  for (int token = blockIdx.x; token < layer.tokens; token += gridDim.x) {
    if (routing.experts_of(token, layer.top_k) == 0) clear_row(layer.y, token);
  }
}

}  // namespace verglas::hopper::mixed_input
