// The quicker walk, for channels in which no block of tokens decays by more than 2^-7.5 a token. That includes all
// gates with a lower bound of -5.
//
// Each block has an anchor m, halfway through its decay, and exp(G[i] - G[j]) is split as exp(G[i] - m) exp(m - G[j]).
// Both factors fit bfloat16, so the pairs inside a block take the same MMAs as all others. With such gates dg stays
// far above the float32 rounding of its terms, even of those that have no decay in them.
#pragma once

#include "engines/hopper/delta_rule/gradients/channels.cuh"

namespace verglas::hopper::delta_rule {

template <class T>
class AnchoredWalk {
 public:
  __device__ explicit AnchoredWalk(Channels<T>& channels) : channels_(channels) {
    constexpr float kSteepestHalf = 3.75F;
    const uint32_t halves = gpu::pack<gpu::fp16>(0.5F, 0.5F);
    bool mild = true;
#pragma unroll 1
    for (int j = 0; j < kFragments; ++j) {
      rotate<-1>(blocks_);
      Values logs;
      channels.gates.load_log_decays(logs, j);
      round_fragment<gpu::fp16>(blocks_[kLast].logs, [&](int e) { return logs[e]; });
      float half[4] = {};
      gpu::mma_16x8x16<gpu::fp16>(half, blocks_[kLast].logs, halves, halves);
      const float limit = kSteepestHalf * static_cast<float>(min(max(channels.gates.real_tokens(j), 0), kFragmentSize));
      mild = mild && fabsf(half[0]) <= limit && fabsf(half[2]) <= limit;
      blocks_[kLast].to_anchor = for_rows([&](int e) { return gpu::fast_exp2(half[e]); });
    }
    is_mild_ = __all_sync(gpu::kAllLanes, mild);
  }

  /// A NaN is not.
  __device__ bool is_mild() const { return is_mild_; }

  __device__ void run(ChannelGradients& x) {
    LaneRows after = walk_forwards(x);
    LaneRows from_edge{1, 1};
#pragma unroll 1
    for (int i = kLast; i >= 0; --i) {
      const LaneRows to_anchor = blocks_[kLast].to_anchor;
      finish_block(x, i, for_rows([&](int e) { return to_anchor[e] * from_edge[e]; }), after);
      from_edge = to_anchor;
      rotate_blocks<1>(x), rotate<1>(blocks_);
    }
  }

 private:
  struct Block {
    // log2 of each token's decay, in fp16.
    Fragment logs;
    // The decay from the block's start to its anchor, which is also that from there to its end.
    LaneRows to_anchor;
  };

  // G - m
  __device__ FragmentAccumulators from_anchor(int block) const {
    Fragment weights;
    round_fragment<gpu::fp16>(weights, [](int e) { return column_of(e) <= row_of(e) ? 0.5F : -0.5F; });
    FragmentAccumulators sums;
    sums.add<gpu::fp16>(blocks_[block].logs, weights);
    return sums;
  }

  // Leaves each block of dQ and dE at its anchor. Returns the part of dg that is the same for all tokens.
  __device__ LaneRows walk_forwards(ChannelGradients& x) {
    // Four lanes share a row.
    LaneRows common = for_rows([&](int e) { return x.kept[e] / 4; });
#pragma unroll
    for (int j = 0; j < kFragments; ++j) {
      const FragmentAccumulators g = from_anchor(j);
      const LaneRows decay =
          for_rows([&](int e) { return (j > 0 ? blocks_[j - 1].to_anchor[e] : 1) * blocks_[j].to_anchor[e]; });
      Values k;
      channels_.load_k(k, j);
      Fragment keys;
      round_pair_operand(keys, [&](int e) { return k[e] * gpu::fast_exp2(-g[e]); });
      common = for_rows([&](int e) { return common[e] * decay[e]; });
#pragma unroll
      for (int e = 0; e < 8; ++e) common.values[e / 2 % 2] += as_rounded(keys, e) * x.d_k[8 * j + e];
#pragma unroll
      for (int i = j; i < kFragments; ++i) {
        decay_block(x.d_q, i, decay);
        decay_block(x.d_e, i, decay);
        add_fragment_mma<false>(x.d_q, i, keys, channels_.pairs.d_p, i, j);
        add_fragment_mma<false>(x.d_e, i, keys, channels_.pairs.d_a, i, j);
      }
    }
    return for_rows([&](int e) { return gpu::lane_sum<4>(common[e]) * blocks_[kLast].to_anchor[e]; });
  }

  // `decay` is that from this anchor to the next, and `after` what the later blocks add to dg.
  __device__ void finish_block(ChannelGradients& x, int i, LaneRows decay, LaneRows& after) {
    const FragmentAccumulators g = from_anchor(kLast);
    Values q, k, b, up, down;
    channels_.load_q(q, i);
    channels_.load_k(k, i);
    channels_.load_strength(b, i);
    assign(up, [&](int e) { return gpu::fast_exp2(g[e]); });
    assign(down, [&](int e) { return gpu::fast_exp2(-g[e]); });
    Fragment queries, erasers, keys;
    round_pair_operand(keys, [&](int e) { return k[e] * down[e]; });
    round_pair_operand(queries, [&](int e) { return q[e] * up[e]; });
    round_pair_operand(erasers, [&](int e) { return b[e] * k[e] * up[e]; });
#pragma unroll
    for (int distance = 0; distance < kFragments; ++distance) {
      if (distance > 0 && distance > i) break;
      decay_block(x.d_k, kLast - distance, decay);
      add_fragment_mma<true>(x.d_k, kLast - distance, queries, channels_.pairs.d_p, i, i - distance);
      add_fragment_mma<true>(x.d_k, kLast - distance, erasers, channels_.pairs.d_a, i, i - distance);
    }

    Values d_g, d_b;
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      float &d_q = x.d_q[kCurrent + e], &d_e = x.d_e[kCurrent + e], &d_k = x.d_k[kCurrent + e];
      d_g[e] = as_rounded(queries, e) * d_q + as_rounded(erasers, e) * d_e - as_rounded(keys, e) * d_k;
      d_q *= up[e];
      d_e *= up[e];
      d_k = d_k * down[e] + b[e] * d_e;
      d_b[e] = d_e *= k[e];
    }
    if (channels_.in.has_b()) channels_.write_d_b(d_b, i);
    suffix_sum_along_tokens(d_g, after);
    channels_.gates.write_gradients(i, d_g);
  }

  Channels<T>& channels_;
  Block blocks_[kFragments] = {};
  bool is_mild_;
};

}  // namespace verglas::hopper::delta_rule
