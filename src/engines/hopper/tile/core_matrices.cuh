// Matrices that one kernel writes from its registers to global memory, and that the next kernel multiplies with wgmma.
//
// They are stored as wgmma's unswizzled core matrices: 8 x 8 values in 128 contiguous bytes. One register of a warp
// holds exactly one core matrix, so the writer needs no shared memory, and the reader needs one bulk copy.
#pragma once

#include "engines/hopper/tile/smem_tile.cuh"

namespace verglas::hopper {

template <int Rows, int Columns>
struct alignas(128) CoreMatrices {
  uint32_t matrices[Rows / 8][Columns / 8][32];

  __device__ void store(int row, int column, const Fragment& x) {
#pragma unroll
    for (int i = 0; i < 4; ++i) matrices[2 * row + i % 2][2 * column + i / 2][lane_index()] = x[i];
  }

  /// The same for a lower triangular matrix: the core matrix above the diagonal is left out.
  __device__ void store_lower(int row, int column, const Fragment& x) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i != 2 || column < row) matrices[2 * row + i % 2][2 * column + i / 2][lane_index()] = x[i];
    }
  }
};

template <int Rows, int Columns>
__device__ SharedOperand<Major::k> along_rows(const CoreMatrices<Rows, Columns>* x, int step) {
  return SharedOperand<Major::k>::unswizzled(shared_address(x), 128, sizeof x->matrices[0]).plus_bytes(step * 256);
}

/// The operand starts at column 64 `tile`.
template <int Rows, int Columns>
__device__ SharedOperand<Major::mn> across_rows(const CoreMatrices<Rows, Columns>* x, int step, int tile = 0) {
  return SharedOperand<Major::mn>::unswizzled(shared_address(x) + tile * 1024, sizeof x->matrices[0], 128)
      .plus_bytes(step * 2 * sizeof x->matrices[0]);
}

}  // namespace verglas::hopper
