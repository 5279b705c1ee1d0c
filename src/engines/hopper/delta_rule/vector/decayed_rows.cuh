// Turns a chunk's q, k and any b into Q, K and E, in place in shared memory. A warp takes 16 channels of all 64 tokens
// at a time, so it needs no other warp's sums.
#pragma once

#include "device/predicated.cuh"
#include "device/unroll.cuh"
#include "engines/hopper/delta_rule/vector/gate_tiles.cuh"
#include "engines/hopper/delta_rule/vector/prepared_chunk.cuh"

namespace verglas::hopper::delta_rule {

/// A lane's part of the log decays of one block of channels, by block of tokens.
using ChannelLogs = std::array<LogDecays, kFragments>;

/// It takes no branch, so nothing waits for the loads until they are used.
__device__ inline ChannelLogs fetch_logs(const KeyInputs& in, const PreparedVectorChunk& prepared, int column) {
  ChannelLogs logs;
  gpu::unrolled<kFragments>([&](int j) {
    logs[j] =
        LogDecays(gpu::load_if(column * kFragmentSize < in.keys, &prepared.logs[column][j][lane_index()], uint4{}));
  });
  return logs;
}

/// With GDN-2, `e` starts as b.
struct RowTiles {
  SmemTile *q, *e, *k;
  const RowFactors* factors;
};

template <class T, bool WithQ>
class ChannelDecays {
 public:
  /// No MMA depends on another, since in a scan each would queue behind the consumers' wgmmas again.
  __device__ explicit ChannelDecays(const ChannelLogs& logs) {
    FragmentAccumulators prefix[kFragments], whole[kFragments];
    gpu::unrolled<kFragments>([&](int j) { logs[j].add_prefix(prefix[j]), logs[j].add_total(whole[j]); });
    total_ = whole[0].first_row();
    assign(g_[0], [&](int i) { return prefix[0][i]; });
#pragma unroll
    for (int j = 1; j < kFragments; ++j) {
      assign(g_[j], [&](int i) { return total_[i] + prefix[j][i]; });
      gpu::unrolled<4>([&](int i) { total_.values[i] += whole[j].first_row().values[i]; });
    }
  }

  /// `whole` receives exp G[63], by channel.
  __device__ void apply(const KeyInputs& in, const RowTiles& tiles, int column, PerToken* whole) const {
    LaneColumns decay;
    gpu::unrolled<4>([&](int i) { decay.values[i] = gpu::fast_exp2(total_.values[i]); });
    whole[column / kFragments].set_columns(column % kFragments, decay);
    in.has_b() ? decay_blocks<true>(in, tiles, column) : decay_blocks<false>(in, tiles, column);
  }

 private:
  struct Block {
    Fragment q, k;
    RowFactors factors[2];
  };

  __device__ static Block load(const RowTiles& tiles, int row, int column) {
    const RowFactors* first = tiles.factors + row * kFragmentSize + row_of(0);
    Block x{.factors = {first[0], first[8]}};
    if constexpr (WithQ) load_fragment(x.q, tiles.q, row, column);
    load_fragment(x.k, tiles.k, row, column);
    return x;
  }

  template <bool HasB>
  __device__ void decay_blocks(const KeyInputs& in, const RowTiles& tiles, int column) const {
    // The compiler cannot move a load above a store, so each block is loaded early by hand.
    Block next = load(tiles, 0, column);
#pragma unroll
    for (int row = 0; row < kFragments; ++row) {
      const Block x = next;
      if (row + 1 < kFragments) next = load(tiles, row + 1, column);
      Values b = {1, 1, 1, 1, 1, 1, 1, 1}, through, y;
      if constexpr (HasB) load_b<T, false>(b, tiles.e, row, column, in.activations);
      assign(through, [&](int i) { return gpu::fast_exp2(g_[row][i]); });
      if constexpr (WithQ) {
        assign(y, [&](int i) { return element<T>(x.q, i) * x.factors[i / 2 % 2].q * through[i]; });
        store_values<T>(tiles.q, row, column, y);
      }
      assign(y, [&](int i) {
        return element<T>(x.k, i) * x.factors[i / 2 % 2].k * gpu::fast_exp2(total_[i] - g_[row][i]);
      });
      store_values<T>(tiles.k, row, column, y);
      assign(y, [&](int i) { return b[i] * element<T>(x.k, i) * x.factors[i / 2 % 2].e * through[i]; });
      store_values<T>(tiles.e, row, column, y);
    }
  }

  // G in base 2, by block of tokens, and G[63].
  Values g_[kFragments];
  LaneColumns total_;
};

}  // namespace verglas::hopper::delta_rule
