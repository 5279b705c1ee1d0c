// A warp's 16 rows of a chunk's two score matrices, P and A, summed 16 channels at a time.
//
// The operands are rows of unit length times decays, so fp16 has the range for them, and more precision than bfloat16.
#pragma once

#include "engines/hopper/delta_rule/vector/anchored.cuh"

namespace verglas::hopper::delta_rule {

/// An elementwise product of fp16 fragments.
__device__ inline void multiply_elements(Fragment& product, const Fragment& a, const Fragment& b) {
#pragma unroll
  for (int i = 0; i < 4; ++i) asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(product[i]) : "r"(a[i]), "r"(b[i]));
}

class Scores {
 public:
  /// The unit rows, for these 16 channels.
  struct Rows {
    Fragment q, e, k;

    __device__ Rows times(const Fragment& later, const Fragment& earlier) const {
      Rows x;
      multiply_elements(x.q, q, later);
      multiply_elements(x.e, e, later);
      multiply_elements(x.k, k, earlier);
      return x;
    }
  };

  /// The pairs inside the warp's own block, given log2 of each token's decay. Returns the decays within the block.
  __device__ Decays<false> add_own(const Rows& rows, const Values& logs) {
    Fragment later, earlier;
    Decays<false> decays;
    if (const AnchoredDecays anchored(logs); anchored.is_mild()) {
      anchored.split(later, earlier, decays);
      const Rows decayed = rows.times(later, earlier);
#pragma unroll
      for (int level = 0; level < kLevels; ++level) add_level(level, decayed);
      return decays;
    }
    Values single;
    assign(single, [&](int i) { return gpu::fast_exp2(logs[i]); });
    decays = Decays<false>(single);
#pragma unroll
    for (int level = 0; level < kLevels; ++level) {
      round_fragment<gpu::fp16>(later, [&](int i) { return decays.side(level, i); });
      add_level(level, rows.times(later, later));
      decays.merge(level);
    }
    return decays;
  }

  /// The pairs with the tokens of the block that is `distance` earlier. Its `keys` are decayed to its end, and `since`
  /// is the decay from there through each of this block's tokens.
  __device__ void add_earlier(int distance, const Rows& rows, const Fragment& keys, const Values& since) {
    Fragment side, q, e;
    round_fragment<gpu::fp16>(side, [&](int i) { return since[i]; });
    multiply_elements(q, rows.q, side);
    multiply_elements(e, rows.e, side);
    far_[0][distance - 1].add<gpu::fp16>(q, keys);
    far_[1][distance - 1].add<gpu::fp16>(e, keys);
  }

  /// Element e of P (`matrix` 0) or A (1), in the block that is `distance` left of the diagonal. On the diagonal it is
  /// `own`, and above it garbage.
  __device__ float at(int matrix, int distance, int e, float own) const {
    if (distance > 0) return far_[matrix][distance - 1][e];
    const int i = 2 * matrix + e % 2, half = e / 4;
    if (e / 2 == 1) return corner_[i];
    const int apart = row_of(0) ^ column_of(e % 2);
    return apart >= 4 ? near_[2][half][i] : apart >= 2 ? near_[1][half][i] : apart == 1 ? near_[0][half][i] : own;
  }

 private:
  // Eight rows of q go above the same eight of e, so that one MMA serves both matrices.
  __device__ void add_level(int level, const Rows& decayed) {
    const auto add = [&](float (&acc)[4], int later, int earlier) {
      const Fragment &q = decayed.q, &e = decayed.e, &k = decayed.k;
      gpu::mma_16x8x16<gpu::fp16>(acc, {q[later], e[later], q[later + 2], e[later + 2]}, k[earlier], k[earlier + 2]);
    };
    if (level == kLevels - 1) return add(corner_, 1, 0);
    add(near_[level][0], 0, 0);
    add(near_[level][1], 1, 1);
  }

  float near_[kLevels - 1][2][4] = {}, corner_[4] = {};
  FragmentAccumulators far_[2][kFragments - 1];
};

}  // namespace verglas::hopper::delta_rule
