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

/// A tile has at most `most` rows, and each but an expert's last has a multiple of `unit`, which divides `most`.
struct Tiling {
  int most, unit;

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
};

struct TilePlace {
  uint32_t row, column;
};

/// The tile that is computed `index`-th. Bands of eight row tiles go column by column, so that the tiles in flight at
/// one time share their operands in the L2 cache.
VERGLAS_PORTABLE TilePlace place_of(uint32_t index, uint32_t row_tiles, uint32_t column_tiles) {
  constexpr uint32_t kBand = 8;
  const uint32_t first = index / (kBand * column_tiles) * kBand;
  const uint32_t height = row_tiles - first < kBand ? row_tiles - first : kBand;
  const uint32_t within = index - first * column_tiles;
  return {first + within % height, within / height};
}

}  // namespace verglas::matmul
