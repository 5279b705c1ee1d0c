// Synchronisation among the warps of a block, and with TMA.
#pragma once

#include <cuda/ptx>

#include "device/mma.cuh"
#include "device/opaque.cuh"

namespace verglas::hopper {

using gpu::shared_address;

constexpr int kWarpgroupThreads = 128;

/// An mbarrier in shared memory. A phase ends when all its arrivals, and all the bytes announced for it, are in.
class Barrier {
 public:
  /// One thread calls this; then `fence_barrier_init` and a block-wide barrier come before any use.
  __device__ void init(int arrivals) { cuda::ptx::mbarrier_init(&state_, arrivals); }

  __device__ void arrive() { cuda::ptx::mbarrier_arrive(&state_); }

  /// One arrival for the whole warp, after all that its lanes have done.
  __device__ void arrive_as_warp() {
    __syncwarp();
    if (threadIdx.x % 32 == 0) arrive();
  }

  /// Arrives, and announces that copies will deliver `bytes` in this phase.
  __device__ void arrive_expecting(int bytes) {
    cuda::ptx::mbarrier_arrive_expect_tx(cuda::ptx::sem_release, cuda::ptx::scope_cta, cuda::ptx::space_shared, &state_,
                                         bytes);
  }

  /// Waits for the end of phase number `phase`, counted from 0. Phase -1 has always ended. Only the parity is kept,
  /// so a waiter must never be two phases behind or ahead.
  __device__ void wait(int phase) const {
#ifdef VERGLAS_BARRIER_TIMEOUT
    for (const int64_t start = clock64(); !has_ended(phase);) {
      if (clock64() - start > int64_t{1} << 31) __trap();
    }
#else
    while (!has_ended(phase)) {
    }
#endif
  }

  __device__ uint32_t address() const { return shared_address(&state_); }

 private:
  __device__ bool has_ended(int phase) const { return cuda::ptx::mbarrier_try_wait_parity(&state_, phase & 1); }

  mutable uint64_t state_;
};

__device__ inline void fence_barrier_init() {
  cuda::ptx::fence_mbarrier_init(cuda::ptx::sem_release, cuda::ptx::scope_cluster);
}

/// Each thread that wrote shared memory calls this before the barrier after which wgmma or TMA reads it.
__device__ inline void fence_proxy_async() { cuda::ptx::fence_proxy_async(cuda::ptx::space_shared); }

/// A barrier among `threads` threads, in whole warps. `id` is 1 to 15; 0 is `__syncthreads`.
__device__ inline void named_barrier_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

/// x, which is the same in all lanes. The shuffle lets the compiler keep what follows from it in uniform registers.
__device__ inline int uniform(int x) { return __shfl_sync(gpu::kAllLanes, x, 0); }

/// This thread's warp in the block.
__device__ inline int warp_index() { return uniform(static_cast<int>(threadIdx.x) / 32); }

/// True in one lane of a converged warp, the same one each time.
__device__ inline bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

/// A warpgroup gives up registers, or claims those that others gave up. Each role must be one branch of a single
/// if-else in a kernel with `__launch_bounds__(threads, 1)`.
template <int Count>
__device__ void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}
template <int Count>
__device__ void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

}  // namespace verglas::hopper
