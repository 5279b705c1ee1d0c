// The producer for a vector gate. TMA loads a chunk's q, k and any b with its prepared T and P, and the producer turns
// them into Q, K and E in place. That takes longer than one consumer's step, which loading_producer.cuh avoids.
#pragma once

#include "engines/hopper/delta_rule/vector/decayed_rows.cuh"
#include "engines/hopper/tile/pipeline.cuh"

namespace verglas::hopper::delta_rule {

template <class Config>
struct DecayingStages {
  using T = typename Config::T;
  static constexpr int kKeyTiles = Config::kKeyTiles;
  static constexpr int kGroups = Config::kValueTiles == 1 ? kKeyTiles : 1;
  static constexpr int kRegisters = Config::kValueTiles == 1 ? 120 : 112;
  static constexpr bool kWithW = !Config::kReverse;
  static constexpr int kStages = kKeyTiles == 1 || (Config::kValueTiles == 1 && !kWithW) ? 3 : 2;

  /// It starts as a `PreparedVectorChunk` does.
  struct Prepared {
    Triangles triangles;
    RowFactors rows[kChunk];
    VectorFactors<kKeyTiles> factors;
  };

  SmemTile q[kStages][kKeyTiles], e[kStages][kKeyTiles], k[kStages][kKeyTiles];
  Prepared prepared[kStages];
  StageBarriers<kStages> loaded;
  Pipeline<kStages> pipeline;

  __device__ void init_barriers() {
    loaded.init(1 + 32);
    pipeline.init(kWarpgroupThreads * kGroups, kWarpgroupThreads * Config::kValueTiles);
  }

  __device__ void run(const KeyInputs& in, const ScanArguments& args, const Task<Config>& task, int group, int warp) {
    if (group == 0) start(in, args, task, warp);
    decay(in, args, task, group * kFragments + warp);
  }

  __device__ ChunkOperands<CoreMatrices<kChunk, kChunk>, VectorFactors<kKeyTiles>> acquire(unsigned step) const {
    const int stage = step % kStages;
    pipeline.consumer_wait(step);
    const auto& [triangles, rows, factors] = prepared[stage];
    return {.q = q[stage], .e = e[stage], .k = k[stage], .t = &triangles.t, .p = &triangles.p, .factors = factors};
  }

  __device__ void release(unsigned step) { pipeline.consumer_release(step); }

  __device__ void refill(const KeyInputs& in, const ScanArguments& args, const Task<Config>& task, unsigned step) {
    if (step + kStages >= task.steps) return;
    prefetch(in, args, task, step + kStages);
    pipeline.wait_until_released(step);
    start_loading(in, args, task, step + kStages);
  }

 private:
  static constexpr int kFactorBytes = sizeof Prepared::rows + sizeof(PerToken);
  static_assert(offsetof(PreparedVectorChunk, write) == offsetof(Prepared, factors));

  __device__ static const PreparedVectorChunk& source(const KeyInputs& in, const ScanArguments& args,
                                                      const Task<Config>& task, unsigned step) {
    return static_cast<const PreparedVectorChunk*>(args.prepared_chunks)[task.place(in, step)];
  }

  // The mainloop of warp number `warp` of the producer. It fetches the logs of each turn during the one before.
  __device__ void decay(const KeyInputs& in, const ScanArguments& args, const Task<Config>& task, int warp) {
    constexpr int kTurns = kKeyTiles / kGroups;
    const auto column_of_turn = [&](unsigned turn) { return warp * kTurns + turn % kTurns; };
    const auto fetch = [&](unsigned turn) {
      turn = min(turn, task.steps * kTurns - 1);
      return fetch_logs(in, source(in, args, task, turn / kTurns), column_of_turn(turn));
    };
    if (task.steps == 0) return;
    ChannelLogs next = fetch(0);
#pragma unroll 1
    for (unsigned turn = 0; turn < task.steps * kTurns; ++turn) {
      const ChannelLogs logs = next;
      next = fetch(turn + 1);
      const ChannelDecays<T, Config::kReadsQ> decays(logs);
      const unsigned step = turn / kTurns, stage = step % kStages;
      loaded.wait(step);
      decays.apply(in, {q[stage], e[stage], k[stage], prepared[stage].rows}, column_of_turn(turn),
                   prepared[stage].factors.decay);
      if ((turn + 1) % kTurns != 0) continue;
      fence_proxy_async();
      pipeline.producer_commit(step);
    }
  }

  __device__ void start(const KeyInputs& in, const ScanArguments& args, const Task<Config>& task, int warp) {
    for (Prepared& stage : prepared) clear(stage.triangles);
    fence_proxy_async();
    named_barrier_sync(1, kWarpgroupThreads);
    if (warp < kStages && warp < task.steps) start_loading(in, args, task, warp);
  }

  // One warp calls this, and `prefetch`.
  __device__ void start_loading(const KeyInputs& in, const ScanArguments& args, const Task<Config>& task,
                                unsigned step) {
    const int stage = step % kStages;
    const PreparedVectorChunk& from = source(in, args, task, step);
    if (const Chunk chunk = task.chunk(step); elect_one()) {
      loaded[step].arrive_expecting((1 + Config::kReadsQ + in.has_b()) * sizeof k[0] + kFactorBytes);
      bulk_load(prepared[stage].rows, from.rows, kFactorBytes, loaded[step]);
      in.k.load(k[stage], chunk, task.k_head, loaded[step]);
      if (Config::kReadsQ) in.q.load(q[stage], chunk, task.q_head, loaded[step]);
      if (in.has_b()) in.b.load(e[stage], chunk, task.v_head, loaded[step]);
    }
    start_copying<Config::kReadsQ>(prepared[stage].triangles, from.triangles, loaded[step]);
  }

  // A stage is loaded, decayed and consumed in turn, so there is no time to wait for HBM. This runs a step before the
  // load: if it ran earlier, the scan's own stores would evict the lines again.
  __device__ static void prefetch(const KeyInputs& in, const ScanArguments& args, const Task<Config>& task,
                                  unsigned step) {
    const PreparedVectorChunk& from = source(in, args, task, step);
    if (const Chunk chunk = task.chunk(step); elect_one()) {
      bulk_prefetch_to_l2(from.rows, kFactorBytes + kKeyTiles * kFragments * sizeof from.logs[0]);
      in.k.prefetch(chunk, task.k_head, kKeyTiles);
      if (Config::kReadsQ) in.q.prefetch(chunk, task.q_head, kKeyTiles);
      if (in.has_b()) in.b.prefetch(chunk, task.v_head, kKeyTiles);
    }
    prefetch_to_l2<Config::kReadsQ>(from.triangles);
  }
};

struct DecayingProducer {
  static constexpr std::array<ScanShape, 4> kShapes{{{1, 1}, {2, 1}, {2, 2}, {2, 2, true}}};
  template <class Config>
  using Stages = DecayingStages<Config>;
};

}  // namespace verglas::hopper::delta_rule
