// The mainloop for 4-bit and 8-bit weights and many tokens. It dequantises the weights in registers, which are then
// wgmma's A operand.
#pragma once

#include "engines/hopper/matmul/loads.cuh"
#include "engines/hopper/matmul/unpack.cuh"

namespace verglas::hopper::gemm {

template <int Bits>
struct NarrowWeights : RowMajorLoads<8 * Bits> {
  using Usual =
      std::conditional_t<Bits == 4, EpilogueConfigs<kPlain, kSwiglu, kSwiglu.clamped(), kSwigluToRotatedNvfp4>,
                         EpilogueConfigs<kPlain, kSwiglu>>;
  static constexpr int kTokens = 160, kTileK = 64, kStages = Bits == 4 ? 6 : 5, kRowBytes = 8 * Bits;

  /// For each row of the weights, the factors of the k-tile's two halves.
  struct Extra {
    uint2 factors[kColumns];
  };

  /// Calls `use(Unpack<U, T>{})` for the weights' format.
  template <class T, class Use>
  __device__ __forceinline__ static void with_unpack(const Matrix& w, Use use) {
    using enum Unpacking;
    const Unpacking unpacking = unpacking_of(w);
    if constexpr (Bits == 8) {
      unpacking == e4m3 ? use(Unpack<e4m3, T>{}) : use(Unpack<e5m2, T>{});
    } else {
      unpacking == nvfp4  ? use(Unpack<nvfp4, T>{})
      : unpacking == e2m1 ? use(Unpack<e2m1, T>{})
                          : use(Unpack<int4, T>{});
    }
  }

  /// A lane takes every 32nd row. If a k-tile's scales are one aligned word in each row, they are read ahead.
  class Scales {
   public:
    __device__ Scales(const Arguments& /*args*/, const WorkTile& /*tile*/) {}

    __device__ __forceinline__ void read(const Arguments& args, const WorkTile& tile, int k_tile) {
      unrolled<kEach>([&](int i) { codes_[i] = 0; });
      if (!args.has_scale_words) return;
      const Matrix& w = args.w;
      const bool four = w.encoding.block() == 16;
      const std::byte* first = w.first_scale(tile.expert) + w.scale_offset(k_tile * (four ? 4 : 2));
      const auto read_as = [&]<class Word>(Word, bool swizzled) {
        unrolled<2>([&](int half) {
          const int row = first_row(args, tile, half);
          const std::byte* next = first + row * w.scale_strides[1];
          unrolled<kEach / 2>([&](int i) {
            const std::byte* at = swizzled ? first + w.scale_row_offset(row + 32 * i) : next;
            if (row + 32 * i < static_cast<int>(w.rows))
              codes_[half * kEach / 2 + i] = __ldg(reinterpret_cast<const Word*>(at));
            next += 32 * w.scale_strides[1];
          });
        });
      };
      if (w.swizzled) {
        four ? read_as(uint32_t{}, true) : read_as(uint16_t{}, true);
      } else {
        four ? read_as(uint32_t{}, false) : read_as(uint16_t{}, false);
      }
    }

    __device__ __forceinline__ void publish(Extra& extra, const Arguments& args, const WorkTile& tile,
                                            int k_tile) const {
      if (!args.has_scale_words) return read_and_publish(extra, args, tile, k_tile);
      const Encoding encoding = args.w.encoding;
      with_factor(args, [&](auto factor) {
        unrolled<kEach>([&](int i) {
          extra.factors[32 * i + threadIdx.x % 32] = {factor(codes_[i] & (encoding.block() == 16 ? 0xFFFF : 0xFF), 0),
                                                      factor(codes_[i] >> (encoding.block() == 16 ? 16 : 8), 0)};
        });
      });
    }

   private:
    static constexpr int kEach = kColumns / 32;

    __device__ static int first_row(const Arguments& args, const WorkTile& tile, int half) {
      return half_start<kColumns>(args.epilogue, tile.column_tile, half) + threadIdx.x % 32;
    }

    // Calls `use(factor)`, where `factor(code, zero)` is that of the weights' format and the tokens' dtype.
    template <class Use>
    __device__ __forceinline__ static void with_factor(const Arguments& args, Use use) {
      with_half_type(args.x.dtype, [&]<class T>(T) {
        with_unpack<T>(args.w, [&](auto unpack) {
          use([&](uint32_t code, uint32_t zero) { return unpack.factor(args.w.encoding.scale, code, zero); });
        });
      });
    }

    // For any other scales. The helper warps have registers for four rows at a time.
    __device__ __forceinline__ static void read_and_publish(Extra& extra, const Arguments& args, const WorkTile& tile,
                                                            int k_tile) {
      const Matrix& w = args.w;
      const bool is_one_block = w.encoding.block() >= kTileK;
#pragma unroll 1
      for (int n = 0; n < (is_one_block ? 2 : 4); ++n) {
        const int half = n % 2, k = k_tile * kTileK + n / 2 * 32, block = k >> w.encoding.block_shift;
        const int row = first_row(args, tile, half), rows = k < w.columns ? w.rows : 0;
        uint32_t codes[4] = {}, zeros[4] = {kMiddleCode, kMiddleCode, kMiddleCode, kMiddleCode};
        const std::byte* first = w.first_scale(tile.expert) + w.scale_offset(block);
        with_word_of(scale_bytes(w.encoding), [&]<class Word>(Word) {
          unrolled<4>([&](int i) {
            const int offset = w.scale_row_offset(row + 32 * i);
            if (row + 32 * i < rows) codes[i] = __ldg(reinterpret_cast<const Word*>(first + offset));
          });
        });
        if (Bits == 4 && w.zeros != nullptr) {
          const uint8_t* first_zero = w.zeros + tile.expert * w.zero_strides[0] + block * w.zero_strides[2];
          unrolled<4>([&](int i) {
            if (row + 32 * i < rows)
              zeros[i] = __ldg(first_zero + (row + 32 * i) * static_cast<int>(w.zero_strides[1]));
          });
        }
        with_factor(args, [&](auto factor) { unrolled<4>([&](int i) { codes[i] = factor(codes[i], zeros[i]); }); });
        unrolled<4>([&](int i) {
          uint2& factors = extra.factors[128 * half + 32 * i + threadIdx.x % 32];
          if (n < 2) factors.x = codes[i];
          factors.y = codes[i];
        });
      }
    }

    uint32_t codes_[kEach];
  };

  // Few tiles are narrower than 96 tokens, since the mixed-input kernel has those GEMMs. The columns past the
  // tile's tokens are garbage.
  template <class StageIterator>
  __device__ __forceinline__ static void multiply(float (&acc)[2][kTokens / 2], StageIterator& stages,
                                                  const Arguments& args, const WorkTile& tile, int half) {
    with_half_type(args.x.dtype, [&]<class T>(T) VERGLAS_INLINED {
      constexpr int kStep = std::is_same_v<T, gpu::bf16> ? 16 : 32;
      with_constant<96, kTokens, kStep>(tile.tokens, [&](auto tokens) VERGLAS_INLINED {
        multiply_as<T, decltype(tokens)::value>(acc, stages, args, tile, half);
      });
    });
  }

 private:
  // Each slab of weights is dequantised during the MMAs of the slab before.
  template <class T, int N, class StageIterator>
  __device__ __forceinline__ static void multiply_as(float (&acc)[2][kTokens / 2], StageIterator& stages,
                                                     const Arguments& args, const WorkTile& tile, int half) {
    const uint32_t thread = gpu::opaque_thread_index();
    const int row = thread / 32 % 4 * 16 + thread % 32 / 4;
    uint32_t fragments[2][4][4];
    const auto prepare = [&](int slab) VERGLAS_INLINED {
      if (slab == 0) stages.wait_until_full();
      with_unpack<T>(args.w, [&](auto unpack) VERGLAS_INLINED {
        expand(unpack, fragments[slab], stages.stage().w[half] + (64 * slab + row) * kRowBytes,
               stages.extra().factors + 128 * half + 64 * slab + row, thread % 4);
      });
    };
    prepare(0);
#pragma unroll 1
    for (int k_tile = 0; k_tile < tile.k_tiles; ++k_tile) {
      const auto x = SharedOperand<Major::k>::at(shared_address(stages.stage().x));
      const auto issue = [&](int slab) {
        wgmma_fence(fragments[slab]);
        unrolled<4>(
            [&](int slice) { wgmma<T>(acc_of<N>(acc[slab]), fragments[slab][slice], x.plus_bytes(32 * slice)); });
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

  // Unlike `__byte_perm`, this fills a byte with the top bit of its source if the selector's fourth bit is set.
  __device__ static uint32_t prmt(uint32_t low, uint32_t high, uint32_t selector) {
    uint32_t result;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
    return result;
  }

  // Of each 16 values of a row, lane q of four holds those at 2 q and 2 q + 8, and the next of each.
  template <class Unpacker>
  __device__ __forceinline__ static void expand(Unpacker, uint32_t (&fragments)[4][4], const std::byte* rows,
                                                const uint2* factors, int q) {
    unrolled<4>([&](int i) {
      const int row = i / 2, part = i % 2;
      const uint2 of_row = factors[8 * row];
      const uint32_t factor = part == 0 ? of_row.x : of_row.y;
      const uint4* packed = reinterpret_cast<const uint4*>(rows + row * 8 * kRowBytes + part * kRowBytes / 2);
      const auto put = [&](int j, uint32_t pair) { fragments[2 * part + j / 2][j % 2 * 2 + row] = pair; };
      if constexpr (Bits == 4) {
        const uint4 words = *packed;
        const uint32_t own =
            prmt(prmt(words.x, words.y, 0x40 + 0x11 * q), prmt(words.z, words.w, 0x40 + 0x11 * q), 0x5410);
        const uint32_t even = own & 0x0F0F0F0F, odd = own >> 4 & 0x0F0F0F0F;
        unrolled<4>([&](int j) {
          constexpr bool kIsBiasApart = Unpacker::kUnpacking == Unpacking::e2m1;
          const uint32_t values = Unpacker::template pair_of_nibbles<0, true>(
              prmt(even, odd, 0x8480 + 0x0101 * j), kIsBiasApart ? Unpacker::kBias : factor, j / 2);
          put(j, kIsBiasApart ? Unpacker::scaled(values, factor, j / 2) : values);
        });
      } else {
        unrolled<4>([&](int j) {
          const uint4 words = packed[j / 2];
          put(j, Unpacker::pair_of_bytes(
                     prmt(j % 2 == 0 ? words.x : words.z, j % 2 == 0 ? words.y : words.w, 0x10 + 0x22 * q), factor));
        });
      }
    });
  }
};

}  // namespace verglas::hopper::gemm
