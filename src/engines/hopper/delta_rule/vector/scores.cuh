// A warp's 16 rows of a chunk's two score matrices, P and A, summed 16 channels at a time.
//
// The operands are rows of unit length times decays, so fp16 has the range for them, and more precision than bfloat16.
// If the gates of a block of 16 tokens are mild, exp(G[i] - G[j]) is split as exp(G[i]) exp(-G[j]). Otherwise it is
// split level by level, as decays.cuh describes.
#pragma once

#include "engines/hopper/delta_rule/vector/decays.cuh"
#include "engines/hopper/delta_rule/vector/prepared_chunk.cuh"

namespace verglas::hopper::delta_rule {

__device__ inline uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  uint32_t product;
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  return product;
}

/// An fp16 factor for each of the lane's four channels.
struct alignas(8) ChannelFactors {
  uint32_t pairs[2];

  template <class Value>
  __device__ static ChannelFactors of(Value value) {
    return {gpu::pack<gpu::fp16>(value(0), value(1)), gpu::pack<gpu::fp16>(value(4), value(5))};
  }
  __device__ ChannelFactors operator*(ChannelFactors other) const {
    return {multiply_pairs(pairs[0], other.pairs[0]), multiply_pairs(pairs[1], other.pairs[1])};
  }
};

/// 16 tokens by 16 channels in fp16, in the order of the B operands of two MMAs: first the upper eight tokens.
struct alignas(16) Block {
  uint32_t halves[2][2];

  template <class Value>
  __device__ static Block of(Value value) {
    Fragment x;
    round_fragment<gpu::fp16>(x, value);
    return {{{x[0], x[2]}, {x[1], x[3]}}};
  }
  __device__ Block operator*(const Block& other) const {
    Block product;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      product.halves[i / 2][i % 2] = multiply_pairs(halves[i / 2][i % 2], other.halves[i / 2][i % 2]);
    return product;
  }
  __device__ Block operator*(ChannelFactors x) const {
    return *this * Block{{{x.pairs[0], x.pairs[1]}, {x.pairs[0], x.pairs[1]}}};
  }
};

class Scores {
 public:
  struct Rows {
    Block q, e, k;
  };

  /// What the pairs with other blocks of tokens need.
  struct Decayed {
    /// q and e decayed from the start of the block, times 2^`kMiddle`; and k decayed to its end.
    Rows rows;
    ChannelFactors whole;
  };

  /// Adds the pairs inside the warp's own block. `rows` have unit length.
  __device__ Decayed add_own(const Rows& rows, const LogDecays& logs) {
    const LaneColumns middle{kMiddle, kMiddle, kMiddle, kMiddle};
    FragmentAccumulators prefix(middle), total(middle);
    logs.add_prefix(prefix);
    logs.add_total(total);
    slowest_ = fmaxf(slowest_, fmaxf(fmaxf(total[0], total[1]), fmaxf(total[4], total[5])));
    const auto fits = [&](int e) { return total[e] >= -kMiddle; };
    const int is_mild = __all_sync(gpu::kAllLanes, fits(0) && fits(1) && fits(4) && fits(5));
    return __builtin_expect(is_mild, 1) ? add_mild(rows, prefix, total) : add_by_levels(rows, logs);
  }

  /// The pairs with the block that is `distance` earlier, whose `keys` are decayed to the start of this one.
  __device__ void add_earlier(int distance, const Rows& decayed, const Block& keys) {
#pragma unroll
    for (int i = 0; i < 4; ++i) add(far_[distance - 1][i / 2][i % 2], decayed, i / 2, keys, i % 2);
  }

  /// Element e of P (`matrix` 0) or A (1), in the block that is `distance` left of the diagonal. On the diagonal it is
  /// `own`, and above it garbage.
  __device__ float at(int matrix, int distance, int e, float own) const {
    const int i = 2 * matrix + e % 2, half = e / 4;
    if (distance > 0) return far_[distance - 1][e / 2 % 2][half][i] / (1 << kMiddle);
    if (e / 2 == 1) return corner_[i];
    const int apart = row_of(0) ^ column_of(e % 2);
    return apart >= 4 ? near_[2][half][i] : apart >= 2 ? near_[1][half][i] : apart == 1 ? near_[0][half][i] : own;
  }

  /// log2 of the decay over the warp's tokens, in the channel that decays least.
  __device__ float slowest_decay() const { return gpu::lane_max<4>(slowest_) - kMiddle; }

 private:
  // A mild block's two factors lie within 2 to the power of plus or minus this.
  static constexpr int kMiddle = 7;

  // Both sums start from `kMiddle`.
  __device__ Decayed add_mild(const Rows& rows, const FragmentAccumulators& prefix, const FragmentAccumulators& total) {
    const Block later = Block::of([&](int e) { return gpu::fast_exp2(prefix[e]); });
    const Block earlier = Block::of([&](int e) { return gpu::fast_exp2(-prefix[e]); });
    const Rows decayed{rows.q * later, rows.e * later, rows.k * earlier};
#pragma unroll
    for (int level = 0; level < kLevels; ++level) add_level(level, decayed);
    const auto to_end = ChannelFactors::of([&](int e) { return gpu::fast_exp2(total[e]); });
    return {{decayed.q, decayed.e, decayed.k * to_end},
            to_end * ChannelFactors::of([](int) { return 1.0F / (1 << kMiddle); })};
  }

  __device__ Decayed add_by_levels(const Rows& rows, const LogDecays& logs) {
    FragmentAccumulators own;
    logs.add_own(own);
    Values single;
    assign(single, [&](int e) { return gpu::fast_exp2(own[e]); });
    Decays<false> decays(single);
#pragma unroll
    for (int level = 0; level < kLevels; ++level) {
      const Block side = Block::of([&](int e) { return decays.side(level, e); });
      add_level(level, {rows.q * side, rows.e * side, rows.k * side});
      decays.merge(level);
    }
    const Block later = Block::of([&](int e) { return decays.through[e] * (1 << kMiddle); });
    return {{rows.q * later, rows.e * later, rows.k * Block::of([&](int e) { return decays.after[e]; })},
            ChannelFactors::of([&](int e) { return decays.whole[e]; })};
  }

  // Eight rows of q go above the same eight of e, so that one MMA serves both matrices.
  __device__ static void add(float (&acc)[4], const Rows& rows, int later, const Block& keys, int earlier) {
    const auto &q = rows.q.halves[later], &e = rows.e.halves[later];
    gpu::mma_16x8x16<gpu::fp16>(acc, {q[0], e[0], q[1], e[1]}, keys.halves[earlier][0], keys.halves[earlier][1]);
  }

  __device__ void add_level(int level, const Rows& decayed) {
    if (level == kLevels - 1) return add(corner_, decayed, 1, decayed.k, 0);
    add(near_[level][0], decayed, 0, decayed.k, 0);
    add(near_[level][1], decayed, 1, decayed.k, 1);
  }

  float near_[kLevels - 1][2][4] = {}, corner_[4] = {}, far_[kFragments - 1][2][2][4] = {};
  float slowest_ = -INFINITY;
};

}  // namespace verglas::hopper::delta_rule
