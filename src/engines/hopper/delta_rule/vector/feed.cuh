// The feed for a vector gate, which loads operands that an earlier kernel made for all chunks at once.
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

#include "engines/hopper/delta_rule/fragments.cuh"
#include "engines/hopper/delta_rule/scan/records.cuh"

namespace verglas::hopper::delta_rule {

template <int KeyPanels>
struct VectorFactors {
  PerToken decay[KeyPanels];  // exp G[63], by channel
  PerToken write;             // beta / s, or 1 / s for GDN-2
  PerToken shrink, grow;      // s and 1 / s
  Ones erase, read, carry;

  __device__ const PerToken& to_u() const { return shrink; }
  __device__ const PerToken& to_d_z() const { return grow; }
};

template <int KeyPanels>
struct VectorRecord {
  using Keys = Tiled<kChunk, KeyPanels * kChunk>;

  Triangles triangles;
  VectorFactors<KeyPanels> factors;
  Keys e, k, q;
};

/// Writes the record of every chunk and value head.
template <class T>
void launch_vector_records(const KeyInputs& in, void* records, int key_panels, int slots, const Call& call);

template <class Config>
struct VectorFeed {
  using Record = VectorRecord<Config::kKeyPanels>;
  static constexpr int kGroups = 1;
  static constexpr int kRegisters = 40;
  static constexpr bool kSummarises = true, kWithW = !Config::kReverse;
  static constexpr int kStages = 2;

  Record records[kStages];
  Barrier loaded[kStages], consumed[kStages];

  __device__ void init_barriers() {
    for (Barrier& barrier : loaded) barrier.init(kBlocks);
    for (Barrier& barrier : consumed) barrier.init(kWarpgroupThreads * Config::kValuePanels);
  }

  __device__ void run(const KeyInputs& in, const SweepArguments& args, const Task<Config>& task, int /*group*/,
                      int warp) {
    for (Record& record : records) clear(record.triangles);
    fence_for_async_readers();
    sync_threads(1, kWarpgroupThreads);

    const RecordCopier<Config, Record> copier(in, args, task, warp,
                                              Config::kReadsQ ? sizeof(Record) : offsetof(Record, q));
    for (unsigned step = 0; step < task.steps(); ++step) {
      const int stage = step % kStages;
      consumed[stage].wait(step / kStages - 1);
      copier.start(records[stage], step, loaded[stage]);
      // Two stages leave a load only one step to arrive.
      copier.prefetch(step + 1);
    }
  }

  __device__ ChunkOperands<typename Record::Keys, Tiled<kChunk, kChunk>, VectorFactors<Config::kKeyPanels>> acquire(
      unsigned step) const {
    const Record& record = records[step % kStages];
    loaded[step % kStages].wait(step / kStages);
    return {.q = &record.q,
            .e = &record.e,
            .k = &record.k,
            .t = &record.triangles.t,
            .p = &record.triangles.p,
            .factors = record.factors};
  }

  __device__ void release(unsigned step) { consumed[step % kStages].arrive(); }
};

}  // namespace verglas::hopper::delta_rule
