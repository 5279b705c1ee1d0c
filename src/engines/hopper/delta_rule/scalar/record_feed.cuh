// The feed for a scalar gate that loads what an earlier kernel prepared, for all chunks at once. It pays where the
// sweeps leave most of the GPU idle, or pass over each chunk more than once.
#pragma once

#include "engines/hopper/delta_rule/scalar/preparation.cuh"
#include "engines/hopper/delta_rule/scan/records.cuh"

namespace verglas::hopper::delta_rule {

struct ScalarRecord {
  Triangles triangles;
  ScalarFactors factors;
};

/// Writes the record of every chunk and value head. With `reverse` they are those of the backward pass's two sweeps.
template <class T>
void launch_scalar_records(const KeyInputs& in, void* forward, void* reverse, int slots, const Call& call);

template <class Config>
struct ScalarRecordFeed {
  using T = typename Config::T;
  static constexpr int kGroups = 1;
  static constexpr int kRegisters = 56;
  static constexpr bool kSummarises = true, kWithW = false;
  static constexpr int kStages = 3;

  Panel q[kStages][Config::kKeyPanels], k[kStages][Config::kKeyPanels];
  ScalarRecord records[kStages];
  Barrier loaded[kStages], rewritten[kStages], consumed[kStages];

  __device__ void init_barriers() {
    for (Barrier& barrier : loaded) barrier.init(kBlocks + 1);
    for (Barrier& barrier : rewritten) barrier.init(kWarpgroupThreads);
    for (Barrier& barrier : consumed) barrier.init(kWarpgroupThreads * Config::kValuePanels);
  }

  __device__ void run(const KeyInputs& in, const SweepArguments& args, const Task<Config>& task, int /*group*/,
                      int warp) {
    for (ScalarRecord& record : records) clear(record.triangles);
    fence_for_async_readers();
    sync_threads(1, kWarpgroupThreads);

    const RecordCopier<Config, ScalarRecord> copier(in, args, task, warp);
    for (unsigned step = 0; step < task.steps() + kStages - 1; ++step) {
      if (kRewritesKeys<T> && step >= kStages - 1) rewrite_keys(in, step - (kStages - 1), warp);
      if (step >= task.steps()) continue;
      const int stage = step % kStages;
      consumed[stage].wait(step / kStages - 1);
      if (warp == kBlocks - 1 && elect_one())
        start_loading_q_and_k<Config>(in, task.chunk(step), task.q_head, task.k_head, q[stage], k[stage],
                                      loaded[stage]);
      copier.start(records[stage], step, loaded[stage]);
    }
  }

  __device__ ChunkOperands<Panel, Tiled<kChunk, kChunk>, ScalarFactors> acquire(unsigned step) const {
    const int stage = step % kStages;
    loaded[stage].wait(step / kStages);
    if (kRewritesKeys<T>) rewritten[stage].wait(step / kStages);
    const auto& [triangles, factors] = records[stage];
    return {.q = q[stage], .e = k[stage], .k = k[stage], .t = &triangles.t, .p = &triangles.p, .factors = factors};
  }

  __device__ void release(unsigned step) { consumed[step % kStages].arrive(); }

 private:
  __device__ void rewrite_keys(const KeyInputs& in, unsigned step, int warp) {
    const int stage = step % kStages;
    loaded[stage].wait(step / kStages);
    if (in.normalise) scale_rows<T>(k[stage], warp, inverse_norms<T>(k[stage], warp));
    if (kRewritesQueries<Config> && in.normalise) scale_rows<T>(q[stage], warp, inverse_norms<T>(q[stage], warp));
    fence_for_async_readers();
    rewritten[stage].arrive();
  }
};

}  // namespace verglas::hopper::delta_rule
