// The MMAs of one k-tile, for a warp's 64 x 64 part of the result.
#pragma once

#include "engines/cuda/matmul/panel.cuh"

namespace verglas::cuda_engine::gemm {

/// [16 rows][8 columns], each in the register form of D.
using Accumulators = float[4][8][4];

/// 16 of k, of 16-bit operands, for the first `Rows` of the accumulators.
template <class T, bool TransposedA, bool TransposedB, int Rows = kSide>
struct Slice {
  uint32_t a[Rows / 16][4], b[4][4];

  __device__ __forceinline__ void load(uint32_t a_slab, uint32_t b_slab, int slice, int beyond = 0) {
    unrolled<Rows / 16>([&](int i) { load_fragment<TransposedA, false>(a[i], a_slab, i, slice, beyond); });
    unrolled<4>([&](int j) { load_fragment<TransposedB, true>(b[j], b_slab, j, slice, beyond); });
  }

  __device__ __forceinline__ void add_to(Accumulators& acc) const {
    unrolled<Rows / 16>([&](int i) {
      unrolled<8>([&](int j) { gpu::mma_16x8x16<T>(acc[i][j], a[i], b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]); });
    });
  }
};

template <class T, bool TransposedB>
__device__ __forceinline__ void multiply_16_bit(Accumulators& acc, uint32_t a_slab, uint32_t b_slab) {
#pragma unroll 1
  for (int i = 0; i < 4; ++i) {
    Slice<T, false, TransposedB> slice;
    slice.load(a_slab, b_slab, i);
    slice.add_to(acc);
  }
}

/// A float32 fragment as the sum of two in TF32. If both are used, the first stays finite, or the second would be NaN.
template <bool UsesLow>
struct SplitFragment {
  uint32_t high[4], low[4];

  __device__ __forceinline__ void load(uint32_t slab, int i, int slice) {
    load_fragment<false, false>(low, slab, i, slice);
    unrolled<4>([&](int r) {
      if constexpr (UsesLow) {
        asm("cvt.rna.satfinite.tf32.f32 %0, %1;" : "=r"(high[r]) : "f"(float_of(low[r])));
      } else {
        asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(high[r]) : "f"(float_of(low[r])));
      }
      low[r] = bits_of(float_of(low[r]) - float_of(high[r]));
    });
  }
};

/// If `Full`, three TF32 MMAs give float32's precision. They are added outside the tensor cores, which truncate.
template <bool Full>
__device__ __forceinline__ void multiply_floats(Accumulators& acc, uint32_t a_slab, uint32_t b_slab) {
#pragma unroll 1
  for (int slice = 0; slice < 4; ++slice) {
    SplitFragment<Full> a[4];
    unrolled<4>([&](int i) { a[i].load(a_slab, i, slice); });
    unrolled<4>([&](int pair) {
      SplitFragment<Full> b;
      b.load(b_slab, pair, slice);
      unrolled<8>([&](int n) {
        const int i = n / 2, j = n % 2;
        float (&sum)[4] = acc[i][2 * pair + j];
        if constexpr (Full) {
          float d[4] = {};
          gpu::mma_tf32(d, a[i].low, b.high[j], b.high[j + 2]);
          gpu::mma_tf32(d, a[i].high, b.low[j], b.low[j + 2]);
          gpu::mma_tf32(d, a[i].high, b.high[j], b.high[j + 2]);
          unrolled<4>([&](int r) { sum[r] += d[r]; });
        } else {
          gpu::mma_tf32(sum, a[i].high, b.high[j], b.high[j + 2]);
        }
      });
    });
  }
}

}  // namespace verglas::cuda_engine::gemm
