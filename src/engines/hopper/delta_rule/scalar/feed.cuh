// The feed for a scalar gate, which makes each chunk's operands inside the sweep.
//
// G is the prefix sum of a chunk's log decays, L[i][j] = exp(G[i] - G[j]), and rq and rk are the factors that scale and
// normalise the rows of Q and K. Q and K reach the tensor cores as they are stored, and K also serves as E, so every
// factor goes onto the products instead:
//
//   T = diag(rk) inverse(I + diag(beta rk) strict_lower(K K' * L) diag(rk)) diag(beta)
//   P = diag(rq) lower(Q K' * L)
//
// The backward pass needs U and dZ as they are, so there rk moves from T to `carry`, or beta from T to `erase`.
#pragma once

#include "engines/hopper/delta_rule/inverse.cuh"
#include "engines/hopper/delta_rule/scan/sweep.cuh"

namespace verglas::hopper::delta_rule {

struct ScalarFactors {
  PerToken erase;  // rk exp G
  PerToken read;   // rq exp G
  PerToken carry;  // exp(G[63] - G)
  float decay;     // exp G[63]
  Ones write;
};

struct ChunkGates {
  PerToken log_decay;  // G, in base 2
  PerToken beta;
};

/// A preparer's own.
struct PreparerScratch {
  LowerBlocks blocks;
  /// The factors of the columns: of the matrix to invert, as G - log2(factor), and of T.
  PerToken shifted, t_columns;
};

template <class Config>
struct ScalarFeed {
  /// The preparers take the chunks in turn, since one chunk's inverse is a long chain of waits.
  static constexpr int kGroups = 2;
  static constexpr int kRegisters = Config::kValuePanels == 1 ? 120 : Config::kReadsQ ? 72 : 96;
  static constexpr bool kWithW = false;
  /// Each preparer's next chunk of Q and K loads while the last one is in use.
  static constexpr int kStages = 2 * kGroups;

  Panel q[kStages][Config::kKeyPanels], k[kStages][Config::kKeyPanels];
  Panel t[kGroups], p[kGroups];
  PreparerScratch scratch[kGroups];
  ChunkGates gates[kStages];
  ScalarFactors factors[kStages];
  Barrier loaded[kStages];
  /// A preparer has made its chunk's T, P and factors; the scan is done with them and with that chunk's Q and K.
  /// Every thread arrives, so that racecheck can follow the order of their plain loads and stores.
  Barrier prepared[kGroups], consumed[kGroups];

  __device__ void init_barriers() {
    for (Barrier& barrier : loaded) barrier.init(1);
    for (Barrier& barrier : prepared) barrier.init(kWarpgroupThreads);
    for (Barrier& barrier : consumed) barrier.init(kWarpgroupThreads * Config::kValuePanels);
  }

  __device__ void run(const KeyInputs& in, const SweepArguments& args, const Task<Config>& task, int group, int warp);

  __device__ ChunkOperands<Panel, Panel, ScalarFactors> acquire(unsigned step) const {
    const int stage = step % kStages, preparer = step % kGroups;
    prepared[preparer].wait(step / kGroups);
    return {
        .q = q[stage], .e = k[stage], .k = k[stage], .t = &t[preparer], .p = &p[preparer], .factors = factors[stage]};
  }

  /// The scan has time to spare and the preparers have none, so one of its warps refills the stage.
  __device__ void release(const KeyInputs& in, const Task<Config>& task, unsigned step, bool refills) {
    consumed[step % kGroups].arrive();
    if (!refills) return;
    consumed[step % kGroups].wait(step / kGroups);
    start_loading(in, task, step + kStages);
  }

  __device__ void start_loading(const KeyInputs& in, const Task<Config>& task, unsigned step) {
    if (step >= task.steps() || !elect_one()) return;
    const int stage = step % kStages;
    loaded[stage].arrive_expecting((Config::kReadsQ ? 2 : 1) * sizeof k[stage]);
    in.k.load(k[stage], task.chunk(step), task.k_head, loaded[stage]);
    if constexpr (Config::kReadsQ) in.q.load(q[stage], task.chunk(step), task.q_head, loaded[stage]);
  }
};

}  // namespace verglas::hopper::delta_rule
