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
  static constexpr int kTokens = 160, kTileK = 64, kStages = Bits == 4 ? 6 : 5, kRowBytes = 8 * Bits,
                       kEach = kColumns / 32;
  /// A helper holds both a gather's offsets and scales. If it spills them, it bounds the kernel.
  static constexpr int kHelperRegisters = 56;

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

  /// A helper's lane takes every 32nd row, from this one in each half.
  __device__ static int first_row(const Arguments& args, const WorkTile& tile, int half) {
    return half_start<kColumns>(args.epilogue, tile.column_tile, half) + threadIdx.x % 32;
  }

  /// Calls `use(factor)`, where `factor(code, zero)` is that of the weights' format and the tokens' dtype.
  template <class Use>
  __device__ __forceinline__ static void with_factor(const Arguments& args, Use use) {
    with_half_type(args.x.dtype, [&]<class T>(T) {
      with_unpack<T>(args.w, [&](auto unpack) {
        use([&](uint32_t code, uint32_t zero) { return unpack.factor(args.w.encoding.scale, code, zero); });
      });
    });
  }

  /// Of the lane's row in the `group`-th 32. `codes` starts with the k-tile's scales.
  template <class Factor>
  __device__ __forceinline__ static void publish_word(Extra& extra, const Arguments& args, int group, uint32_t codes,
                                                      Factor factor) {
    const int bits = args.w.encoding.block() == 16 ? 16 : 8, mask = (1 << bits) - 1;
    extra.factors[32 * group + threadIdx.x % 32] = {factor(codes & mask, 0), factor(codes >> bits & mask, 0)};
  }

  /// One helper has all rows of a k-tile. If a k-tile's scales are one aligned word in each row, they are read ahead.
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
      with_factor(
          args, [&](auto factor) { unrolled<kEach>([&](int i) { publish_word(extra, args, i, codes_[i], factor); }); });
    }

   private:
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

  /// A load takes a cycle of shared memory for each row, however little it reads. So where it can, each helper reads
  /// a third of the rows, for several k-tiles at once.
  class ScaleVectors {
   public:
    __device__ ScaleVectors(const Arguments& /*args*/, const WorkTile& /*tile*/) {}

    /// Leaves the k-tile's scales at the start of each vector.
    __device__ __forceinline__ void read(const Arguments& args, const WorkTile& tile, int k_tile) {
      const Matrix& w = args.w;
      const int bytes = kTileK >> w.encoding.block_shift;
      if (k_tile * bytes % 16 != 0) {
        const auto shift = [&](uint32_t low, uint32_t high) { return __funnelshift_rc(low, high, 8 * bytes); };
        for (uint4& x : codes_) x = {shift(x.x, x.y), shift(x.y, x.z), shift(x.z, x.w), shift(x.w, 0)};
        return;
      }
      const std::byte* first = w.first_scale(tile.expert) + k_tile * bytes;
      unrolled<kShare>([&](int i) {
        const int group = min(group_of(i), kEach - 1);
        const int row = min(first_row(args, tile, group / 4) + group % 4 * 32, static_cast<int>(w.rows) - 1);
        codes_[i] = __ldg(reinterpret_cast<const uint4*>(first + row * static_cast<int>(w.scale_strides[1])));
      });
    }

    __device__ __forceinline__ void publish(Extra& extra, const Arguments& args, const WorkTile& /*tile*/,
                                            int /*k_tile*/) const {
      with_factor(args, [&](auto factor) {
        unrolled<kShare>([&](int i) {
          if (group_of(i) < kEach) publish_word(extra, args, group_of(i), codes_[i].x, factor);
        });
      });
    }

   private:
    static constexpr int kShare = gpu::ceil_div(kEach, kHelpers);

    __device__ static int group_of(int i) { return gpu::opaque_thread_index() / 32 % 4 - 1 + kHelpers * i; }

    uint4 codes_[kShare] = {};
  };

  // Few tiles are narrower than 96 tokens, since the mixed-input kernel has those GEMMs. The columns past the
  // tile's tokens are garbage.
  template <class StageIterator>
  __device__ __forceinline__ static void multiply(float (&acc)[2][kTokens / 2], StageIterator& stages,
                                                  const Arguments& args, const WorkTile& tile, int half) {
    with_half_type(args.x.dtype, [&]<class T>(T) VERGLAS_INLINED {
      constexpr int kStep = std::is_same_v<T, gpu::bf16> ? 16 : 32;
      with_unpack<T>(args.w, [&]<class Unpacker>(Unpacker) VERGLAS_INLINED {
        with_constant<96, kTokens, kStep>(tile.tokens, [&](auto tokens) VERGLAS_INLINED {
          multiply_as<T, Unpacker, decltype(tokens)::value>(acc, stages, tile, half);
        });
      });
    });
  }

 private:
  // A lane's codes of one slab, and their factors. Part i is 32 weights of its row i / 2, and has four pairs.
  struct Codes {
    uint32_t words[4][Bits / 4], factors[4];
  };

  // During the MMAs of one slab, the next is dequantised, and the codes of the one after that are read.
  template <class T, class Unpacker, int N, class StageIterator>
  __device__ __forceinline__ static void multiply_as(float (&acc)[2][kTokens / 2], StageIterator& stages,
                                                     const WorkTile& tile, int half) {
    const uint32_t thread = gpu::opaque_thread_index();
    const int row = thread / 32 % 4 * 16 + thread % 32 / 4;
    const auto read = [&](int slab) VERGLAS_INLINED {
      return read_codes(stages.stage().w[half] + (64 * slab + row) * kRowBytes,
                        stages.extra().factors + 128 * half + 64 * slab + row, thread % 4);
    };
    uint32_t fragments[2][4][4];
    stages.wait_until_full();
    expand<Unpacker>(read(0), fragments[0]);
    Codes second = read(1);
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
      // After the last k-tile, these are whatever the next stage holds, and are not used.
      const int used = stages.advance();
      if (k_tile + 1 < tile.k_tiles) stages.wait_until_full();
      const Codes first = read(0);
      expand<Unpacker>(second, fragments[1]);
      fence_operand(fragments[1]);
      wgmma_wait<0>(acc_of<N>(acc[0]));
      issue(1);
      second = read(1);
      expand<Unpacker>(first, fragments[0]);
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
  __device__ __forceinline__ static Codes read_codes(const std::byte* rows, const uint2* factors, int q) {
    Codes codes;
    unrolled<4>([&](int i) {
      const int row = i / 2, part = i % 2;
      const uint2 of_row = factors[8 * row];
      codes.factors[i] = part == 0 ? of_row.x : of_row.y;
      const uint4* packed = reinterpret_cast<const uint4*>(rows + row * 8 * kRowBytes + part * kRowBytes / 2);
      if constexpr (Bits == 4) {
        const uint4 words = *packed;
        codes.words[i][0] =
            prmt(prmt(words.x, words.y, 0x40 + 0x11 * q), prmt(words.z, words.w, 0x40 + 0x11 * q), 0x5410);
      } else {
        unrolled<2>([&](int n) {
          const uint4 words = packed[n];
          codes.words[i][n] = prmt(q < 2 ? words.x : words.y, q < 2 ? words.z : words.w, 0x5410 + 0x2222 * (q % 2));
        });
      }
    });
    return codes;
  }

  template <class Unpacker>
  __device__ __forceinline__ static void expand(const Codes& codes, uint32_t (&fragments)[4][4]) {
    unrolled<16>([&](int n) {
      const int i = n / 4, j = n % 4;
      const uint32_t factor = codes.factors[i], own = codes.words[i][j * Bits / 16];
      uint32_t& pair = fragments[i % 2 * 2 + j / 2][j % 2 * 2 + i / 2];
      if constexpr (Bits == 4) {
        constexpr bool kIsBiasApart = Unpacker::kUnpacking == Unpacking::e2m1;
        const uint32_t values = Unpacker::template pair_of_nibbles<0, true>(
            prmt(own & 0x0F0F0F0F, own >> 4 & 0x0F0F0F0F, 0x8480 + 0x0101 * j), kIsBiasApart ? Unpacker::kBias : factor,
            j / 2);
        pair = kIsBiasApart ? Unpacker::scaled(values, factor, j / 2) : values;
      } else {
        pair = Unpacker::pair_of_bytes(own >> j % 2 * 16, factor);
      }
    });
  }
};

}  // namespace verglas::hopper::gemm
