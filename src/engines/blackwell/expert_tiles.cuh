// Finds an expert in the table of tiles.
#pragma once

#include "device/matmul/kernels.h"

namespace verglas::blackwell {

struct ExpertTiles {
  uint32_t first_tile = 0;
  int64_t first_row = 0, rows = 0;
};

/// How many tiles belong to earlier experts.
__device__ inline uint32_t tiles_before(const matmul::TileTable& table, int expert) {
  uint32_t low = 0, high = table.counts->live;
  while (low < high) {
    const uint32_t middle = (low + high) / 2;
    if (table.tiles[middle].expert < expert) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

__device__ inline ExpertTiles tiles_of(const matmul::TileTable& table, int expert) {
  const uint32_t first = tiles_before(table, expert), end = tiles_before(table, expert + 1);
  if (first == end) return {};
  const matmul::RowTile last = table.tiles[end - 1];
  const int64_t first_row = table.tiles[first].begin;
  return {first, first_row, last.begin + last.rows - first_row};
}

}  // namespace verglas::blackwell
