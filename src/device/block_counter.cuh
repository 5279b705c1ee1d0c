#pragma once

#include "device/block_scan.cuh"

namespace verglas::gpu {

/// Counts the items that pass a test, in their order. The whole block calls `add`, with an item for each thread.
class BlockCounter {
 public:
  /// Returns how many passed before this thread's.
  __device__ int add(bool passes) {
    __shared__ int totals[32];
    const int before = count_ + block_scan<int>(passes, totals, [](int a, int b) { return a + b; }) - passes;
    count_ += __syncthreads_count(passes);
    return before;
  }
  __device__ int count() const { return count_; }

 private:
  int count_ = 0;
};

}  // namespace verglas::gpu
