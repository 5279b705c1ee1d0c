// Both operands in `fp8_block`, at the FP8 rate. The tensor cores sum one block of 128 at a time; those sums are scaled
// and added in float32 while the other warpgroup has the tensor cores.
#pragma once

#include "engines/hopper/matmul/loads.cuh"
#include "engines/hopper/matmul/upright_results.cuh"

namespace verglas::hopper::gemm {

/// Here tokens are wgmma's A, so that a lane needs the scales of four tokens, and not of a quarter of them all.
struct Fp8Blocks : RowMajorLoads<128> {
  using Usual = Recipes<kPlain, kSwiglu, kSwigluToFp8>;
  static constexpr int kTokens = 128, kUnit = StepScales::kUnit, kDepth = StepScales::kDepth, kSlots = 4;
  template <int Tokens>
  using Results = UprightResults<Tokens>;

  /// The scales of the tokens, and those of each 64 columns.
  struct Extra {
    StepScales x;
    float2 w[2];
  };

  /// Lane i has the scales of the i-th quad's tokens. The first four also have that of the i-th 64 rows of weights.
  struct Scales {
    const std::byte* w_scales;
    const StepScales* x_scales;
    float w = 0;
    float4 x{};

    __device__ __forceinline__ Scales(const Arguments& args, const Job& job)
        : x_scales(args.x_scales +
                   (int64_t{job.row_tile} * args.cluster + (blockIdx.x & (args.cluster - 1))) * job.steps) {
      const int64_t column =
          half_start<kColumns>(args.epilogue, job.column_tile, threadIdx.x / 2 % 2) + threadIdx.x % 2 * 64;
      w_scales = args.w.row_scales(job.expert, min(column, args.w.rows - 1));
    }

    __device__ __forceinline__ void read(const Arguments& args, const Job& /*job*/, int step) {
      w = __ldg(reinterpret_cast<const float*>(w_scales + args.w.scale_offset(step)));
      x = __ldcg(x_scales[step].of_quad + threadIdx.x % 32);
    }

    __device__ __forceinline__ void publish(Extra& extra, const Arguments& /*args*/) const {
      const int lane = threadIdx.x % 32;
      if (lane < 4) reinterpret_cast<float*>(extra.w)[lane] = w;
      extra.x.of_quad[lane] = x;
    }
  };

  // From the end of one product to the start of the next, a warpgroup has only as long as the other's takes. So all but
  // the scaling is done under its own products. The loop is 3% slower in a build that puts each sum in the
  // register bank of its part of `block`: check the SASS after a change.
  template <int N, class Cursor>
  __device__ __forceinline__ static void multiply(float (&sums)[2][64], Cursor& cursor, const Arguments& /*args*/,
                                                  const Job& job, int half) {
    constexpr int kSlabs = N / 64;
    const auto first = cursor.first_slot();
    int previous = 0;
    cursor.wait_until_full();
#pragma unroll 1
    for (int step = 0; step < job.steps; ++step) {
      const auto slot = first.plus_bytes(cursor.index() * sizeof(cursor.slot()));
      float scales[4][2];
      unrolled<kSlabs>([&](int slab) {
        float block[64];
        const auto x = slot.plus_bytes(2 * kHalfBytes + slab * 64 * 128), w = slot.plus_bytes(half * kHalfBytes);
        wgmma_begin();
        unrolled<4>([&](int i) { wgmma<__nv_fp8_e4m3>(block, x.plus_bytes(32 * i), w.plus_bytes(32 * i), i > 0); });
        wgmma_commit();
        if (slab == 0) {
          const float4 of_x = cursor.extra().x.of_quad[threadIdx.x % 128 / 4];
          const float2 of_w = cursor.extra().w[half];
          const float rows[4] = {of_x.x, of_x.y, of_x.z, of_x.w};
          cursor.release(previous, step > 0);
          unrolled<8>([&](int i) { scales[i / 2][i % 2] = rows[i / 2] * (i % 2 == 0 ? of_w.x : of_w.y); });
          unrolled<2 * kSlabs>([&](int i) { pin(scales[i]); });
        }
        if (slab == kSlabs - 1) {
          previous = cursor.advance();
          if (step + 1 < job.steps) cursor.wait_until_full();
        }
        wgmma_wait<0>(block);
        unrolled<64>([&](int i) { sums[slab][i] += scales[2 * slab + i / 2 % 2][i / 32] * block[i]; });
        pin(sums[slab]);
      });
    }
    cursor.release(previous);
  }
};

}  // namespace verglas::hopper::gemm
