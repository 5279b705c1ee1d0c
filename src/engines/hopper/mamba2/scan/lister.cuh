// The lister warp. It turns the block's spans (128 tokens, or two chunks) into `Step`s, and brings their gates. A lone
// warp takes several cycles for each instruction, so its lanes compute the steps of 16 spans at once, a chunk each.
#pragma once

#include "device/unroll.cuh"
#include "engines/hopper/mamba2/scan/positions.cuh"
#include "engines/hopper/mamba2/scan/shared.cuh"

namespace verglas::hopper::mamba2::scan {

template <class Shared>
class Lister : Positions {
 public:
  __device__ Lister(const ScanParams& params, Shared& shared)
      : Positions(params),
        a_(params),
        shared_(shared),
        begin_(blockIdx.x / (params.prepared.sizes.groups * pairs_per_group(params.prepared.sizes)) * split_length),
        end_(min(begin_ + split_length, count)) {
    if (splits_sequences() || begin_ >= end_) return;
    if (const Span& last = span_at(end_ - 1); takes(last)) end_ = finish_of(last) + 1;
  }

  __device__ void run() {
    for (int first = begin_; first < end_; first += 16) {
      const bool has_work = find_step(shared_.planned[lane_index()], first + lane_index() / 2, lane_index() % 2);
      __syncwarp();
#pragma unroll 1
      for (unsigned lanes = __ballot_sync(gpu::kAllLanes, has_work); lanes != 0; lanes &= lanes - 1) {
        const Step& planned = shared_.planned[__ffs(lanes) - 1];
        planned.offset < 0 ? list(planned) : list_runs(planned);
      }
      __syncwarp();
    }
    list({.load_count = Step::kEnd});
  }

 private:
  __device__ bool splits_sequences() const { return a_.splits.subsplits_each > 0; }

  __device__ bool takes(const Span& span) const {
    return span.sequence >= 0 && (splits_sequences() || start_of(span) >= begin_);
  }

  __device__ void set_entering_state(Step& step, const Span& span, int position) const {
    if (position == start_of(span)) {
      step.load_count = has_initial_state(span) ? 1 : 0;
      const bool is_copied = splits_sequences() && finish_of(span) >= end_ && is_overwritten(span);
      step.load = is_copied ? Place{kSubsplits, copy_at(position)} : Place{kInitial, span.slot};
    } else if (position == begin_ && splits_sequences()) {
      step.load = {kSubsplits, start_of(span) / subsplit_length()};
      step.load_count = max(position / subsplit_length() - step.load.index, 0);
    } else if (position == begin_) {
      step.load_count = 0;
    }
  }

  /// Fills in the step for a span's chunk number `turn`, counted in the order of the scan. Returns false if the block
  /// has no such chunk.
  __device__ bool find_step(Step& step, int position, int turn) const {
    if (position >= end_) return false;
    const Span span = span_at(position);
    const int index = flipped(position), chunks = span.size > kChunk ? 2 : 1;
    if (!takes(span) || turn >= chunks) return false;
    const int chunk = a_.reverse ? chunks - 1 - turn : turn;
    step = {.chunk = {span.batch, span.begin + chunk * kChunk, span.chunk_size(chunk)},
            .chunk_index = 2 * index + chunk,
            .offset = span.has_resets ? 0 : -1};
    if (turn == 0) set_entering_state(step, span, position);
    if (turn == 0 && a_.saved != nullptr) step.saved_span = index;
    if (turn == chunks - 1 && position == finish_of(span) && a_.states[kFinal]) step.stores[0] = {kFinal, span.slot};
    step.stores[1] = {kCheckpoints, span.checkpoint_after(chunk)};
    return true;
  }

  __device__ void list(const Step& planned) {
    shared_.list.producer_acquire(at_);
    if (elect_one()) {
      const Step step = shared_.listed_steps[at_.index] = planned;
      shared_.list.full[at_].arrive_expecting(step.chunk.size > 0 ? sizeof shared_.gates[0] : 0);
      if (step.chunk.size > 0) load_gates(step.chunk_index);
    }
    __syncwarp();
    at_.advance();
  }

  /// It also brings W into L2.
  __device__ void load_gates(unsigned chunk_index) const {
    gpu::unrolled<kSlicesPerBlock>([&](int i) {
      const Gates* gates = a_.prepared.gates_of(chunk_index / 2, slices_[i].head) + chunk_index % 2;
      bulk_load(&shared_.gates[at_.index][i], gates, sizeof(Gates), shared_.list.full[at_]);
    });
    if (Shared::kResults) bulk_prefetch_to_l2(&a_.raw_scores_of(chunk_index, slices_[0].group), sizeof(RawScores));
  }

  /// Lists a step for each run of a chunk whose span has resets.
  __device__ void list_runs(const Step& planned) {
    const int span = planned.chunk_index / 2, first = planned.chunk_index % 2 * kChunk;
    const Runs runs = a_.prepared.runs_of(span, true);
    const Run all{first, first + planned.chunk.size};
    runs.each(all, a_.reverse, [&](Run run) VERGLAS_INLINED {
      shared_.list.producer_acquire(at_);
      gather_gates(span, run);
      if (elect_one()) {
        narrow(shared_.listed_steps[at_.index] = planned, runs, all, run);
        shared_.list.producer_commit(at_);
      }
      __syncwarp();
      at_.advance();
    });
  }

  /// Turns the step for a chunk into that for one of its runs.
  __device__ void narrow(Step& step, const Runs& runs, Run all, Run run) const {
    step.offset = run.begin - all.begin;
    step.chunk.begin += step.offset, step.chunk.size = run.size();
    if (runs.resets_at(run.entry(a_.reverse))) step.load_count = 0;
    if (run.entry(a_.reverse) != all.entry(a_.reverse)) step.saved_span = -1;
    if (run.exit(a_.reverse) != all.exit(a_.reverse)) step.stores[0] = step.stores[1] = {};
  }

  __device__ void gather_gates(int span, Run run) const {
#pragma unroll
    for (int i = 0; i < kSlicesPerBlock; ++i)
      shared_.gates[at_.index][i].gather(a_.prepared.gates_of(span, slices_[i].head), run);
    // TMA writes them next.
    fence_proxy_async();
    __syncwarp();
  }

  const ScanParams& a_;
  Shared& shared_;
  const Slice slices_[kSlicesPerBlock] = {Slice::of_consumer(a_.prepared.sizes, 0),
                                          Slice::of_consumer(a_.prepared.sizes, 1)};
  /// The block's positions.
  int begin_, end_;
  typename Shared::ListState at_{};
};

}  // namespace verglas::hopper::mamba2::scan
