// A 64 x 64 tile in shared memory, and how ldmatrix, stmatrix and wgmma address it.
#pragma once

#include "engines/hopper/ptx/wgmma.cuh"

namespace verglas::hopper {

/// Tokens in a chunk, and also the channels in a tile.
constexpr int kChunk = 64;
/// The side of a fragment: a warp's share of a tile's rows, and the K of one wgmma.
constexpr int kFragmentSize = 16;
constexpr int kFragments = kChunk / kFragmentSize;

/// 64 x 64 16-bit values, with the 128-byte swizzle. A row is a token. A wider head is an array of tiles.
struct alignas(1024) SmemTile {
  std::byte bytes[kChunk * 128];
};

/// A 16 x 16 block of 16-bit values, held by a warp as the A operand of an MMA.
using Fragment = uint32_t[4];

/// The wgmma descriptor of K step `step`, with the tiles as a K-major operand: the MMA sums over channels.
__device__ inline SharedOperand<Major::k> along_rows(const SmemTile* tiles, int step) {
  return SharedOperand<Major::k>::at(shared_address(tiles))
      .plus_bytes(step / kFragments * sizeof(SmemTile) + step % kFragments * 32);
}

/// The same with the tiles as an MN-major operand: the MMA sums over tokens.
__device__ inline SharedOperand<Major::mn> across_rows(const SmemTile* tiles, int step) {
  return SharedOperand<Major::mn>::at(shared_address(tiles), sizeof(SmemTile)).plus_bytes(step * kFragmentSize * 128);
}

/// The compiler hoists masks and addresses that follow from the lane out of a mainloop, and then may have to spill
/// them. A source file prevents that by defining `VERGLAS_OPAQUE_LANE`.
__device__ inline int lane_index() {
#ifdef VERGLAS_OPAQUE_LANE
  return static_cast<int>(gpu::opaque_thread_index() % 32);
#else
  return static_cast<int>(threadIdx.x % 32);
#endif
}

/// This lane's ldmatrix address for fragment (`row`, `column`), or for its transpose.
template <bool Transposed>
__device__ uint32_t fragment_address(const SmemTile* tiles, unsigned row, unsigned column) {
  const int first = lane_index() / 8 % 2;
  const int second = lane_index() / 16;
  const unsigned in_first_fragment =
      swizzled(8 * (Transposed ? second : first) + lane_index() % 8, Transposed ? first : second);
  return shared_address(tiles) + column / kFragments * sizeof(SmemTile) + row * kFragmentSize * 128 +
         (in_first_fragment ^ column % kFragments * 32);
}

template <bool Transposed = false>
__device__ void load_fragment(Fragment& x, const SmemTile* tiles, int row, int column) {
  gpu::ldmatrix<Transposed>(x, fragment_address<Transposed>(tiles, row, column));
}

template <bool Transposed = false>
__device__ void store_fragment(SmemTile* tiles, int row, int column, const Fragment& x) {
  stmatrix<Transposed>(fragment_address<Transposed>(tiles, row, column), x);
}

/// A warp's row of fragments, or the transposes of its column of fragments.
template <bool Transposed = false, int Count>
__device__ void load_fragment_row(Fragment (&x)[Count], const SmemTile* tiles, int row) {
#pragma unroll
  for (int j = 0; j < Count; ++j) load_fragment<Transposed>(x[j], tiles, Transposed ? j : row, Transposed ? row : j);
}

template <bool Transposed = false>
__device__ void store_fragment_row(SmemTile* tiles, int row, const Fragment (&x)[kFragments]) {
#pragma unroll
  for (int j = 0; j < kFragments; ++j)
    store_fragment<Transposed>(tiles, Transposed ? j : row, Transposed ? row : j, x[j]);
}

/// A warpgroup zeroes a matrix.
template <class Matrix>
__device__ void clear(Matrix& matrix) {
  auto* vecs = reinterpret_cast<uint4*>(&matrix);
#pragma unroll
  for (int i = 0; i < sizeof matrix / sizeof(uint4); i += kWarpgroupThreads)
    vecs[i + threadIdx.x % kWarpgroupThreads] = {};
}

}  // namespace verglas::hopper
