// The scan's producer, which brings each prepared chunk and its values into shared memory.
#pragma once

#include "device/cp_async.cuh"
#include "engines/cuda/delta_rule/blocks.cuh"
#include "engines/cuda/delta_rule/scan.cuh"

namespace verglas::cuda_engine::delta_rule {

constexpr int kScanWarps = 4, kMostStages = 3;

/// A stage holds a prepared chunk, and each warp's two blocks of Z or dO.
constexpr int stage_bytes(const PreparedChunk& prepared) {
  return prepared.bytes() + 2 * kScanWarps * prepared.block_bytes();
}

/// The largest prepared chunk does not fit the 99 KiB that every GPU has. It is read straight from global memory.
constexpr bool is_staged(const PreparedChunk& prepared) {
  return stage_bytes({prepared.planes, prepared.key_blocks}) <= 99 * 1024;
}

/// A cp.async pipeline of a scan's chunks. Chunks that are not staged are handed over as global addresses.
template <int Planes, int KeyBlocks>
class Producer {
 public:
  struct Chunk {
    const char *prepared, *values;
  };

  /// Chunk i of `count` is item `first + i stride`. `values` is absent for a warp that reads none.
  __device__ Producer(const Items& prepared_chunks, const Items& values, int column, int64_t first, int stride,
                      int64_t count, ScanShape shape)
      : prepared_chunks_(prepared_chunks),
        values_(values),
        column_(column),
        first_(first),
        count_(count),
        stride_(stride),
        stages_(shape.stages),
        consumers_(shape.consumers) {
    for (int i = 0; kStaged && i < stages_ - 1; ++i) request(i, i);
  }

  __device__ int64_t item(int64_t i) const { return first_ + i * stride_; }

  /// All threads of the block call this for each i in turn.
  __device__ Chunk next(int64_t i) {
    if constexpr (!kStaged) return {prepared_chunks_[item(i)], values_ ? values_of(i) : nullptr};
    if (stages_ == 1) {
      __syncthreads();
      request(i, 0);
    }
    stages_ == kMostStages ? gpu::cp_async_wait<kMostStages - 2>() : gpu::cp_async_wait<0>();
    __syncthreads();
    // Every warp is now done with the chunk before, whose stage is filled again.
    if (stages_ > 1) request(i + stages_ - 1, (current_ == 0 ? stages_ : current_) - 1);
    const char* prepared = stage(current_);
    current_ = current_ + 1 == stages_ ? 0 : current_ + 1;
    return {prepared, values_ ? prepared + prepared_bytes() + warp() * kValueBytes : nullptr};
  }

 private:
  static constexpr bool kStaged = is_staged({Planes, KeyBlocks});
  static constexpr int kLeastBytes = PreparedChunk{Planes, KeyBlocks, true}.bytes(),
                       kMostBytes = PreparedChunk{Planes, KeyBlocks}.bytes();
  static constexpr int kValueBytes = 2 * Factor<Planes>::kBytes;

  __device__ int prepared_bytes() const { return static_cast<int>(prepared_chunks_.item_bytes); }
  __device__ char* stage(int index) const {
    extern __shared__ uint4 stages[];
    return reinterpret_cast<char*>(stages) + index * (prepared_bytes() + kScanWarps * kValueBytes);
  }

  __device__ const char* values_of(int64_t i) const { return values_[item(i)] + column_ * kValueBytes; }

  __device__ void request(int64_t i, int index) const {
    if (i < count_) {
      // A prepared chunk is copied in four shares: by all four warps, or by the two that are not consumers.
      constexpr int kPassBytes = 16 * 32 * kScanWarps;
#pragma unroll 1
      for (int share = consumers_ == kScanWarps || warp() >= consumers_ ? warp() : -1; share >= 0;
           share -= consumers_) {
        const int first = 512 * share + 16 * lane();
        char* target = stage(index) + first;
        const char* source = prepared_chunks_[item(i)] + first;
        unrolled<gpu::ceil_div(kMostBytes, kPassBytes)>([&](int n) {
          const int at = n * kPassBytes;
          if (at + kPassBytes <= kLeastBytes || at + first < prepared_bytes()) gpu::cp_async(target + at, source + at);
        });
      }
      char* target = stage(index) + prepared_bytes() + warp() * kValueBytes + 16 * lane();
      if (values_)
        unrolled<2 * Planes>([&](int n) { gpu::cp_async(target + 512 * n, values_of(i) + 16 * lane() + 512 * n); });
    }
    gpu::cp_async_commit();
  }

  Items prepared_chunks_, values_;
  int column_;
  int64_t first_, count_;
  int stride_, stages_, consumers_, current_ = 0;
};

}  // namespace verglas::cuda_engine::delta_rule
