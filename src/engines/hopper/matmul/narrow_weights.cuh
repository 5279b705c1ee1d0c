// Weights with one-byte scales, which are expanded to bfloat16 in registers. That is exact, since an element times its
// scale has at most six significant bits, and memory holds only the packed weights.
#pragma once

#include "engines/hopper/matmul/loads.cuh"

namespace verglas::hopper::gemm {

/// The two E2M1 values of a byte. Under bfloat16's sign and lowest exponent bits, a code is its value over 2^126.
__device__ __forceinline__ __nv_bfloat162 expand_e2m1(uint32_t byte) {
  const uint32_t codes = byte * (1 << 6 | 1 << 18) & 0x03C003C0;
  const uint32_t bits = codes * (1 | 1 << 6) & 0x81C081C0;
  return __hmul2(reinterpret_cast<const __nv_bfloat162&>(bits), __float2bfloat162_rn(0x1p126F));
}

/// A step has `Parts` parts of 64 along k. With few tokens, reading the weights is all of the time, and a step is made
/// long enough for whole cache lines of them.
template <int Bits, int Tokens = 160, int Parts = 1>
struct NarrowWeights : RowMajorLoads<8 * Bits * Parts, Parts> {
  using Usual =
      std::conditional_t<Parts == 1, Recipes<kPlain, kSwiglu, kSwigluToRotatedNvfp4>, Recipes<kPlain, kSwiglu>>;
  static constexpr int kTokens = Tokens, kDepth = 64 * Parts, kSlots = Parts > 1 ? 4 : Bits == 4 ? 6 : 5;
  static constexpr int kRowBytes = 8 * Bits * Parts;

  /// For each part and row of the weights, the scales of four slices in bfloat16. The padding spreads parts over banks.
  struct Extra {
    uint2 scales[Parts][kColumns + 4];
  };

  /// Adjacent lanes take the parts of one row.
  struct Scales {
    static constexpr int kEach = kColumns * Parts / 32;
    uint32_t codes[kEach];

    __device__ static int row_of(int i) { return (32 * i + threadIdx.x % 32) / Parts; }

    __device__ Scales(const Arguments& args, const Job& job, int step, const SourceRows<Tokens>& /*rows*/) {
      const Matrix& w = args.w;
      const bool four = w.encoding.block() == 16;
      const int part = min(step * Parts + static_cast<int>(threadIdx.x % Parts), parts_of(args) - 1);
      const std::byte* first = w.first_scale(job.expert) + w.scale_offset(part * (four ? 4 : 2));
      unrolled<kEach>([&](int i) {
        const int start = half_start<kColumns>(args.epilogue, job.column_tile, i / (kEach / 2));
        const std::byte* at =
            first + w.scale_row_offset(min(start + row_of(i % (kEach / 2)), static_cast<int>(w.rows) - 1));
        codes[i] = four ? __ldg(reinterpret_cast<const uint32_t*>(at)) : __ldg(reinterpret_cast<const uint16_t*>(at));
      });
    }

    __device__ __forceinline__ void publish(Extra& extra, const Arguments& args) const {
      const auto publish_as = [&](Number number, int shift) {
        unrolled<kEach>([&](int i) {
          const auto scale = [&](int slice) { return decode(number, codes[i] >> 8 * (slice >> shift) & 0xFF); };
          extra.scales[threadIdx.x % Parts][row_of(i)] = {gpu::pack<gpu::bf16>(scale(0), scale(1)),
                                                          gpu::pack<gpu::bf16>(scale(2), scale(3))};
        });
      };
      if (Bits == 8 || args.w.encoding.block() != 16) {
        publish_as(Number::e8m0, 1);
      } else if (args.w.encoding.scale == Number::e4m3) {
        publish_as(Number::e4m3, 0);
      } else {
        publish_as(Number::ue5m3, 0);
      }
    }
  };

  // Each slab is expanded under the products of the one before.
  template <int N, class Cursor, int Count>
  __device__ __forceinline__ static void multiply(float (&sums)[2][Count], Cursor& cursor, const Arguments& args,
                                                  const Job& /*job*/, int half) {
    const int row = threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
    const uint32_t parts = parts_of(args);
    uint32_t fragments[2][4][4];
    unrolled<N / 2>([&](int i) { sums[0][i] = sums[1][i] = 0; });
    const auto prepare = [&](int slab, int part) VERGLAS_INLINED {
      if (slab == 0 && part == 0) cursor.wait_until_full();
      expand(fragments[slab], cursor.slot().w[half] + 64 * slab * kRowBytes, row, part,
             cursor.extra().scales[part] + 128 * half + 64 * slab + row, args.w.encoding.data);
    };
    prepare(0, 0);
#pragma unroll 1
    for (uint32_t next = 1; next <= parts; ++next) {
      const int part = (next - 1) % Parts;
      const auto x = SharedOperand<Major::k>::at(shared_address(cursor.slot().x + part * Tokens * 128));
      const auto issue = [&](int slab) {
        wgmma_begin(fragments[slab]);
        unrolled<4>([&](int slice) {
          wgmma<gpu::bf16>(sums_of<N>(sums[slab]), fragments[slab][slice], x.plus_bytes(32 * slice));
        });
        wgmma_commit();
      };
      issue(0);
      prepare(1, part);
      pin(fragments[1]);
      wgmma_wait<0>(sums_of<N>(sums[0]));
      issue(1);
      const int used = cursor.index();
      const bool ends_step = part == Parts - 1 || next == parts;
      if (ends_step) cursor.advance();
      if (next < parts) prepare(0, next % Parts);
      pin(fragments[0]);
      wgmma_wait<0>(sums_of<N>(sums[1]));
      if (ends_step) cursor.release(used);
    }
  }

 private:
  __device__ static int parts_of(const Arguments& args) { return args.w.columns >> 6; }

  // Of each 16 values of a row, lane q of four holds those at 2 q and 2 q + 8, and the next of each.
  __device__ __forceinline__ static void expand(uint32_t (&fragments)[4][4], const std::byte* slab, int first_row,
                                                int part, const uint2* scales, Number number) {
    const int q = threadIdx.x % 4;
    const auto fill = [&](auto pair_of) {
      unrolled<4>([&](int i) {
        const int row = i / 2, pair = i % 2;
        const uint2 row_scales = scales[8 * row];
        const auto scale = reinterpret_cast<const __nv_bfloat162&>(pair == 0 ? row_scales.x : row_scales.y);
        const int first =
            Parts > 1 ? swizzled(first_row, 2 * part + pair) : first_row * kRowBytes + pair * kRowBytes / 2;
        const uint4* packed = reinterpret_cast<const uint4*>(slab + first + row * 8 * kRowBytes);
        unrolled<4>([&](int j) {
          const __nv_bfloat162 value =
              __hmul2(pair_of(packed, j), j < 2 ? __low2bfloat162(scale) : __high2bfloat162(scale));
          fragments[2 * pair + j / 2][j % 2 * 2 + row] = reinterpret_cast<const uint32_t&>(value);
        });
      });
    };
    const auto fill_from_bytes = [&](__nv_fp8_interpretation_t type) {
      fill([&](const uint4* packed, int j) {
        const uint4 words = packed[j / 2];
        const uint32_t codes =
            __byte_perm(j % 2 == 0 ? words.x : words.z, j % 2 == 0 ? words.y : words.w, 0x10 + 0x22 * q);
        return __float22bfloat162_rn(__half22float2(__nv_cvt_fp8x2_to_halfraw2(codes, type)));
      });
    };
    if constexpr (Bits == 4) {
      fill([&](const uint4* packed, int j) {
        const uint4 words = *packed;
        return expand_e2m1(__byte_perm(j == 0   ? words.x
                                       : j == 1 ? words.y
                                       : j == 2 ? words.z
                                                : words.w,
                                       0, 0x4440 + q));
      });
    } else if (number == Number::e4m3) {
      fill_from_bytes(__NV_E4M3);
    } else {
      fill_from_bytes(__NV_E5M2);
    }
  }
};

}  // namespace verglas::hopper::gemm
