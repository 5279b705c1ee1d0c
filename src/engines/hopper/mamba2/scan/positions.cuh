// The spans in the order of a scan, and their division into splits (see splits.cuh).
//
// A position is a span's index, counted from the end in a reverse scan. So positions always rise.
#pragma once

#include "engines/hopper/mamba2/launch.cuh"

namespace verglas::hopper::mamba2::scan {

class Positions {
 public:
  __device__ explicit Positions(const ScanParams& params)
      : count(params.prepared.span_count()),
        split_length(params.prepared.first_spans != nullptr ? params.splits.length_for(count) : params.splits.length),
        a_(params) {}

  /// Converts a position to an index, and back.
  __device__ int flipped(int at) const { return a_.reverse ? count - 1 - at : at; }
  __device__ const Span& span_at(int position) const { return a_.prepared.spans[flipped(position)]; }
  /// The first and the last position of a span's sequence.
  __device__ int start_of(const Span& span) const { return flipped(a_.reverse ? span.last : span.first); }
  __device__ int finish_of(const Span& span) const { return flipped(a_.reverse ? span.first : span.last); }

  __device__ int subsplit_length() const { return split_length / a_.splits.subsplits_each; }

  __device__ bool has_initial_state(const Span& span) const {
    return a_.states[kInitial] && a_.slots.resumes(span.sequence);
  }
  /// Whether the sequence's final state overwrites its initial one, as in a pool. The first pass then copies the
  /// initial state, as `Splits::states` explains.
  __device__ bool is_overwritten(const Span& span) const {
    return a_.states[kInitial].data == a_.states[kFinal].data && has_initial_state(span);
  }
  /// The index among the subsplits for that copy.
  __device__ int copy_at(int position) const { return a_.splits.subsplits() + position / split_length; }

  int count, split_length;

 private:
  const ScanParams& a_;
};

}  // namespace verglas::hopper::mamba2::scan
