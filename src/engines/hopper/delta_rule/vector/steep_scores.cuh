// The scores of the pairs inside one block of 16 tokens, for channels whose gates are too steep to factor about one
// anchor.
// They are summed level by level, as gradients/decays.cuh describes. An MMA sums the logs of each token's side of a
// level. The operands are rows of unit length times those decays, so fp16 has the range for them.
#pragma once

#include "engines/hopper/delta_rule/vector/anchors.cuh"

namespace verglas::hopper::delta_rule {

class SteepScores {
 public:
  /// 16 tokens by 16 channels, in fp16.
  struct Rows {
    Fragment q, e, k;
  };

  __device__ SteepScores() {
    // The weights would otherwise hold registers through a producer's whole mainloop.
    const unsigned lane = gpu::opaque_thread_index() % 32, row = lane / 4;
    gpu::unrolled<kLevels>([&](int level) {
      const auto weights = [&](unsigned token, unsigned first) {
        const auto counts = [&](unsigned other) {
          return (other ^ token) >> level == 0 && (token >> level & 1) == (other <= token ? 1 : 0);
        };
        return LogDecays::weights(counts(first + lane % 4 * 2), counts(first + lane % 4 * 2 + 1));
      };
      weights_[level][0] = weights(row, 0);
      weights_[level][1] = level + 1 < kLevels ? weights_[level][0] : weights(row + 8, 8);
    });
  }

  /// `rows` have unit length.
  __device__ void add(const Rows& rows, const LogDecays& logs) {
    add_halves(same_, rows);
#pragma unroll
    for (int level = 0; level < kLevels; ++level) {
      FragmentAccumulators exponent;
      logs.add(exponent, {weights_[level][0], 0, 0, weights_[level][1]});
      Fragment side;
      round_fragment<gpu::fp16>(side, [&](int e) { return gpu::fast_exp2(exponent[e]); });
      Rows decayed;
      gpu::unrolled<4>([&](int i) {
        const auto with_side = [&](const Fragment& x) { return ChannelFactors<gpu::fp16>::multiply(x[i], side[i]); };
        decayed.q[i] = with_side(rows.q), decayed.e[i] = with_side(rows.e), decayed.k[i] = with_side(rows.k);
      });
      level + 1 < kLevels ? add_halves(near_[level], decayed) : add(corner_, decayed, 1, 0);
    }
  }

  /// Element e of the block of P (`matrix` 0) or of A (1). Above the diagonal it is garbage.
  __device__ float at(int matrix, int e) const {
    const int i = 2 * matrix + e % 2, half = e / 4;
    if (e / 2 == 1) return corner_[i];
    const int apart = row_of(0) ^ column_of(e % 2);
    return apart >= 4   ? near_[2][half][i]
           : apart >= 2 ? near_[1][half][i]
           : apart == 1 ? near_[0][half][i]
                        : same_[half][i];
  }

 private:
  static constexpr int kLevels = 4;

  // Eight rows of q go above the same eight of e, so that one MMA serves both matrices.
  __device__ static void add(float (&acc)[4], const Rows& x, int later, int earlier) {
    gpu::mma_16x8x16<gpu::fp16>(acc, {x.q[later], x.e[later], x.q[later + 2], x.e[later + 2]}, x.k[earlier],
                                x.k[earlier + 2]);
  }
  __device__ static void add_halves(float (&acc)[2][4], const Rows& x) { add(acc[0], x, 0, 0), add(acc[1], x, 1, 1); }

  // For the upper and the lower eight tokens: which logs sum to each token's side of the decay.
  uint32_t weights_[kLevels][2];
  // `same_` is for the diagonal, and `corner_` for the last level.
  float same_[2][4] = {}, near_[kLevels - 1][2][4] = {}, corner_[4] = {};
};

}  // namespace verglas::hopper::delta_rule
