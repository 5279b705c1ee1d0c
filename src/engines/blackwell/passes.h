// The kernels that run before and after CUTLASS's. All take the experts' rows from a table of tiles of 128 rows, which
// is empty after a bad index.
#pragma once

#include "device/matmul/kernels.h"
#include "engines/blackwell/grouped_kernel.h"

namespace verglas::blackwell {

/// The tensor cores read scales in atoms of 128 rows and 4 blocks, which are the tiles of our swizzled layout.
constexpr int kTileRows = 128, kAtomBlocks = 4, kAtomBytes = kTileRows * kAtomBlocks;

/// A copy of an operand's scales in that layout, in which each expert begins a tile of rows, and the padding is zero.
struct ScaleCopy {
  /// Null if the operand needs none.
  std::byte* data = nullptr;
  /// Of one tile of rows.
  int64_t atoms = 0;

  VERGLAS_PORTABLE std::byte* tile(int64_t index) const { return data + index * atoms * kAtomBytes; }
};

/// Tile t of the copy has the rows of the table's tile t.
void launch_copy_of_x_scales(const matmul::Matrix& x, const matmul::TileTable& table, ScaleCopy copy, const Call& call);
/// Leaves out the experts that have no rows.
void launch_copy_of_w_scales(const matmul::Matrix& w, const matmul::TileTable& table, ScaleCopy copy, const Call& call);

Groups allocate_groups(WorkspaceAllocator& allocator, int experts);

/// Fills in the groups from the offsets, on the device, so that nothing waits for them.
void launch_setup(const Groups& groups, const matmul::Work& work, const matmul::TileTable& table, ScaleCopy x_scales,
                  ScaleCopy w_scales, const Call& call);

/// Whether one alpha for each expert is not enough. `launch_finish` then applies every factor, and the alphas are 1.
inline bool needs_factor_pass(const matmul::Gemm& p) { return p.prob || p.row_scale || p.bias || p.b.second_norm != 0; }

/// Zeroes the rows past the last offset, and makes that pass.
void launch_finish(const matmul::Work& work, const matmul::TileTable& table, const Call& call);

}  // namespace verglas::blackwell
