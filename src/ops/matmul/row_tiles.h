// Divides the rows of experts into tiles.
#pragma once

#include "ops/matmul/formats.h"

namespace verglas::matmul {

/// Rows of one expert. Those past the last offset are `kNoExpert`'s.
struct alignas(16) RowTile {
  static constexpr int kNoExpert = -1;
  int64_t begin = 0;
  int rows = 0;
  int expert = kNoExpert;
};

/// Adjacent row tiles of one expert, which are computed column by column. So the tiles in flight at one time share
/// their operands in the L2 cache.
struct alignas(8) Band {
  uint32_t first, height;
};

/// A tile has at most `most` rows, and each but an expert's last has a multiple of `unit`, which divides `most`.
struct Tiling {
  int most, unit;
  /// The greatest height of a band.
  uint32_t tallest = 8;

  VERGLAS_PORTABLE int64_t count(int64_t rows) const { return blocks_of(rows, most); }

  /// No division of `rows` among `experts`, and the rows past them, needs more tiles.
  int64_t bound(int64_t rows, int64_t experts) const { return std::min(rows, count(rows) + experts); }

  /// Tile `index` of the rows from `begin` to `end`. The tiles are as even as whole units allow.
  VERGLAS_PORTABLE RowTile tile(int expert, int64_t begin, int64_t end, int64_t index) const {
    const int64_t units = blocks_of(end - begin, unit), tiles = count(end - begin);
    const int64_t each = units / tiles, larger = units % tiles;
    const int64_t first = begin + (index * each + (index < larger ? index : larger)) * unit;
    const int64_t rows = (each + (index < larger ? 1 : 0)) * unit;
    return {first, static_cast<int>(rows < end - first ? rows : end - first), expert};
  }

  /// The band of tile `index` among an expert's `tiles`, which are numbered from `first`. Bands too are even.
  VERGLAS_PORTABLE Band band(uint32_t first, uint32_t tiles, uint32_t index) const {
    const uint32_t bands = (tiles + tallest - 1) / tallest, height = (tiles + bands - 1) / bands;
    const uint32_t start = index / height * height;
    return {first + start, tiles - start < height ? tiles - start : height};
  }
};

struct TilePlace {
  uint32_t row, column;
};

/// The tile that is computed `index`-th. `band` is that of row tile `index / column_tiles`.
VERGLAS_PORTABLE TilePlace place_of(uint32_t index, Band band, uint32_t column_tiles) {
  const uint32_t within = index - band.first * column_tiles;
  return {band.first + within % band.height, within / band.height};
}

}  // namespace verglas::matmul
