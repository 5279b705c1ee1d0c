// A scan warpgroup's own traffic: its panel of the values comes in, and its panel of the results goes out in its place.
#pragma once

#include "engines/hopper/delta_rule/fragments.cuh"
#include "engines/hopper/delta_rule/scan/sweep.cuh"

namespace verglas::hopper::delta_rule {

template <bool WithW>
struct ValueStages {
  /// A panel is loading, in use, or being stored.
  static constexpr int kCount = 3;

  Panel panels[kCount][WithW ? 2 : 1];
};

struct ValueBarriers {
  Barrier loaded[ValueStages<false>::kCount];
};

template <class Config, bool WithW>
class ValueRing {
 public:
  using T = typename Config::T;
  static constexpr int kStages = ValueStages<WithW>::kCount;

  /// `panel` counts along V, and `barrier` is a named barrier of this warpgroup.
  __device__ ValueRing(const KeyInputs& in, const SweepArguments& args, const Task<Config>& task,
                       ValueStages<WithW>& stages, ValueBarriers& barriers, int panel, int warp, int barrier)
      : in_(in),
        args_(args),
        task_(task),
        stages_(stages),
        barriers_(barriers),
        panel_(panel),
        warp_(warp),
        barrier_(barrier) {
    if (!is_copier()) return;
    for (int step = 0; step < kStages; ++step) start_loading(step);
  }

  __device__ void wait(unsigned step) const { barriers_.loaded[step % kStages].wait(step / kStages); }

  /// Block j of the transposed values, times w if there is one.
  __device__ void read(Values& x, unsigned step, int j) const {
    const Panel* panels = stages_.panels[step % kStages];
    load_values<T, true>(x, panels, j, warp_);
    if (!has_w()) return;
    Values w;
    load_values<T, true>(w, panels + 1, j, warp_);
    assign(x, [&](int e) { return x[e] * in_.activations.w(w[e]); });
  }

  __device__ void read(Block& x, unsigned step, int j) const {
    load_block<true>(x, stages_.panels[step % kStages], j, warp_);
  }

  /// Each warp overwrites only what it read.
  __device__ void write(unsigned step, const Sums& transposed) {
    Strip rounded;
    round_all<T>(rounded, transposed);
    store_strip<true>(stages_.panels[step % kStages], warp_, rounded);
    fence_for_async_readers();
  }

  /// Stores this step's results, and refills the stage that held the last one's.
  __device__ void advance(unsigned step) {
    sync_threads(barrier_, kWarpgroupThreads);
    if (!is_copier()) return;
    if constexpr (!Config::kSummary) {
      args_.results.store(task_.chunk(step), task_.head, panel_ * kChunk, stages_.panels[step % kStages]);
      tma_commit();
      tma_wait_read<1>();
    }
    if (step > 0) start_loading(step - 1 + kStages);
  }

  __device__ void finish() const {
    if (is_copier()) tma_wait_read<0>();
  }

 private:
  // Panels past the end of V load as zeros, which is what the columns of a summary's M need.
  __device__ void start_loading(unsigned step) {
    if (step >= task_.steps()) return;
    Barrier& loaded = barriers_.loaded[step % kStages];
    Panel* panels = stages_.panels[step % kStages];
    loaded.arrive_expecting((has_w() ? 2 : 1) * sizeof(Panel));
    args_.values.load(panels, task_.chunk(step), task_.v_head, panel_ * kChunk, loaded);
    if (has_w()) args_.w.load(panels + 1, task_.chunk(step), task_.v_head, panel_ * kChunk, loaded);
  }

  __device__ bool has_w() const { return WithW && in_.has_b(); }
  __device__ bool is_copier() const { return warp_ == 1 && elect_one(); }

  const KeyInputs& in_;
  const SweepArguments& args_;
  Task<Config> task_;
  ValueStages<WithW>& stages_;
  ValueBarriers& barriers_;
  int panel_, warp_, barrier_;
};

}  // namespace verglas::hopper::delta_rule
