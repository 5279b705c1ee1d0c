// A consumer warpgroup, which keeps one slice's state in its accumulators.
//
// It computes everything transposed, with channels as rows. Its rounded state is then the register A operand of
// S queries'. X' is the A operand of the other two MMAs, and has the layout of Y'.
#pragma once

#include "engines/hopper/mamba2/float16_range.cuh"
#include "engines/hopper/mamba2/pairs.cuh"
#include "engines/hopper/mamba2/scan/state.cuh"
#include "engines/hopper/mamba2/scan/values.cuh"

namespace verglas::hopper::mamba2::scan {

template <class T, class Shared>
class Consumer {
 public:
  __device__ Consumer(const ScanParams& params, Shared& shared, int index)
      : a_(params),
        shared_(shared),
        index_(index),
        warp_(warp_index() % 4),
        slice_(Slice::of_consumer(params.prepared.sizes, index)) {
    // Each warp fills the entries of its own rows.
    const int row = kFragmentSize * warp_ + lane_index() % kFragmentSize, channel = slice_.channel + row;
    const bool skips = a_.skip && channel < a_.prepared.sizes.head_size;
    if (lane_index() < kFragmentSize) shared.skips[index][row] = skips ? a_.skip.at(slice_.head, channel) : 0;
    __syncwarp();
    state_.clear();
  }

  __device__ void run() {
    // A vote tells the compiler that a branch is uniform. Unlike a shuffle, it does not queue behind the MMAs.
    const auto holds = [](bool condition) { return __all_sync(gpu::kAllLanes, condition) != 0; };
    for (typename Shared::State at;; at.advance()) {
      shared_.pipeline.consumer_wait(at);
      const Step& step = shared_.steps[at.index];
      const bool loads = holds(step.load_count != Step::kKeep), has_tokens = holds(step.chunk.size > 0);
      const bool saves = holds(step.saved_span >= 0 && slice_.exists);
      const bool stores = holds(max(step.stores[0].index, step.stores[1].index) >= 0 && slice_.exists);
      if (__builtin_expect(loads, 0)) {
        if (holds(step.load_count == Step::kEnd)) return;
        load_state(step.load, uniform(step.load_count));
        fence_wide_state();
      }
      if (__builtin_expect(has_tokens, 1)) advance(at.index, saves);
      fence_wide_state();
      if (__builtin_expect(stores, 0)) store_state(step.stores);
      shared_.pipeline.empty[at].arrive_as_warp();
    }
  }

 private:
  static constexpr int kTiles = Shared::kTiles;

  /// Keeps a state of four tiles in the same registers on all paths, since there are none for a copy.
  __device__ void fence_wide_state() {
    if constexpr (kTiles == 4) state_.fence();
  }

  __device__ void load_state(Place first, int count) {
    state_.clear();
    unscale_ = 1;
    if (count == 0) return;
    if (first.states == kInitial) return state_.load(a_.states[kInitial], first.index, a_.prepared.sizes, slice_);
    // From the last subsplit back, until the decay is zero.
    float log2_decay = 0;
#pragma unroll 1
    for (int index = first.index + count - 1;; --index) {
      const float own = a_.subsplit_log2_decay(index, slice_.head);
      const float before = index > first.index ? a_.subsplit_log2_decay(index - 1, slice_.head) : kNoSubsplit;
      state_.add_subsplit(a_.subsplit(index, slice_.index), gpu::fast_exp2(log2_decay));
      log2_decay += own;
      if (uniform(before == kNoSubsplit || log2_decay < kLeastLog2Decay)) return;
    }
  }

  __device__ void store_state(const Place (&places)[2]) {
#pragma unroll 1
    for (const Place& place : places) {
      if (place.index >= 0) state_.store(a_.states[place.states], place.index, a_.prepared.sizes, slice_, unscale());
    }
  }

  __device__ void save(int stage) {
    const int64_t first = a_.prepared.saved_tile(shared_.steps[stage].saved_span, slice_.index, 0);
    state_.save(a_.saved + first, a_.prepared.sizes.column_tiles, unscale());
  }

  __device__ float unscale() const { return kNeedsScales<T> ? unscale_ : 1; }
  __device__ const Factors& factors(int stage) const { return shared_.factors[stage][index_]; }
  __device__ float score_scale(int stage) const { return kNeedsScales<T> ? factors(stage).score_scale : 1; }

  __device__ LaneRows state_scales() {
    return row_scales<T, 32 * kTiles>([&](int i) { return state_.at(0, i); });
  }

  /// Starts y (+)= S queries', for the state's tiles from `first` on.
  template <int Count>
  __device__ void start_reading(Accumulators& y, Fragment (&rounded)[Count], int stage, int first, LaneRows scales) {
    gpu::unrolled<Count>([&](int j) {
      round_fragment<T>(rounded[j], [&](int e) { return state_.at(first * kFragments + j, e) * scales[e]; });
    });
    wgmma_fence(rounded);
    multiply_by_transpose<T>(y, rounded, shared_.stages[stage].queries + first, first > 0);
    wgmma_commit();
  }

  /// X'.
  __device__ void load_values(FragmentRow& x, int stage) const {
    load_fragment_row<true>(x, &shared_.stages[stage].values[index_], warp_);
  }

  /// Starts S <- S + (in * X)' keys.
  __device__ void start_update(FragmentRow& scaled, int stage) {
    state_.fence();
    wgmma_fence(scaled);
    gpu::unrolled<State<kTiles>::kParts>([&](int i) {
      multiply<T>(state_.parts[i], scaled, shared_.stages[stage].keys + i * State<kTiles>::kPartTiles, true);
    });
    wgmma_commit();
  }

  __device__ void add_skipped(Accumulators& y, int stage, float scale) const {
    const LaneRows skips = rows_of(shared_.skips[index_], warp_);
    gpu::unrolled<kFragments>([&](int j) {
      Values x;
      hopper::load_values<T, true>(x, &shared_.stages[stage].values[index_], j, warp_);
      gpu::unrolled<8>([&](int e) { y[8 * j + e] += skips[e] * scale * x[e]; });
    });
  }

  /// Starts y <- out * y + X' scores'. The scores hold D, unless that has a value for each channel.
  __device__ void start_finishing(Accumulators& y, FragmentRow& x, const Columns& out, int stage, LaneRows rows,
                                  float scale) {
    const LaneRows inverses =
        for_rows([&](int e) { return kNeedsScales<T> ? gpu::inverse_power_of_two(rows[e]) * unscale_ : 1; });
    gpu::unrolled<8 * kFragments>([&](int i) { y[i] = y[i] * inverses[i] * out[i / 8][i % 8]; });
    if (__builtin_expect(a_.has_skip_for_each_channel(), 0)) add_skipped(y, stage, scale);
    wgmma_fence(y, x);
    multiply_by_transpose<T>(y, x, &shared_.stages[stage].scores[index_], true);
    wgmma_commit();
  }

  __device__ void apply_gate(Accumulators& y) const {
    gpu::unrolled<kFragments>([&](int j) {
      Values gate;
      hopper::load_values<T, true>(gate, &shared_.results[index_], j, warp_);
      gpu::unrolled<8>([&](int e) { y[8 * j + e] *= a_.activates_gate ? gpu::silu(gate[e]) : gate[e]; });
    });
  }

  __device__ void write_results(Accumulators& y, float scale) {
    if constexpr (kNeedsScales<T>) hopper::scale(y, gpu::inverse_power_of_two(scale));
    shared_.writable[index_].wait(written_++);
    if (__builtin_expect(a_.has_gate, 0)) apply_gate(y);
    gpu::unrolled<kFragments>([&](int j) {
      Fragment rounded;
      round_fragment<T>(rounded, [&](int e) { return y[8 * j + e]; });
      store_fragment<true>(&shared_.results[index_], j, warp_, rounded);
    });
    shared_.written[index_].arrive_as_warp();
  }

  /// One chunk. With results, it has three MMAs: `start_reading`, `start_update` and `start_finishing`. Each overlaps
  /// the elementwise work for another.
  __device__ void advance(int stage, bool saves) {
    // Or the addresses of its fragments would take registers throughout.
    if constexpr (kTiles == 4) gpu::make_opaque(warp_);
    Accumulators y;
    FragmentRow x, scaled;
    if constexpr (!Shared::kResults) {
      load_values(x, stage);
      if (saves) save(stage);
      state_.scale(factors(stage).decay * unscale());
      scale_values<T>(scaled, x, columns_of(factors(stage).in));
      start_update(scaled, stage);
      wgmma_wait<0>(scaled);
    } else if constexpr (kTiles < 4) {
      load_values(x, stage);
      const LaneRows rows = state_scales();
      Fragment rounded[kTiles * kFragments];
      start_reading(y, rounded, stage, 0, rows);
      // It waits for nothing, but without it ptxas would scale X and the state before it has issued those MMAs.
      wgmma_wait<1>();
      scale_values<T>(scaled, x, columns_of(factors(stage).in));
      if (saves) save(stage);
      state_.scale(factors(stage).decay * unscale());
      start_update(scaled, stage);
      const Columns out = columns_of(factors(stage).out);
      wgmma_wait<1>(y, rounded);
      start_finishing(y, x, out, stage, rows, score_scale(stage));
      wgmma_wait<0>(y, x, scaled);
      write_results(y, score_scale(stage));
    } else {
      // There are registers for only one rounded tile of the state at a time, and for X' or the scaled X', not both.
      const LaneRows rows = state_scales();
      if (saves) save(stage);
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        // The branch also keeps ptxas from rounding the next tile early.
        if (tile > 0 && tile >= a_.prepared.sizes.column_tiles) break;
        start_reading(y, x, stage, tile, rows);
        wgmma_wait<0>(y, x);
      }
      load_values(x, stage);
      start_finishing(y, x, columns_of(factors(stage).out), stage, rows, score_scale(stage));
      state_.scale(factors(stage).decay * unscale());
      wgmma_wait<0>(y, x);
      load_values(x, stage);
      scale_values<T>(scaled, x, columns_of(factors(stage).in));
      start_update(scaled, stage);
      write_results(y, score_scale(stage));
      wgmma_wait<0>(scaled);
    }
    state_.fence();
    if constexpr (kNeedsScales<T>) unscale_ = gpu::inverse_power_of_two(factors(stage).update_scale);
  }

  const ScanParams& a_;
  Shared& shared_;
  int index_, warp_;
  Slice slice_;
  /// The chunks whose results it has written.
  int written_ = 0;
  /// In float16 the state keeps the scale of its last update, and this is the inverse.
  float unscale_ = 1;
  State<kTiles> state_;
};

}  // namespace verglas::hopper::mamba2::scan
