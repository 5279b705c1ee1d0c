// A chunk of tokens in shared memory: how warps and wgmma read and write it.
#pragma once

#include "engines/hopper/ptx/wgmma.cuh"

namespace verglas::hopper::delta_rule {

/// Tokens in a chunk, and also the channels in a panel.
constexpr int kChunk = 64;
/// A warp's share of a panel's rows, and one step of a product.
constexpr int kBlock = 16;
constexpr int kBlocks = kChunk / kBlock;

/// 64 x 64 16-bit values, swizzled. A row is a token. A wider head is an array of panels.
struct alignas(1024) Panel {
  std::byte bytes[kChunk * 128];
};

/// A 16 x 16 block of 16-bit values, held by a warp as the A operand of a product.
using Block = uint32_t[4];

/// Step `step` of a product that sums along the rows' contents: over channels, for a chunk of q or k.
__device__ inline SharedOperand<Major::k> along_rows(const Panel* panels, int step) {
  return SharedOperand<Major::k>::at(shared_address(panels))
      .plus_bytes(step / kBlocks * sizeof(Panel) + step % kBlocks * 32);
}

/// Step `step` of a product that sums across the rows: over tokens.
__device__ inline SharedOperand<Major::mn> across_rows(const Panel* panels, int step) {
  return SharedOperand<Major::mn>::at(shared_address(panels), sizeof(Panel)).plus_bytes(step * kBlock * 128);
}

__device__ inline int lane_index() { return static_cast<int>(threadIdx.x % 32); }

/// This lane's address for block (`row`, `column`), or for its transpose.
template <bool Transposed>
__device__ uint32_t block_address(const Panel* panels, unsigned row, unsigned column) {
  const int first = lane_index() / 8 % 2;
  const int second = lane_index() / 16;
  const unsigned in_first_block =
      swizzled(8 * (Transposed ? second : first) + lane_index() % 8, Transposed ? first : second);
  return shared_address(panels) + column / kBlocks * sizeof(Panel) + row * kBlock * 128 +
         (in_first_block ^ column % kBlocks * 32);
}

template <bool Transposed = false>
__device__ void load_block(Block& x, const Panel* panels, int row, int column) {
  gpu::load_matrices<Transposed>(x, block_address<Transposed>(panels, row, column));
}

template <bool Transposed = false>
__device__ void store_block(Panel* panels, int row, int column, const Block& x) {
  store_matrices<Transposed>(block_address<Transposed>(panels, row, column), x);
}

/// A warp's row of blocks, or the transposes of its column of blocks.
template <bool Transposed = false, int Count>
__device__ void load_strip(Block (&x)[Count], const Panel* panels, int strip) {
#pragma unroll
  for (int j = 0; j < Count; ++j) load_block<Transposed>(x[j], panels, Transposed ? j : strip, Transposed ? strip : j);
}

template <bool Transposed = false>
__device__ void store_strip(Panel* panels, int strip, const Block (&x)[kBlocks]) {
#pragma unroll
  for (int j = 0; j < kBlocks; ++j)
    store_block<Transposed>(panels, Transposed ? j : strip, Transposed ? strip : j, x[j]);
}

/// A warpgroup zeroes a matrix.
template <class Matrix>
__device__ void clear(Matrix& matrix) {
  auto* pieces = reinterpret_cast<uint4*>(&matrix);
#pragma unroll
  for (int i = 0; i < sizeof matrix / sizeof(uint4); i += kWarpgroupThreads)
    pieces[i + threadIdx.x % kWarpgroupThreads] = {};
}

}  // namespace verglas::hopper::delta_rule
