// The mainloop for two `fp8_block` operands, on the FP8 tensor cores. They accumulate one k-tile of 128 at a time. Each
// such partial result is then scaled and added in float32, while the other consumer warpgroup has the tensor cores.
#pragma once

#include "engines/hopper/matmul/loads.cuh"
#include "engines/hopper/matmul/row_major_output.cuh"

namespace verglas::hopper::gemm {

/// Here tokens are wgmma's A, so that a lane needs the scales of four tokens, and not of a quarter of them all.
///
/// A `Scaling` is a lane's view of one k-tile's scales, which are a `Scaling::Extra`. `read(slab)` runs during that
/// slab's MMAs, and `add(slab, block, acc)` after them.
template <class Scaling>
struct Fp8Mainloop : RowMajorLoads<128> {
  static constexpr int kTokens = 128, kUnit = KTileScales::kUnit, kTileK = KTileScales::kTileK, kStages = 4;
  using Extra = typename Scaling::Extra;
  template <int Tokens>
  using TileOutput = RowMajorOutput<Tokens>;

  // The two warpgroups alternate on the tensor cores, so each has only the duration of the other's MMAs between two of
  // its own. Only the scaling is done in that gap; everything else overlaps the warpgroup's own MMAs.
  template <int N, class StageIterator>
  __device__ __forceinline__ static void multiply(float (&acc)[2][64], StageIterator& stages, const Arguments& /*args*/,
                                                  const WorkTile& tile, int half) {
    constexpr int kSlabs = N / 64;
    const auto first = stages.first_stage();
    const uint32_t thread = gpu::opaque_thread_index();
    int previous = 0;
    stages.wait_until_full();
#pragma unroll 1
    for (int k_tile = 0; k_tile < tile.k_tiles; ++k_tile) {
      const auto stage = first.plus_bytes(stages.index() * sizeof(stages.stage()));
      Scaling scaling(stages.extra(), half, thread);
      unrolled<kSlabs>([&](int slab) {
        float block[64];
        const auto x = stage.plus_bytes(2 * kHalfBytes + slab * 64 * 128), w = stage.plus_bytes(half * kHalfBytes);
        wgmma_fence();
        unrolled<4>([&](int i) { wgmma<__nv_fp8_e4m3>(block, x.plus_bytes(32 * i), w.plus_bytes(32 * i), i > 0); });
        wgmma_commit();
        scaling.read(slab);
        if (slab == 0) stages.release(previous, k_tile > 0);
        if (slab == kSlabs - 1) {
          previous = stages.advance();
          if (k_tile + 1 < tile.k_tiles) stages.wait_until_full();
        }
        wgmma_wait<0>(block);
        scaling.add(slab, block, acc[slab]);
        fence_operand(acc[slab]);
      });
    }
    stages.release(previous);
  }
};

}  // namespace verglas::hopper::gemm
