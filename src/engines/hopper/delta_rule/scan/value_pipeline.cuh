// Each consumer's own pipeline. TMA loads a tile of V or dO into a stage, the consumer overwrites it with its results,
// and TMA stores them from there.
#pragma once

#include "engines/hopper/delta_rule/scan/scan.cuh"
#include "engines/hopper/tile/fragments.cuh"
#include "engines/hopper/tile/pipeline.cuh"

namespace verglas::hopper::delta_rule {

/// A tile is loading, in use, or being stored.
constexpr int kValueStages = 3;

template <bool WithW>
struct ValueStages {
  SmemTile tiles[kValueStages][WithW ? 2 : 1];
};

/// The consumer's side of the pipeline.
template <class T, bool WithW>
class ValuePipeline {
 public:
  __device__ ValuePipeline(const KeyInputs& in, ValueStages<WithW>& stages, Pipeline<kValueStages>& pipeline, int warp,
                           bool has_values)
      : in_(in), stages_(stages), pipeline_(pipeline), warp_(warp), has_values_(has_values) {}

  /// False for the columns of a summary's M, whose values are zero.
  __device__ bool has_values() const { return has_values_; }

  __device__ void wait(unsigned step) const { pipeline_.consumer_wait(step); }

  /// The transposed values.
  __device__ void read(FragmentRow& x, unsigned step) const {
    load_fragment_row<true>(x, stages_.tiles[step % kValueStages], warp_);
  }

  /// Fragment j of them, times GDN-2's w if there is one.
  __device__ void weigh(Values& x, const Fragment& values, unsigned step, int j) const {
    assign(x, [&](int e) { return element<T>(values, e); });
    if (!WithW || !in_.has_b()) return;
    Values w;
    load_values<T, true>(w, stages_.tiles[step % kValueStages] + 1, j, warp_);
    assign(x, [&](int e) { return x[e] * in_.activations.w(w[e]); });
  }

  /// Each warp overwrites only what it read.
  __device__ void write(unsigned step, const Accumulators& transposed) {
    FragmentRow rounded;
    round_all<T>(rounded, transposed);
    store_fragment_row<true>(stages_.tiles[step % kValueStages], warp_, rounded);
  }

  __device__ void finish(unsigned step) { pipeline_.consumer_release(step); }

 private:
  const KeyInputs& in_;
  ValueStages<WithW>& stages_;
  Pipeline<kValueStages>& pipeline_;
  int warp_;
  bool has_values_;
};

/// The copier warp's side of the pipeline.
template <class Config, bool WithW>
class ValueCopier {
 public:
  /// `tile` counts along V.
  __device__ ValueCopier(const KeyInputs& in, const ScanArguments& args, const Task<Config>& task,
                         ValueStages<WithW>& stages, Pipeline<kValueStages>& pipeline, int tile)
      : in_(in), args_(args), task_(task), stages_(stages), pipeline_(pipeline), tile_(tile) {}

  __device__ void start() {
    if (!elect_one()) return;
    for (int step = 0; step < kValueStages; ++step) start_loading(step);
  }

  /// Waits until the consumer has finished a step, and stores its results. Then refills the stage of the step that is
  /// `Lag` earlier. With a lag of 1 the caller need not wait for the store that it has just issued.
  template <int Lag>
  __device__ void follow(unsigned step) {
    pipeline_.wait_until_released(step);
    if (!elect_one()) return;
    if constexpr (!Config::kSummary) {
      // The mbarrier has ordered the consumer's writes before this fence. In the consumer the fence would be on the
      // serial path.
      fence_proxy_async();
      args_.results.store(task_.chunk(step), task_.head, tile_ * kChunk, stages_.tiles[step % kValueStages]);
      tma_commit();
      tma_wait_read<Lag>();
    }
    if (step + 1 > Lag) start_loading(step - Lag + kValueStages);
  }

  __device__ void finish() const {
    if (elect_one()) tma_wait_read<0>();
  }

 private:
  // Tiles past the end of V load as zeros, which is what the columns of a summary's M need.
  __device__ void start_loading(unsigned step) {
    if (step >= task_.steps()) return;
    const bool has_w = WithW && in_.has_b();
    Barrier& loaded = pipeline_.full[step];
    SmemTile* tiles = stages_.tiles[step % kValueStages];
    loaded.arrive_expecting((has_w ? 2 : 1) * sizeof(SmemTile));
    args_.values.load(tiles, task_.chunk(step), task_.v_head, tile_ * kChunk, loaded);
    if (has_w) args_.w.load(tiles + 1, task_.chunk(step), task_.v_head, tile_ * kChunk, loaded);
  }

  const KeyInputs& in_;
  const ScanArguments& args_;
  const Task<Config>& task_;
  ValueStages<WithW>& stages_;
  Pipeline<kValueStages>& pipeline_;
  int tile_;
};

}  // namespace verglas::hopper::delta_rule
