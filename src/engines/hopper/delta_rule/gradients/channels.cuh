// What a warp of the gradient kernel for a vector gate works on: 16 channels of all 64 tokens, in four blocks of 16
// tokens. The blocks are transposed, so that the decays and the sums along the tokens need no other warp.
//
// A walk takes the GEMMs with the states, adds those of the pairs of tokens, and finishes dg and db. Between two
// blocks the decay is one number for each channel, and the accumulators take it in by Horner's rule: forwards for dQ
// and dE, then backwards for X and Y. Those two share accumulators, so dg is summed as
//
//   dg = suffix_sum(Q * dQ + E * dE - K * (X + Y)) + sum(K * Y) + exp(G[63]) * sum_over_V(S * D)
#pragma once

#include "engines/hopper/delta_rule/gradients/channel_gates.cuh"
#include "engines/hopper/delta_rule/inverse.cuh"

namespace verglas::hopper::delta_rule {

/// The lower triangles of dP and dA. Their MMAs are in bfloat16 for any T, because under steep gates dg needs that
/// range.
struct PairGradients {
  LowerFragments d_p, d_a;
  /// dP's diagonal again, in float32.
  PerToken own;
};

struct ChannelGradients {
  /// These enter a walk as dO S', -dZ S' and U D', and leave it as dQ, K * dE and dK.
  Accumulators d_q, d_e, d_k;
  /// sum_over_V(S * D)
  LaneRows kept;
};

template <class Value>
__device__ void round_pair_operand(Fragment& x, Value value) {
  round_fragment<gpu::bf16>(x, value);
}

/// A pair's term of Q * dQ + E * dE must cancel its term of K * X, or the rounding of flat gates would show in the dg
/// of a steep one. So dg takes q, e and k as the MMAs did: decayed, then rounded.
__device__ inline float as_rounded(const Fragment& operand, int e) { return element<gpu::bf16>(operand, e); }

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

__device__ inline void decay_block(Accumulators& acc, int block, LaneRows decay) {
#pragma unroll
  for (int e = 0; e < 8; ++e) acc[8 * block + e] *= decay[e];
}

/// Moves each element `Shift` places up, and the last ones to the front.
///
/// Unrolled, the walks would overflow the instruction cache, and registers cannot be indexed. So their loops rotate the
/// accumulators by one block in each iteration, and the current block is always in the same place.
template <int Shift, class Element, int Count>
__device__ void rotate(Element (&x)[Count]) {
  Element old[Count];
#pragma unroll
  for (int i = 0; i < Count; ++i) old[i] = x[i];
#pragma unroll
  for (int i = 0; i < Count; ++i) x[(i + Shift + Count) % Count] = old[i];
}

template <int Blocks>
__device__ void rotate_blocks(ChannelGradients& x) {
  rotate<8 * Blocks>(x.d_q), rotate<8 * Blocks>(x.d_e), rotate<8 * Blocks>(x.d_k);
}

/// Where the current block is in a loop from the last block to the first.
constexpr int kLast = kFragments - 1, kCurrent = 8 * kLast;

/// Adds to each value of a transposed block those of the later tokens, and `after`. Adds the whole block to `after`.
__device__ inline void suffix_sum_along_tokens(Values& x, LaneRows& after) {
#pragma unroll
  for (int i = 3; i >= 0; --i) {
    float &first = x[2 * i], &second = x[2 * i + 1];
    float run = first + second, beyond = after.values[i % 2];
#pragma unroll
    for (int distance = 1; distance < 4; distance *= 2) {
      const float other = __shfl_xor_sync(gpu::kAllLanes, run, distance);
      if ((lane_index() & distance) == 0) beyond += other;
      run += other;
    }
    second += beyond;
    first += second;
    after.values[i % 2] += run;
  }
}

/// The warp's operands, as rows of the balanced recurrence.
template <class T>
struct Channels {
  const KeyInputs& in;
  KeyTiles<T> tiles;
  ChannelGates<T> gates;
  const PairGradients& pairs;
  /// What normalises or balances each row of q and of k; the square of each key's length; and beta, or 1 for GDN-2.
  const PerToken &q_unit, &k_unit, &squared_length, &beta;
  int warp;

  __device__ void load_q(Values& q, int block) const { load_scaled(q, tiles.q(), q_unit, in.scale, block); }
  __device__ void load_k(Values& k, int block) const { load_scaled(k, tiles.k(), k_unit, 1, block); }

  /// The factor that turns k into e.
  __device__ void load_strength(Values& b, int block) const {
    LaneColumns by_token = beta.columns(block);
    if (!in.normalise) {
      const LaneColumns square = squared_length.columns(block);
#pragma unroll
      for (int i = 0; i < 4; ++i) by_token.values[i] *= square.values[i];
    }
    assign(b, [&](int e) { return by_token[e]; });
    if (!in.has_b()) return;
    load_b<T, true>(b, tiles.b(), block, warp, in.activations);
    assign(b, [&](int e) { return b[e] * by_token[e]; });
  }

  /// Replaces a block of GDN-2's b by its gradient, given K * dE.
  __device__ void write_d_b(Values& d_b, int block) const {
    if (!in.normalise) {
      const LaneColumns square = squared_length.columns(block);
      assign(d_b, [&](int e) { return d_b[e] * square[e]; });
    }
    if (in.activations.beta_range != 0) {
      Values raw;
      load_values<T, true>(raw, tiles.b(), block, warp);
      assign(d_b, [&](int e) { return d_b[e] * in.activations.beta_slope(raw[e]); });
    }
    store_values<T, true>(tiles.b(), block, warp, d_b);
  }

 private:
  __device__ void load_scaled(Values& x, const SmemTile* rows, const PerToken& units, float scale, int block) const {
    load_values<T, true>(x, rows, block, warp);
    const LaneColumns unit = units.columns(block);
    assign(x, [&](int e) { return x[e] * (scale * unit[e]); });
  }
};

}  // namespace verglas::hopper::delta_rule
