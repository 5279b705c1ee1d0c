// A queue of loads in flight, for kernels that stream through memory.
#pragma once

#include "device/cp_async.cuh"
#include "device/vector.cuh"

namespace verglas::gpu {

/// Each thread queues asynchronous copies into shared memory that it alone reads. So the copies cost no registers
/// while they are in flight, and no barrier. A stage holds `vectors` `Vector`s of 16 or 8 bytes for each thread.
///
/// Fill and `commit` kAhead stages. Then for each stage: fill and commit another, `advance`, and `read`.
template <class Vector, int Depth>
class Prefetcher {
 public:
  static constexpr int kAhead = Depth - 1, kBytes = sizeof(Vector);

  /// The dynamic shared memory that a block needs.
  static constexpr int shared_bytes(int threads, int vectors) { return Depth * vectors * threads * kBytes; }

  __device__ Prefetcher(int threads, int vectors)
      : vector_stride_(threads * kBytes), stage_bytes_(vectors * vector_stride_) {
    extern __shared__ uint4 prefetched[];
    base_ = shared_address(reinterpret_cast<Vector*>(prefetched) + threadIdx.x);
  }

  __device__ void request(int vector, const void* source) const { cp_async<kBytes>(address(vector), source); }

  /// Closes the stage being filled. The pipeline's next stage is the oldest, which is read and then filled again.
  __device__ void commit() {
    cp_async_commit();
    stage_ = stage_ == kAhead * stage_bytes_ ? 0 : stage_ + stage_bytes_;
  }

  /// Waits for the oldest stage.
  __device__ void advance() const { cp_async_wait<kAhead>(); }

  /// The result is garbage if this vector was not requested for the stage.
  __device__ Vector read(int vector) const {
    Vector x;
    if constexpr (kBytes == kVectorBytes) {
      asm volatile("ld.shared.v4.u32 {%0,%1,%2,%3}, [%4];"
                   : "=r"(x.words[0]), "=r"(x.words[1]), "=r"(x.words[2]), "=r"(x.words[3])
                   : "r"(address(vector)));
    } else {
      asm volatile("ld.shared.v2.u32 {%0,%1}, [%2];" : "=r"(x.words[0]), "=r"(x.words[1]) : "r"(address(vector)));
    }
    return x;
  }

 private:
  __device__ uint32_t address(int vector) const { return base_ + stage_ + vector * vector_stride_; }

  int vector_stride_, stage_bytes_, stage_ = 0;
  uint32_t base_;
};

}  // namespace verglas::gpu
