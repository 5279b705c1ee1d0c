// The mainloop for four-bit weights and few tokens, which should be bound by reading the weights. A k-tile takes a
// whole cache line of each row. It uses mma.sync instead of wgmma, for two reasons: mma.sync does not stall the warp
// while that dequantises the next weights, and it lets each lane choose its positions along k, so a lane takes 32
// adjacent ones.
#pragma once

#include "device/vector.cuh"
#include "engines/hopper/matmul/narrow_weights.cuh"

namespace verglas::hopper::gemm {

struct FourBitDecode : RowMajorLoads<128, 4> {
  using Usual = EpilogueConfigs<kPlain, kSwiglu>;
  static constexpr int kTokens = 16, kTileK = 256, kStages = 4;

  /// The scales' codes, as [row][part]. The consumers convert them, because one helper warp could not keep up.
  struct Extra {
    uint32_t codes[kColumns * 4];
  };

  struct Scales : ScaleCodes<4> {
    using ScaleCodes::ScaleCodes;

    __device__ __forceinline__ void publish(Extra& extra, const Arguments& /*args*/) const {
      unrolled<kEach>([&](int i) { extra.codes[32 * i + threadIdx.x % 32] = codes[i]; });
    }
  };

  template <class StageIterator>
  __device__ __forceinline__ static void multiply(float (&acc)[2][8], StageIterator& stages, const Arguments& args,
                                                  const WorkTile& tile, int half) {
    const int q = threadIdx.x % 4;
#pragma unroll 1
    for (int k_tile = 0; k_tile < tile.k_tiles; ++k_tile, stages.advance()) {
      stages.wait_until_full();
      uint32_t scales[2][4];
      with_scale_type(args.w.encoding, [&](auto widen) {
        unrolled<8>([&](int n) {
          scales[n / 4][n % 4] =
              widen(stages.extra().codes[(128 * half + row_of(n % 4)) * 4 + n / 4 * 2 + q / 2], q % 2);
        });
      });
      with_constant<1, 2, 1>(gpu::ceil_div(tile.rows, 8), [&](auto eights) VERGLAS_INLINED {
        unrolled<2>(
            [&](int i) { add_vector<decltype(eights)::value>(acc, stages.stage(), half, 4 * i + q, scales[i]); });
      });
      stages.release(stages.index());
    }
  }

 private:
  // This lane's four rows of its half of the weights.
  __device__ static int row_of(int i) {
    return i / 2 * 64 + threadIdx.x / 32 % 4 * 16 + i % 2 * 8 + threadIdx.x % 32 / 4;
  }

  // Values j and j + 4 of the eight in a word.
  __device__ __forceinline__ static __nv_bfloat162 expand_pair(uint32_t word, int j) {
    const uint32_t codes = (j < 2 ? word : word >> 8) & 0x000F000F << j % 2 * 4;
    return widen_e2m1(codes * ((1 << 6 | 1 << 12) >> j % 2 * 4));
  }

  // Multiplies 16-byte vector `vec` of this lane's four rows of weights by `Eights` groups of eight tokens.
  template <int Eights, class Stage>
  __device__ __forceinline__ static void add_vector(float (&acc)[2][8], const Stage& stage, int half, int vec,
                                                    const uint32_t (&scales)[4]) {
    const int token = threadIdx.x % 32 / 4;
    gpu::Vector<gpu::bf16> packed[4];
    unrolled<4>([&](int i) { packed[i] = gpu::Vector<gpu::bf16>::load(stage.w[half] + swizzled(row_of(i), vec)); });
    unrolled<4>([&](int word) {
      uint32_t x[Eights][4];
      unrolled<Eights>([&](int eight) {
        const auto values = gpu::Vector<gpu::bf16>::load(stage.x + vec / 2 * kTokens * 128 +
                                                         swizzled(8 * eight + token, vec % 2 * 4 + word));
        unrolled<4>([&](int j) {
          x[eight][j] = __byte_perm(values.words[j / 2], values.words[j / 2 + 2], j % 2 == 0 ? 0x5410 : 0x7632);
        });
      });
      unrolled<4>([&](int n) {
        const int slab = n % 2, j = n / 2 * 2;
        uint32_t weights[4];
        unrolled<4>([&](int r) {
          const int i = 2 * slab + r % 2;
          const auto scale = reinterpret_cast<const __nv_bfloat162&>(scales[i]);
          const __nv_bfloat162 pair = __hmul2(expand_pair(packed[i].words[word], j + r / 2),
                                              word < 2 ? __low2bfloat162(scale) : __high2bfloat162(scale));
          weights[r] = reinterpret_cast<const uint32_t&>(pair);
        });
        unrolled<Eights>([&](int eight) {
          gpu::mma_16x8x16<gpu::bf16>(reinterpret_cast<float (&)[4]>(acc[slab][4 * eight]), weights, x[eight][j],
                                      x[eight][j + 1]);
        });
      });
    });
  }
};

}  // namespace verglas::hopper::gemm
