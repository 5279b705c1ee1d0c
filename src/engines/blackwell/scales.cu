// Copies scales into the layout that the tensor cores read. The source's padding may hold NaN, and the tensor cores
// multiply in the whole of the last atom along K, so the copy's padding is zero.
#include "device/launch.cuh"
#include "engines/blackwell/expert_tiles.cuh"
#include "engines/blackwell/passes.h"

namespace verglas::blackwell {
namespace {

using matmul::blocks_of, matmul::Matrix, matmul::RowTile, matmul::TileTable;

// A warp copies one atom. The atoms of a block are adjacent along K, so it reads whole sectors of row-major scales.
constexpr int kWarps = 8;

// The scales of one row in one atom.
__device__ uint32_t scale_word(const Matrix& m, int expert, int64_t row, int64_t atom) {
  const int64_t first = atom * kAtomBlocks, left = blocks_of(m.columns, m.encoding.block()) - first;
  const std::byte* scales = m.row_scales(expert, row);
  if (left >= kAtomBlocks && m.scale_alignment >= 4 && m.scale_offset(1) == 1)
    return *reinterpret_cast<const uint32_t*>(scales + m.scale_offset(first));
  uint32_t word = 0;
  for (int i = 0; i < kAtomBlocks && i < left; ++i)
    word |= static_cast<uint32_t>(scales[m.scale_offset(first + i)]) << 8 * i;
  return word;
}

struct Place {
  uint32_t tile, atom;
};

__device__ Place place_of_warp(const ScaleCopy& copy) {
  const uint32_t each = blocks_of(copy.atoms, kWarps);
  return {blockIdx.x / each, blockIdx.x % each * kWarps + threadIdx.x / 32};
}

// Lane l writes the 16 bytes of rows l, l + 32, l + 64 and l + 96.
__device__ void copy_atom(const Matrix& m, RowTile source, const ScaleCopy& copy, Place place) {
  if (place.atom >= copy.atoms) return;
  const int lane = threadIdx.x % 32;
  const auto word = [&](int r) {
    return r < source.rows ? scale_word(m, source.expert, source.begin + r, place.atom) : 0;
  };
  auto* atom = reinterpret_cast<uint4*>(copy.tile(place.tile) + int64_t{place.atom} * kAtomBytes);
  atom[lane] = {word(lane), word(lane + 32), word(lane + 64), word(lane + 96)};
}

__global__ void copy_x_scales(Matrix x, TileTable table, ScaleCopy copy) {
  const Place place = place_of_warp(copy);
  if (place.tile < table.counts->live) copy_atom(x, table.tiles[place.tile], copy, place);
}

__global__ void copy_w_scales(Matrix w, TileTable table, ScaleCopy copy) {
  const Place place = place_of_warp(copy);
  const uint32_t each = blocks_of(w.rows, kTileRows);
  const int expert = place.tile / each;
  if (tiles_of(table, expert).rows > 0)
    copy_atom(w, table.tiling.tile(expert, 0, w.rows, place.tile % each), copy, place);
}

gpu::Grid grid_for(int64_t tiles, const ScaleCopy& copy) {
  return {.blocks = dim3(tiles * blocks_of(copy.atoms, kWarps)), .threads = 32 * kWarps};
}

}  // namespace

void launch_copy_of_x_scales(const Matrix& x, const TileTable& table, ScaleCopy copy, const Call& call) {
  gpu::launch(copy_x_scales, grid_for(table.capacity, copy), call, x, table, copy);
}

void launch_copy_of_w_scales(const Matrix& w, const TileTable& table, ScaleCopy copy, const Call& call) {
  gpu::launch(copy_w_scales, grid_for(w.batch * blocks_of(w.rows, kTileRows), copy), call, w, table, copy);
}

}  // namespace verglas::blackwell
