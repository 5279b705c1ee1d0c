// Both operands in `fp8_block`, at the FP8 rate. The tensor cores sum one block of 128 at a time; those sums are scaled
// and added in float32 while the other warpgroup has the tensor cores.
#pragma once

#include "engines/hopper/matmul/loads.cuh"

namespace verglas::hopper::gemm {

/// One step's scales. Lane i has that of the i-th 64 rows of the tile's weights, and those of its lines of x.
template <int Tokens>
struct BlockScales {
  static constexpr int kEach = SourceRows<Tokens>::kEach;
  float w, x[kEach];

  __device__ BlockScales(const Arguments& args, const Job& job, int step, const SourceRows<Tokens>& source) {
    const int lane = threadIdx.x % 32;
    const auto read = [](const std::byte* at) { return __ldg(reinterpret_cast<const float*>(at)); };
    const int64_t column = half_start<kColumns>(args.epilogue, job.column_tile, lane / 2 % 2) + lane % 2 * 64;
    w = read(args.w.row_scales(job.expert, min(column, args.w.rows - 1)) + args.w.scale_offset(step));
    const int64_t* strides = args.x.scale_strides;
    const std::byte* first = args.x.scales + step * strides[2];
    unrolled<kEach>([&](int i) { x[i] = source.rows[i] >= 0 ? read(first + source.rows[i] * strides[1]) : 0; });
  }
};

/// The sums of one block of k, for 64 rows of A.
template <int Count>
__device__ __forceinline__ void start_block(float (&block)[Count], const std::byte* a_rows, const std::byte* b_rows) {
  const auto a = SharedOperand<Major::k>::at(shared_address(a_rows));
  const auto b = SharedOperand<Major::k>::at(shared_address(b_rows));
  wgmma_begin();
  unrolled<4>([&](int i) { wgmma<__nv_fp8_e4m3>(block, a.plus_bytes(32 * i), b.plus_bytes(32 * i), i > 0); });
  wgmma_commit();
}

struct Fp8Blocks : RowMajorLoads<128> {
  using Usual = Recipes<kPlain, kSwiglu, kSwigluToFp8>;
  static constexpr int kTokens = 144, kDepth = 128, kSlots = 4;

  /// The product of the two scales, for each slab and token. A lane's four among 16 tokens are adjacent.
  struct Extra {
    alignas(16) float scales[4][kTokens];
  };

  struct Scales : BlockScales<kTokens> {
    using BlockScales::BlockScales;

    __device__ __forceinline__ void publish(Extra& extra, const Arguments& /*args*/) const {
      const int lane = threadIdx.x % 32;
      const int place = lane / 16 * 16 + lane % 8 / 2 * 4 + lane % 16 / 8 * 2 + lane % 2;
      unrolled<4>([&](int slab) {
        const float scale = __shfl_sync(gpu::kAllLanes, w, slab);
        unrolled<kEach>([&](int i) {
          if (lane + 32 * i < kTokens) extra.scales[slab][place + 32 * i] = scale * x[i];
        });
      });
    }
  };

  template <int N, class Cursor, int Count>
  __device__ __forceinline__ static void multiply(float (&sums)[2][Count], Cursor& cursor, const Arguments& args,
                                                  const Job& job, int half) {
    // The bandwidth of shared memory bounds this loop. So as many scales as there are spare registers for are fetched
    // under the first slab's products, and kept for the second.
    constexpr int kUnits = N / 16, kHeld = std::min(kUnits, std::max((216 - 3 * N / 2) / 4, 1));
    const bool slabs_share_scales = half_start<kColumns>(args.epilogue, 0, half) % 128 == 0;
#pragma unroll 1
    for (int step = 0; step < job.steps; ++step, cursor.advance()) {
      float4 held[kHeld];
      cursor.wait_until_full();
      unrolled<2>([&](int slab) {
        float block[N / 2];
        start_block(block, cursor.slot().w[half] + slab * 64 * 128, cursor.slot().x);
        const float4* scales =
            reinterpret_cast<const float4*>(cursor.extra().scales[2 * half + slab]) + threadIdx.x % 4;
        if (slab == 0 || !slabs_share_scales) unrolled<kHeld>([&](int unit) { held[unit] = scales[4 * unit]; });
        wgmma_wait<0>(block);
        unrolled<kUnits>([&](int unit) {
          const float4 four = unit < kHeld ? held[unit % kHeld] : scales[4 * unit];
          const float scale[4] = {four.x, four.y, four.z, four.w};
          unrolled<8>([&](int i) { sums[slab][8 * unit + i] += scale[i / 4 * 2 + i % 2] * block[8 * unit + i]; });
        });
        pin(sums_of<N>(sums[slab]));
      });
      cursor.release(cursor.index());
    }
  }
};

/// For experts of many tiles, where padding to 64 tokens costs little. Tokens are wgmma's A, so that a lane needs the
/// scales of four tokens, and not of a quarter of them all.
struct UprightFp8Blocks : RowMajorLoads<128> {
  using Usual = Fp8Blocks::Usual;
  static constexpr int kTokens = 128, kUnit = 64, kDepth = 128, kSlots = 4;
  template <int Tokens>
  using Results = UprightResults<Tokens>;

  /// The products of the two scales: [half][slab][quad of lanes][its row], for the first and second 64 columns.
  struct Extra {
    alignas(16) float2 scales[2][2][32][2];
  };

  struct Scales : BlockScales<kTokens> {
    using BlockScales::BlockScales;

    __device__ __forceinline__ void publish(Extra& extra, const Arguments& /*args*/) const {
      const int lane = threadIdx.x % 32;
      unrolled<2>([&](int half) {
        const float first = __shfl_sync(gpu::kAllLanes, w, 2 * half),
                    second = __shfl_sync(gpu::kAllLanes, w, 2 * half + 1);
        unrolled<kEach>([&](int i) {
          extra.scales[half][i / 2][i % 2 * 16 + lane / 16 * 8 + lane % 8][lane / 8 % 2] = {first * x[i],
                                                                                            second * x[i]};
        });
      });
    }
  };

  template <class Cursor>
  __device__ __forceinline__ static void multiply(float (&sums)[2][64], Cursor& cursor, const Arguments& /*args*/,
                                                  const Job& job, int half) {
#pragma unroll 1
    for (int step = 0; step < job.steps; ++step, cursor.advance()) {
      cursor.wait_until_full();
      unrolled<2>([&](int slab) {
        if (slab == 1 && job.tokens == 64) return;
        const float4 four = reinterpret_cast<const float4&>(cursor.extra().scales[half][slab][threadIdx.x % 128 / 4]);
        const float scale[2][2] = {{four.x, four.y}, {four.z, four.w}};
        float block[64];
        start_block(block, cursor.slot().x + slab * 64 * 128, cursor.slot().w[half]);
        wgmma_wait<0>(block);
        if (slab == 1 || job.tokens == 64) cursor.release(cursor.index());
        unrolled<64>([&](int i) { sums[slab][i] += scale[i / 2 % 2][i / 32] * block[i]; });
        pin(sums[slab]);
      });
    }
  }
};

}  // namespace verglas::hopper::gemm
