// The end of the down pass. A block counts each of its rows as arrived, and whichever block brings a token's last row
// sums them, in the order of the choices. So no block waits for another, and no result depends on their timing.
#pragma once

#include <cuda/atomic>

#include "device/moe/row_sum.cuh"
#include "engines/hopper/moe/shared.cuh"

namespace verglas::hopper::few_tokens {

/// In the up pass. The whole block calls this.
__device__ __forceinline__ void clear_arrivals(const Layer& layer) {
#pragma unroll 1
  for (int i = blockIdx.x * kThreads + threadIdx.x; i < layer.tokens * layer.segments; i += gridDim.x * kThreads)
    layer.arrivals[i] = 0;
}

/// Counts the rows of a tile as arrived in one segment. Returns a bit for each that completes its token there.
__device__ __forceinline__ uint32_t arrive(const Layer& layer, const Routing& routing, const Routing::Tile& tile,
                                           int segment) {
  int before[kMostTokens];
  const auto token_of = [&](int r) { return layer.token_of(routing.choice(tile.begin + r)); };
  repeat<kMostTokens, true>([&](int r) {
    cuda::atomic_ref<int, cuda::thread_scope_device> count(layer.arrivals[token_of(r) * layer.segments + segment]);
    before[r] = count.fetch_add(1, cuda::memory_order_relaxed);
    return r + 1 < tile.rows;
  });
  uint32_t complete = 0;
  repeat<kMostTokens, true>([&](int r) {
    complete |= uint32_t{before[r] + 1 == routing.experts_of(token_of(r), layer.top_k)} << r;
    return r + 1 < tile.rows;
  });
  return complete;
}

/// The whole block calls this, after a barrier that follows its stores. A thread takes one segment of a work tile.
template <class T>
__device__ __forceinline__ void sum_complete_tokens(const Params& a, const Routing& routing, const Share& share) {
  constexpr int kSegments = kWarpRows / kSegmentColumns;
  const Layer& layer = a.layer;
  if (threadIdx.x >= kSegments * share.count) return;
  asm volatile("fence.release.gpu;" ::: "memory");
#pragma unroll 1
  for (uint32_t n = threadIdx.x; n < kSegments * share.count; n += kThreads) {
    const WorkTile at = WorkTile::number(a.partition, share.first + n / kSegments);
    const Routing::Tile tile = routing.tile(at.row_tile());
    const int segment = at.strip() * kSegments + n % kSegments;
    if (segment >= layer.segments) continue;
    uint32_t complete = arrive(layer, routing, tile, segment);
    asm volatile("fence.acquire.gpu;" ::: "memory");
#pragma unroll 1
    for (; complete != 0; complete &= complete - 1) {
      const int token = layer.token_of(routing.choice(tile.begin + __ffs(complete) - 1)), first = token * layer.top_k;
      const auto row_of = [&](int j) {
        return routing.expert(first + j) != Routing::kNone ? first + j : Routing::kNone;
      };
      moe::sum_rows<T, 1>(a.y, layer.y, {0, token, segment * kSegmentColumns, a.y.columns}, layer.top_k, row_of,
                          [](const uint4* x) { return __ldcg(x); });
    }
  }
}

/// A token with no valid expert is in no row tile, so its row of y is zeroed here. The whole block calls this.
__device__ __forceinline__ void clear_tokens_without_experts(const Layer& layer, const Routing& routing) {
#pragma unroll 1
  for (int token = blockIdx.x; token < layer.tokens; token += gridDim.x) {
    if (routing.experts_of(token, layer.top_k) != 0) continue;
#pragma unroll 1
    for (int segment = threadIdx.x; segment < layer.segments; segment += kThreads)
      reinterpret_cast<uint4*>(layer.y.data + token * layer.y.row_stride)[segment] = {};
  }
}

}  // namespace verglas::hopper::few_tokens
