// The decays between a chunk's steps, for a vector gate of any steepness.
#pragma once

#include "engines/cuda/delta_rule/tiles.cuh"

namespace verglas::cuda_engine::delta_rule {

constexpr int kLevels = 5;

/// Calls `body(level)` for the levels below `end`. The three that run across lanes share their code, which keeps a
/// kernel within the instruction cache; `min` tells the compiler that they index no register.
template <class Body>
__device__ __forceinline__ void for_each_level(int end, const Body& body) {
#pragma unroll 1
  for (int level = 0; level < min(end, 3); ++level) body(min(level, 2));
  if (end > 3) body(3);
  if (end > 4) body(4);
}

/// At each level the chunk is split into runs of 2^level steps, which come in pairs: an early and a late one.
__device__ inline bool is_late(int level, int r) {
  return level < 3 ? (lane() >> (2 + level) & 1) != 0 : (r >> (level - 3) & 1) != 0;
}

/// Whether two steps lie in the two runs of one pair. Any two steps do so at exactly one level.
__device__ inline bool meet_at(int level, int step, int other) { return (step ^ other) >> level == 1; }

/// The decays of each step within its run. Between an early step j and a late step i, d(j,i] = after_j before_i.
/// So each level's scores are one MMA, and no factor in it exceeds 1, whatever the gates.
struct Decays {
  /// From the start of the run through the step, and from after the step to the end of the run.
  Tile before, after;

  __device__ explicit Decays(const Tile& g)
      : before(Tile::of([&](int r, int i) { return gpu::fast_exp2(gpu::kLog2E * g(r, i)); })),
        after(Tile::of([](int, int) { return 1.0F; })) {}

  /// Late steps have the first, early steps the second.
  __device__ Tile across(int level, const Tile& late, const Tile& early) const {
    return Tile::of(
        [&](int r, int i) { return is_late(level, r) ? late(r, i) * before(r, i) : early(r, i) * after(r, i); });
  }

  /// Joins each pair of runs. After the last level the run is the chunk.
  __device__ void join(int level) {
    const Tile other = Tile::of([&](int r, int i) { return before(r, i) * after(r, i); }).exchanged(level);
    for_each_element([&](int r, int i) {
      if (is_late(level, r)) {
        before[r][i] *= other(r, i);
      } else {
        after[r][i] *= other(r, i);
      }
    });
  }
};

}  // namespace verglas::cuda_engine::delta_rule
