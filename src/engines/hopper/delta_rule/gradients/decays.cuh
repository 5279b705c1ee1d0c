// Products of per-channel decays over runs of tokens, for any gate.
//
// exp(G[i] - G[j]) cannot be split as exp(G[i]) exp(-G[j]), which overflows. So the pairs j < i are sorted by level:
// the highest bit in which i and j differ. At level l they lie in neighbouring runs of 2^l tokens, and the decay
// between them is that from j to the end of its run, times that from the start of the next run through i. Both are at
// most 1. Nothing is subtracted, so a steep gate costs no precision.
#pragma once

#include "engines/hopper/tile/fragments.cuh"

namespace verglas::hopper::delta_rule {

/// A block has this many levels.
constexpr int kLevels = 4;

/// Tokens are the columns of a fragment.
class Decays {
 public:
  /// Through this token from the start of its run; after it to the end of the run; and over the whole run.
  Values through, after, whole;

  /// Runs of one token.
  __device__ explicit Decays(const Values& decay) {
#pragma unroll
    for (int e = 0; e < 8; ++e) through[e] = whole[e] = decay[e], after[e] = 1;
  }

  /// The token's side of the decay between any pair of this level. The runs are those of that level.
  __device__ float side(int level, int e) const { return is_later(level, e) ? through[e] : after[e]; }

  /// Doubles the runs, from those of `level`.
  __device__ void merge(int level) {
    Values other;
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      // A pair of values shares its run from level 1 on.
      const bool shared = level > 0 && e % 2 == 1;
      other[e] = shared                ? other[e - 1]
                 : in_registers(level) ? whole[e ^ bit(level)]
                                       : __shfl_xor_sync(gpu::kAllLanes, whole[e], bit(level));
    }
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      if (is_later(level, e)) {
        through[e] *= other[e];
      } else {
        after[e] *= other[e];
      }
      whole[e] *= other[e];
    }
  }

 private:
  // Bit `level` of a token's number is a bit of e, or else of the lane.
  __device__ static constexpr bool in_registers(int level) { return level == 3 || level == 0; }
  __device__ static constexpr int bit(int level) { return level == 0 ? 1 : 1 << (level - 1); }
  __device__ static bool is_later(int level, int e) {
    return ((in_registers(level) ? e : lane_index()) & bit(level)) != 0;
  }
};

}  // namespace verglas::hopper::delta_rule
