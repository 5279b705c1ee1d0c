// The L2 norms of a chunk's rows.
#pragma once

#include "engines/hopper/delta_rule/fragments.cuh"
#include "ops/delta_rule/sizes.h"

namespace verglas::hopper::delta_rule {

__device__ inline float inverse_norm(float squares) {
  return gpu::fast_rsqrt(squares + static_cast<float>(delta::kNormEpsilon));
}

/// 1 / sqrt(sum(x^2) + epsilon) for this lane's two rows of the warp's 16.
template <class T, int Count>
__device__ LaneRows inverse_norms(const Panel (&panels)[Count], int warp) {
  float squares[4] = {};
#pragma unroll
  for (int step = 0; step < Count * kBlocks; ++step) {
    Block x;
    load_block(x, panels, warp, step);
#pragma unroll
    for (int e = 0; e < 8; ++e) squares[e % 4] += element<T>(x, e) * element<T>(x, e);
  }
  return {inverse_norm(gpu::lane_sum<4>(squares[0] + squares[1])),
          inverse_norm(gpu::lane_sum<4>(squares[2] + squares[3]))};
}

/// The same from the diagonal of X X'.
__device__ inline LaneRows inverse_norms(const float (&gram)[8 * kBlocks], int warp) {
  const int row = row_of(0);
  const auto from_diagonal = [&](int e) {
    float candidate = 0;
#pragma unroll
    for (int j = 0; j < kBlocks; ++j) {
      if (j == warp) candidate = row % 2 == 0 ? gram[8 * j + e] : gram[8 * j + e + 1];
    }
    return inverse_norm(__shfl_sync(gpu::kAllLanes, candidate, row / 2, 4));
  };
  return {from_diagonal(0), from_diagonal(6)};
}

/// Multiplies the warp's 16 rows in place.
template <class T, int Count>
__device__ void scale_rows(Panel (&panels)[Count], int warp, LaneRows factor) {
#pragma unroll
  for (int step = 0; step < Count * kBlocks; ++step) {
    Block x, scaled;
    load_block(x, panels, warp, step);
    round_block<T>(scaled, [&](int e) { return element<T>(x, e) * factor[e]; });
    store_block(panels, warp, step, scaled);
  }
}

}  // namespace verglas::hopper::delta_rule
