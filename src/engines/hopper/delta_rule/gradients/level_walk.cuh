// The walk for any gate. A block's factors decay to or from its edges, and the pairs inside it are taken level by
// level, as decays.cuh describes. No factor is then above 1.
//
// Under a steep gate dg is tiny, and the rounding of terms that cancel would swamp it. So the two kinds of term that
// have no decay in them are left out of it: dP's diagonal, and the last token's K * Y.
#pragma once

#include "engines/hopper/delta_rule/gradients/channels.cuh"
#include "engines/hopper/delta_rule/gradients/decays.cuh"

namespace verglas::hopper::delta_rule {

template <class T>
class LevelWalk {
 public:
  __device__ explicit LevelWalk(Channels<T>& channels) : channels_(channels) {}

  __device__ void run(ChannelGradients& x) {
    LaneRows after = walk_forwards(x);
#pragma unroll 1
    for (int i = kLast; i >= 0; --i) {
      finish_block(x, i, after);
      rotate_blocks<1>(x);
    }
  }

 private:
  struct Rows {
    Values q, e, k;
  };
  struct Operands {
    Fragment q, e, k;

    template <class Later, class Earlier>
    __device__ Operands(const Rows& rows, const Later& later, const Earlier& earlier) {
      round_pair_operand(q, [&](int n) { return rows.q[n] * later[n]; });
      round_pair_operand(e, [&](int n) { return rows.e[n] * later[n]; });
      round_pair_operand(k, [&](int n) { return rows.k[n] * earlier[n]; });
    }
  };

  __device__ void load_decays(Values& x, int block) const {
    channels_.gates.load_log_decays(x, block);
    assign(x, [&](int e) { return gpu::fast_exp2(x[e]); });
  }

  __device__ static Decays over_block(const Values& single) {
    Decays decays(single);
#pragma unroll
    for (int level = 0; level < kLevels; ++level) decays.merge(level);
    return decays;
  }

  __device__ bool is_last_token(int block, int e) const {
    return column_of(e) + 1 == channels_.gates.real_tokens(block);
  }

  // Gives each block of dQ and dE all that comes from before it, decayed to its start. Returns the part of dg that is
  // the same for all tokens.
  __device__ LaneRows walk_forwards(ChannelGradients& x) {
    LaneRows common = for_rows([&](int e) { return x.kept[e] / 4; });
#pragma unroll 1
    for (int j = 0; j < kFragments; ++j) {
      Values single, k;
      load_decays(single, j);
      const Decays decays = over_block(single);
      const LaneRows whole{decays.whole[0], decays.whole[2]};
      channels_.load_k(k, j);
      Fragment keys;
      round_pair_operand(keys, [&](int e) { return k[e] * decays.after[e]; });
      common = for_rows([&](int e) { return common[e] * whole[e]; });
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        float& y = x.d_k[e];
        if (is_last_token(j, e)) last_y_.values[e / 2 % 2] = y, y = 0;
        common.values[e / 2 % 2] += as_rounded(keys, e) * y;
      }
#pragma unroll
      for (int distance = 1; distance < kFragments; ++distance) {
        if (j > kLast - distance) continue;
        decay_block(x.d_q, distance, whole);
        decay_block(x.d_e, distance, whole);
        add_fragment_mma<false>(x.d_q, distance, keys, channels_.pairs.d_p, j + distance, j);
        add_fragment_mma<false>(x.d_e, distance, keys, channels_.pairs.d_a, j + distance, j);
      }
      rotate_blocks<-1>(x);
    }
    return for_rows([&](int e) { return gpu::lane_sum<4>(common[e]); });
  }

  __device__ void finish_block(ChannelGradients& x, int i, LaneRows& after) {
    Values single, terms, b;
    load_decays(single, i);
    uint32_t erased = 0;
#pragma unroll
    for (int e = 0; e < 8; ++e) erased |= single[e] == 0 ? 1 << e : 0;
    Rows rows;
    channels_.load_q(rows.q, i);
    channels_.load_k(rows.k, i);
    channels_.load_strength(b, i);
    assign(rows.e, [&](int e) { return b[e] * rows.k[e]; });
    add_outer_pairs(x, terms, i, rows, over_block(single));
    add_inner_pairs(x, terms, i, rows, single);

    // Loading it again is cheaper than keeping it in registers.
    channels_.load_strength(b, i);
    const LaneColumns own = channels_.pairs.own.columns(i);
    Values d_b;
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      x.d_q[kCurrent + e] += own[e] * rows.k[e];
      x.d_k[kCurrent + e] += b[e] * x.d_e[kCurrent + e] + own[e] * rows.q[e] + (is_last_token(i, e) ? last_y_[e] : 0);
      d_b[e] = x.d_e[kCurrent + e] *= rows.k[e];
    }
    if (channels_.in.has_b()) channels_.write_d_b(d_b, i);
    suffix_sum_along_tokens(terms, after);
    // Every term of dg has its token's decay as a factor. Where that is zero, only rounding is left.
    assign(terms, [&](int e) { return (erased >> e & 1) != 0 ? 0 : terms[e]; });
    channels_.gates.write_gradients(i, terms);
  }

  // Passes the block's pairs on to the earlier blocks, and takes its own accumulators from its edges to its tokens.
  __device__ void add_outer_pairs(ChannelGradients& x, Values& terms, int i, const Rows& rows,
                                  const Decays& decays) const {
    const Operands decayed(rows, decays.through, decays.after);
#pragma unroll
    for (int distance = 1; distance < kFragments; ++distance) {
      if (distance > i) break;
      decay_block(x.d_k, kLast - distance, {decays.whole[0], decays.whole[2]});
      add_fragment_mma<true>(x.d_k, kLast - distance, decayed.q, channels_.pairs.d_p, i, i - distance);
      add_fragment_mma<true>(x.d_k, kLast - distance, decayed.e, channels_.pairs.d_a, i, i - distance);
    }
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      float &d_q = x.d_q[kCurrent + e], &d_e = x.d_e[kCurrent + e], &d_k = x.d_k[kCurrent + e];
      terms[e] = as_rounded(decayed.q, e) * d_q + as_rounded(decayed.e, e) * d_e - as_rounded(decayed.k, e) * d_k;
      d_q *= decays.through[e];
      d_e *= decays.through[e];
      d_k *= decays.after[e];
    }
  }

  __device__ void add_inner_pairs(ChannelGradients& x, Values& terms, int block, const Rows& rows,
                                  Values& single) const {
    Fragment d_p, d_a, d_p_transposed, d_a_transposed;
    channels_.pairs.d_p.load(d_p, block, block);
    channels_.pairs.d_a.load(d_a, block, block);
    channels_.pairs.d_p.load_as_right_factor(d_p_transposed, block, block);
    channels_.pairs.d_a.load_as_right_factor(d_a_transposed, block, block);
    // Otherwise the compiler keeps every level of `over_block` in registers.
    fence_operand(single);
    Decays decays(single);
#pragma unroll
    for (int level = 0; level < kLevels; ++level) {
      Values side;
      assign(side, [&](int e) { return decays.side(level, e); });
      const Operands decayed(rows, side, side);
      const Fragment &q = decayed.q, &e = decayed.e, &k = decayed.k;
      // The 8 x 8 tile that pairs the tokens of two halves of the block.
      const auto add_quadrant = [&](int later, int earlier, uint32_t mask) {
        const int quadrant = later + 2 * earlier;
        float to_q[4] = {}, to_e[4] = {}, to_k[4] = {};
        gpu::mma_16x8x8<gpu::bf16>(to_q, k[2 * earlier], k[2 * earlier + 1], d_p[quadrant] & mask);
        gpu::mma_16x8x8<gpu::bf16>(to_e, k[2 * earlier], k[2 * earlier + 1], d_a[quadrant] & mask);
        gpu::mma_16x8x16<gpu::bf16>(to_k, {q[2 * later], q[2 * later + 1], e[2 * later], e[2 * later + 1]},
                                    d_p_transposed[quadrant] & mask, d_a_transposed[quadrant] & mask);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int late = 4 * later + i, early = 4 * earlier + i;
          x.d_q[kCurrent + late] += side[late] * to_q[i];
          x.d_e[kCurrent + late] += side[late] * to_e[i];
          x.d_k[kCurrent + early] += side[early] * to_k[i];
          terms[late] += as_rounded(q, late) * to_q[i];
          terms[late] += as_rounded(e, late) * to_e[i];
          terms[early] -= as_rounded(k, early) * to_k[i];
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

  // Keeps the lane's elements of a tile whose row and column differ first in bit `level`.
  __device__ static uint32_t level_mask(int level) {
    const auto in_level = [&](int e) { return (row_of(0) ^ column_of(e)) >> level == 1; };
    return (in_level(0) ? 0x0000FFFF : 0) | (in_level(1) ? 0xFFFF0000 : 0);
  }

  Channels<T>& channels_;
  LaneRows last_y_{};
};

}  // namespace verglas::hopper::delta_rule
