// The parts of a prepared chunk that depend on the kind of gate. Both kinds are used in the same way by a block of
// warps:
//
//   write_steps()      all threads, once the norms are known
//   add_tile(j, p, a)  one warp writes a tile of each operand, and adds its part of the scores
//   finish(...)        after a barrier, one warp turns a block of the summed scores into one of P or A
#pragma once

#include "engines/cuda/delta_rule/decays.cuh"
#include "engines/cuda/delta_rule/triangle.cuh"

namespace verglas::cuda_engine::delta_rule {

/// One chunk of one head. `pairs` may be null.
struct Preparation {
  const Params& params;
  const Reader& reader;
  const Directory& directory;
  PreparedChunk layout;
  char *prepared, *pairs;

  __device__ float& step(PerStep which) const {
    return reinterpret_cast<float*>(prepared + layout.steps(which))[lane()];
  }
  __device__ float* decay() const { return reinterpret_cast<float*>(prepared + layout.decay()); }
};

template <int Planes>
class ScalarScores {
 public:
  struct Shared {
    /// A `Square` would pass the limit of static shared memory.
    float decays[kChunk][kChunk + 1];
    /// The factors of the rows of P and of A.
    float rows[2][kChunk];
  };

  __device__ ScalarScores(const Preparation& chunk, Shared& shared) : chunk_(chunk), shared_(shared) {}

  __device__ void write_steps() const {
    if (warp() != kChunkWarps - 1) return;
    const auto& [params, reader, directory, layout, prepared, pairs] = chunk_;
    const float input = reader.scalar_gate_input(), beta = params.strength(kB, reader.scalar(kB));
    const float g = directory.rows[kG][lane()] != nullptr ? params.log_decay(input, reader.rate()) : 0;
    // From the sum of the logs, since the rounding of factors near 1 would build up over a long sequence.
    const float whole = expf(gpu::lane_sum(g)), own = gpu::fast_exp2(gpu::kLog2E * g);
    for (int channel = lane(); channel < 16 * layout.key_blocks; channel += 32) chunk_.decay()[channel] = whole;

    // Products of single decays, so that nothing cancels after a steep gate.
    float before = 1, after = 1;
    unrolled<kChunk>([&](int i) {
      (i > lane() ? after : before) *= __shfl_sync(gpu::kAllLanes, own, i);
      shared_.decays[i][lane()] = i >= lane() ? after : 0;
    });
    const float q_factor = params.scale * directory.norms[kQ][lane()], k_factor = directory.norms[kK][lane()];
    shared_.rows[0][lane()] = q_factor;
    shared_.rows[1][lane()] = -beta * k_factor;
    chunk_.step(kRead) = q_factor * before;
    chunk_.step(kErase) = -beta * k_factor * before;
    chunk_.step(kCarry) = k_factor * after;
    chunk_.step(kBefore) = before;
    chunk_.step(kAfter) = after;
  }

  __device__ void add_tile(int j, Triangle& p, Triangle& a) const {
    using F = Factor<Planes>;
    const Reader& reader = chunk_.reader;
    const Reader::Bits q_bits = reader.fetch(kQ, j), k_bits = reader.fetch(kK, j);
    const Tile q_tile = reader.convert(kQ, q_bits), k_tile = reader.convert(kK, k_bits);
    const F q[2] = {F(q_tile.blocks[0]), F(q_tile.blocks[1])}, k[2] = {F(k_tile.blocks[0]), F(k_tile.blocks[1])};
    unrolled<2>([&](int half) {
      q[half].store(chunk_.prepared + chunk_.layout.q(), 2 * j + half);
      k[half].store(chunk_.prepared + chunk_.layout.e(), 2 * j + half);
    });
    for_each_lower([&](int late, int early) {
      multiply_add(p.blocks[late + early], q[late], k[early]);
      multiply_add(a.blocks[late + early], k[late], k[early]);
    });
  }

  __device__ Block finish(Pairs kind, int block, const Block& acc) const {
    const int least_apart = kind == kPairReads ? 0 : 1;
    const Block decays = gather<1>(&shared_.decays, block);
    const Block x = Block::of([&](int half, int i) {
      const int late = late_step(block, half), early = early_step(block, i);
      const float unit = acc(half, i) * shared_.rows[least_apart][late] * chunk_.directory.norms[kK][early];
      return late - early >= least_apart ? unit * decays(half, i) : 0;
    });
    if (chunk_.pairs == nullptr) return x;
    Factor<2>(x).store(chunk_.pairs + kind * kPairBytes, block);
    if (kind == kPairReads) Factor<2>(decays).store(chunk_.pairs + kPairDecays * kPairBytes, block);
    return x;
  }

 private:
  const Preparation& chunk_;
  Shared& shared_;
};

template <int Planes>
class VectorScores {
 public:
  struct Shared {};

  __device__ VectorScores(const Preparation& chunk, Shared& /*shared*/) : chunk_(chunk) {}

  __device__ void write_steps() const {
    if (kRead + warp() <= kCarry) chunk_.step(static_cast<PerStep>(kRead + warp())) = 1;
  }

  __device__ void add_tile(int j, Triangle& p, Triangle& a) const {
    const Keys<true> x(chunk_.params, chunk_.reader, j);
    // From the sum of the logs, since the rounding of factors near 1 would build up over a long sequence.
    Quad decay;
    unrolled<4>([&](int i) { decay[i] = expf(x.g.column_sum(i)); });
    if (lane() < 4) reinterpret_cast<float4*>(chunk_.decay())[4 * j + lane()] = as_float4(decay);

    unrolled<4>([&](int r) {
      const float own = gpu::lane_sum<4>(x.q(r, 0) * x.k(r, 0) + x.q(r, 1) * x.k(r, 1) + x.q(r, 2) * x.k(r, 2) +
                                         x.q(r, 3) * x.k(r, 3));
      unrolled<2>([&](int odd) {
        const int half = r % 2, i = 2 * half + odd;
        if (row_of(half) == column_of(i)) p.blocks[r / 2 * 2].rows[half][i] += own;
      });
    });
    Decays decays(x.g);
    Tile qg, eg, kr;
    unrolled<kLevels + 1>([&](int level) {
      qg = Tile::of([&](int r, int i) { return x.q(r, i) * decays.before(r, i); });
      eg = Tile::of([&](int r, int i) { return x.e(r, i) * decays.before(r, i); });
      kr = Tile::of([&](int r, int i) { return x.k(r, i) * decays.after(r, i); });
      if (level == kLevels) return;
      add_level<Factor<Planes>>(p, level, qg, kr);
      // With repeated keys all of A would have the same rounding error, and with beta near 2 the state would diverge.
      add_level<Factor<2>>(a, level, eg, kr);
      decays.join(level);
    });
    qg.store<Planes>(chunk_.prepared + chunk_.layout.q(), j);
    eg.store<Planes>(chunk_.prepared + chunk_.layout.e(), j);
    kr.store<Planes>(chunk_.prepared + chunk_.layout.k(), j);
  }

  __device__ Block finish(Pairs /*kind*/, int /*block*/, const Block& acc) const { return acc; }

 private:
  // Adds the scores of the steps that meet at a level. The other entries of the MMA are left out by selection.
  template <class F>
  __device__ static void add_level(Triangle& scores, int level, const Tile& late, const Tile& early) {
    if (level == kLevels - 1) return multiply_add(scores.blocks[1], F(late.blocks[1]), F(early.blocks[0]));
    unrolled<2>([&](int a) {
      const Block all = mma(F(late.blocks[a]), F(early.blocks[a]));
      unrolled<8>([&](int n) {
        const int half = n / 4, i = n % 4;
        const bool possible = level == 3 ? half > i / 2 : half == i / 2;
        if (possible && is_late(level, half) && meet_at(level, row_of(half), column_of(i)))
          scores.blocks[2 * a].rows[half][i] += all(half, i);
      });
    });
  }

  const Preparation& chunk_;
};

}  // namespace verglas::cuda_engine::delta_rule
