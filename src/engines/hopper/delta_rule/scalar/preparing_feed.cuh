// The feed that prepares each chunk inside the sweep, so that its operands never reach global memory.
#pragma once

#include "engines/hopper/delta_rule/scalar/preparation.cuh"

namespace verglas::hopper::delta_rule {

template <class Config>
struct PreparingFeed {
  /// With wide keys, the second term of the inverse takes the shared memory of a third preparer or of a stage of Q.
  static constexpr bool kIsCrowded = Config::kKeyPanels > 1 && kInverseTerms<typename Config::T> > 1;
  /// The preparers take the chunks in turn, since one chunk's inverse is a long chain of waits.
  static constexpr int kGroups = kIsCrowded ? 2 : 4 - Config::kValuePanels;
  static constexpr int kRegisters = Config::kValuePanels == 1 ? 88 : Config::kReadsQ ? 72 : 96;
  static constexpr bool kSummarises = false, kWithW = false;
  /// The preparers and the scan both read Q and K, but K is needed first and for longer.
  static constexpr int kKeyStages = kGroups + 2;
  static constexpr int kQueryStages = 8 - kKeyStages - (kIsCrowded && Config::kValuePanels > 1 ? 1 : 0);
  /// Each preparer has two of what it asks for a turn ahead. So it has seen every phase of its barriers.
  static constexpr int kTwoTurns = 2 * kGroups;

  Panel q[kQueryStages][Config::kKeyPanels], k[kKeyStages][Config::kKeyPanels];
  Panel t[kGroups], p[kGroups];
  PreparerScratch<typename Config::T> scratch[kGroups];
  ChunkGates gates[kTwoTurns];
  ScalarFactors factors[kKeyStages];
  Barrier q_loaded[kTwoTurns], k_loaded[kTwoTurns];
  /// A preparer has made its chunk's T, P and factors; the scan is done with them and with that chunk's Q and K.
  /// Every thread arrives, so that racecheck can follow the order of their plain loads and stores.
  Barrier prepared[kGroups], consumed[kGroups];

  __device__ void init_barriers() {
    for (int i = 0; i < kTwoTurns; ++i) q_loaded[i].init(1), k_loaded[i].init(1);
    for (Barrier& barrier : prepared) barrier.init(kWarpgroupThreads);
    for (Barrier& barrier : consumed) barrier.init(kWarpgroupThreads * Config::kValuePanels);
  }

  __device__ void run(const KeyInputs& in, const SweepArguments& /*args*/, const Task<Config>& task, unsigned group,
                      unsigned warp) {
    if (warp == kBlocks - 1) {
      for (int step = group; step < kKeyStages; step += kGroups) start_loading_k(in, task, step);
      for (int step = group; step < kQueryStages; step += kGroups) start_loading_q(in, task, step);
    }
    const PendingPair first_gates = fetch_gates(in, task, group, warp);
    // The blocks above the diagonal are never written again.
    clear(t[group]);
    clear(p[group]);
    write_gates(in, task, first_gates, group, warp);
    for (unsigned step = group; step < task.steps(); step += kGroups) {
      gpu::forget(warp, group);
      prepare(in, task, step, group, warp);
    }
  }

  __device__ ChunkOperands<Panel, Panel, ScalarFactors> acquire(unsigned step) const {
    const int stage = step % kKeyStages, preparer = step % kGroups;
    prepared[preparer].wait(step / kGroups);
    return {.q = q[step % kQueryStages],
            .e = k[stage],
            .k = k[stage],
            .t = &t[preparer],
            .p = &p[preparer],
            .factors = factors[stage]};
  }

  __device__ void release(unsigned step) { consumed[step % kGroups].arrive(); }

  /// The preparers have no time to spare for this.
  __device__ void refill(const KeyInputs& in, const Task<Config>& task, unsigned step) {
    consumed[step % kGroups].wait(step / kGroups);
    start_loading_q(in, task, step + kQueryStages);
    start_loading_k(in, task, step + kKeyStages);
  }

 private:
  __device__ void prepare(const KeyInputs& in, const Task<Config>& task, unsigned step, int group, int warp) {
    const int stage = step % kKeyStages, turn = step % kTwoTurns;
    Preparation<Config> chunk(in, q[step % kQueryStages], k[stage], gates[turn], scratch[group], warp, 1 + group);
    k_loaded[turn].wait(step / kTwoTurns);
    chunk.measure_keys(factors[stage]);
    const PendingPair next_gates = fetch_gates(in, task, step + kGroups, warp);
    chunk.invert();
    if constexpr (!kEvensOut<Config>) write_gates(in, task, next_gates, step + kGroups, warp);
    if constexpr (Config::kReadsQ) {
      q_loaded[turn].wait(step / kTwoTurns);
      chunk.measure_queries(factors[stage]);
    }
    consumed[group].wait(step / kGroups - 1);
    chunk.emit([&](int j, const Block& block) { store_block(&t[group], warp, j, block); },
               [&](int j, const Block& block) { store_block(&p[group], warp, j, block); });
    fence_for_async_readers();
    prepared[group].arrive();
    if constexpr (kEvensOut<Config>) write_gates(in, task, next_gates, step + kGroups, warp);
  }

  __device__ static PendingPair fetch_gates(const KeyInputs& in, const Task<Config>& task, unsigned step, int warp) {
    return step < task.steps() ? ChunkGates::fetch(in, task.chunk(step), task.v_head, warp) : PendingPair{};
  }

  __device__ void write_gates(const KeyInputs& in, const Task<Config>& task, const PendingPair& pair, unsigned step,
                              int warp) {
    if (step < task.steps())
      gates[step % kTwoTurns].template write<typename Config::T>(in, pair, task.chunk(step), task.v_head, warp);
  }

  __device__ void start_loading_k(const KeyInputs& in, const Task<Config>& task, unsigned step) {
    if (step >= task.steps() || !elect_one()) return;
    k_loaded[step % kTwoTurns].arrive_expecting(sizeof k[0]);
    in.k.load(k[step % kKeyStages], task.chunk(step), task.k_head, k_loaded[step % kTwoTurns]);
  }

  __device__ void start_loading_q(const KeyInputs& in, const Task<Config>& task, unsigned step) {
    if (!Config::kReadsQ || step >= task.steps() || !elect_one()) return;
    q_loaded[step % kTwoTurns].arrive_expecting(sizeof q[0]);
    in.q.load(q[step % kQueryStages], task.chunk(step), task.q_head, q_loaded[step % kTwoTurns]);
  }
};

}  // namespace verglas::hopper::delta_rule
