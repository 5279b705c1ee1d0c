// wgmma, the asynchronous MMA of a warpgroup: D (64 x N, float32) += A (64 x k) B (k x N), where k is 32 bytes.
//
// Warp w holds rows 16 w to 16 w + 15. With row = lane / 4 and column = 2 (lane % 4), d[4 i] and d[4 i + 1] are at
// (row, 8 i + column), and d[4 i + 2] and d[4 i + 3] eight rows below. So eight consecutive accumulators, rounded in
// pairs, are the register form of A for one step.
#pragma once

#include "engines/hopper/ptx/barrier.cuh"
#include "engines/hopper/ptx/wgmma_shapes.cuh"

namespace verglas::hopper {

/// Which axis of an operand is contiguous in shared memory: the one that is summed over, or the other.
enum class Major : int { k = 0, mn = 1 };

/// An operand in shared memory, in rows of 128 bytes with TMA's 128-byte swizzle, from a 1024-byte boundary.
///
/// Major::k: a row is one m or n, and a step of k is 32 bytes along it.
/// Major::mn (16-bit types only): a row is one k, and a step is 16 rows; each further 64 of n are `tile_bytes` away.
template <Major Order>
struct SharedOperand {
  uint32_t low;
  /// Eight rows are 1024 bytes, and they are swizzled.
  uint32_t high = 1024 >> 4 | 1 << 30;

  __device__ static SharedOperand at(uint32_t address, int tile_bytes = 16) {
    return {(address & 0x3FFFF) >> 4 | static_cast<uint32_t>(tile_bytes) >> 4 << 16};
  }
  /// Instead, 8 x 8 matrices of 128 contiguous bytes each, this far apart along k and along m or n.
  __device__ static SharedOperand unswizzled(uint32_t address, int k_bytes, int mn_bytes) {
    return {at(address, k_bytes).low, static_cast<uint32_t>(mn_bytes) >> 4};
  }
  __device__ SharedOperand plus_bytes(int bytes) const { return {low + (bytes >> 4), high}; }
  __device__ uint64_t descriptor() const { return uint64_t{high} << 32 | low; }
};

/// One step of k, on bf16, fp16 or e4m3. Without `add`, D's old value is dropped.
template <class T, int Count, Major OrderA, Major OrderB>
__device__ void wgmma(float (&d)[Count], SharedOperand<OrderA> a, SharedOperand<OrderB> b, bool add = true) {
  detail::Wgmma<2 * Count>::template issue<T, static_cast<int>(OrderA), static_cast<int>(OrderB)>(d, a.descriptor(),
                                                                                                  b.descriptor(), add);
}

/// The same with A in registers, which must not change until the MMA has been waited for.
template <class T, int Count, Major OrderB>
__device__ void wgmma(float (&d)[Count], const uint32_t (&a)[4], SharedOperand<OrderB> b, bool add = true) {
  detail::Wgmma<2 * Count>::template issue<T, static_cast<int>(OrderB)>(d, a, b.descriptor(), add);
}

/// Stops the compiler from moving its own reads and writes of these registers across this point.
template <int Count>
__device__ void fence_operand(float (&x)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+f"(x[i])::"memory");
}
template <int Steps>
__device__ void fence_operand(uint32_t (&x)[Steps][4]) {
#pragma unroll
  for (int i = 0; i < 4 * Steps; ++i) asm volatile("" : "+r"(x[i / 4][i % 4])::"memory");
}

/// wgmma.fence, which comes before a batch of MMAs. Pass the registers of theirs that ordinary instructions have
/// written.
template <class... Registers>
__device__ void wgmma_fence(Registers&... written) {
  (fence_operand(written), ...);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

/// Commits the MMAs issued so far as one batch.
__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Waits for all but the last `Pending` batches. Name the accumulators that are read next.
template <int Pending, class... Registers>
__device__ void wgmma_wait(Registers&... results) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
  (fence_operand(results), ...);
}

/// The byte offset of 16-byte vector `vec` of row `row` in a swizzled operand.
__host__ __device__ constexpr int swizzled(int row, int vec) { return row * 128 + ((vec ^ row) & 7) * 16; }

/// The inverse of `gpu::ldmatrix`.
template <bool Transposed = false>
__device__ void stmatrix(uint32_t row_address, const uint32_t (&x)[4]) {
#define VERGLAS_STMATRIX(MODE)                                                                                        \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" MODE ".shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(row_address), "r"(x[0]), \
               "r"(x[1]), "r"(x[2]), "r"(x[3])                                                                        \
               : "memory")
  if constexpr (Transposed) {
    VERGLAS_STMATRIX(".trans");
  } else {
    VERGLAS_STMATRIX("");
  }
#undef VERGLAS_STMATRIX
}

}  // namespace verglas::hopper
