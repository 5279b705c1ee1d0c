// The preparing producer for a scalar gate: warpgroups of the scan kernel prepare each chunk just ahead of the
// consumers, so T and P never reach global memory.
#pragma once

#include "engines/hopper/delta_rule/scalar/preparation.cuh"
#include "engines/hopper/tile/pipeline.cuh"

namespace verglas::hopper::delta_rule {

template <class Config>
struct PreparingStages {
  /// In fp16 the matrix to invert is held as a high and a low term. With more than 64 key channels, that costs the
  /// shared memory of the third producer warpgroup if there is one consumer, or of one stage of Q if there are two.
  static constexpr bool kIsCrowded = Config::kKeyTiles > 1 && kInverseTerms<typename Config::T> > 1;
  /// The producer's warpgroups take the chunks in turn, because one inverse is a long chain of dependent steps.
  static constexpr int kGroups = kIsCrowded ? 2 : 4 - Config::kValueTiles;
  static constexpr int kRegisters = Config::kValueTiles == 1 ? 88 : 72;
  static constexpr bool kWithW = false;
  /// The producer and the consumers both read Q and K, which share eight stages if they are two tiles wide. K is needed
  /// earlier and for longer, so it gets one for each producer warpgroup and two more. Q gets the rest.
  static constexpr int kKeyStages = kGroups + 2;
  static constexpr int kQueryStages =
      Config::kKeyTiles == 1 ? kKeyStages : 8 - kKeyStages - (kIsCrowded && Config::kValueTiles > 1 ? 1 : 0);
  /// Each warpgroup has two sets of gates and of load barriers: one for its current chunk and one for its next. No
  /// other warpgroup waits on them, so it never misses a phase.
  static constexpr int kTwoTurns = 2 * kGroups;

  SmemTile q[kQueryStages][Config::kKeyTiles], k[kKeyStages][Config::kKeyTiles];
  SmemTile t[kGroups], p[kGroups];
  PreparerScratch<typename Config::T> scratch[kGroups];
  ChunkGates gates[kTwoTurns];
  ScalarFactors factors[kKeyStages];
  StageBarriers<kTwoTurns> q_loaded, k_loaded;
  /// Full: a warpgroup has written its chunk's T, P and factors. Empty: the consumers are done with those, and with the
  /// chunk's Q and K. Every thread arrives, so that racecheck can follow the order of their plain loads and stores. The
  /// consumers can be three steps ahead of a copier that waits to refill, so fewer barriers would let it miss a phase.
  Pipeline<kTwoTurns> pipeline;

  __device__ void init_barriers() {
    q_loaded.init(1);
    k_loaded.init(1);
    pipeline.init(kWarpgroupThreads, kWarpgroupThreads * Config::kValueTiles);
  }

  __device__ void run(const KeyInputs& in, const ScanArguments& /*args*/, const Task<Config>& task, unsigned group,
                      unsigned warp) {
    if (warp == kFragments - 1) {
      for (int step = group; step < kKeyStages; step += kGroups) start_loading_k(in, task, step);
      for (int step = group; step < kQueryStages; step += kGroups) start_loading_q(in, task, step);
    }
    const PendingPair first_gates = fetch_gates(in, task, group, warp);
    // The fragments above the diagonal are never written again.
    clear(t[group]);
    clear(p[group]);
    write_gates(in, task, first_gates, group, warp);
    for (unsigned step = group; step < task.steps; step += kGroups) {
      gpu::make_opaque(warp, group);
      prepare(in, task, step, group, warp);
    }
  }

  __device__ ChunkOperands<SmemTile, ScalarFactors> acquire(unsigned step) const {
    const int stage = step % kKeyStages, preparer = step % kGroups;
    pipeline.consumer_wait(step);
    return {.q = q[step % kQueryStages],
            .e = k[stage],
            .k = k[stage],
            .t = &t[preparer],
            .p = &p[preparer],
            .factors = factors[stage]};
  }

  __device__ void release(unsigned step) { pipeline.consumer_release(step); }

  /// Starts the loads that reuse the Q and K stages of `step`. The producer is the bottleneck, so another warp calls
  /// this.
  __device__ void refill(const KeyInputs& in, const ScanArguments& /*args*/, const Task<Config>& task, unsigned step) {
    pipeline.wait_until_released(step);
    start_loading_q(in, task, step + kQueryStages);
    start_loading_k(in, task, step + kKeyStages);
  }

 private:
  __device__ void prepare(const KeyInputs& in, const Task<Config>& task, unsigned step, int group, int warp) {
    const int stage = step % kKeyStages, turn = step % kTwoTurns;
    Preparation<Config> chunk(in, q[step % kQueryStages], k[stage], gates[turn], scratch[group], warp, 1 + group);
    k_loaded.wait(step);
    chunk.measure_keys(factors[stage]);
    const PendingPair next_gates = fetch_gates(in, task, step + kGroups, warp);
    chunk.invert(factors[stage]);
    if constexpr (!kEvensOut<Config>) write_gates(in, task, next_gates, step + kGroups, warp);
    q_loaded.wait(step);
    chunk.measure_queries(factors[stage]);
    const auto await_room = [&] {
      if (step >= kGroups) pipeline.wait_until_released(step - kGroups);
    };
    chunk.emit(
        factors[stage], await_room,
        [&](int j, const Fragment& fragment) { store_fragment(&t[group], warp, j, fragment); },
        [&](int j, const Fragment& fragment) { store_fragment(&p[group], warp, j, fragment); });
    fence_proxy_async();
    pipeline.producer_commit(step);
    if constexpr (kEvensOut<Config>) write_gates(in, task, next_gates, step + kGroups, warp);
  }

  __device__ static PendingPair fetch_gates(const KeyInputs& in, const Task<Config>& task, unsigned step, int warp) {
    return step < task.steps ? ChunkGates::fetch(in, task.chunk(step), task.v_head, warp) : PendingPair{};
  }

  __device__ void write_gates(const KeyInputs& in, const Task<Config>& task, const PendingPair& pair, unsigned step,
                              int warp) {
    if (step < task.steps)
      gates[step % kTwoTurns].template write<typename Config::T>(in, pair, task.chunk(step), task.v_head, warp);
  }

  __device__ void start_loading_k(const KeyInputs& in, const Task<Config>& task, unsigned step) {
    if (step >= task.steps || !elect_one()) return;
    k_loaded[step].arrive_expecting(sizeof k[0]);
    in.k.load(k[step % kKeyStages], task.chunk(step), task.k_head, k_loaded[step]);
  }

  __device__ void start_loading_q(const KeyInputs& in, const Task<Config>& task, unsigned step) {
    if (step >= task.steps || !elect_one()) return;
    q_loaded[step].arrive_expecting(sizeof q[0]);
    in.q.load(q[step % kQueryStages], task.chunk(step), task.q_head, q_loaded[step]);
  }
};

struct PreparingProducer {
  static constexpr std::array<ScanShape, 4> kShapes{{{1, 1}, {1, 2}, {2, 1}, {2, 2}}};
  template <class Config>
  using Stages = PreparingStages<Config>;
};

}  // namespace verglas::hopper::delta_rule
