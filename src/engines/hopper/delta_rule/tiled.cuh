// Matrices that pass from one kernel's registers to the next one's tensor cores through global memory.
//
// They are stored as 8 x 8 tiles of 128 bytes, which is both what one register of a warp holds and a layout that wgmma
// reads. So the writer needs no shared memory, and the reader one plain copy.
#pragma once

#include "engines/hopper/delta_rule/panels.cuh"

namespace verglas::hopper::delta_rule {

template <int Rows, int Columns>
struct alignas(128) Tiled {
  uint32_t tiles[Rows / 8][Columns / 8][32];

  __device__ void store(int row, int column, const Block& x) {
#pragma unroll
    for (int i = 0; i < 4; ++i) tiles[2 * row + i % 2][2 * column + i / 2][lane_index()] = x[i];
  }

  /// The same, less the tile that is above the diagonal.
  __device__ void store_lower(int row, int column, const Block& x) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i != 2 || column < row) tiles[2 * row + i % 2][2 * column + i / 2][lane_index()] = x[i];
    }
  }

  /// The elements at an even column and the next.
  __device__ uint32_t pair(int row, int column) const {
    return tiles[row / 8][column / 8][row % 8 * 4 + column % 8 / 2];
  }

  /// From shared memory.
  __device__ void load_transposed(Block& x, int row, int column) const {
    const int tile = lane_index() / 8;
    gpu::load_matrices<true>(x,
                             shared_address(&tiles[2 * row + tile / 2][2 * column + tile % 2][lane_index() % 8 * 4]));
  }
};

template <int Rows, int Columns>
__device__ SharedOperand<Major::k> along_rows(const Tiled<Rows, Columns>* x, int step) {
  return SharedOperand<Major::k>::unswizzled(shared_address(x), 128, sizeof x->tiles[0]).plus_bytes(step * 256);
}

/// The operand starts at column 64 `panel`.
template <int Rows, int Columns>
__device__ SharedOperand<Major::mn> across_rows(const Tiled<Rows, Columns>* x, int step, int panel = 0) {
  return SharedOperand<Major::mn>::unswizzled(shared_address(x) + panel * 1024, sizeof x->tiles[0], 128)
      .plus_bytes(step * 2 * sizeof x->tiles[0]);
}

/// The largest head. The backward pass pads smaller ones to it with zeros.
constexpr int kHead = 2 * kChunk;
constexpr int kHeadPanels = kHead / kChunk, kHeadBlocks = kHead / kBlock;

/// A state or its gradient at the edge of a chunk, transposed: V x K.
using ChunkState = Tiled<kHead, kHead>;

}  // namespace verglas::hopper::delta_rule
