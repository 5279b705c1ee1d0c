// The gradients of one tile of q, k, e and g, from the results of both sweeps:
//
//   dP = dO U'      dA = dZ U'      dQg = dO S'      dEg = dZ S'      dKr = U D'
#pragma once

#include "engines/cuda/delta_rule/tiles.cuh"

namespace verglas::cuda_engine::delta_rule {

/// What the sweeps kept for one chunk of one head.
struct Kept {
  const char *d_o, *d_z, *u, *state, *d_state;
  int key_blocks, value_blocks;
};

/// dP or dA, mirrored about its diagonal. One product then serves a level: it gives the late steps the gradients of
/// their q or e, and the early steps those of their k.
template <int Planes>
class MirroredScores {
 public:
  using F = Factor<Planes>;

  MirroredScores() = default;
  /// From the blocks (0,0), (1,0) and (1,1).
  __device__ explicit MirroredScores(const Block (&blocks)[3]) : corner_(blocks[1]) {
    unrolled<2>([&](int a) {
      const F lower(
          Block::of([&](int half, int i) { return row_of(half) > column_of(i) ? blocks[2 * a](half, i) : 0; }));
      const F upper = lower.transposed();
      diagonal_[a] = F::of([&](int plane, int n) { return lower.words[plane][n] | upper.words[plane][n]; });
    });
  }

  /// Block a of the product of the entries that meet at a level with a tile.
  __device__ Block times(int level, int a, const F (&tile)[2]) const {
    if (level == kLevels - 1) return product(a == 1 ? corner_ : corner_.transposed(), tile[1 - a].transposed());
    const F meeting = F::of([&](int plane, int n) {
      const auto bits = [&](int odd) {
        return meet_at(level, row_of(n % 2), column_of(n / 2 * 2 + odd)) ? 0xFFFFU << 16 * odd : 0;
      };
      const bool possible = (level == 3) == (n == 1 || n == 2);
      return possible ? diagonal_[a].words[plane][n] & (bits(0) | bits(1)) : 0;
    });
    return product(meeting, tile[a].transposed());
  }

 private:
  F diagonal_[2], corner_;
};

template <int Planes>
struct ScoreGradients {
  __device__ explicit ScoreGradients(const Kept& kept) {
    using F = Factor<Planes>;
    Block p_blocks[3] = {}, a_blocks[3] = {};
#pragma unroll 2
    for (int v = 0; v < kept.value_blocks; ++v) {
      unrolled<3>([&](int block) {
        const F u = F::load(kept.u, 2 * v + block / 2);
        multiply_add(p_blocks[block], F::load(kept.d_o, 2 * v + (block + 1) / 2), u);
        multiply_add(a_blocks[block], F::load(kept.d_z, 2 * v + (block + 1) / 2), u);
      });
    }
    dp = MirroredScores<Planes>(p_blocks);
    da = MirroredScores<Planes>(a_blocks);
    unrolled<4>([&](int r) {
      const Quad& row = p_blocks[r / 2 * 2].rows[r % 2];
      own[r] = __shfl_sync(gpu::kAllLanes, lane() / 4 % 2 == 0 ? row[r % 2 * 2] : row[r % 2 * 2 + 1],
                           lane() / 4 * 4 + lane() / 8);
    });
  }

  MirroredScores<Planes> dp, da;
  /// dP's diagonal, for the lane's steps.
  float own[4];
};

/// dk leaves out the part that comes through e.
template <int Planes>
class TileGradients {
 public:
  __device__ TileGradients(const Keys& x, const ScoreGradients<Planes>& scores, const Kept& kept, int j,
                           bool scalar_gate)
      : dq(Tile::of([&](int r, int i) { return scores.own[r] * x.k(r, i); })),
        dk(Tile::of([&](int r, int i) { return scores.own[r] * x.q(r, i); })),
        scalar_gate_(scalar_gate) {
    Decays decays(x.g);
    for_each_level(kLevels, [&](int level) {
      undo_scores(x, scores, decays, level);
      decays.join(level);
    });
    undo_states(x, kept, decays, j);
  }

  Tile dq, dk, de{}, dg{};

 private:
  using F = Factor<Planes>;

  __device__ __forceinline__ void undo_scores(const Keys& x, const ScoreGradients<Planes>& scores, const Decays& decays,
                                              int level) {
    const Tile reads = decays.across(level, x.q, x.k), erases = decays.across(level, x.e, x.k);
    const F read[2] = {F(reads.blocks[0]), F(reads.blocks[1])}, erase[2] = {F(erases.blocks[0]), F(erases.blocks[1])};
    Tile flow;
    unrolled<2>([&](int a) {
      const Block d_read = scores.dp.times(level, a, read), d_erase = scores.da.times(level, a, erase);
      unrolled<8>([&](int n) {
        const int half = n / 4, r = 2 * a + half, i = n % 4;
        flow[r][i] = reads(r, i) * d_read(half, i) + erases(r, i) * d_erase(half, i);
        if (is_late(level, r)) {
          dq[r][i] += decays.before(r, i) * d_read(half, i);
          de[r][i] += decays.before(r, i) * d_erase(half, i);
        } else {
          dk[r][i] += decays.after(r, i) * (d_read(half, i) + d_erase(half, i));
        }
      });
    });
    add_crossings(flow, level, [level](int r) { return is_late(level, r); });
  }

  __device__ void undo_states(const Keys& x, const Kept& kept, const Decays& decays, int j) {
    Tile d_qg{}, d_eg{}, d_kr{};
    Quad overlap{};
    // The states come from further away than the tiles, which all warps read, so they are asked for a round early.
    F next_s = F::load(kept.state, j), next_d = F::load(kept.d_state, j);
#pragma unroll 1
    for (int v = 0; v < kept.value_blocks; ++v) {
      const F s = next_s, d = next_d;
      F tiles[2][3];
      unrolled<6>([&](int n) {
        tiles[n % 2][n / 2] = F::load(n < 2 ? kept.d_o : n < 4 ? kept.d_z : kept.u, 2 * v + n % 2);
      });
      const int next = min(v + 1, kept.value_blocks - 1) * kept.key_blocks + j;
      next_s = F::load(kept.state, next), next_d = F::load(kept.d_state, next);
      unrolled<8>([&](int n) { overlap[n % 4] += s(n / 4, n % 4) * d(n / 4, n % 4); });
      const F s_by_key = s.transposed(), d_by_key = d.transposed();
      unrolled<2>([&](int a) {
        multiply_add(d_qg.blocks[a], tiles[a][0], s_by_key);
        multiply_add(d_eg.blocks[a], tiles[a][1], s_by_key);
        multiply_add(d_kr.blocks[a], tiles[a][2], d_by_key);
      });
    }
    unrolled<4>([&](int i) { overlap[i] = sum_down_column(overlap[i]) * decays.before(0, i) * decays.after(0, i); });
    Tile arriving, leaving;
    for_each_element([&](int r, int i) {
      const float from_q = decays.before(r, i) * d_qg(r, i), from_e = decays.before(r, i) * d_eg(r, i);
      const float from_k = decays.after(r, i) * d_kr(r, i);
      dq[r][i] += from_q, de[r][i] += from_e, dk[r][i] += from_k, dg[r][i] += overlap[i];
      arriving[r][i] = x.q(r, i) * from_q + x.e(r, i) * from_e;
      leaving[r][i] = x.k(r, i) * from_k;
    });
    add_crossings(arriving, kLevels, [](int) { return true; });
    add_crossings(leaving, kLevels, [](int) { return false; });
  }

  // A step's decay scales what flows across it. In a run of 2^levels steps where the flow arrives, that is the flow of
  // the step and the later ones; where it leaves, that of the earlier ones. Only those terms are summed, so nothing
  // cancels, and dg is as accurate under a steep gate as under a mild one.
  template <class Arrives>
  __device__ __forceinline__ void add_crossings(Tile flow, int levels, const Arrives& arrives) {
    if (!scalar_gate_) return add_channel_crossings<4>(flow, levels, arrives);
    // A scalar gate needs only the sum over the channels, for which the first stands.
    unrolled<4>([&](int r) { flow[r][0] += flow(r, 1) + flow(r, 2) + flow(r, 3); });
    add_channel_crossings<1>(flow, levels, arrives);
  }

  template <int Channels, class Arrives>
  __device__ __forceinline__ void add_channel_crossings(Tile& flow, int levels, const Arrives& arrives) {
    unrolled<4 * Channels>([&](int n) {
      if (arrives(n % 4)) dg[n % 4][n / 4] += flow(n % 4, n / 4);
    });
    for_each_level(levels, [&](int level) {
      const Tile other = flow.exchanged<Channels>(level);
      unrolled<4 * Channels>([&](int n) {
        const int r = n % 4, i = n / 4;
        if (arrives(r) != is_late(level, r)) dg[r][i] += other(r, i);
        flow[r][i] += other(r, i);
      });
    });
  }

  bool scalar_gate_;
};

}  // namespace verglas::cuda_engine::delta_rule
