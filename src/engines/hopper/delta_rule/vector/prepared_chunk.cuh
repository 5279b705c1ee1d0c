// What the prepare kernel leaves of one chunk with a vector gate. It serves the scans in both directions.
//
// G is the prefix sum of the chunk's log decays, for each channel, and q and k are scaled and normalised:
//
//   Q = q * exp(G)    E = b * k * exp(G)    K = k * exp(G[63] - G)
//   T = inverse(I + A), where A[i][j] = sum(b[i] * k[i] * k[j] * exp(G[i] - G[j])) for j < i
//   P[i][j] = sum(q[i] * k[j] * exp(G[i] - G[j])) for j <= i
//
// With s from `balance`, each row of E and A is then divided by its s, and each row of K and column of A and P is
// multiplied by it.
#pragma once

#include "engines/hopper/delta_rule/scan/prepared_chunks.cuh"
#include "engines/hopper/delta_rule/vector/log_decays.cuh"

namespace verglas::hopper::delta_rule {

/// What multiplies a token's q, k and b * k, besides the decays, to give its rows of Q, K and E.
struct alignas(16) RowFactors {
  float q, k, e;
};

struct PreparedVectorChunk {
  Triangles triangles;
  RowFactors rows[kChunk];
  PerToken write;  // beta / s, or 1 / s for GDN-2
  /// By block of channels, block of tokens and lane. Those past the end of K mean nothing.
  alignas(128) LogDecays logs[kHeadFragments][kFragments][32];
  /// For look_back.cuh: log2 of the chunk's decay in the slowest of each 32 channels, and whether `all_contract` holds
  /// for each block of tokens.
  float slowest_decays[kFragments];
  bool contracts[kFragments];
};

/// The diagonal factors of `ChunkOperands`.
template <int KeyTiles>
struct VectorFactors {
  PerToken write;
  PerToken decay[KeyTiles];  // exp G[63], by channel
  Ones erase, strength, read, carry;
};

/// Q, E and K as they lie in shared memory, with the factors of a scan's step.
struct alignas(128) DecayedChunk {
  std::byte q[kHeadTiles * sizeof(SmemTile)], e[sizeof q], k[sizeof q];
  VectorFactors<kHeadTiles> factors;
};

/// What the prepare kernel writes, by chunk index and then by value head.
struct PreparedVectorChunks {
  PreparedVectorChunk* prepared;
  /// Null in fp16. A kernel that overlaps the scan needs it.
  DecayedChunk* decayed;
  /// Without this, only the triangles of `prepared` are written.
  bool keeps_gates;
  bool looks_back;
};

template <class T>
void launch_vector_prepare(const KeyInputs& in, const PrepareWork& work, const PreparedVectorChunks& chunks,
                           const Call& call);
using VectorPrepareLauncher = void(const KeyInputs&, const PrepareWork&, const PreparedVectorChunks&, const Call&);

}  // namespace verglas::hopper::delta_rule
