// The preparing producer for a vector gate: two warpgroups of the scan kernel take the chunks in turn, and prepare each
// just ahead of the consumers. So a forward pass is one kernel, which reads each input once.
//
// Its stages fill shared memory. So it takes only KDA in bfloat16, with a gate in bfloat16 too.
#pragma once

#include "engines/hopper/delta_rule/vector/preparation.cuh"
#include "engines/hopper/tile/pipeline.cuh"

namespace verglas::hopper::delta_rule {

template <class Config>
struct VectorPreparingStages {
  using T = typename Config::T;
  static constexpr int kGroups = 2;
  static constexpr int kRegisters = 104;
  static constexpr bool kWithW = false;
  /// While each warpgroup prepares a stage, the third is consumed and then loaded again.
  static constexpr int kStages = kGroups + 1;

  /// q, k and g, which become Q, K and E.
  SmemTile tiles[kStages][3 * kHeadTiles];
  /// There is one copy, so a warpgroup keeps its T and P in registers until the consumers release the chunk before.
  Triangles triangles;
  VectorScratch<T> scratch[kGroups];
  VectorFactors<kHeadTiles> factors[kStages];
  StageBarriers<kStages> loaded;
  Pipeline<kStages> pipeline;

  __device__ void init_barriers() {
    loaded.init(1);
    pipeline.init(kWarpgroupThreads, kWarpgroupThreads * Config::kValueTiles);
  }

  __device__ void run(const KeyInputs& in, const ScanArguments& args, const Task<Config>& task, unsigned group,
                      unsigned warp) {
    if (group == 0) {
      if (warp < kStages) start_loading(in, task, warp);
      // The core matrices above the diagonal are never written again.
      clear(triangles);
    }
    // Later tokens have more pairs, so each scheduler gets early ones from one warpgroup and late ones from the other.
    if (group == 1) warp = kFragments - 1 - warp;
    const GateParameters parameters(in, task.v_head, warp);
    for (unsigned step = group; step < task.steps; step += kGroups) {
      gpu::make_opaque(warp, group);
      prepare(in, args, task, step, parameters, group, warp);
    }
  }

  __device__ ChunkOperands<CoreMatrices<kChunk, kChunk>, VectorFactors<kHeadTiles>> acquire(unsigned step) const {
    const int stage = step % kStages;
    pipeline.consumer_wait(step);
    return {.q = tiles[stage],
            .e = tiles[stage] + 2 * kHeadTiles,
            .k = tiles[stage] + kHeadTiles,
            .t = &triangles.t,
            .p = &triangles.p,
            .factors = factors[stage]};
  }

  __device__ void release(unsigned step) { pipeline.consumer_release(step); }

  __device__ void refill(const KeyInputs& in, const ScanArguments& /*args*/, const Task<Config>& task, unsigned step) {
    pipeline.wait_until_released(step);
    start_loading(in, task, step + kStages);
    if (step + kStages + 1 < task.steps && elect_one())
      KeyTiles<T>::prefetch(in, task.chunk(step + kStages + 1), task.v_head);
  }

 private:
  __device__ void start_loading(const KeyInputs& in, const Task<Config>& task, unsigned step) {
    if (step < task.steps && elect_one())
      KeyTiles<T>(tiles[step % kStages], in).start_loading(task.chunk(step), task.v_head, loaded[step]);
  }

  __device__ void prepare(const KeyInputs& in, const ScanArguments& args, const Task<Config>& task, unsigned step,
                          GateParameters parameters, int group, int warp) {
    const int stage = step % kStages;
    // A reverse scan will need the chunk.
    auto* const all_kept = static_cast<PreparedVectorChunk*>(args.prepared_chunks);
    PreparedVectorChunk* const kept = all_kept != nullptr ? all_kept + task.place(in, step) : nullptr;
    VectorPreparation<T, false> chunk(in, {tiles[stage], in}, scratch[group], {&factors[stage], kept}, task.chunk(step),
                                      task.v_head, warp, 1 + group);
    loaded.wait(step);
    // Other warps may still have been reading the scratch.
    named_barrier_sync(1 + group, kWarpgroupThreads);
    chunk.sum_scores(parameters);
    chunk.invert();
    if (step > 0) pipeline.wait_until_released(step - 1);
    chunk.emit(triangles);
    fence_proxy_async();
    pipeline.producer_commit(step);
    if (kept != nullptr) chunk.emit(kept->triangles);
  }
};

struct VectorPreparingProducer {
  static constexpr std::array<ScanShape, 1> kShapes{{{2, 2}}};
  template <class Config>
  using Stages = VectorPreparingStages<Config>;
};

}  // namespace verglas::hopper::delta_rule
