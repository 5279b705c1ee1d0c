// Each consumer's own pipeline. TMA loads a tile of V or dO into a stage, the consumer overwrites it with its results,
// and TMA stores them from there.
#pragma once

#include "engines/hopper/delta_rule/scan/scan.cuh"
#include "engines/hopper/tile/fragments.cuh"
#include "engines/hopper/tile/pipeline.cuh"

namespace verglas::hopper::delta_rule {

/// One stage is loading, one is in use, and one is being stored.
constexpr int kValueStages = 3;

template <bool WithW, bool ConsumerCopies>
struct ValueStages {
  static constexpr bool kWithW = WithW;
  /// How many steps the loads are ahead. A consumer cannot afford to wait for the store that it has just issued, so it
  /// refills the stage of the step before. A third stage of w would not fit.
  static constexpr int kAhead = ConsumerCopies || WithW ? kValueStages - 1 : kValueStages;

  SmemTile tiles[kValueStages + (WithW ? kAhead : 0)];

  __device__ SmemTile* values(unsigned step) { return &tiles[step % kValueStages]; }
  __device__ SmemTile* w(unsigned step) { return &tiles[kValueStages + step % kAhead]; }
};

/// The consumer's side of the pipeline.
template <class T, class Stages>
class ValuePipeline {
 public:
  __device__ ValuePipeline(const KeyInputs& in, Stages& stages, Pipeline<kValueStages>& pipeline, int warp)
      : in_(in), stages_(stages), pipeline_(pipeline), warp_(warp) {}

  __device__ bool keys_are_normalised() const { return in_.normalise; }

  /// Waits for the values, and reads their transpose.
  __device__ void read(FragmentRow& x, unsigned step) const {
    pipeline_.consumer_wait(step);
    read_again(x, step);
  }
  __device__ void read_again(FragmentRow& x, unsigned step) const {
    load_fragment_row<true>(x, stages_.values(step), warp_);
  }

  /// Converts fragment j of the values to float32, and multiplies it by GDN-2's w if there is one.
  __device__ void weigh(Values& x, const Fragment& values, unsigned step, int j) const {
    assign(x, [&](int e) { return element<T>(values, e); });
    if (!Stages::kWithW || !in_.has_b()) return;
    Values w;
    load_values<T, true>(w, stages_.w(step), j, warp_);
    if (in_.activations.beta_range != 0) assign(w, [&](int e) { return gpu::sigmoid(w[e]); });
    assign(x, [&](int e) { return x[e] * w[e]; });
  }

  /// Each warp overwrites only what it read.
  __device__ void write(unsigned step, const Accumulators& transposed) {
    FragmentRow rounded;
    round_all<T>(rounded, transposed);
    store_fragment_row<true>(stages_.values(step), warp_, rounded);
  }
  __device__ void write_zeros(unsigned step) { store_fragment_row<true>(stages_.values(step), warp_, {}); }

  __device__ void finish(unsigned step) { pipeline_.consumer_release(step); }

 private:
  const KeyInputs& in_;
  Stages& stages_;
  Pipeline<kValueStages>& pipeline_;
  int warp_;
};

/// The copier warp's side of the pipeline.
template <class Config, class Stages>
class ValueCopier {
 public:
  /// `tile` counts along V.
  __device__ ValueCopier(const KeyInputs& in, const ScanArguments& args, const Task<Config>& task, Stages& stages,
                         Pipeline<kValueStages>& pipeline, int tile)
      : in_(in), args_(args), task_(task), stages_(stages), pipeline_(pipeline), tile_(tile) {}

  __device__ void start() {
    if (!elect_one()) return;
    for (int step = 0; step < Stages::kAhead; ++step) start_loading(step);
  }

  /// Waits until the consumer has finished a step, stores its results, and starts the next load.
  __device__ void follow(unsigned step) {
    pipeline_.wait_until_released(step);
    if (!elect_one()) return;
    if constexpr (!Config::kSummary) {
      // The mbarrier has ordered the consumer's writes before this fence. In the consumer the fence would be on the
      // serial path.
      fence_proxy_async();
      if (args_.writes_results)
        args_.results.store(task_.chunk(step), task_.head, tile_ * kChunk, stages_.values(step));
      tma_commit();
      tma_wait_read<kValueStages - Stages::kAhead>();
    }
    start_loading(step + Stages::kAhead);
  }

  __device__ void finish() const {
    if (elect_one()) tma_wait_read<0>();
  }

 private:
  // Tiles past the end of V load as zeros, which is what the columns of a summary's M need.
  __device__ void start_loading(unsigned step) {
    if (step >= task_.steps) return;
    const bool has_w = Stages::kWithW && in_.has_b();
    const Chunk chunk = task_.chunk(step);
    const int channel = args_.first_value + tile_ * kChunk;
    Barrier& loaded = pipeline_.full[step];
    loaded.arrive_expecting((has_w ? 2 : 1) * sizeof(SmemTile));
    args_.values.load(stages_.values(step), chunk, task_.v_head, channel, loaded);
    if (has_w) args_.w.load(stages_.w(step), chunk, task_.v_head, channel, loaded);
  }

  const KeyInputs& in_;
  const ScanArguments& args_;
  const Task<Config>& task_;
  Stages& stages_;
  Pipeline<kValueStages>& pipeline_;
  int tile_;
};

}  // namespace verglas::hopper::delta_rule
