// The L2 norms of a chunk's rows.
#pragma once

#include "engines/hopper/tile/fragments.cuh"
#include "ops/delta_rule/sizes.h"

namespace verglas::hopper::delta_rule {

constexpr auto kNormEpsilon = static_cast<float>(delta::kNormEpsilon);

/// 1 / sqrt(sum(x^2) + epsilon) for this lane's two rows of the warp's 16.
template <class T, int Count>
__device__ LaneRows inverse_norms(const SmemTile (&tiles)[Count], int warp, float epsilon = kNormEpsilon) {
  Values x;
  const LaneRows squares = row_sums<Count * kFragments>([&](int j, int e) {
    if (e == 0) load_values<T>(x, tiles, warp, j);
    return x[e] * x[e];
  });
  return for_rows([&](int e) { return gpu::fast_rsqrt(squares[e] + epsilon); });
}

/// The same from the diagonal of X X'.
__device__ inline LaneRows inverse_norms(const Accumulators& gram, int warp) {
  const LaneRows squares = diagonal(gram, warp);
  return for_rows([&](int e) { return gpu::fast_rsqrt(squares[e] + kNormEpsilon); });
}

/// Multiplies the warp's 16 rows in place.
template <class T, int Count>
__device__ void scale_rows(SmemTile (&tiles)[Count], int warp, LaneRows factor) {
#pragma unroll
  for (int step = 0; step < Count * kFragments; ++step) {
    Fragment x, scaled;
    load_fragment(x, tiles, warp, step);
    round_fragment<T>(scaled, [&](int e) { return element<T>(x, e) * factor[e]; });
    store_fragment(tiles, warp, step, scaled);
  }
}

}  // namespace verglas::hopper::delta_rule
