// How the sweeps are spread over the GPU.
//
// Where heads are few, each sequence is cut into pieces. A piece maps its entering state S to M S + N. One launch finds
// M and N for all pieces, a fold gives each its true entering state, and a last launch sweeps them side by side.
#pragma once

#include "engines/cuda/delta_rule/chunks.cuh"
#include "host/carver.h"

namespace verglas::cuda_engine::delta_rule {

/// One pass of a state along every sequence.
struct Sweep {
  /// Runs D from the end instead of S from the start.
  bool backward = false;
  /// Starts from the identity with v = 0, which gives the segment's transition.
  bool transition = false;
  bool writes_output = false;
  /// Keeps the states, and U or dZ, for `differentiate`.
  bool keeps = false;
  Ends ends{};
  /// By piece. One takes the place of `ends.initial`, and the other receives the state that each piece ends with.
  States entering{}, summary{};
};

/// The steps of a sequence that one block sweeps.
struct Piece {
  /// Negative if the piece's number is unused.
  int64_t sequence;
  Span span;
  int64_t first_chunk;
  bool is_first, is_last;
};

struct Pieces : Runs {
  __device__ Piece find(const Job& job, const Chunks& chunks, int64_t number) const {
    const int64_t sequence = length > 0 ? sequence_of(job, number, length) : number;
    const Span whole = job.span(sequence);
    const int64_t first_chunk = chunks.first(job, sequence, whole);
    if (length == 0) return {sequence, whole, first_chunk, true, true};
    const int64_t skipped = (number - first(job, sequence, whole, length)) * length, begin = whole.begin + skipped;
    return {.sequence = skipped == 0 || (skipped > 0 && begin < whole.end) ? sequence : -1,
            .span = {whole.batch, begin, min(begin + length, whole.end)},
            .first_chunk = first_chunk + skipped / kChunk,
            .is_first = skipped == 0,
            .is_last = begin + length >= whole.end};
  }

  /// In steps. Zero if every sequence is one piece.
  int64_t length = 0;
};

/// The sweeps of one launch.
struct Sweeps {
  Sweep each[2];
  int count = 1;
};

struct SweepShape {
  /// The warps of a block that each own 16 columns of the state: all four, or two, for which the others fetch.
  int carriers;
  /// Chunks held in shared memory.
  int stages;
  Pieces pieces;
};

/// N and M of every piece of one sweep, transposed, in float32. The fold replaces N by the piece's entering state.
struct Summaries {
  Summaries(Carver& workspace, const delta::Sizes& sizes, const Pieces& pieces);

  TensorView states, transitions;
};

/// `steps` are those of one row of the batch.
SweepShape shape_sweeps(const DeviceInfo& device, const delta::Sizes& sizes, int64_t steps, bool packed,
                        const Record& record, int sweeps, bool may_cut);

/// `summaries` has one entry for each sweep.
void sweep(const Call& call, const Job& job, const Chunks& chunks, Sweeps sweeps, const SweepShape& shape,
           std::span<const Summaries> summaries);

}  // namespace verglas::cuda_engine::delta_rule
