// Copies what an earlier kernel prepared for a chunk into a sweep's shared memory.
#pragma once

#include "engines/hopper/delta_rule/scan/sweep.cuh"

namespace verglas::hopper::delta_rule {

/// A record starts with these. Their tiles above the diagonal are neither written nor read.
struct Triangles {
  Tiled<kChunk, kChunk> t, p;
};

/// The part of each record that one lane of a warpgroup copies: a row of tiles of T or P up to the diagonal, or what
/// follows them. A warp issues its lanes' copies one by one, so the parts are dealt out to all four.
template <class Config, class Record>
class RecordCopier {
 public:
  /// Only the first `used_bytes` of a record are needed.
  __device__ RecordCopier(const KeyInputs& in, const SweepArguments& args, const Task<Config>& task, int warp,
                          int used_bytes = sizeof(Record))
      : in_(in), records_(static_cast<const Record*>(args.records)), task_(task) {
    constexpr int kRows = kChunk / 8, kRowBytes = sizeof(Triangles::t) / kRows;
    const int index = lane_index() * kBlocks + warp;
    offset_ = index * kRowBytes;
    bytes_ = index == 2 * kRows                          ? used_bytes - offset_
             : index < (Config::kReadsQ ? 2 : 1) * kRows ? (index % kRows + 1) * kRowBytes / kRows
                                                         : 0;
    warp_bytes_ = __reduce_add_sync(gpu::kAllLanes, bytes_);
  }

  /// Each warp arrives at `done` once.
  __device__ void start(Record& target, unsigned step, Barrier& done) const {
    if (lane_index() == 0) done.arrive_expecting(warp_bytes_);
    __syncwarp();
    if (bytes_ > 0) bulk_load(reinterpret_cast<std::byte*>(&target) + offset_, source(step), bytes_, done);
  }

  __device__ void prefetch(unsigned step) const {
    if (bytes_ > 0 && step < task_.steps()) bulk_prefetch_to_l2(source(step), bytes_);
  }

 private:
  __device__ const std::byte* source(unsigned step) const {
    return reinterpret_cast<const std::byte*>(records_ + task_.place(in_, step)) + offset_;
  }

  const KeyInputs& in_;
  const Record* records_;
  const Task<Config>& task_;
  int offset_, bytes_, warp_bytes_;
};

}  // namespace verglas::hopper::delta_rule
