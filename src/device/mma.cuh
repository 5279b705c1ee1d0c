// Warp-level matrix instructions of sm_80 and later, with float32 accumulators.
//
// With row = lane / 4 and column = 2 (lane % 4), a lane holds these 16-bit elements, two adjacent columns to a
// register:
//   A, 16 x 16:  a[0] (row, column)   a[1] (row + 8, column)   a[2] (row, column + 8)   a[3] (row + 8, column + 8)
//   B, 16 x 8, as the 8 x 16 matrix B':  b0 (row, column)   b1 (row, column + 8)
//   D, 16 x 8, one float each:  d[0], d[1] (row, column)   d[2], d[3] (row + 8, column)
#pragma once

#include "device/math.cuh"

namespace verglas::gpu {

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/// D += A B.
template <class T>
__device__ void mma_16x8x16(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define VERGLAS_MMA(TYPE)                                    \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "         \
      "{%0,%1,%2,%3};"                                       \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, bf16>) {
    VERGLAS_MMA("bf16");
  } else {
    VERGLAS_MMA("f16");
  }
#undef VERGLAS_MMA
}

/// The same over the first 8 columns of A and rows of B.
template <class T>
__device__ void mma_16x8x8(float (&d)[4], uint32_t a0, uint32_t a1, uint32_t b0) {
#define VERGLAS_MMA(TYPE)                                                                                       \
  asm("mma.sync.aligned.m16n8k8.row.col.f32." TYPE "." TYPE ".f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                                          \
      : "r"(a0), "r"(a1), "r"(b0))
  if constexpr (std::is_same_v<T, bf16>) {
    VERGLAS_MMA("bf16");
  } else {
    VERGLAS_MMA("f16");
  }
#undef VERGLAS_MMA
}

/// D += A B in TF32, for A of 16 x 8. A register holds one element, in column lane % 4 or the one 4 further.
__device__ inline void mma_tf32(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

/// Loads four 8 x 8 matrices from shared memory. Lane 8 m + r gives the address of row r of matrix m.
template <bool Transposed = false>
__device__ void ldmatrix(uint32_t (&x)[4], uint32_t row_address) {
#define VERGLAS_LDMATRIX(MODE)                                                         \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" MODE ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])                        \
               : "r"(row_address)                                                      \
               : "memory")
  if constexpr (Transposed) {
    VERGLAS_LDMATRIX(".trans");
  } else {
    VERGLAS_LDMATRIX("");
  }
#undef VERGLAS_LDMATRIX
}

/// The transpose of an 8 x 8 matrix that is held in one register of each lane.
__device__ inline uint32_t transpose_8x8(uint32_t x) {
  uint32_t y;
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(y) : "r"(x));
  return y;
}

}  // namespace verglas::gpu
