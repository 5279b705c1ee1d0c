// How the scans are spread over the GPU.
//
// With few heads, each sequence is divided into splits. A split maps its entering state S to M S + N. One launch finds
// M and N for all splits, a merge kernel gives each split its true entering state, and a last launch scans the splits
// in parallel.
#pragma once

#include "engines/cuda/delta_rule/chunks.cuh"
#include "host/workspace_allocator.h"

namespace verglas::cuda_engine::delta_rule {

/// One pass of a state along every sequence.
struct Scan {
  /// Runs D from the end instead of S from the start.
  bool backward = false;
  /// Starts from the identity with v = 0, which gives the segment's transition.
  bool transition = false;
  bool writes_output = false;
  /// Keeps the states, and U or dZ, for `differentiate`.
  bool keeps = false;
  Ends ends{};
  /// States indexed by split. `entering` takes the place of `ends.initial`, and `summary` receives the state that each
  /// split ends with.
  States entering{}, summary{};
};

/// The steps of a sequence that one block scans.
struct Split {
  /// Negative if the split's number is unused.
  int64_t sequence;
  Span span;
  int64_t first_chunk;
  bool is_first, is_last;
};

struct Splits : ChunkNumbering {
  __device__ Split find(const Params& params, const Chunks& chunks, int64_t number) const {
    const int64_t sequence = length > 0 ? sequence_of(params, number, length) : number;
    const Span whole = params.span(sequence);
    const int64_t first_chunk = chunks.first(params, sequence, whole);
    if (length == 0) return {sequence, whole, first_chunk, true, true};
    const int64_t skipped = (number - first(params, sequence, whole, length)) * length, begin = whole.begin + skipped;
    return {.sequence = skipped == 0 || (skipped > 0 && begin < whole.end) ? sequence : -1,
            .span = {whole.batch, begin, min(begin + length, whole.end)},
            .first_chunk = first_chunk + skipped / kChunk,
            .is_first = skipped == 0,
            .is_last = begin + length >= whole.end};
  }

  /// In steps. Zero if every sequence is one split.
  int64_t length = 0;
};

/// The scans of one launch.
struct Scans {
  Scan each[2];
  int count = 1;
};

struct ScanShape {
  /// The warps of a block that each own 16 columns of the state: all four, or two, in which case the other two are the
  /// producer.
  int consumers;
  /// Chunks held in shared memory.
  int stages;
  Splits splits;
};

/// N and M of every split of one scan, transposed, in float32. The merge replaces N by the split's entering state.
struct Summaries {
  Summaries(WorkspaceAllocator& workspace, const delta::Sizes& sizes, const Splits& splits);

  TensorView states, transitions;
};

/// `steps` are those of one row of the batch.
ScanShape shape_scans(const DeviceInfo& device, const delta::Sizes& sizes, int64_t steps, bool packed,
                      const PreparedChunk& prepared, int scans, bool may_split);

/// `summaries` has one entry for each scan.
void scan(const Call& call, const Params& params, const Chunks& chunks, Scans scans, const ScanShape& shape,
          std::span<const Summaries> summaries);

}  // namespace verglas::cuda_engine::delta_rule
