// What the warpgroups of the GDN forward kernel share.
//
// In a chunk, G is the prefix sum of the log decays, L[i][j] = exp(G[i] - G[j]), and rq and rk are the factors that
// scale and normalise the rows of Q and K. Q and K reach the tensor cores as they are stored, so every factor goes onto
// the products instead:
//
//   T  = diag(rk) inverse(I + diag(beta rk) strict_lower(K K' * L) diag(rk)) diag(beta)
//   P  = diag(rq) lower(Q K' * L)
//   U  = T (V - diag(rk exp G) K S)
//   O  = diag(rq exp G) Q S + P U
//   S+ = exp(G[63]) S + K' diag(exp(G[63] - G)) U
#pragma once

#include "engines/hopper/delta_rule/forward.cuh"
#include "engines/hopper/delta_rule/inverse.cuh"

namespace verglas::hopper::delta_rule {

template <class Element, int KeyPanels, int ValuePanels, bool Summary>
struct GdnConfig {
  using T = Element;
  static constexpr int kKeyPanels = KeyPanels, kValuePanels = ValuePanels;
  static constexpr bool kSummary = Summary;
  /// Warpgroups that make T and P. They take the chunks in turn, since one chunk's inverse is a long chain of waits.
  static constexpr int kPreparers = 2;
  /// Each preparer loads its next chunk of Q and K while the last one is in use.
  static constexpr int kKeyStages = 2 * kPreparers;
  /// A panel of V is loading, in use, or being stored as O.
  static constexpr int kValueStages = 3;
  static constexpr int kThreads = (kPreparers + kValuePanels) * kWarpgroupThreads;
};

/// The diagonal factors of U, O and S+.
struct ScanFactors {
  PerToken erase;  // rk exp G
  PerToken read;   // rq exp G
  PerToken carry;  // exp(G[63] - G)
  float decay;     // exp G[63]
};

struct ChunkGates {
  PerToken log_decay;  // G, in base 2
  PerToken root;       // sqrt(|beta|), with beta's sign
};

/// A preparer's own. With c = rk sqrt(beta), the matrix that is inverted is I + diag(c) (K K' * L) diag(c): its entries
/// and its inverse's are then at most 2, whatever the size of the keys.
struct PreparerScratch {
  LowerBlocks blocks;
  PerToken shifted;  // G - log2 c
};

template <class Config>
struct GdnShared {
  Panel q[Config::kKeyStages][Config::kKeyPanels];
  Panel k[Config::kKeyStages][Config::kKeyPanels];
  Panel values[Config::kValuePanels][Config::kValueStages];
  Panel t[Config::kPreparers], p[Config::kPreparers];
  PreparerScratch scratch[Config::kPreparers];
  ChunkGates gates[Config::kKeyStages];
  ScanFactors factors[Config::kKeyStages];

  Barrier keys_loaded[Config::kKeyStages];
  Barrier values_loaded[Config::kValuePanels][Config::kValueStages];
  /// A preparer has made its chunk's T, P and factors; the scan is done with them and with that chunk's Q and K.
  Barrier prepared[Config::kPreparers], consumed[Config::kPreparers];

  __device__ void init_barriers() {
    for (Barrier& barrier : keys_loaded) barrier.init(1);
    for (auto& stages : values_loaded) {
      for (Barrier& barrier : stages) barrier.init(1);
    }
    for (Barrier& barrier : prepared) barrier.init(kBlocks);
    for (Barrier& barrier : consumed) barrier.init(kBlocks * Config::kValuePanels);
    fence_barrier_init();
  }
};

}  // namespace verglas::hopper::delta_rule
