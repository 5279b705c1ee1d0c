// A scan warpgroup's own traffic: its panel of the values comes in, and its panel of the results goes out in its place.
#pragma once

#include "engines/hopper/delta_rule/fragments.cuh"
#include "engines/hopper/delta_rule/scan/sweep.cuh"

namespace verglas::hopper::delta_rule {

/// A panel is loading, in use, or being stored.
constexpr int kValueStages = 3;

template <bool WithW>
struct ValueStages {
  Panel panels[kValueStages][WithW ? 2 : 1];
};

struct ValueBarriers {
  Barrier loaded[kValueStages], finished[kValueStages];

  __device__ void init() {
    for (Barrier& barrier : loaded) barrier.init(1);
    for (Barrier& barrier : finished) barrier.init(kWarpgroupThreads);
  }
};

/// The scan's side of the ring.
template <class T, bool WithW>
class ValueRing {
 public:
  __device__ ValueRing(const KeyInputs& in, ValueStages<WithW>& stages, ValueBarriers& barriers, int warp,
                       bool has_values)
      : in_(in), stages_(stages), barriers_(barriers), warp_(warp), has_values_(has_values) {}

  /// False for the columns of a summary's M, whose values are zero.
  __device__ bool has_values() const { return has_values_; }

  __device__ void wait(unsigned step) const { barriers_.loaded[step % kValueStages].wait(step / kValueStages); }

  /// The transposed values.
  __device__ void read(Strip& x, unsigned step) const {
    load_strip<true>(x, stages_.panels[step % kValueStages], warp_);
  }

  /// Block j of them, times w if there is one.
  __device__ void weigh(Values& x, const Block& values, unsigned step, int j) const {
    assign(x, [&](int e) { return element<T>(values, e); });
    if (!WithW || !in_.has_b()) return;
    Values w;
    load_values<T, true>(w, stages_.panels[step % kValueStages] + 1, j, warp_);
    assign(x, [&](int e) { return x[e] * in_.activations.w(w[e]); });
  }

  /// Each warp overwrites only what it read.
  __device__ void write(unsigned step, const Sums& transposed) {
    Strip rounded;
    round_all<T>(rounded, transposed);
    store_strip<true>(stages_.panels[step % kValueStages], warp_, rounded);
  }

  __device__ void finish(unsigned step) { barriers_.finished[step % kValueStages].arrive(); }

 private:
  const KeyInputs& in_;
  ValueStages<WithW>& stages_;
  ValueBarriers& barriers_;
  int warp_;
  bool has_values_;
};

/// The side of the one warp that starts the copies.
template <class Config, bool WithW>
class ValueCopier {
 public:
  /// `panel` counts along V.
  __device__ ValueCopier(const KeyInputs& in, const SweepArguments& args, const Task<Config>& task,
                         ValueStages<WithW>& stages, ValueBarriers& barriers, int panel)
      : in_(in), args_(args), task_(task), stages_(stages), barriers_(barriers), panel_(panel) {}

  __device__ void start() {
    if (!elect_one()) return;
    for (int step = 0; step < kValueStages; ++step) start_loading(step);
  }

  /// Stores a step's results once the scan has finished it, and refills the stage of the step that is `Lag` earlier. A
  /// lag of 1 spares the wait for the store.
  template <int Lag>
  __device__ void follow(unsigned step) {
    barriers_.finished[step % kValueStages].wait(step / kValueStages);
    if (!elect_one()) return;
    if constexpr (!Config::kSummary) {
      // The barrier has ordered the scan's writes before this fence, which would hold up the scan itself.
      fence_for_async_readers();
      args_.results.store(task_.chunk(step), task_.head, panel_ * kChunk, stages_.panels[step % kValueStages]);
      tma_commit();
      tma_wait_read<Lag>();
    }
    if (step + 1 > Lag) start_loading(step - Lag + kValueStages);
  }

  __device__ void finish() const {
    if (elect_one()) tma_wait_read<0>();
  }

 private:
  // Panels past the end of V load as zeros, which is what the columns of a summary's M need.
  __device__ void start_loading(unsigned step) {
    if (step >= task_.steps()) return;
    const bool has_w = WithW && in_.has_b();
    Barrier& loaded = barriers_.loaded[step % kValueStages];
    Panel* panels = stages_.panels[step % kValueStages];
    loaded.arrive_expecting((has_w ? 2 : 1) * sizeof(Panel));
    args_.values.load(panels, task_.chunk(step), task_.v_head, panel_ * kChunk, loaded);
    if (has_w) args_.w.load(panels + 1, task_.chunk(step), task_.v_head, panel_ * kChunk, loaded);
  }

  const KeyInputs& in_;
  const SweepArguments& args_;
  const Task<Config>& task_;
  ValueStages<WithW>& stages_;
  ValueBarriers& barriers_;
  int panel_;
};

}  // namespace verglas::hopper::delta_rule
