// The tile scheduler of both GEMM kernels: which part of the GEMM each tile is.
#pragma once

#include "device/matmul/kernels.h"
#include "device/tensor.cuh"

namespace verglas::matmul {

/// The offsets as kernels read them: clamped into the rows. Without offsets, one expert has them all.
struct ExpertRows {
  gpu::Tensor<1> offsets;
  int experts;
  int64_t rows;

  ExpertRows(const TensorView& ends, int64_t count)
      : offsets(ends), experts(ends ? static_cast<int>(ends.shape[0]) : 1), rows(count) {}

  __device__ int64_t end(int expert) const { return offsets ? gpu::clamp(offsets.index_at(expert), 0, rows) : rows; }
  __device__ int64_t begin(int expert) const { return expert > 0 ? end(expert - 1) : 0; }
  __device__ int64_t live_rows() const { return end(experts - 1); }
};

struct Tile : RowTile {
  uint32_t row_tile, column_tile;
  /// The range that is summed over.
  int64_t k_begin, k_end;
  /// If not, the tile's results are zero.
  bool has_mainloop;
};

/// The tiles of a GEMM. Each has `columns` of its columns.
class Schedule {
 public:
  Schedule(WorkspaceAllocator& allocator, const Work& work, Tiling tiling, int columns)
      : is_wgrad_(work.gemm->is_wgrad),
        rows_(work.epilogue.rows),
        depth_(work.offsets, work.gemm->depth()),
        row_tiles_(is_wgrad_ ? work.experts() * tiling.count(rows_) : tiling.bound(rows_, work.experts())),
        column_tiles_(blocks_of(work.epilogue.width, work.epilogue.halves_width() ? columns / 2 : columns)),
        table_(allocator, tiling, is_wgrad_ ? 0 : row_tiles_) {}

  /// For any offsets.
  int64_t most_row_tiles() const { return row_tiles_; }
  int64_t most_tiles() const { return row_tiles_ * column_tiles_; }
  const TileTable& table() const { return table_; }

  void prepare(const Work& work, const Call& call) const {
    if (!is_wgrad_) launch_tile_table(table_, work, rows_, call);
  }

  /// Instead, for blocks that take tiles as they become free: `claim` then counts up from 0.
  void prepare_with_claims(const Work& work, const Call& call) const {
    is_wgrad_ ? launch_empty_tile_table(table_, call) : prepare(work, call);
  }
  __device__ uint32_t claim() const { return atomicAdd(&table_.counts->claimed, 1); }

  __device__ uint32_t row_tiles() const { return is_wgrad_ ? row_tiles_ : table_.counts->all; }
  __device__ uint32_t column_tiles() const { return column_tiles_; }

  __device__ Tile forward_tile(TilePlace place) const {
    const RowTile rows = table_.tiles[place.row];
    return {rows, place.row, place.column, 0, depth_.rows, rows.expert != RowTile::kNoExpert};
  }

  __device__ Tile at(uint32_t index, uint32_t row_tiles) const {
    const uint32_t row = index / column_tiles();
    if (!is_wgrad_) return forward_tile(place_of(index, table_.bands[row], column_tiles_));
    const uint32_t each = row_tiles / depth_.experts, first = row / each * each;
    const int expert = row / each;
    const TilePlace place = place_of(index, table_.tiling.band(first, each, row - first), column_tiles_);
    const int64_t begin = int64_t{place.row - first} * table_.tiling.most;
    const int rows = min(rows_ - begin, int64_t{table_.tiling.most});
    const int64_t k_begin = depth_.begin(expert), k_end = depth_.end(expert);
    return {{begin, rows, expert}, place.row, place.column, k_begin, k_end, k_begin < k_end};
  }

 private:
  bool is_wgrad_;
  int64_t rows_;
  ExpertRows depth_;
  int64_t row_tiles_, column_tiles_;
  TileTable table_;
};

/// The first column of the GEMM in each half of a tile of `Columns`. With gates and values in halves, a tile takes
/// one half from each.
template <int Columns>
__device__ int64_t half_start(const EpilogueOps& s, uint32_t column_tile, int half) {
  const bool paired = s.halves_width() && s.options.layout == GluLayout::halves;
  return paired ? int64_t{column_tile} * (Columns / 2) + half * s.width
                : int64_t{column_tile} * Columns + half * (Columns / 2);
}

}  // namespace verglas::matmul
