// A block's shared memory, and its share of the work.
#pragma once

#include "engines/hopper/moe/routing.cuh"

namespace verglas::hopper::few_tokens {

/// Of a staged row. Its accumulators are multiplied by the scale of their half of the expert's rows.
struct alignas(16) RowFactors {
  float scales[2], prob;
  int choice;
};

/// The start of the block's shared memory. The staged rows of x follow it, since their size is known only at run time.
struct alignas(128) Shared {
  std::byte stages[kStages][kWarps][kWarpRows * kTileBytes];
  union {
    SortScratch sort;
    /// The accumulators of the warps that share a strip.
    float4 partials[kWarps][32];
  };
  Routing routing;
  /// An epilogue reads those of a whole row tile, and drops the results of rows that the tile lacks.
  RowFactors factors[kMostStagedRows + kMostTokens];

  __device__ std::byte* staged_rows() { return reinterpret_cast<std::byte*>(this + 1); }
};

/// One strip of one row tile. They are in order of their row tiles, so that a block's share has few experts.
class WorkTile {
 public:
  __device__ WorkTile(int row_tile, int strip) : key_(row_tile << kStripBits | strip) {}
  __device__ static WorkTile number(const Partition& p, uint32_t n) {
    return WorkTile(p.by_strips.quotient(n), p.by_strips.remainder(n));
  }

  __device__ int row_tile() const { return key_ >> kStripBits; }
  __device__ int strip() const { return key_ & ((1 << kStripBits) - 1); }
  __device__ bool operator<(WorkTile other) const { return key_ < other.key_; }

  __device__ WorkTile after(const Partition& p, int count) const {
    WorkTile next = *this;
    next.key_ += count;
#pragma unroll 1
    while (next.strip() >= p.strips) next.key_ += (1 << kStripBits) - p.strips;
    return next;
  }

 private:
  static constexpr int kStripBits = 20;
  int key_;
};

/// The block's work tiles. The shares of two blocks differ by one at most.
struct Share {
  uint32_t first, count;
  WorkTile begin, end;

  __device__ static Share of(const Partition& p, uint32_t row_tiles) {
    const uint32_t tiles = row_tiles * p.strips;
    const uint32_t each = p.by_blocks.quotient(tiles), larger = p.by_blocks.remainder(tiles);
    const uint32_t first = blockIdx.x * each + min(blockIdx.x, larger), count = each + (blockIdx.x < larger);
    return {first, count, WorkTile::number(p, first), WorkTile::number(p, first + count)};
  }
};

/// The warps form groups, which take the block's work tiles in turn. The members of a group take a tile's k-tiles in
/// turn.
struct SplitKGroup {
  int index, member;

  __device__ SplitKGroup(const Partition& p, int warp)
      : index(warp * p.groups / kWarps), member(warp & (p.group_size - 1)) {}
};

/// Row `i` of each half of a strip, among the expert's rows. A strip without a second half has its first half twice.
struct StripRows {
  int first, distance;

  __device__ StripRows(const Params& a, int strip, int i) {
    const int column = strip * a.strip.width;
    first = column + i + ((column + i) & a.strip.spread);
    distance = column + a.strip.width <= static_cast<int>(a.y.columns) ? a.strip.distance : 0;
  }
};

}  // namespace verglas::hopper::few_tokens
