// Synchronisation among the warps of a block, and with TMA.
#pragma once

#include "device/mma.cuh"
#include "device/opaque.cuh"

namespace verglas::hopper {

using gpu::shared_address;

constexpr int kWarpgroupThreads = 128;

/// An mbarrier in shared memory. A phase ends when all its arrivals, and all the bytes announced for it, are in.
class Barrier {
 public:
  /// One thread calls this; then `fence_barrier_init` and a block-wide barrier come before any use.
  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  __device__ void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory"); }

  /// One arrival for the whole warp, after all that its lanes have done.
  __device__ void arrive_as_warp() {
    __syncwarp();
    if (threadIdx.x % 32 == 0) arrive();
  }

  /// Arrives, and announces that copies will deliver `bytes` in this phase.
  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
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
  __device__ bool has_ended(int phase) const {
    uint32_t ended;
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
                 : "=r"(ended)
                 : "r"(address()), "r"(phase & 1)
                 : "memory");
    return ended != 0;
  }

  uint64_t state_;
};

__device__ inline void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

/// Each thread that wrote shared memory calls this before the barrier after which wgmma or TMA reads it.
__device__ inline void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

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
