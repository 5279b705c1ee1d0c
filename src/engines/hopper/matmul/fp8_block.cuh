// The GEMM of two `fp8_block` operands, for weights whose blocks are 64 or 128 rows high.
#pragma once

#include "engines/hopper/matmul/fp8_mainloop.cuh"

namespace verglas::hopper::gemm {

/// Adding a partial result takes one instruction for each accumulator. The loop is 3% slower if ptxas puts an
/// accumulator in the same register bank as its element of `block`, so check the SASS after a change.
class BlockScaling {
 public:
  /// The scales of the tokens, and those of each 64 columns.
  struct Extra {
    KTileScales x;
    float2 w[2];
  };

  __device__ BlockScaling(const Extra& extra, int half, uint32_t thread)
      : of_x_(extra.x.of_quad[thread % 128 / 4]), of_w_(extra.w[half]) {}

  __device__ __forceinline__ void read(int slab) {
    if (slab > 0) return;
    const float4 x = of_x_;
    const float2 w = of_w_;
    const float rows[4] = {x.x, x.y, x.z, x.w};
    unrolled<8>([&](int i) { scales_[i] = rows[i / 2] * (i % 2 == 0 ? w.x : w.y); });
    fence_operand(scales_);
  }

  __device__ __forceinline__ void add(int slab, const float (&block)[64], float (&acc)[64]) const {
    unrolled<64>([&](int i) { acc[i] += scales_[4 * slab + i / 2 % 2 * 2 + i / 32] * block[i]; });
  }

 private:
  const float4& of_x_;
  const float2& of_w_;
  // Of each of the lane's four rows, for the two 64 columns.
  float scales_[8] = {};
};

struct Fp8Blocks : Fp8Mainloop<BlockScaling> {
  using Usual = EpilogueConfigs<kPlain, kSwiglu, kSwigluToFp8, kSwigluToFp8ForTraining, kSwigluBackward>;
  static constexpr bool kFollowsScaleKernel = true;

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
};

}  // namespace verglas::hopper::gemm
