// The matrices that have an entry for each pair of a chunk's steps, in registers and in shared memory.
#pragma once

#include "engines/cuda/delta_rule/blocks.cuh"
#include "engines/cuda/delta_rule/chunks.cuh"

namespace verglas::cuda_engine::delta_rule {

/// Rows of 40 floats keep the 8-byte accesses of a block free of bank conflicts.
using Square = float[kChunk][kChunk + 8];

/// The later and the earlier step of an entry of block number `block` of a triangle.
__device__ inline int late_step(int block, int half) { return row_of(half) + (block + 1) / 2 * 16; }
__device__ inline int early_step(int block, int i) { return column_of(i) + block / 2 * 16; }

/// The blocks on and below the diagonal: (a,b) is at a + b.
struct Triangle {
  Block blocks[3];

  __device__ void store(Square& square) const {
    unrolled<12>([&](int n) {
      const int block = n / 4, half = n % 2, i = n / 2 % 2 * 2;
      *reinterpret_cast<float2*>(&square[late_step(block, half)][early_step(block, i)]) = {blocks[block](half, i),
                                                                                           blocks[block](half, i + 1)};
    });
  }
};

/// One block of the triangle of the sum of `Count` squares.
template <int Count, class Matrix>
__device__ Block gather(const Matrix* squares, int block) {
  return Block::of([&](int half, int i) {
    float sum = 0;
    unrolled<Count>([&](int n) { sum += squares[n][late_step(block, half)][early_step(block, i)]; });
    return sum;
  });
}

}  // namespace verglas::cuda_engine::delta_rule
