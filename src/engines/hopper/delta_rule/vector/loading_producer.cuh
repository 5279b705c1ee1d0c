// The loading producer for a vector gate: it copies chunks whose Q, E and K the prepare kernel has made too. It serves
// forward scans in bfloat16 that leave SMs idle, whose speed is that of the consumers' serial chain.
#pragma once

#include "engines/hopper/delta_rule/vector/prepared_chunk.cuh"
#include "engines/hopper/tile/pipeline.cuh"

namespace verglas::hopper::delta_rule {

template <class Config>
struct VectorLoadingStages {
  static constexpr int kKeyTiles = Config::kKeyTiles;
  static constexpr int kGroups = 1;
  static constexpr int kRegisters = 56;
  static constexpr bool kWithW = true;
  static constexpr int kStages = 2;

  SmemTile q[kStages][kKeyTiles], e[kStages][kKeyTiles], k[kStages][kKeyTiles];
  Triangles triangles[kStages];
  VectorFactors<kKeyTiles> factors[kStages];
  Pipeline<kStages> pipeline;

  __device__ void init_barriers() { pipeline.init(2 * kFragments, kWarpgroupThreads * Config::kValueTiles); }

  __device__ void run(const KeyInputs& in, const ScanArguments& args, const Task<Config>& task, int /*group*/,
                      int warp) {
    for (Triangles& stage : triangles) clear(stage);
    fence_proxy_async();
    named_barrier_sync(1, kWarpgroupThreads);

    const TriangleCopier copier(warp, true, sizeof(Triangles));
    for (unsigned step = 0, known = 0; step < task.steps; ++step) {
      const int stage = step % kStages, place = task.place(in, step);
      const Triangles& matrices = static_cast<const PreparedVectorChunk*>(args.prepared_chunks)[place].triangles;
      const Part part = part_of(static_cast<const DecayedChunk*>(args.decayed_chunks)[place], stage, warp);
      await_prepared(in, args.ready, task, step, known);
      // With two stages there is no time to wait for HBM.
      if (elect_one()) bulk_prefetch_to_l2(part.source, part.bytes);
      if (warp == kFragments - 1) prefetch_to_l2<true>(matrices);
      pipeline.producer_acquire(step);
      if (elect_one()) {
        pipeline.full[step].arrive_expecting(part.bytes);
        bulk_load(part.target, part.source, part.bytes, pipeline.full[step]);
      }
      copier.start(triangles[stage], matrices, pipeline.full[step]);
    }
  }

  __device__ ChunkOperands<CoreMatrices<kChunk, kChunk>, VectorFactors<kKeyTiles>> acquire(unsigned step) const {
    const int stage = step % kStages;
    pipeline.consumer_wait(step);
    const auto& [t, p] = triangles[stage];
    return {.q = q[stage], .e = e[stage], .k = k[stage], .t = &t, .p = &p, .factors = factors[stage]};
  }

  __device__ void release(unsigned step) { pipeline.consumer_release(step); }

 private:
  struct Part {
    void* target;
    const void* source;
    int bytes;
  };

  // Each warp copies one part of a decayed chunk.
  __device__ Part part_of(const DecayedChunk& chunk, int stage, int warp) {
    if (warp == 0) return {e[stage], chunk.e, sizeof e[0]};
    if (warp == 1) return {q[stage], chunk.q, sizeof q[0]};
    if (warp == 2) return {k[stage], chunk.k, sizeof k[0]};
    return {&factors[stage], &chunk.factors, (1 + kKeyTiles) * sizeof(PerToken)};
  }
};

struct VectorLoadingProducer {
  static constexpr std::array<ScanShape, 2> kShapes{{{1, 1}, {2, 1}}};
  template <class Config>
  using Stages = VectorLoadingStages<Config>;
};

}  // namespace verglas::hopper::delta_rule
