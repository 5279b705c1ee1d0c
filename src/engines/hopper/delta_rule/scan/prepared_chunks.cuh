// The matrices that a prepare kernel leaves for a scan, and how one warp copies them into shared memory.
#pragma once

#include "device/cp_async.cuh"
#include "engines/hopper/delta_rule/scan/scan.cuh"

namespace verglas::hopper::delta_rule {

/// Every prepared chunk starts with T and P. Their core matrices above the diagonal are neither written nor read.
struct Triangles {
  CoreMatrices<kChunk, kChunk> t, p;
};

/// Starts to copy T, and P if `WithP`. Each lane arrives at `done` when its copies have landed. A proxy fence must come
/// between that and the MMAs. As bulk copies, one for each row of core matrices, they would take a microsecond to
/// issue.
template <bool WithP>
__device__ void start_copying(Triangles& target, const Triangles& source, Barrier& done) {
  constexpr int kRows = kChunk / 8, kPerMatrix = 128 / sizeof(uint4);
  const uint32_t to = shared_address(&target) + lane_index() * sizeof(uint4);
  const uint4* from = reinterpret_cast<const uint4*>(&source) + lane_index();
#pragma unroll
  for (int first = 0; first < (WithP ? 2 : 1) * kRows * kRows; first += 32 / kPerMatrix) {
    const int row = first / kRows % kRows, column = first % kRows;
    if (column <= row && column + lane_index() / kPerMatrix <= row)
      gpu::cp_async(to + first * 128, from + first * kPerMatrix);
  }
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(done.address()) : "memory");
}

template <bool WithP>
__device__ void prefetch_to_l2(const Triangles& source) {
  constexpr int kRows = kChunk / 8;
#pragma unroll
  for (int first = 0; first < (WithP ? 2 : 1) * kRows * kRows; first += 32) {
    const int matrix = first + lane_index();
    if (matrix % kRows <= matrix / kRows % kRows)
      gpu::prefetch_to_l2(reinterpret_cast<const std::byte*>(&source) + matrix * 128);
  }
}

}  // namespace verglas::hopper::delta_rule
