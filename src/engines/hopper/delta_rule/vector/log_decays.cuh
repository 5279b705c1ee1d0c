// A vector gate after its activation, in the form in which the tensor cores sum it along the tokens.
#pragma once

#include "engines/hopper/tile/fragments.cuh"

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
  /// From this lane's `fragment_address` of that place.
  __device__ static LogDecays load(uint32_t address) {
    Fragment x;
    gpu::ldmatrix(x, address);
    return LogDecays(uint4{x[0], x[1], x[2], x[3]});
  }

  /// Each token's row of `sums` gains the logs up to and including its own.
  __device__ void add_prefix(FragmentAccumulators& sums) const {
    Fragment weights = {kWeights, kWeights, kWeights, kWeights};
    keep_lower(weights, 0);
    add(sums, weights);
  }
  /// Row r gains all 16 if the lanes of that row pass `upper`, and row r + 8 if they pass `lower`.
  __device__ void add_total_if(FragmentAccumulators& sums, bool upper, bool lower) const {
    add(sums, {upper ? kWeights : 0, lower ? kWeights : 0, upper ? kWeights : 0, lower ? kWeights : 0});
  }
  /// Each row gains those of all 16.
  __device__ void add_total(FragmentAccumulators& sums) const { add(sums, {kWeights, kWeights, kWeights, kWeights}); }

  /// Each row gains the logs of the tokens that it selects. `weights` has a column for each token.
  __device__ void add(FragmentAccumulators& sums, const Fragment& weights) const {
    gpu::mma_16x8x16<gpu::fp16>(sums.halves[0], weights, bits_.x, bits_.y);
    gpu::mma_16x8x16<gpu::fp16>(sums.halves[1], weights, bits_.z, bits_.w);
  }
  /// One register of those.
  __device__ static uint32_t weights(bool first, bool second) {
    return kWeights & ((first ? 0x0000FFFF : 0) | (second ? 0xFFFF0000 : 0));
  }

 private:
  // 1 / `kScale`, twice.
  static constexpr uint32_t kWeights = 0x1C001C00;

  uint4 bits_{};
};

}  // namespace verglas::hopper::delta_rule
