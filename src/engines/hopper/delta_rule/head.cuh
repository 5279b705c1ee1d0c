// The sizes of a head, and the layout of the matrices that the scans save for the gradient kernels.
#pragma once

#include "engines/hopper/tile/core_matrices.cuh"

namespace verglas::hopper::delta_rule {

/// The largest K of a vector gate, and of a sequence that is split. A scalar gate takes twice as many keys.
constexpr int kHead = 2 * kChunk;
constexpr int kHeadTiles = kHead / kChunk, kHeadFragments = kHead / kFragmentSize;

/// Eight columns of a matrix whose rows are 64 value channels, as wgmma's unswizzled core matrices. A transposed state
/// is an array of these along the keys, and a transposed U one along the tokens. So the columns that are not padding
/// are contiguous. One register of a warp holds one core matrix, so the writer needs no shared memory.
struct alignas(128) ColumnGroup {
  static constexpr int kWidth = 8;
  uint32_t matrices[kChunk / 8][32];

  /// The elements at an even column and the next.
  __device__ uint32_t pair(int row, int column) const { return matrices[row / 8][row % 8 * 4 + column / 2]; }
};

/// The operand that starts at these columns, for step `step` of an MMA that sums over the value channels.
__device__ inline SharedOperand<Major::mn> across_rows(const ColumnGroup* columns, int step) {
  return SharedOperand<Major::mn>::unswizzled(shared_address(columns), 128, sizeof(ColumnGroup)).plus_bytes(step * 256);
}

/// The transpose of the fragment at these columns and value channel 16 `row`, from shared memory.
__device__ inline void load_transposed(Fragment& x, const ColumnGroup* columns, int row) {
  const int matrix = lane_index() / 8;
  gpu::ldmatrix<true>(x, shared_address(&columns[matrix % 2].matrices[2 * row + matrix / 2][lane_index() % 8 * 4]));
}

}  // namespace verglas::hopper::delta_rule
