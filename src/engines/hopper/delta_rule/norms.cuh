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

/// The same in a quarter of the instructions, for bfloat16. `Depth` squares at a time are summed in bfloat16, and an
/// MMA with ones adds those sums. For 128 channels of like size the error is about 2^-12, and at worst it is 2^-8.
template <int Depth, int Count>
__device__ LaneRows rounded_inverse_norms(const SmemTile (&tiles)[Count], int warp, float epsilon = kNormEpsilon) {
  constexpr uint32_t kOnes = 0x3F803F80;
  Fragment sums[Count * kFragments / Depth];
#pragma unroll
  for (int step = 0; step < Count * kFragments; ++step) {
    Fragment x;
    load_fragment(x, tiles, warp, step);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto pair = reinterpret_cast<const __nv_bfloat162&>(x[i]);
      auto& sum = reinterpret_cast<__nv_bfloat162&>(sums[step / Depth][i]);
      sum = step % Depth == 0 ? __hmul2_rn(pair, pair) : __hfma2(pair, pair, sum);
    }
  }
  float squares[4] = {};
#pragma unroll
  for (const Fragment& sum : sums) gpu::mma_16x8x16<gpu::bf16>(squares, sum, kOnes, kOnes);
  return for_rows([&](int e) { return gpu::fast_rsqrt(squares[e] + epsilon); });
}

/// The diagonal of a 16 x 16 result, for the lane's two rows.
__device__ inline LaneRows fragment_diagonal(const FragmentAccumulators& x) {
  const auto from_quad = [&](int e) {
    return __shfl_sync(gpu::kAllLanes, row_of(0) % 2 == 0 ? x[e] : x[e + 1], row_of(0) / 2, 4);
  };
  return {from_quad(0), from_quad(6)};
}

/// The same norms in a fifth of the instructions, for a warp whose MMAs do not queue behind long runs of wgmmas.
template <class T, int Count>
__device__ LaneRows inverse_norms_by_mma(const SmemTile (&tiles)[Count], int warp, float epsilon = kNormEpsilon) {
  FragmentAccumulators gram;
#pragma unroll
  for (int step = 0; step < Count * kFragments; ++step) {
    Fragment x;
    load_fragment(x, tiles, warp, step);
    gram.add<T>(x, x);
  }
  const LaneRows squares = fragment_diagonal(gram);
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
