// A block's shared memory, and its share of the work.
#pragma once

#include "engines/hopper/matmul/mixed_input/params.cuh"
#include "engines/hopper/ptx/wgmma.cuh"
#include "engines/hopper/tile/pipeline.cuh"

namespace verglas::hopper::mixed_input {

/// A token's result is `scale sum + bias bias_row`, and after the GLU `prob` times that. It goes to row `target` of y.
struct alignas(16) TokenFactors {
  float scale, bias, prob;
  int target;
};

/// The start of the block's shared memory. The stages follow it, since their size is known only at run time.
struct alignas(1024) Shared {
  /// The producer may be a whole pipeline of work tiles ahead of an epilogue.
  static constexpr int kTilesAhead = 2 * kMostStages;

  Pipeline<kMostStages> pipeline;
  TokenFactors factors[kTilesAhead][kMostTokens];

  __device__ uint32_t stage_address(const Partition& p, int index) const {
    return shared_address(this + 1) + index * p.stage_bytes;
  }
  /// Those of the block's n-th work tile.
  __device__ TokenFactors* factors_of(uint32_t n) { return factors[n % kTilesAhead]; }
};

/// A position in the pipeline, whose length is known only at run time.
struct Step : PipelineState<kMostStages> {
  __device__ void advance(const Partition& p) {
    if (++index == p.stages) index = 0, ++phase;
  }
};

/// A position in the block's work tiles. The blocks take them in turn, with the column tile changing fastest, so that
/// those in flight share their tokens, and an expert's weights, in the L2 cache.
struct WorkTiles {
  int row, column;

  __device__ static WorkTiles at(const Partition& p, uint32_t index) {
    return {static_cast<int>(index / p.column_tiles), static_cast<int>(index % p.column_tiles)};
  }

  __device__ void advance(const Partition& p) {
    row += p.row_stride;
    column += p.column_stride;
    if (column >= p.column_tiles) column -= p.column_tiles, ++row;
  }
};

/// The first of the two rows of the weights that give a column of y.
__device__ inline int first_row(const Params& a, int column) { return column + (column & a.pairs.spread); }

/// Where a consumer lane is in each work tile.
struct LanePlace {
  /// Its warp's first column of y, and its own.
  int warp_column, column;

  __device__ LanePlace(const Params& a, int warp) {
    const int row = threadIdx.x % 32 / 4;
    warp_column = warp * (a.is_gated() ? kWarpRows / 2 : kWarpRows);
    column = warp_column + (a.is_gated() ? row : row / 2 * 4 + row % 2);
  }

  /// The first of its rows of the weights. A lane past the last column has those of the first.
  __device__ int weight_row(const Params& a, int column_tile) const {
    const int own = column_tile * a.partition.tile_width + column;
    return first_row(a, own < static_cast<int>(a.y.columns) ? own : 0);
  }
};

}  // namespace verglas::hopper::mixed_input
