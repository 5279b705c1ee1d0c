// Variable-length scheduling: assigns sequences to blocks, without the host knowing their lengths.
//
// A block takes one head of one segment. A segment is a whole sequence, or one split of a sequence that is so long that
// it would keep a few SMs busy while the rest stood idle. A small kernel lists the segments longest first, which is the
// order in which blocks start.
#pragma once

#include "device/chunk_numbering.cuh"
#include "device/offsets.cuh"
#include "engines/hopper/tile/chunk_map.cuh"
#include "host/workspace_allocator.h"
#include "verglas/engine.h"

namespace verglas::hopper {

constexpr int kMostSplitPoints = 256;

struct Segment {
  /// Negative for an unused entry of the list.
  int sequence;
  int batch, begin, end;
  /// The numbers of the split points at which the segment starts and ends, or -1 at the ends of its sequence. The split
  /// points of one sequence have consecutive numbers.
  int start_point, end_point;

  __device__ Segment uniform() const {
    const auto same = hopper::uniform;
    return {same(sequence), same(batch), same(begin), same(end), same(start_point), same(end_point)};
  }
  /// The split points at which a forward or a reverse scan starts and ends.
  __device__ int entry(bool reverse) const { return reverse ? end_point : start_point; }
  __device__ int exit(bool reverse) const { return entry(!reverse); }
  __device__ int chunks() const { return gpu::ceil_div<unsigned>(end - begin, kChunk); }
  __device__ Chunk chunk(int index) const {
    const int first = begin + index * kChunk;
    return {batch, first, min(kChunk, end - first)};
  }
};

/// Where a kernel finds its segments.
struct Segments {
  gpu::Offsets cu_seqlens;
  int tokens;
  /// If null, segment n is sequence n.
  Segment* list;
  /// For each split point, the segment that ends there and the one that starts there.
  Segment *before_split_points, *after_split_points;
  /// For packed sequences, the chunk that has each index, or a chunk of size 0. It may be null if `chunk_at` is not
  /// used.
  Chunk* chunks;

  /// For each split point, the segment whose scan ends there.
  __host__ __device__ const Segment* at_split_points(bool reverse) const {
    return reverse ? after_split_points : before_split_points;
  }

  __device__ Segment whole_sequence(int n) const {
    const gpu::Sequence sequence = cu_seqlens.sequence(n, tokens);
    return {cu_seqlens.is_unused(sequence) ? -1 : n,
            static_cast<int>(sequence.batch),
            static_cast<int>(sequence.begin),
            static_cast<int>(sequence.end),
            -1,
            -1};
  }
  __device__ Segment operator[](int index) const { return list != nullptr ? list[index] : whole_sequence(index); }

  /// The chunk's index in the workspace's arrays.
  __device__ int index_of(int sequence, Chunk chunk) const {
    return gpu::chunk_index(static_cast<bool>(cu_seqlens), chunk.begin, sequence, per_batch(), kChunk);
  }
  __device__ Chunk chunk_at(int chunk_index) const {
    return cu_seqlens ? chunks[chunk_index]
                      : whole_sequence(chunk_index / per_batch()).chunk(chunk_index % per_batch());
  }
  __device__ int per_batch() const { return gpu::ceil_div<unsigned>(tokens, kChunk); }
};

/// Outputs that are [B,T,...], and so must be zeroed at the tokens that are in no packed sequence.
struct PerTokenOutputs {
  static constexpr int kMost = 7;

  gpu::Offsets cu_seqlens;
  gpu::Tensor<4> tensors[kMost];
  int heads[kMost]{}, channels[kMost]{};
  int count = 0, sequences = 0;

  PerTokenOutputs() = default;
  PerTokenOutputs(const TensorView& offsets, std::initializer_list<TensorView> outputs);
};

/// Of a [B,T,...] tensor. Unless it is packed, each of the B rows is a sequence.
struct SequenceCounts {
  int64_t batch, tokens, sequences;
};

/// The part of the schedule that follows from the shapes alone, and is decided on the host.
struct Schedule {
  int sequences, tokens, chunk_count;
  bool packed, listed;
  /// No more split points than this are made. It is also how many segments can run at once.
  int split_points;
  /// Splitting can more than double the work, so it must shorten the longest segment by more than this factor.
  float least_gain;

  /// `blocks_per_segment` counts heads and slices of V.
  Schedule(const SequenceCounts& sizes, bool packed, int blocks_per_segment, int processors, bool may_split,
           float least_gain = 4);

  int segments() const { return sequences + split_points; }
  /// `by_chunk` is for kernels that take one chunk in each block.
  Segments allocate(WorkspaceAllocator& workspace, const TensorView& cu_seqlens, bool by_chunk) const;
  /// Launches the kernel that writes the lists, and zeros the outputs of tokens that are in no sequence.
  void launch(const Segments& segments, const PerTokenOutputs& outputs, const Call& call) const;
};

}  // namespace verglas::hopper
