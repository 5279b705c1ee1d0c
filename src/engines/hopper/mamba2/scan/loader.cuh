// The loader warp. It turns the block's spans (128 tokens, or two chunks) into `Step`s, and issues their loads. A lone
// warp takes several cycles for each instruction, so its lanes compute the steps of 16 spans at once, a chunk each.
//
// A position is a span's index, counted from the end in a reverse scan. So positions always rise.
#pragma once

#include "engines/hopper/mamba2/scan/shared.cuh"

namespace verglas::hopper::mamba2::scan {

template <class Shared>
class Loader {
 public:
  __device__ Loader(const ScanParams& params, Shared& shared)
      : a_(params),
        shared_(shared),
        part_(blockIdx.x / (params.prepared.sizes.groups * pairs_per_group(params.prepared.sizes))) {
    a_.is_first_pass ? find_subsplit() : find_split();
  }

  __device__ void run() {
    if (a_.is_first_pass && begin_ < end_) copy_initial_state();
    for (int first = begin_; first < end_; first += 16) {
      Work own;
      const bool has_work = find_work(own, first + lane_index() / 2, lane_index() % 2);
      for (unsigned lanes = __ballot_sync(gpu::kAllLanes, has_work); lanes != 0; lanes &= lanes - 1) {
        issue(own, __ffs(lanes) - 1);
        const unsigned next = lanes & lanes - 1, later = next & next - 1;
        if (later != 0) prefetch(chunk_in(own, __ffs(later) - 1));
      }
    }
    issue({{.load_count = Step::kEnd}}, 0);
  }

 private:
  struct Work {
    Step step;
    /// Twice the span's index, plus the chunk's within it.
    int chunk_index = 0;
  };

  /// Converts a position to an index, and back.
  __device__ int flipped(int at) const { return a_.reverse ? a_.prepared.sizes.spans - 1 - at : at; }
  __device__ const Span& span_at(int position) const { return a_.prepared.spans[flipped(position)]; }
  /// The first and the last position of a span's sequence.
  __device__ int start_of(const Span& span) const { return flipped(a_.reverse ? span.last : span.first); }
  __device__ int finish_of(const Span& span) const { return flipped(a_.reverse ? span.first : span.last); }
  __device__ bool splits_sequences() const { return a_.splits.subsplits_each > 0; }

  __device__ bool takes(const Span& span) const {
    return span.sequence >= 0 && (splits_sequences() || start_of(span) >= begin_);
  }

  __device__ void find_split() {
    begin_ = part_ * a_.splits.length;
    end_ = min(begin_ + a_.splits.length, a_.prepared.sizes.spans);
    if (const Span& last = span_at(end_ - 1); !splits_sequences() && takes(last)) end_ = finish_of(last) + 1;
  }

  /// The positions of a block of the first pass: those of its subsplit whose sequence crosses the next split point.
  __device__ void find_subsplit() {
    const Span& crossing = span_at((part_ / a_.splits.subsplits_each + 1) * a_.splits.length);
    end_ = (part_ + 1) * a_.splits.subsplit_length();
    begin_ = crossing.sequence < 0 ? end_ : max(end_ - a_.splits.subsplit_length(), start_of(crossing));
  }

  /// Whether the sequence's final state overwrites its initial one, as in a pool. The first pass then copies the
  /// initial state, as `Splits::states` explains.
  __device__ bool is_overwritten(const Span& span) const {
    return a_.states[kInitial] && a_.states[kInitial].data == a_.states[kFinal].data && a_.slots.resumes(span.sequence);
  }
  __device__ Place copy_at(int position) const {
    return {kSubsplits, a_.splits.subsplits() + position / a_.splits.length};
  }

  __device__ void copy_initial_state() {
    const Span& span = span_at(begin_);
    if (span.sequence >= 0 && start_of(span) == begin_ && is_overwritten(span))
      issue({{.load_count = 1, .load = {kInitial, span.slot}, .stores = {copy_at(begin_)}}}, 0);
  }

  __device__ void set_entering_state(Step& step, const Span& span, int position) const {
    const bool follows_first_pass = !a_.is_first_pass && splits_sequences();
    if (position == start_of(span)) {
      step.load_count = a_.states[kInitial] && a_.slots.resumes(span.sequence) ? 1 : 0;
      const bool is_copied = follows_first_pass && finish_of(span) >= end_ && is_overwritten(span);
      step.load = is_copied ? copy_at(position) : Place{kInitial, span.slot};
    } else if (position == begin_ && follows_first_pass) {
      step.load = {kSubsplits, start_of(span) / a_.splits.subsplit_length()};
      step.load_count = position / a_.splits.subsplit_length() - step.load.slot;
    } else if (position == begin_) {
      step.load_count = 0;
    }
  }

  /// Fills in the step for a span's chunk number `turn`, counted in the order of the scan. Returns false if the block
  /// has no such chunk.
  __device__ bool find_work(Work& work, int position, int turn) const {
    if (position >= end_) return false;
    const Span span = span_at(position);
    const int index = flipped(position), chunks = span.size > kChunk ? 2 : 1;
    if (!takes(span) || turn >= chunks) return false;
    const int chunk = a_.reverse ? chunks - 1 - turn : turn;
    Step& step = work.step;
    work.chunk_index = 2 * index + chunk;
    step.chunk = {span.batch, span.begin + chunk * kChunk, span.chunk_size(chunk)};
    if (turn == 0) set_entering_state(step, span, position);
    if (a_.is_first_pass) {
      if (turn == chunks - 1 && position == end_ - 1) step.stores[0] = {kSubsplits, part_};
      return true;
    }
    if (turn == 0 && a_.saved != nullptr) step.saved_span = index;
    if (turn == chunks - 1 && position == finish_of(span) && a_.states[kFinal]) step.stores[0] = {kFinal, span.slot};
    step.stores[1] = {kCheckpoints, span.checkpoint_after(chunk)};
    return true;
  }

  __device__ static Chunk chunk_in(const Work& own, int lane) {
    const auto from = [&](int x) { return __shfl_sync(gpu::kAllLanes, x, lane); };
    return {from(own.step.chunk.batch), from(own.step.chunk.begin), from(own.step.chunk.size)};
  }

  __device__ void prefetch(Chunk chunk) const {
    if (!elect_one()) return;
    for (const Slice& slice : slices_) {
      if (slice.channel == 0) a_.values.prefetch(chunk, slice.head, a_.prepared.sizes.row_tiles);
    }
  }

  /// Issues the work of one lane.
  __device__ void issue(const Work& own, int lane) {
    const Chunk chunk = chunk_in(own, lane);
    const int chunk_index = __shfl_sync(gpu::kAllLanes, own.chunk_index, lane);
    shared_.pipeline.producer_acquire(state_);
    if (lane_index() == lane) shared_.steps[state_.index] = own.step;
    __syncwarp();
    Barrier& full = shared_.pipeline.full[state_];
    if (elect_one()) chunk.size > 0 ? load(chunk, chunk_index, full) : full.arrive();
    state_.advance();
  }

  __device__ void load(Chunk tokens, int chunk_index, Barrier& full) const {
    auto& stage = shared_.stages[state_.index];
    full.arrive_expecting((Shared::kResults ? 2 : 1) * sizeof stage.keys + sizeof stage.values +
                          sizeof shared_.gates[0]);
#pragma unroll
    for (int i = 0; i < kSlicesPerBlock; ++i) {
      a_.values.load(&stage.values[i], tokens, slices_[i].head, slices_[i].channel, full);
      const Gates* gates = a_.prepared.gates_of(chunk_index / 2, slices_[i].head) + chunk_index % 2;
      bulk_load(&shared_.gates[state_.index][i], gates, sizeof(Gates), full);
    }
    a_.keys.load(stage.keys, tokens, slices_[0].group, full);
    if constexpr (Shared::kResults) a_.queries.load(stage.queries, tokens, slices_[0].group, full);
  }

  const ScanParams& a_;
  Shared& shared_;
  const Slice slices_[kSlicesPerBlock] = {{a_.prepared.sizes, 0}, {a_.prepared.sizes, 1}};
  /// The number of the block's split or subsplit, and its positions.
  int part_, begin_ = 0, end_ = 0;
  typename Shared::State state_{};
};

}  // namespace verglas::hopper::mamba2::scan
