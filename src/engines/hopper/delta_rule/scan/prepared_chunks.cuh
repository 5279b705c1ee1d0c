// The matrices that a prepare kernel leaves for a scan, and how one warp copies them into shared memory.
#pragma once

#include "device/cp_async.cuh"
#include "engines/hopper/delta_rule/scan/scan.cuh"

namespace verglas::hopper::delta_rule {

/// Every prepared chunk starts with T and P. Their core matrices above the diagonal are neither written nor read.
struct Triangles {
  CoreMatrices<kChunk, kChunk> t, p;
};

/// One warp waits until the chunk of `step` is prepared, if the prepare kernel overlaps the scan. Reading a flag
/// takes half a step, so each lane looks at a later chunk. `known` counts the steps that have been seen to be ready.
template <class Config>
__device__ void await_prepared(const KeyInputs& in, const ReadyFlags& ready, const Task<Config>& task, unsigned step,
                               unsigned& known) {
  if (!ready || step < known) return;
  const int place = task.place(in, min(step + lane_index(), task.steps - 1));
  while (known == step) known += __clz(__brev(__ballot_sync(gpu::kAllLanes, !ready.is_set(place))));
  __syncwarp();
  ReadyFlags::fence();
}

/// A warpgroup copies a prepared chunk with one bulk copy for each lane: a row of core matrices of T or P up to the
/// diagonal, or all that follows the two. A warp issues its lanes' copies one after another, so they are spread over
/// all four.
class TriangleCopier {
 public:
  /// `bytes` counts the triangles and what follows them.
  __device__ TriangleCopier(int warp, bool with_p, int bytes) {
    constexpr int kRows = kChunk / 8, kRowBytes = sizeof(Triangles::t) / kRows;
    const int index = lane_index() * kFragments + warp;
    offset_ = index * kRowBytes;
    bytes_ = index == 2 * kRows                 ? bytes - offset_
             : index < (with_p ? 2 : 1) * kRows ? (index % kRows + 1) * kRowBytes / kRows
                                                : 0;
    warp_bytes_ = __reduce_add_sync(gpu::kAllLanes, bytes_);
  }

  /// Each warp arrives at `done` once.
  __device__ void start(Triangles& target, const Triangles& source, Barrier& done) const {
    if (lane_index() == 0) done.arrive_expecting(warp_bytes_);
    __syncwarp();
    if (bytes_ == 0) return;
    bulk_load(reinterpret_cast<std::byte*>(&target) + offset_, reinterpret_cast<const std::byte*>(&source) + offset_,
              bytes_, done);
  }

 private:
  int offset_, bytes_, warp_bytes_;
};

/// One warp instead starts to copy T, and P if `WithP`. Each lane arrives at `done` when its copies have landed. A
/// proxy fence must come between that and the MMAs. As bulk copies, one for each row of core matrices, they would take
/// a microsecond to issue.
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
