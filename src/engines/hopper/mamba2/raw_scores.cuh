// The raw scores W = C B' of each chunk and group, which have no decays yet. All the heads of a group need it, in both
// directions, so a kernel of its own computes it once. The scan's producer then need not wait for B and C, and its
// warps can share the triangle evenly.
#pragma once

#include <cuda_runtime.h>

namespace verglas::hopper::mamba2 {

/// The lower triangle of W, as blocks of 8 x 8. Lane l of a warp has elements 2 l and 2 l + 1 of a block.
///
/// Each of four warps has a share of nine blocks. Those of warp w go down column w from the diagonal, and then up
/// column 7 - w to the diagonal.
struct alignas(128) RawScores {
  static constexpr int kSide = 8, kWarps = 4, kShare = kSide + 1;

  float2 shares[kWarps][kShare][32];
  /// In float16, the largest finite magnitude.
  float largest;

  struct Block {
    int row, column;
  };
  /// For most i it is the same for all warps, which the compiler sees in this form.
  __device__ static bool is_in_first_column(int warp, int i) {
    return i <= kSide - kWarps || (i < kSide && i < kSide - warp);
  }
  __device__ static Block block(int warp, int i) {
    return is_in_first_column(warp, i) ? Block{warp + i, warp} : Block{2 * kSide - 1 - warp - i, kSide - 1 - warp};
  }
  __device__ static constexpr bool is_on_diagonal(int i) { return i == 0 || i == kShare - 1; }

  __device__ float2& pair(Block at, int lane) {
    const int depth = at.row - at.column;
    return at.column < kWarps ? shares[at.column][depth][lane] : shares[kSide - 1 - at.column][kSide - depth][lane];
  }
  __device__ float& element(unsigned row, unsigned column) {
    float2& both = pair({static_cast<int>(row / 8), static_cast<int>(column / 8)}, row % 8 * 4 + column % 8 / 2);
    return column % 2 == 0 ? both.x : both.y;
  }
};

}  // namespace verglas::hopper::mamba2
