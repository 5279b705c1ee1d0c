// The gradients of q, k, e and a vector gate.
#pragma once

#include "engines/cuda/delta_rule/decays.cuh"
#include "engines/cuda/delta_rule/gradients.cuh"

namespace verglas::cuda_engine::delta_rule {

/// dP or dA, mirrored about its diagonal. One MMA then serves a level: it gives the late steps the gradients of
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
    if (level == kLevels - 1) return mma(a == 1 ? corner_ : corner_.transposed(), tile[1 - a].transposed());
    const F meeting = F::of([&](int plane, int n) {
      const auto bits = [&](int odd) {
        return meet_at(level, row_of(n % 2), column_of(n / 2 * 2 + odd)) ? 0xFFFFU << 16 * odd : 0;
      };
      const bool possible = (level == 3) == (n == 1 || n == 2);
      return possible ? diagonal_[a].words[plane][n] & (bits(0) | bits(1)) : 0;
    });
    return mma(meeting, tile[a].transposed());
  }

 private:
  F diagonal_[2], corner_;
};

template <int Planes>
class VectorGradients {
 public:
  /// The gradients of A_log and of a dt_bias that is the same for all channels.
  using Shared = StepSums[2];

  __device__ VectorGradients(const Differentiation& chunk, Shared& shared) : chunk_(chunk), shared_(shared) {
    const ScoreGradients<Planes> scores(chunk.kept);
    dp_ = MirroredScores<Planes>(scores.dp.blocks);
    da_ = MirroredScores<Planes>(scores.da.blocks);
    unrolled<4>([&](int r) {
      const Quad& row = scores.dp.blocks[r / 2 * 2].rows[r % 2];
      own_[r] = __shfl_sync(gpu::kAllLanes, lane() / 4 % 2 == 0 ? row[r % 2 * 2] : row[r % 2 * 2 + 1],
                            lane() / 4 * 4 + lane() / 8);
    });
  }

  __device__ KeyGradients tile(int j, Tile& k) {
    const Keys<true> x(chunk_.params, chunk_.reader, j);
    KeyGradients d{.dq = Tile::of([&](int r, int i) { return own_[r] * x.k(r, i); }),
                   .dk = Tile::of([&](int r, int i) { return own_[r] * x.q(r, i); })};
    Tile dg{};
    Decays decays(x.g);
    for_each_level(kLevels, [&](int level) {
      undo_scores(x, decays, level, d, dg);
      decays.join(level);
    });
    undo_states(x, decays, j, d, dg);
    write_gate(j, dg);
    k = x.k;
    return d;
  }

  __device__ void offer() const {
    unrolled<2>([&](int n) { shared_[n].offer(parameters_[n]); });
  }

  __device__ void finish() const {
    const int n = warp() - 1;
    if (!chunk_.params.raw_gate || n < 0 || n > (chunk_.params.bias_by_channel ? 0 : 1)) return;
    const float total = gpu::lane_sum(shared_[n].total(lane()));
    if (lane() == 0) chunk_.parameters[n * chunk_.params.sizes.v_heads] = total;
  }

 private:
  using F = Factor<Planes>;

  __device__ __forceinline__ void undo_scores(const Keys<true>& x, const Decays& decays, int level, KeyGradients& d,
                                              Tile& dg) const {
    const Tile reads = decays.across(level, x.q, x.k), erases = decays.across(level, x.e, x.k);
    const F read[2] = {F(reads.blocks[0]), F(reads.blocks[1])}, erase[2] = {F(erases.blocks[0]), F(erases.blocks[1])};
    Tile flow;
    unrolled<2>([&](int a) {
      const Block d_read = dp_.times(level, a, read), d_erase = da_.times(level, a, erase);
      unrolled<8>([&](int n) {
        const int half = n / 4, r = 2 * a + half, i = n % 4;
        flow[r][i] = reads(r, i) * d_read(half, i) + erases(r, i) * d_erase(half, i);
        if (is_late(level, r)) {
          d.dq[r][i] += decays.before(r, i) * d_read(half, i);
          d.de[r][i] += decays.before(r, i) * d_erase(half, i);
        } else {
          d.dk[r][i] += decays.after(r, i) * (d_read(half, i) + d_erase(half, i));
        }
      });
    });
    add_crossings(dg, flow, level, [level](int r) { return is_late(level, r); });
  }

  __device__ void undo_states(const Keys<true>& x, const Decays& decays, int j, KeyGradients& d, Tile& dg) const {
    const StateGradients<Planes> from(chunk_.kept, j);
    Quad kept;
    unrolled<4>([&](int i) { kept[i] = sum_down_column(from.overlap[i]) * decays.before(0, i) * decays.after(0, i); });
    Tile arriving, leaving;
    for_each_element([&](int r, int i) {
      const float from_q = decays.before(r, i) * from.d_qg(r, i), from_e = decays.before(r, i) * from.d_eg(r, i);
      const float from_k = decays.after(r, i) * from.d_kr(r, i);
      d.dq[r][i] += from_q, d.de[r][i] += from_e, d.dk[r][i] += from_k, dg[r][i] += kept[i];
      arriving[r][i] = x.q(r, i) * from_q + x.e(r, i) * from_e;
      leaving[r][i] = x.k(r, i) * from_k;
    });
    add_crossings(dg, arriving, kLevels, [](int) { return true; });
    add_crossings(dg, leaving, kLevels, [](int) { return false; });
  }

  // A step's decay scales what flows across it. In a run of 2^levels steps where the flow arrives, that is the flow of
  // the step and the later ones; where it leaves, that of the earlier ones. Only those terms are summed, so nothing
  // cancels, and dg is as accurate under a steep gate as under a mild one.
  template <class Arrives>
  __device__ __forceinline__ static void add_crossings(Tile& dg, Tile flow, int levels, const Arrives& arrives) {
    for_each_element([&](int r, int i) {
      if (arrives(r)) dg[r][i] += flow(r, i);
    });
    for_each_level(levels, [&](int level) {
      const Tile other = flow.exchanged(level);
      for_each_element([&](int r, int i) {
        if (arrives(r) != is_late(level, r)) dg[r][i] += other(r, i);
        flow[r][i] += other(r, i);
      });
    });
  }

  __device__ void write_gate(int j, Tile dg) {
    const Reader& reader = chunk_.reader;
    for_each_element([&](int r, int i) { dg[r][i] = reader.has(kG, r) ? dg(r, i) : 0; });
    if (chunk_.params.raw_gate) undo_activation(j, dg);
    reader.write(kDg, j, dg);
  }

  __device__ void undo_activation(int j, Tile& dg) {
    const Params& params = chunk_.params;
    const Reader& reader = chunk_.reader;
    const Tile input = reader.gate_input(reader.fetch(kG, j), j), g = reader.log_decay(input);
    for_each_element([&](int r, int i) {
      const float2 d = undo_gate_activation(params, reader.rate(), input(r, i), g(r, i), dg(r, i));
      dg[r][i] = d.x, parameters_[0][r] += d.y, parameters_[1][r] += d.x;
    });
    if (!params.bias_by_channel) return;
    unrolled<4>([&](int i) {
      const float sum = dg.column_sum(i);
      const int channel = channel_of(j) + i;
      if (lane() < 4 && channel < params.sizes.key_size) chunk_.parameters[(1 + channel) * params.sizes.v_heads] = sum;
    });
  }

  const Differentiation& chunk_;
  Shared& shared_;
  MirroredScores<Planes> dp_, da_;
  // dP's diagonal, for the lane's steps.
  float own_[4];
  Quad parameters_[2] = {};
};

}  // namespace verglas::cuda_engine::delta_rule
