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

namespace verglas::hopper::delta_rule {

/// log2 of the decays of 16 tokens and 16 channels, as the fp16 operand of MMAs that sum them along the tokens.
class LogDecays {
 public:
  /// It keeps slow decays out of fp16's subnormal range, where their errors would add up along a sequence.
  static constexpr float kScale = 256;

  /// No decay.
  LogDecays() = default;
  __device__ explicit LogDecays(uint4 stored) : bits_(stored) {}
  /// The rows of `logs` are channels, and they have been multiplied by `kScale`. They are clamped at -256, where the
  /// decay is zero.
  __device__ explicit LogDecays(const Values& logs) {
    Fragment x;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      asm("cvt.rn.satfinite.f16x2.f32 %0, %2, %1;" : "=r"(x[i]) : "f"(logs[2 * i]), "f"(logs[2 * i + 1]));
    bits_ = {x[0], x[2], x[1], x[3]};
  }

  /// In the place of one fragment of a tile.
  __device__ void store(SmemTile* tiles, int row, int column) const {
    store_fragment(tiles, row, column, {bits_.x, bits_.y, bits_.z, bits_.w});
  }
  __device__ static LogDecays load(const SmemTile* tiles, int row, int column) {
    Fragment x;
    load_fragment(x, tiles, row, column);
    return LogDecays(uint4{x[0], x[1], x[2], x[3]});
  }

  /// Each token's row of `sums` gains the logs up to and including its own.
  __device__ void add_prefix(FragmentAccumulators& sums) const {
    Fragment weights = {kWeights, kWeights, kWeights, kWeights};
    keep_lower(weights, 0);
    add(sums, weights);
  }
  /// Each token's row gains its own.
  __device__ void add_own(FragmentAccumulators& sums) const {
    Fragment weights;
    round_fragment<gpu::fp16>(weights, [](int e) { return column_of(e) == row_of(e) ? 1 / kScale : 0; });
    add(sums, weights);
  }
  /// Each row gains those of all 16.
  __device__ void add_total(FragmentAccumulators& sums) const { add(sums, {kWeights, kWeights, kWeights, kWeights}); }

 private:
  // 1 / `kScale`, twice.
  static constexpr uint32_t kWeights = 0x1C001C00;

  __device__ void add(FragmentAccumulators& sums, const Fragment& weights) const {
    gpu::mma_16x8x16<gpu::fp16>(sums.halves[0], weights, bits_.x, bits_.y);
    gpu::mma_16x8x16<gpu::fp16>(sums.halves[1], weights, bits_.z, bits_.w);
  }

  uint4 bits_{};
};

/// What multiplies a token's q, k and b * k, besides the decays, to give its rows of Q, K and E.
struct alignas(16) RowFactors {
  float q, k, e;
};

struct PreparedVectorChunk {
  Triangles triangles;
  RowFactors rows[kChunk];
  PerToken write;  // beta / s, or 1 / s for GDN-2
  /// By block of channels, block of tokens and lane. Blocks past the end of K are not written.
  alignas(128) LogDecays logs[kHeadFragments][kFragments][32];
  /// By block of tokens. See look_back.cuh.
  float log2_growth[kFragments];
};

/// The diagonal factors of `ChunkOperands`.
template <int KeyTiles>
struct VectorFactors {
  PerToken write;
  PerToken decay[KeyTiles];  // exp G[63], by channel
  Ones erase, strength, read, carry;
};

/// Q, E and K as they lie in shared memory, with the factors of a scan's step.
struct DecayedChunk {
  std::byte q[kHeadTiles * sizeof(SmemTile)], e[sizeof q], k[sizeof q];
  PerToken write, decay[kHeadTiles];
};

/// Prepares every chunk for every value head. `decayed_chunks` may be null, unless the kernel overlaps the scan.
template <class T>
void launch_vector_prepare(const KeyInputs& in, const PrepareWork& work, void* prepared_chunks, void* decayed_chunks,
                           const Call& call);

}  // namespace verglas::hopper::delta_rule
