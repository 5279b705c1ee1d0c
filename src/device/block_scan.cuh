#pragma once

#include "device/math.cuh"

namespace verglas::gpu {

/// The inclusive scan over the block's threads of values that are not negative.
///
/// cub::BlockScan adds up the warps' totals serially, which with 1024 threads costs a one-token MoE layer 5 us.
template <class T, class Combine>
__device__ T block_scan(T x, T (&totals)[32], Combine combine) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const auto within_warp = [&](T y) {
    for (int distance = 1; distance < 32; distance *= 2) {
      const T before = __shfl_up_sync(kAllLanes, y, distance);
      if (lane >= distance) y = combine(y, before);
    }
    return y;
  };
  x = within_warp(x);
  if (lane == 31) totals[warp] = x;
  __syncthreads();
  return combine(x, __shfl_sync(kAllLanes, within_warp(lane < warp ? totals[lane] : 0), 31));
}

}  // namespace verglas::gpu
