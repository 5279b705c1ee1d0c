// The kernels of this family that are not GEMMs. They are bound by memory, so both GPU engines use the same ones.
#pragma once

#include "host/workspace_allocator.h"
#include "ops/matmul/row_tiles.h"
#include "ops/matmul/work.h"

namespace verglas::matmul {

/// GLU, Hadamard, quantise, dequantise and amax, alone and in chains, and routing.
void add_standalone_kernels(std::vector<Kernel>& kernels);

/// The tiles of each expert's rows, in order, as a kernel finds them from offsets that it clamps.
struct TileTable {
  Tiling tiling{};
  int64_t capacity = 0;
  /// Entries past the count have no rows.
  RowTile* tiles = nullptr;
  Band* bands = nullptr;
  struct Counts {
    /// The tiles past the last offset come last, and are not `live`.
    uint32_t all, live;
    /// Zero, from which a kernel may count the tiles that it has started.
    uint32_t claimed;
  };
  Counts* counts = nullptr;

  TileTable() = default;
  TileTable(WorkspaceAllocator& allocator, Tiling shape, int64_t most)
      : tiling(shape),
        capacity(most),
        tiles(allocator.allocate<RowTile>(most)),
        bands(allocator.allocate<Band>(most)),
        counts(allocator.allocate<Counts>(1)) {}
};

/// Tiles the rows past the last offset too, unless the work is along tokens; then it writes the padded offsets.
void launch_tile_table(const TileTable& table, const Work& work, int64_t rows, const Call& call);
void launch_empty_tile_table(const TileTable& table, const Call& call);

/// Runs the epilogue ops on their source. Along tokens, `blocks` holds the padded blocks, or is null if nothing is
/// padded.
void launch_along_features(const Work& work, float* dprob_parts, const Call& call);
void launch_along_tokens(const Work& work, const RowTile* blocks, const Call& call);

/// Quantises expert weights in blocks of 128 x 128.
void launch_quantize_squares(const EpilogueOps& s, const Call& call);

/// `amax` is [1], [batch], or one for each offset.
void launch_amax(const Matrix& x, const TensorView& offsets, const TensorView& amax, const Call& call);

/// sums[e] = the sum over the rows m of expert e of prob[m] x[tokens[m]]. All three of the vectors are optional.
void launch_expert_sums(const Matrix& x, const TensorView& offsets, const TensorView& tokens, const TensorView& prob,
                        const TensorView& sums, const Call& call);

/// Null if the work has no dprob.
float* take_dprob_parts(WorkspaceAllocator& allocator, const Work& work);
/// What must precede the kernel that runs the epilogue: the norm, and the padding of swizzled scales.
void launch_before_epilogue(const Work& work, const Call& call);
/// What must follow it: dprob and dbias.
void launch_after_epilogue(const Work& work, const float* dprob_parts, const Call& call);

}  // namespace verglas::matmul
