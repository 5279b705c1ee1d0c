// Copies what an earlier kernel prepared for a chunk into a scan's shared memory.
#pragma once

#include "engines/hopper/delta_rule/scan/scan.cuh"

namespace verglas::hopper::delta_rule {

/// Every prepared chunk starts with T and P. Their core matrices above the diagonal are neither written nor read.
struct Triangles {
  CoreMatrices<kChunk, kChunk> t, p;
};

/// Copies a prepared chunk with one bulk copy for each lane: a row of core matrices of T or P up to the diagonal, or
/// all that follows the two. A warp issues its lanes' copies one after another, so they are spread over all four warps.
template <class Config, class Prepared>
class PreparedChunkCopier {
 public:
  /// Only the first `used_bytes` of a prepared chunk are needed.
  __device__ PreparedChunkCopier(const KeyInputs& in, const ScanArguments& args, const Task<Config>& task, int warp,
                                 int used_bytes = sizeof(Prepared))
      : in_(in), prepared_chunks_(static_cast<const Prepared*>(args.prepared_chunks)), task_(task) {
    constexpr int kRows = kChunk / 8, kRowBytes = sizeof(Triangles::t) / kRows;
    const int index = lane_index() * kFragments + warp;
    offset_ = index * kRowBytes;
    bytes_ = index == 2 * kRows                          ? used_bytes - offset_
             : index < (Config::kReadsQ ? 2 : 1) * kRows ? (index % kRows + 1) * kRowBytes / kRows
                                                         : 0;
    warp_bytes_ = __reduce_add_sync(gpu::kAllLanes, bytes_);
  }

  /// Each warp arrives at `done` once.
  __device__ void start(Prepared& target, unsigned step, Barrier& done) const {
    if (lane_index() == 0) done.arrive_expecting(warp_bytes_);
    __syncwarp();
    if (bytes_ > 0) bulk_load(reinterpret_cast<std::byte*>(&target) + offset_, source(step), bytes_, done);
  }

  __device__ void prefetch(unsigned step) const {
    if (bytes_ > 0 && step < task_.steps()) bulk_prefetch_to_l2(source(step), bytes_);
  }

 private:
  __device__ const std::byte* source(unsigned step) const {
    return reinterpret_cast<const std::byte*>(prepared_chunks_ + task_.place(in_, step)) + offset_;
  }

  const KeyInputs& in_;
  const Prepared* prepared_chunks_;
  const Task<Config>& task_;
  int offset_, bytes_, warp_bytes_;
};

}  // namespace verglas::hopper::delta_rule
