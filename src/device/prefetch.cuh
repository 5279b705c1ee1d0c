// A queue of loads in flight, for kernels that stream through memory.
#pragma once

#include "device/async_copy.cuh"
#include "device/pack.cuh"

namespace verglas::gpu {

/// Each thread queues asynchronous copies into shared memory that it alone reads. So the copies cost no registers
/// while they are in flight, and no barrier. A stage holds one `Vector`, of 16 or 8 bytes, in each of `slots` slots.
///
/// Fill and `commit` kAhead stages. Then for each stage: fill and commit another, `advance`, and `read`.
template <class Vector, int Depth>
class Prefetcher {
 public:
  static constexpr int kAhead = Depth - 1, kBytes = sizeof(Vector);

  /// The dynamic shared memory that a block needs.
  static constexpr int shared_bytes(int threads, int slots) { return Depth * slots * threads * kBytes; }

  __device__ Prefetcher(int threads, int slots) : slot_bytes_(threads * kBytes), stage_bytes_(slots * slot_bytes_) {
    extern __shared__ uint4 prefetched[];
    base_ = shared_address(reinterpret_cast<Vector*>(prefetched) + threadIdx.x);
  }

  __device__ void request(int slot, const void* source) const {
    if constexpr (kBytes == kPackBytes) {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address(slot)), "l"(source) : "memory");
    } else {
      asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(address(slot)), "l"(source) : "memory");
    }
  }

  /// Closes the stage being filled. The ring's next stage is the oldest, which is read and then filled again.
  __device__ void commit() {
    commit_copies();
    stage_ = stage_ == kAhead * stage_bytes_ ? 0 : stage_ + stage_bytes_;
  }

  /// Waits for the oldest stage.
  __device__ void advance() const { wait_for_copies<kAhead>(); }

  /// Garbage if the slot was not requested.
  __device__ Vector read(int slot) const {
    Vector x;
    if constexpr (kBytes == kPackBytes) {
      asm volatile("ld.shared.v4.u32 {%0,%1,%2,%3}, [%4];"
                   : "=r"(x.words[0]), "=r"(x.words[1]), "=r"(x.words[2]), "=r"(x.words[3])
                   : "r"(address(slot)));
    } else {
      asm volatile("ld.shared.v2.u32 {%0,%1}, [%2];" : "=r"(x.words[0]), "=r"(x.words[1]) : "r"(address(slot)));
    }
    return x;
  }

 private:
  __device__ uint32_t address(int slot) const { return base_ + stage_ + slot * slot_bytes_; }

  int slot_bytes_, stage_bytes_, stage_ = 0;
  uint32_t base_;
};

}  // namespace verglas::gpu
