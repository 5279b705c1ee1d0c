// The products of dP and dA with a warp's 16 channels of q, e and k, for a vector gate. All fragments are transposed:
// their rows are channels. The operands are bfloat16 for any T, because under steep gates dg needs that range.
#pragma once

#include "engines/hopper/delta_rule/inverse.cuh"
#include "engines/hopper/delta_rule/vector/decays.cuh"

namespace verglas::hopper::delta_rule {

/// The parts of dP and dA below the diagonal.
struct PairGradients {
  LowerFragments d_p, d_a;
};

template <class Value>
__device__ void round_pair_operand(Fragment& x, Value value) {
  round_fragment<gpu::bf16>(x, value);
}

/// acc += a M' for block (`row`, `column`) of M, or a M if `Straight`. Only fragment `target` of the accumulators
/// changes.
template <bool Straight>
__device__ void add_fragment_mma(Accumulators& acc, int target, const Fragment& a, const LowerFragments& matrix,
                                 int row, int column) {
  Fragment b;
  Straight ? matrix.load_as_right_factor(b, row, column) : matrix.load(b, row, column);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float* first = acc + 8 * target + 4 * half;
    float part[4] = {first[0], first[1], first[2], first[3]};
    gpu::mma_16x8x16<gpu::bf16>(part, a, b[Straight ? 2 * half : half], b[Straight ? 2 * half + 1 : half + 2]);
#pragma unroll
    for (int i = 0; i < 4; ++i) first[i] = part[i];
  }
}

/// A pair's term of Q * dQ + E * dE must cancel its term of K * X, or the rounding of flat gates would show in the dg
/// of a steep one. So dg takes q, e and k as the MMAs did: decayed, then rounded.
__device__ inline float as_rounded(const Fragment& operand, int e) { return element<gpu::bf16>(operand, e); }

/// What the pairs inside one block of tokens add to dQ, dE and X, and to Q * dQ + E * dE - K * X.
struct InnerPairs {
  Values d_q = {}, d_e = {}, x = {}, terms = {};

  /// Takes `decays` from single tokens to the whole block.
  __device__ InnerPairs(const PairGradients& pairs, int block, const Values& q, const Values& e, const Values& k,
                        Decays<true>& decays) {
    Fragment d_p, d_a, d_p_transposed, d_a_transposed;
    pairs.d_p.load(d_p, block, block);
    pairs.d_a.load(d_a, block, block);
    pairs.d_p.load_as_right_factor(d_p_transposed, block, block);
    pairs.d_a.load_as_right_factor(d_a_transposed, block, block);
#pragma unroll
    for (int level = 0; level < kLevels; ++level) {
      Values side;
      assign(side, [&](int i) { return decays.side(level, i); });
      Fragment q_side, e_side, k_side;
      round_pair_operand(q_side, [&](int i) { return q[i] * side[i]; });
      round_pair_operand(e_side, [&](int i) { return e[i] * side[i]; });
      round_pair_operand(k_side, [&](int i) { return k[i] * side[i]; });

      // The 8 x 8 tile that pairs the tokens of two halves of the block.
      const auto add_quadrant = [&](int later, int earlier, uint32_t mask) {
        const int quadrant = later + 2 * earlier;
        float to_q[4] = {}, to_e[4] = {}, to_x[4] = {};
        gpu::mma_16x8x8<gpu::bf16>(to_q, k_side[2 * earlier], k_side[2 * earlier + 1], d_p[quadrant] & mask);
        gpu::mma_16x8x8<gpu::bf16>(to_e, k_side[2 * earlier], k_side[2 * earlier + 1], d_a[quadrant] & mask);
        gpu::mma_16x8x16<gpu::bf16>(
            to_x, {q_side[2 * later], q_side[2 * later + 1], e_side[2 * later], e_side[2 * later + 1]},
            d_p_transposed[quadrant] & mask, d_a_transposed[quadrant] & mask);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int late = 4 * later + i, early = 4 * earlier + i;
          d_q[late] += side[late] * to_q[i];
          d_e[late] += side[late] * to_e[i];
          x[early] += side[early] * to_x[i];
          terms[late] += as_rounded(q_side, late) * to_q[i];
          terms[late] += as_rounded(e_side, late) * to_e[i];
          terms[early] -= as_rounded(k_side, early) * to_x[i];
        }
      };
      if (level == kLevels - 1) {
        add_quadrant(1, 0, 0xFFFFFFFF);
      } else {
        add_quadrant(0, 0, level_mask(level));
        add_quadrant(1, 1, level_mask(level));
      }
      decays.merge(level);
    }
  }

 private:
  // Keeps the lane's elements of a tile whose row and column differ first in bit `level`.
  __device__ static uint32_t level_mask(int level) {
    const auto in_level = [&](int e) { return (row_of(0) ^ column_of(e)) >> level == 1; };
    return (in_level(0) ? 0x0000FFFF : 0) | (in_level(1) ? 0xFFFF0000 : 0);
  }
};

/// Replaces each value of a transposed block by the sum over the tokens before it, or after it, starting from
/// `carried`. Adds the whole block to `carried`.
template <bool After>
__device__ void sum_along_tokens(Values& x, LaneRows& carried) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int half = After ? 1 - i / 2 : i / 2, row = i % 2;
    float& first = x[4 * half + 2 * row + After];
    float& second = x[4 * half + 2 * row + !After];
    float run = first + second, beyond = carried.values[row];
#pragma unroll
    for (int distance = 1; distance < 4; distance *= 2) {
      const float other = __shfl_xor_sync(gpu::kAllLanes, run, distance);
      if (((lane_index() & distance) == 0) == After) beyond += other;
      run += other;
    }
    second = beyond + first;
    first = beyond;
    carried.values[row] += run;
  }
}

}  // namespace verglas::hopper::delta_rule
