// The loading producer for a scalar gate: it copies chunks that an earlier kernel has prepared. That is faster than
// preparing them in the scan kernel when the scans leave most SMs idle, or when sequences are split, so that each chunk
// is scanned more than once.
#pragma once

#include "engines/hopper/delta_rule/scalar/preparation.cuh"
#include "engines/hopper/delta_rule/scan/prepared_chunks.cuh"
#include "engines/hopper/tile/pipeline.cuh"

namespace verglas::hopper::delta_rule {

struct PreparedScalarChunk {
  Triangles triangles;
  ScalarFactors factors;
};

/// Prepares every chunk for every value head. In the backward pass `reverse` is not null, and each of the two scans
/// gets prepared chunks of its own.
template <class T>
void launch_scalar_prepare(const KeyInputs& in, void* forward, void* reverse, int chunk_count, const Call& call);

template <class Config>
struct ScalarLoadingProducer {
  using T = typename Config::T;
  static constexpr int kGroups = 1;
  static constexpr int kRegisters = 56;
  static constexpr bool kSummarises = true, kWithW = false;
  static constexpr int kStages = 3;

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

    const PreparedChunkCopier<Config, PreparedScalarChunk> copier(in, args, task, warp);
    for (unsigned step = 0; step < task.steps() + kStages - 1; ++step) {
      if (kRewritesKeys<T> && step >= kStages - 1) rewrite_keys(in, step - (kStages - 1), warp);
      if (step >= task.steps()) continue;
      const int stage = step % kStages;
      pipeline.producer_acquire(step);
      if (warp == kFragments - 1 && elect_one())
        start_loading_q_and_k<Config>(in, task.chunk(step), task.q_head, task.k_head, q[stage], k[stage],
                                      pipeline.full[step]);
      copier.start(prepared_chunks[stage], step, pipeline.full[step]);
    }
  }

  __device__ ChunkOperands<SmemTile, CoreMatrices<kChunk, kChunk>, ScalarFactors> acquire(unsigned step) const {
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

}  // namespace verglas::hopper::delta_rule
