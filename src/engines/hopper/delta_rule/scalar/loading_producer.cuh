// The loading producer for a scalar gate: it copies chunks that an earlier kernel has prepared. That is faster than
// preparing them in the scan kernel when the scans leave most SMs idle, or when several blocks need each chunk.
#pragma once

#include "engines/hopper/delta_rule/scalar/preparation.cuh"
#include "engines/hopper/delta_rule/scan/prepared_chunks.cuh"
#include "engines/hopper/tile/pipeline.cuh"

namespace verglas::hopper::delta_rule {

struct PreparedScalarChunk {
  Triangles triangles;
  ScalarFactors factors;
};

/// Prepares the chunks of every value head for a scan in that direction. If `splits` has split points, it prepares only
/// those that their summary scan needs. It can overlap the scan if K is at most `kHead`.
template <class T>
void launch_scalar_prepare(const KeyInputs& in, const PrepareWork& work, void* prepared_chunks, const Splits& splits,
                           const Call& call);

template <class Config>
struct ScalarLoadingStages {
  using T = typename Config::T;
  static constexpr int kGroups = 1;
  static constexpr int kRegisters = 56;
  static constexpr bool kWithW = false;
  static constexpr int kStages = Config::kKeyTiles > kHeadTiles ? 2 : 3;

  SmemTile q[kStages][Config::kKeyTiles], k[kStages][Config::kKeyTiles];
  PreparedScalarChunk prepared_chunks[kStages];
  Pipeline<kStages> pipeline;
  /// In fp16 the producer normalises a stage's keys in place after they have loaded.
  StageBarriers<kStages> rewritten;

  __device__ void init_barriers() {
    pipeline.init(kFragments + 1, kWarpgroupThreads * Config::kValueTiles);
    rewritten.init(kWarpgroupThreads);
  }

  __device__ void run(const KeyInputs& in, const ScanArguments& args, const Task<Config>& task, int /*group*/,
                      int warp) {
    for (PreparedScalarChunk& prepared : prepared_chunks) clear(prepared.triangles);
    fence_proxy_async();
    named_barrier_sync(1, kWarpgroupThreads);

    const TriangleCopier copier(warp, Config::kReadsQ, sizeof(PreparedScalarChunk));
    for (unsigned step = 0, known = 0; step < task.steps + kStages - 1; ++step) {
      if (kRewritesKeys<T> && step >= kStages - 1) rewrite_keys(in, step - (kStages - 1), warp);
      if (step >= task.steps) continue;
      const int stage = step % kStages, place = task.place(in, step);
      await_prepared(in, args.ready, task, step, known);
      pipeline.producer_acquire(step);
      if (warp == kFragments - 1 && elect_one())
        start_loading_q_and_k<Config>(in, task.chunk(step), task.q_head, task.k_head, q[stage], k[stage],
                                      pipeline.full[step]);
      copier.start(prepared_chunks[stage].triangles,
                   static_cast<const PreparedScalarChunk*>(args.prepared_chunks)[place].triangles, pipeline.full[step]);
    }
  }

  __device__ ChunkOperands<CoreMatrices<kChunk, kChunk>, ScalarFactors> acquire(unsigned step) const {
    const int stage = step % kStages;
    pipeline.consumer_wait(step);
    if (kRewritesKeys<T>) rewritten.wait(step);
    const auto& [triangles, factors] = prepared_chunks[stage];
    return {.q = q[stage], .e = k[stage], .k = k[stage], .t = &triangles.t, .p = &triangles.p, .factors = factors};
  }

  __device__ void release(unsigned step) { pipeline.consumer_release(step); }

 private:
  __device__ void rewrite_keys(const KeyInputs& in, unsigned step, int warp) {
    const int stage = step % kStages;
    pipeline.consumer_wait(step);
    if (in.normalise) scale_rows<T>(k[stage], warp, inverse_norms<T>(k[stage], warp));
    if (kRewritesQueries<Config> && in.normalise) scale_rows<T>(q[stage], warp, inverse_norms<T>(q[stage], warp));
    fence_proxy_async();
    rewritten[step].arrive();
  }
};

struct ScalarLoadingProducer {
  static constexpr std::array<ScanShape, 4> kShapes{{{1, 1}, {2, 1}, {4, 1}, {2, 2, true}}};
  template <class Config>
  using Stages = ScalarLoadingStages<Config>;
};

}  // namespace verglas::hopper::delta_rule
