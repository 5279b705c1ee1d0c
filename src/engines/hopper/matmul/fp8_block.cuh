// Both operands in `fp8_block`, at the FP8 rate. The tensor cores sum one block of 128 at a time; those sums are scaled
// and added in float32 while the other warpgroup has the tensor cores.
#pragma once

#include "engines/hopper/matmul/loads.cuh"

namespace verglas::hopper::gemm {

struct Fp8Blocks : RowMajorLoads<128> {
  using Usual = Recipes<kPlain, kSwiglu, kSwigluToFp8>;
  static constexpr int kTokens = 144, kBestTokens = 128, kDepth = 128, kSlots = 4;
  static constexpr bool kHasHelpers = true;

  /// The product of the two scales, for each slab and token. A lane's four among 16 tokens are adjacent.
  struct Extra {
    alignas(16) float scales[4][kTokens];
  };

  template <class Cursor>
  __device__ __forceinline__ static void help(const Cursor& cursor, const Arguments& args, const Job& job, int step) {
    constexpr int kEach = gpu::ceil_div(kTokens, 32);
    const int lane = threadIdx.x % 32;
    const auto read = [](const std::byte* at) { return __ldg(reinterpret_cast<const float*>(at)); };
    const int64_t column = half_start<kColumns>(args.epilogue, job.column_tile, lane / 2 % 2) + lane % 2 * 64;
    const float w_scale = read(args.w.row_scales(job.expert, min(column, args.w.rows - 1)) + args.w.scale_offset(step));
    const int64_t* strides = args.x.scale_strides;
    const std::byte* first = args.x.scales + (job.begin + lane) * strides[1] + step * strides[2];
    float x_scales[kEach];
    unrolled<kEach>([&](int i) { x_scales[i] = lane + 32 * i < job.rows ? read(first + 32 * i * strides[1]) : 0; });
    cursor.wait_until_empty();
    const int place = lane / 16 * 16 + lane % 8 / 2 * 4 + lane % 16 / 8 * 2 + lane % 2;
    unrolled<4>([&](int slab) {
      const float scale = __shfl_sync(gpu::kAllLanes, w_scale, slab);
      unrolled<kEach>([&](int i) {
        if (lane + 32 * i < kTokens) cursor.extra().scales[slab][place + 32 * i] = scale * x_scales[i];
      });
    });
  }

  template <int N, class Cursor, int Count>
  __device__ __forceinline__ static void multiply(float (&sums)[2][Count], Cursor& cursor, const Arguments& args,
                                                  const Job& job, int half) {
    // The bandwidth of shared memory bounds this loop. So as many scales as there are spare registers for are fetched
    // under the first slab's products, and kept for the second.
    constexpr int kUnits = N / 16, kHeld = std::min(kUnits, std::max((216 - 3 * N / 2) / 4, 1));
    const bool slabs_share_scales = half_start<kColumns>(args.epilogue, 0, half) % 128 == 0;
    unrolled<N / 2>([&](int i) { sums[0][i] = sums[1][i] = 0; });
#pragma unroll 1
    for (int step = 0; step < job.steps; ++step, cursor.advance()) {
      const auto w = SharedOperand<Major::k>::at(shared_address(cursor.slot().w[half]));
      const auto x = SharedOperand<Major::k>::at(shared_address(cursor.slot().x));
      float4 held[kHeld];
      cursor.wait_until_full();
      unrolled<2>([&](int slab) {
        float block[N / 2];
        wgmma_begin();
        unrolled<4>([&](int slice) {
          wgmma<__nv_fp8_e4m3>(block, w.plus_bytes(slab * 64 * 128 + 32 * slice), x.plus_bytes(32 * slice), slice > 0);
        });
        wgmma_commit();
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
      __syncwarp();
      cursor.release(cursor.index());
    }
  }
};

}  // namespace verglas::hopper::gemm
