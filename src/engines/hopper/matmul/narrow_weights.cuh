// The mainloop for 4-bit and 8-bit weights with one-byte scales, which it dequantises to bfloat16 in registers. That is
// exact, since an element times its scale has at most six significant bits.
#pragma once

#include "engines/hopper/matmul/loads.cuh"

namespace verglas::hopper::gemm {

/// Two E2M1 values, from halves that have a code's sign at bit 15 and its other bits at 6 to 8. Read as a bfloat16,
/// those bits are the value over 2^126.
__device__ __forceinline__ __nv_bfloat162 widen_e2m1(uint32_t spread) {
  const uint32_t bits = spread & 0x81C081C0;
  return __hmul2(reinterpret_cast<const __nv_bfloat162&>(bits), __float2bfloat162_rn(0x1p126F));
}

/// The two E2M1 values of a byte.
__device__ __forceinline__ __nv_bfloat162 expand_e2m1(uint32_t byte) {
  return widen_e2m1((byte * (1 << 6 | 1 << 18) & 0x03C003C0) * (1 | 1 << 6));
}

/// Calls `use(widen)`. `widen(codes, j)` gives the scales of values 32 j to 32 j + 31 of a part, one for each 16.
template <class Use>
__device__ __forceinline__ void with_scale_type(const Encoding& encoding, Use use) {
  if (encoding.scale == Number::e4m3) {
    use([](uint32_t codes, int j) {
      const float2 pair = __half22float2(__nv_cvt_fp8x2_to_halfraw2(codes >> 16 * j, __NV_E4M3));
      return gpu::pack<gpu::bf16>(pair.x, pair.y);
    });
  } else if (encoding.scale == Number::e8m0) {
    use([](uint32_t codes, int j) {
      const float scale = decode(Number::e8m0, codes >> 8 * j & 0xFF);
      return gpu::pack<gpu::bf16>(scale, scale);
    });
  } else {
    use([](uint32_t codes, int j) {
      return gpu::pack<gpu::bf16>(decode(Number::ue5m3, codes >> 16 * j & 0xFF),
                                  decode(Number::ue5m3, codes >> (16 * j + 8) & 0xFF));
    });
  }
}

/// The codes of the weights' scales in a k-tile that has `Parts` parts of 64 along k, a word for each part of each row.
/// Adjacent lanes take the parts of one row.
template <int Parts>
struct ScaleCodes {
  static constexpr int kRowsAtOnce = 32 / Parts, kEach = kColumns / kRowsAtOnce;
  uint32_t codes[kEach];

  __device__ ScaleCodes(const Arguments& /*args*/, const WorkTile& /*tile*/) {}

  __device__ __forceinline__ void read(const Arguments& args, const WorkTile& tile, int k_tile) {
    unrolled<kEach>([&](int i) { codes[i] = 0; });
    const Matrix& w = args.w;
    const bool four = w.encoding.block() == 16;
    const int part = k_tile * Parts + threadIdx.x % Parts;
    if (64 * part >= w.columns) return;
    const std::byte* first = w.first_scale(tile.expert) + w.scale_offset(part * (four ? 4 : 2));
    const auto read_as = [&]<class Word>(Word, bool swizzled) {
      unrolled<2>([&](int half) {
        const int row = half_start<kColumns>(args.epilogue, tile.column_tile, half) + threadIdx.x % 32 / Parts;
        const std::byte* next = first + row * w.scale_strides[1];
        unrolled<kEach / 2>([&](int i) {
          const std::byte* at = swizzled ? first + w.scale_row_offset(row + i * kRowsAtOnce) : next;
          if (row + i * kRowsAtOnce < static_cast<int>(w.rows))
            codes[half * kEach / 2 + i] = __ldg(reinterpret_cast<const Word*>(at));
          next += kRowsAtOnce * w.scale_strides[1];
        });
      });
    };
    if (w.swizzled) {
      four ? read_as(uint32_t{}, true) : read_as(uint16_t{}, true);
    } else {
      four ? read_as(uint32_t{}, false) : read_as(uint16_t{}, false);
    }
  }
};

template <int Bits>
struct NarrowWeights : RowMajorLoads<8 * Bits> {
  using Usual = EpilogueConfigs<kPlain, kSwiglu, kSwiglu.clamped(), kSwigluToRotatedNvfp4>;
  static constexpr int kTokens = 160, kTileK = 64, kStages = Bits == 4 ? 6 : 5, kRowBytes = 8 * Bits;

  /// For each row of the weights, the scales of the k-tile's four slices in bfloat16.
  struct Extra {
    uint2 scales[kColumns];
  };

  struct Scales : ScaleCodes<1> {
    using ScaleCodes::ScaleCodes;

    __device__ __forceinline__ void publish(Extra& extra, const Arguments& args) const {
      with_scale_type(args.w.encoding, [&](auto widen) {
        unrolled<kEach>(
            [&](int i) { extra.scales[32 * i + threadIdx.x % 32] = {widen(codes[i], 0), widen(codes[i], 1)}; });
      });
    }
  };

  // Each slab of weights is dequantised during the MMAs of the slab before.
  template <int N, class StageIterator, int Count>
  __device__ __forceinline__ static void multiply(float (&acc)[2][Count], StageIterator& stages, const Arguments& args,
                                                  const WorkTile& tile, int half) {
    const uint32_t thread = gpu::opaque_thread_index();
    const int row = thread / 32 % 4 * 16 + thread % 32 / 4;
    uint32_t fragments[2][4][4];
    const auto prepare = [&](int slab) VERGLAS_INLINED {
      if (slab == 0) stages.wait_until_full();
      expand(fragments[slab], stages.stage().w[half] + (64 * slab + row) * kRowBytes,
             stages.extra().scales + 128 * half + 64 * slab + row, args.w.encoding.data, thread % 4);
    };
    prepare(0);
#pragma unroll 1
    for (int k_tile = 0; k_tile < tile.k_tiles; ++k_tile) {
      const auto x = SharedOperand<Major::k>::at(shared_address(stages.stage().x));
      const auto issue = [&](int slab) {
        wgmma_fence(fragments[slab]);
        unrolled<4>([&](int slice) {
          wgmma<gpu::bf16>(acc_of<N>(acc[slab]), fragments[slab][slice], x.plus_bytes(32 * slice));
        });
        wgmma_commit();
      };
      issue(0);
      prepare(1);
      fence_operand(fragments[1]);
      wgmma_wait<0>(acc_of<N>(acc[0]));
      issue(1);
      const int used = stages.advance();
      if (k_tile + 1 < tile.k_tiles) prepare(0);
      fence_operand(fragments[0]);
      wgmma_wait<0>(acc_of<N>(acc[1]));
      stages.release(used);
    }
  }

 private:
  // Of each 16 values of a row, lane q of four holds those at 2 q and 2 q + 8, and the next of each.
  __device__ __forceinline__ static void expand(uint32_t (&fragments)[4][4], const std::byte* rows, const uint2* scales,
                                                Number number, int q) {
    const auto fill = [&](auto pair_of) {
      unrolled<4>([&](int i) {
        const int row = i / 2, pair = i % 2;
        const uint2 row_scales = scales[8 * row];
        const auto scale = reinterpret_cast<const __nv_bfloat162&>(pair == 0 ? row_scales.x : row_scales.y);
        const uint4* packed = reinterpret_cast<const uint4*>(rows + row * 8 * kRowBytes + pair * kRowBytes / 2);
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
