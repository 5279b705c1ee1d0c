// Kernels whose threads are numbered along one axis, and share nothing beyond a warp.
#pragma once

#include "device/launch.cuh"
#include "device/tensor.cuh"

namespace verglas::gpu {

constexpr int kFlatThreads = 256;

inline Grid flat_grid(int64_t threads, bool starts_early = false) {
  return {
      .blocks = dim3(ceil_div<int64_t>(threads, kFlatThreads)), .threads = kFlatThreads, .starts_early = starts_early};
}

__device__ inline int64_t thread_index() { return int64_t{blockIdx.x} * kFlatThreads + threadIdx.x; }

}  // namespace verglas::gpu
