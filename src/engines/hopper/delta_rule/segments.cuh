// Shares the sequences among blocks, without the host knowing their lengths.
//
// A block takes one head of one segment. A segment is a whole sequence, or a piece of one that was cut because it would
// keep a few SMs busy while the rest stood idle. Segments are listed longest first, the order in which blocks start.
#pragma once

#include "device/tensor.cuh"
#include "engines/hopper/delta_rule/chunk_map.cuh"
#include "host/carver.h"
#include "ops/delta_rule/sizes.h"
#include "verglas/engine.h"

namespace verglas::hopper::delta_rule {

constexpr int kMostCuts = 256;

struct Segment {
  /// Negative for an unused entry of the list.
  int sequence;
  int batch, begin, end;
  /// The cuts that the segment starts and ends at, or -1 at the ends of its sequence. A sequence's are consecutive.
  int cut_before, cut_after;

  __device__ Segment uniform() const {
    const auto same = hopper::uniform;
    return {same(sequence), same(batch), same(begin), same(end), same(cut_before), same(cut_after)};
  }
  /// The cuts that a scan enters and leaves by.
  __device__ int entry(bool reverse) const { return reverse ? cut_after : cut_before; }
  __device__ int exit(bool reverse) const { return entry(!reverse); }
  __device__ int chunks() const { return gpu::ceil_div<unsigned>(end - begin, kChunk); }
  __device__ Chunk chunk(int index) const {
    const int first = begin + index * kChunk;
    return {batch, first, min(kChunk, end - first)};
  }
};

/// Where a kernel finds its segments.
struct Segments {
  gpu::Tensor<1> cu_seqlens;
  int tokens;
  /// If null, segment n is sequence n.
  Segment* list;
  /// For each cut, the segment that ends there and the one that starts there.
  Segment *before_cuts, *after_cuts;
  /// For packed sequences, the chunk in each slot, or one of size 0. It may be null if `chunk_in` is not used.
  Chunk* chunks;

  /// For each cut, the segment that a scan leaves by it.
  __host__ __device__ const Segment* at_cuts(bool reverse) const { return reverse ? after_cuts : before_cuts; }

  __device__ Segment whole_sequence(int n) const {
    const gpu::Sequence sequence = gpu::sequence_at(cu_seqlens, n, tokens);
    return {n, static_cast<int>(sequence.batch), static_cast<int>(sequence.begin), static_cast<int>(sequence.end), -1,
            -1};
  }
  __device__ Segment operator[](int index) const { return list != nullptr ? list[index] : whole_sequence(index); }

  /// Each chunk has its own slot in the workspace. A packed sequence leaves at most one slot empty.
  __device__ int slot_of(int sequence, Chunk chunk) const {
    return chunk.begin / kChunk + sequence * (cu_seqlens ? 1 : per_batch());
  }
  __device__ Chunk chunk_in(int slot) const {
    return cu_seqlens ? chunks[slot] : whole_sequence(slot / per_batch()).chunk(slot % per_batch());
  }
  __device__ int per_batch() const { return gpu::ceil_div<unsigned>(tokens, kChunk); }
};

/// The work of a kernel whose blocks go by head, then by slot. Its chunk is empty if there is none.
struct ChunkTask {
  Chunk chunk;
  int slot, head;

  __device__ ChunkTask(const Segments& segments, int heads, unsigned block)
      : chunk(block < gridDim.x ? segments.chunk_in(block / heads) : Chunk{}),
        slot(block / heads),
        head(block % heads) {}

  __device__ explicit operator bool() const { return chunk.size > 0; }
};

/// Outputs that are [B,T,...], and so must be zeroed at the tokens that are in no packed sequence.
struct PerTokenOutputs {
  static constexpr int kMost = 7;

  gpu::Tensor<1> cu_seqlens;
  gpu::Tensor<4> tensors[kMost];
  int heads[kMost]{}, channels[kMost]{};
  int count = 0, sequences = 0;

  PerTokenOutputs() = default;
  PerTokenOutputs(const TensorView& offsets, std::initializer_list<TensorView> outputs);
};

/// What the shapes alone decide.
struct Schedule {
  int sequences, tokens, slots;
  bool packed, listed;
  /// No more cuts than this are made. It is also how many segments can run at once.
  int cuts;

  /// `blocks_per_segment` counts heads and slices of V.
  Schedule(const delta::Sizes& sizes, bool packed, int blocks_per_segment, int processors, bool may_cut);

  int segments() const { return sequences + cuts; }
  /// `by_chunk` is for kernels that take one chunk in each block.
  Segments carve(Carver& workspace, const TensorView& cu_seqlens, bool by_chunk) const;
  /// Writes the lists, and the zeros.
  void launch(const Segments& segments, const PerTokenOutputs& outputs, const Call& call) const;
};

}  // namespace verglas::hopper::delta_rule
