// How the scan's work is divided among blocks, without the host knowing the lengths of the sequences.
//
// A block takes two slices of one group through one split: a run of consecutive span indices, which may hold many
// sequences or a part of one. All splits have the same length, so ragged batches are balanced, and a block's pipeline
// does not drain between sequences.
//
// A sequence that crosses a split point needs its state there, which a first pass finds. To fill the GPU, that pass
// divides each split into equal subsplits. For each it stores the state that the crossing sequence has at its end, from
// zero unless the sequence starts there, and the total decay. A block of the scan then adds up the subsplits before its
// split, each times the decay over those after it.
#pragma once

#include "device/mamba2/steps.cuh"

namespace verglas::hopper::mamba2 {

using namespace gpu::mamba2;

/// The slices that a block takes, one for each consumer warpgroup.
constexpr int kSlicesPerBlock = 2;

__host__ __device__ inline int pairs_per_group(const Extents& sizes) {
  return gpu::ceil_div(sizes.slices_per_group(), kSlicesPerBlock);
}

/// The first pass divides the state's columns into parts of two tiles.
__host__ __device__ inline int column_parts(const Extents& sizes) { return gpu::ceil_div(sizes.column_tiles, 2); }

/// In place of the log decay of a subsplit that has no state, since nothing of it would reach the split point.
constexpr float kNoSubsplit = INFINITY;

struct Splits {
  int count = 1;
  /// In spans, and a multiple of `subsplits_each`.
  int length = 1;
  /// If 0 there is no first pass, and a sequence belongs wholly to the split in which it starts.
  int subsplits_each = 0;

  /// For a mixed batch, whose spans only the device has counted.
  __device__ int length_for(int spans) const {
    const int multiple = max(subsplits_each, 1);
    return gpu::ceil_div(spans, count * multiple) * multiple;
  }
  int subsplit_length() const { return length / subsplits_each; }
  /// The last split has none.
  __host__ __device__ int subsplits() const { return (count - 1) * subsplits_each; }
  /// The subsplits' states, and then a copy of the initial state for each split point. A pool's slot may receive its
  /// final state from one block before another has read the initial one.
  int states() const { return subsplits_each > 0 ? subsplits() + count - 1 : 0; }
};

/// The division that ends soonest, by a model of the kernel's time.
Splits choose_splits(const Extents& sizes, bool packed, bool may_split_sequences, int processors);

}  // namespace verglas::hopper::mamba2
