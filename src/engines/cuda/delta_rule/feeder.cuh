// How a sweep's block is given each chunk's record and values.
#pragma once

#include "device/async_copy.cuh"
#include "engines/cuda/delta_rule/blocks.cuh"
#include "engines/cuda/delta_rule/sweeps.cuh"

namespace verglas::cuda_engine::delta_rule {

constexpr int kSweepWarps = 4, kMostStages = 3;

/// A chunk's record, and each warp's two blocks of Z or dO.
constexpr int stage_bytes(const Record& record) { return record.bytes() + 2 * kSweepWarps * record.block_bytes(); }

/// The largest record does not fit the 99 KiB that every GPU has, and is read where it lies.
constexpr bool is_staged(const Record& record) { return stage_bytes({record.planes, record.key_blocks}) <= 99 * 1024; }

/// Brings the chunks of a sweep through a ring of stages in shared memory, or hands them over where they lie.
template <int Planes, int KeyBlocks>
class Feeder {
 public:
  struct Chunk {
    const char *record, *values;
  };

  /// Chunk i of `count` is item `first + i stride`. `values` is absent for a warp that reads none.
  __device__ Feeder(const Items& records, const Items& values, int column, int64_t first, int stride, int64_t count,
                    SweepShape shape)
      : records_(records),
        values_(values),
        column_(column),
        first_(first),
        count_(count),
        stride_(stride),
        stages_(shape.stages),
        carriers_(shape.carriers) {
    for (int i = 0; kStaged && i < stages_ - 1; ++i) request(i, i);
  }

  __device__ int64_t item(int64_t i) const { return first_ + i * stride_; }

  /// All threads of the block call this for each i in turn.
  __device__ Chunk next(int64_t i) {
    if constexpr (!kStaged) return {records_[item(i)], values_ ? values_of(i) : nullptr};
    if (stages_ == 1) {
      __syncthreads();
      request(i, 0);
    }
    stages_ == kMostStages ? gpu::wait_for_copies<kMostStages - 2>() : gpu::wait_for_copies<0>();
    __syncthreads();
    // Every warp is now done with the chunk before, whose stage is filled again.
    if (stages_ > 1) request(i + stages_ - 1, (current_ == 0 ? stages_ : current_) - 1);
    const char* record = stage(current_);
    current_ = current_ + 1 == stages_ ? 0 : current_ + 1;
    return {record, values_ ? record + record_bytes() + warp() * kValueBytes : nullptr};
  }

 private:
  static constexpr bool kStaged = is_staged({Planes, KeyBlocks});
  static constexpr int kLeastBytes = Record{Planes, KeyBlocks, true}.bytes(),
                       kMostBytes = Record{Planes, KeyBlocks}.bytes();
  static constexpr int kValueBytes = 2 * Factor<Planes>::kBytes;

  __device__ int record_bytes() const { return static_cast<int>(records_.item_bytes); }
  __device__ char* stage(int index) const {
    extern __shared__ uint4 ring[];
    return reinterpret_cast<char*>(ring) + index * (record_bytes() + kSweepWarps * kValueBytes);
  }

  __device__ const char* values_of(int64_t i) const { return values_[item(i)] + column_ * kValueBytes; }

  __device__ void request(int64_t i, int index) const {
    if (i < count_) {
      // A record is copied in four shares, by all the warps or by the two that carry nothing.
      constexpr int kRoundBytes = 16 * 32 * kSweepWarps;
#pragma unroll 1
      for (int share = carriers_ == kSweepWarps || warp() >= carriers_ ? warp() : -1; share >= 0; share -= carriers_) {
        const int first = 512 * share + 16 * lane();
        char* target = stage(index) + first;
        const char* source = records_[item(i)] + first;
        unrolled<gpu::ceil_div(kMostBytes, kRoundBytes)>([&](int n) {
          const int at = n * kRoundBytes;
          if (at + kRoundBytes <= kLeastBytes || at + first < record_bytes()) gpu::copy_async(target + at, source + at);
        });
      }
      char* target = stage(index) + record_bytes() + warp() * kValueBytes + 16 * lane();
      if (values_)
        unrolled<2 * Planes>([&](int n) { gpu::copy_async(target + 512 * n, values_of(i) + 16 * lane() + 512 * n); });
    }
    gpu::commit_copies();
  }

  Items records_, values_;
  int column_;
  int64_t first_, count_;
  int stride_, stages_, carriers_, current_ = 0;
};

}  // namespace verglas::cuda_engine::delta_rule
