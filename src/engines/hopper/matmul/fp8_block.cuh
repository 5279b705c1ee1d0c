// The mainloop for two `fp8_block` operands, on the FP8 tensor cores. They accumulate one k-tile of 128 at a time. Each
// such partial result is then scaled and added in float32, while the other consumer warpgroup has the tensor cores.
#pragma once

#include "engines/hopper/matmul/loads.cuh"
#include "engines/hopper/matmul/row_major_output.cuh"

namespace verglas::hopper::gemm {

/// Here tokens are wgmma's A, so that a lane needs the scales of four tokens, and not of a quarter of them all.
struct Fp8Blocks : RowMajorLoads<128> {
  using Usual = EpilogueConfigs<kPlain, kSwiglu, kSwigluToFp8, kSwigluToFp8ForTraining, kSwigluBackward>;
  static constexpr int kTokens = 128, kUnit = KTileScales::kUnit, kTileK = KTileScales::kTileK, kStages = 4;
  static constexpr bool kFollowsScaleKernel = true;
  template <int Tokens>
  using TileOutput = RowMajorOutput<Tokens>;

  /// The scales of the tokens, and those of each 64 columns.
  struct Extra {
    KTileScales x;
    float2 w[2];
  };

  /// Lane i has the scales of the i-th quad's tokens. The first four also have that of the i-th 64 rows of weights.
  struct Scales {
    const std::byte* w_scales;
    const KTileScales* x_scales;
    float w = 0;
    float4 x{};

    __device__ __forceinline__ Scales(const Arguments& args, const WorkTile& tile)
        : x_scales(token_scales_of(args, tile)) {
      const int64_t column =
          half_start<kColumns>(args.epilogue, tile.column_tile, threadIdx.x / 2 % 2) + threadIdx.x % 2 * 64;
      w_scales = args.w.row_scales(tile.expert, min(column, args.w.rows - 1));
    }

    __device__ __forceinline__ void read(const Arguments& args, const WorkTile& /*tile*/, int k_tile) {
      x = __ldcg(x_scales[k_tile].of_quad + threadIdx.x % 32);
      w = args.w.scale_at(w_scales + args.w.scale_offset(k_tile));
    }

    __device__ __forceinline__ void publish(Extra& extra, const Arguments& /*args*/, const WorkTile& /*tile*/,
                                            int /*k_tile*/) const {
      const int lane = threadIdx.x % 32;
      if (lane < 4) reinterpret_cast<float*>(extra.w)[lane] = w;
      extra.x.of_quad[lane] = x;
    }
  };

  // The two warpgroups alternate on the tensor cores, so each has only the duration of the other's MMAs between two of
  // its own. Only the scaling is done in that gap; everything else overlaps the warpgroup's own MMAs. The loop is 3%
  // slower if ptxas puts an accumulator in the same register bank as its element of `block`, so check the SASS after a
  // change.
  template <int N, class StageIterator>
  __device__ __forceinline__ static void multiply(float (&acc)[2][64], StageIterator& stages, const Arguments& /*args*/,
                                                  const WorkTile& tile, int half) {
    constexpr int kSlabs = N / 64;
    const auto first = stages.first_stage();
    int previous = 0;
    stages.wait_until_full();
#pragma unroll 1
    for (int k_tile = 0; k_tile < tile.k_tiles; ++k_tile) {
      const auto stage = first.plus_bytes(stages.index() * sizeof(stages.stage()));
      float scales[4][2];
      unrolled<kSlabs>([&](int slab) {
        float block[64];
        const auto x = stage.plus_bytes(2 * kHalfBytes + slab * 64 * 128), w = stage.plus_bytes(half * kHalfBytes);
        wgmma_fence();
        unrolled<4>([&](int i) { wgmma<__nv_fp8_e4m3>(block, x.plus_bytes(32 * i), w.plus_bytes(32 * i), i > 0); });
        wgmma_commit();
        if (slab == 0) {
          const float4 of_x = stages.extra().x.of_quad[threadIdx.x % 128 / 4];
          const float2 of_w = stages.extra().w[half];
          const float rows[4] = {of_x.x, of_x.y, of_x.z, of_x.w};
          stages.release(previous, k_tile > 0);
          unrolled<8>([&](int i) { scales[i / 2][i % 2] = rows[i / 2] * (i % 2 == 0 ? of_w.x : of_w.y); });
          unrolled<2 * kSlabs>([&](int i) { fence_operand(scales[i]); });
        }
        if (slab == kSlabs - 1) {
          previous = stages.advance();
          if (k_tile + 1 < tile.k_tiles) stages.wait_until_full();
        }
        wgmma_wait<0>(block);
        unrolled<64>([&](int i) { acc[slab][i] += scales[2 * slab + i / 2 % 2][i / 32] * block[i]; });
        fence_operand(acc[slab]);
      });
    }
    stages.release(previous);
  }
};

}  // namespace verglas::hopper::gemm
