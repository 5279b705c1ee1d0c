// The mainloop for two `fp8_block` operands that both have a scale for each row. Unlike in fp8_block.cuh, adding a
// partial result then takes two instructions for each accumulator.
#pragma once

#include "engines/hopper/matmul/loads.cuh"
#include "engines/hopper/matmul/row_major_output.cuh"

namespace verglas::hopper::gemm {

struct Fp8RowScales : RowMajorLoads<128> {
  static constexpr int kTokens = 128, kUnit = KTileScales::kUnit, kTileK = KTileScales::kTileK, kStages = 4;
  template <int Tokens>
  using TileOutput = RowMajorOutput<Tokens>;

  /// The scales of the tile's rows, and of its columns in the order of `column_at`.
  struct Extra {
    alignas(16) float x[kTokens], w[kColumns];
  };

  /// The column whose scale is at a position. Within each 16, the four that a lane has are adjacent.
  __device__ static int column_at(int position) {
    return position / 16 * 16 + position / 2 % 2 * 8 + position / 4 % 4 * 2 + position % 2;
  }

  // As in `Fp8Blocks`, the two warpgroups alternate on the tensor cores, and only the scaling is done between two MMAs.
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
      const float* of_rows = stages.extra().x + thread / 32 % 4 * 16 + thread % 32 / 4;
      const auto* of_columns = reinterpret_cast<const float4*>(stages.extra().w + 128 * half) + thread % 4;
      float4 held[kHeld];
      unrolled<kSlabs>([&](int slab) {
        float block[64];
        const auto x = stage.plus_bytes(2 * kHalfBytes + slab * 64 * 128), w = stage.plus_bytes(half * kHalfBytes);
        wgmma_fence();
        unrolled<4>([&](int i) { wgmma<__nv_fp8_e4m3>(block, x.plus_bytes(32 * i), w.plus_bytes(32 * i), i > 0); });
        wgmma_commit();
        const float rows[2] = {of_rows[64 * slab], of_rows[64 * slab + 8]};
        if (slab == 0) {
          unrolled<kHeld>([&](int j) { held[j] = of_columns[4 * j]; });
          stages.release(previous, k_tile > 0);
        }
        if (slab == kSlabs - 1) {
          previous = stages.advance();
          if (k_tile + 1 < tile.k_tiles) stages.wait_until_full();
        }
        wgmma_wait<0>(block);
        unrolled<8>([&](int n) {
          const int j = slab == 0 ? n : 7 - n, later = slab == 0 ? j + kHeld : j - kHeld;
          const float4 four = held[j % kHeld];
          if (0 <= later && later < 8) held[j % kHeld] = of_columns[4 * later];
          const float columns[4] = {four.x, four.y, four.z, four.w};
          unrolled<8>([&](int i) {
            acc[slab][8 * j + i] += columns[i / 4 * 2 + i % 2] * (rows[i / 2 % 2] * block[8 * j + i]);
          });
        });
        fence_operand(acc[slab]);
      });
    }
    stages.release(previous);
  }

 private:
  // Registers hold this many of a lane's eight vectors of the columns' scales. Shared memory is slow while the tensor
  // cores read it, so the second slab goes through the columns backwards, and starts with those that are held.
  static constexpr int kHeld = 6;
};

}  // namespace verglas::hopper::gemm
