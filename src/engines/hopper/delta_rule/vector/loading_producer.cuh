// The producer for a vector gate, which loads operands that an earlier kernel made for all chunks at once.
//
// G is the prefix sum of a chunk's log decays, for each channel, and q and k are scaled and normalised:
//
//   Q = q * exp(G)    E = b * k * exp(G)    K = k * exp(G[63] - G)
//   T = inverse(I + A), where A[i][j] = sum(b[i] * k[i] * k[j] * exp(G[i] - G[j])) for j < i
//   P[i][j] = sum(q[i] * k[j] * exp(G[i] - G[j])) for j <= i
//
// With s from `balance`, each row of E and A is then divided by its s, and each row of K and column of A and P is
// multiplied by it.
#pragma once

#include "engines/hopper/delta_rule/scan/prepared_chunks.cuh"
#include "engines/hopper/tile/fragments.cuh"
#include "engines/hopper/tile/pipeline.cuh"

namespace verglas::hopper::delta_rule {

template <int KeyTiles>
struct VectorFactors {
  PerToken decay[KeyTiles];  // exp G[63], by channel
  PerToken write;            // beta / s, or 1 / s for GDN-2
  PerToken shrink, grow;     // s and 1 / s
  Ones erase, read, carry;

  __device__ const PerToken& to_u() const { return shrink; }
  __device__ const PerToken& to_d_z() const { return grow; }
};

template <int KeyTiles>
struct PreparedVectorChunk {
  using Keys = CoreMatrices<kChunk, KeyTiles * kChunk>;

  Triangles triangles;
  VectorFactors<KeyTiles> factors;
  Keys e, k, q;
};

/// Prepares every chunk for every value head.
template <class T>
void launch_vector_prepare(const KeyInputs& in, void* prepared_chunks, int key_tiles, int chunk_count,
                           const Call& call);

template <class Config>
struct VectorLoadingProducer {
  using Prepared = PreparedVectorChunk<Config::kKeyTiles>;
  static constexpr int kGroups = 1;
  static constexpr int kRegisters = 40;
  static constexpr bool kSummarises = true, kWithW = !Config::kReverse;
  static constexpr int kStages = 2;

  Prepared prepared_chunks[kStages];
  Pipeline<kStages> pipeline;

  __device__ void init_barriers() { pipeline.init(kFragments, kWarpgroupThreads * Config::kValueTiles); }

  __device__ void run(const KeyInputs& in, const ScanArguments& args, const Task<Config>& task, int /*group*/,
                      int warp) {
    for (Prepared& prepared : prepared_chunks) clear(prepared.triangles);
    fence_proxy_async();
    named_barrier_sync(1, kWarpgroupThreads);

    const PreparedChunkCopier<Config, Prepared> copier(in, args, task, warp,
                                                       Config::kReadsQ ? sizeof(Prepared) : offsetof(Prepared, q));
    for (unsigned step = 0; step < task.steps(); ++step) {
      const int stage = step % kStages;
      pipeline.producer_acquire(step);
      copier.start(prepared_chunks[stage], step, pipeline.full[step]);
      // With two stages a load has only one step in which to arrive, so the next chunk is prefetched to L2.
      copier.prefetch(step + 1);
    }
  }

  __device__ ChunkOperands<typename Prepared::Keys, CoreMatrices<kChunk, kChunk>, VectorFactors<Config::kKeyTiles>>
  acquire(unsigned step) const {
    const Prepared& prepared = prepared_chunks[step % kStages];
    pipeline.consumer_wait(step);
    return {.q = &prepared.q,
            .e = &prepared.e,
            .k = &prepared.k,
            .t = &prepared.triangles.t,
            .p = &prepared.triangles.p,
            .factors = prepared.factors};
  }

  __device__ void release(unsigned step) { pipeline.consumer_release(step); }
};

}  // namespace verglas::hopper::delta_rule
