// Moves data toward a thread before it is needed, on sm_80 and later.
#pragma once

#include "device/mma.cuh"

namespace verglas::gpu {

__device__ inline void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

/// Starts a copy of 16 or 8 aligned bytes from global memory to a shared address. Only the former can bypass L1.
template <int Bytes = 16>
__device__ void cp_async(uint32_t shared, const void* global) {
  if constexpr (Bytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared), "l"(global) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared), "l"(global), "n"(Bytes) : "memory");
  }
}
__device__ inline void cp_async(void* shared, const void* global) { cp_async(shared_address(shared), global); }

/// Starts a copy of 16 aligned bytes to a shared address, or of zeros if `present` is 0. Then nothing is read,
/// and `global` may be any address.
__device__ inline void cp_async_zfill(uint32_t shared, const std::byte* global, uint32_t present) {
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }" ::"r"(shared),
               "l"(global), "r"(present)
               : "memory");
}

/// Whether lines of `bytes` that are `stride` apart are whole such copies, with a stride that takes one multiplication.
inline bool are_whole_copies(int64_t bytes, int64_t stride) {
  return bytes % 16 == 0 && 0 <= stride && stride <= UINT32_MAX;
}

/// Makes one group of the copies that this thread has started since the last.
__device__ inline void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits until at most `Pending` of this thread's groups are unfinished.
template <int Pending>
__device__ void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

}  // namespace verglas::gpu
