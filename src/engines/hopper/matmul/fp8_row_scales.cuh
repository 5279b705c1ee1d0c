// The mainloop for two `fp8_block` operands that both have a scale for each row.
#pragma once

#include "engines/hopper/matmul/fp8_mainloop.cuh"

namespace verglas::hopper::gemm {

/// Adding a partial result takes two instructions for each accumulator.
class RowScaling {
 public:
  /// The scales of the tile's rows, and of its columns in the order of `column_at`.
  struct Extra {
    alignas(16) float x[128], w[kColumns];
  };

  /// The column whose scale is at a position. Within each 16, the four that a lane has are adjacent.
  __device__ static int column_at(int position) {
    return position / 16 * 16 + position / 2 % 2 * 8 + position / 4 % 4 * 2 + position % 2;
  }

  __device__ RowScaling(const Extra& extra, int half, uint32_t thread)
      : of_rows_(extra.x + thread / 32 % 4 * 16 + thread % 32 / 4),
        of_columns_(reinterpret_cast<const float4*>(extra.w + 128 * half) + thread % 4) {}

  __device__ __forceinline__ void read(int slab) {
    unrolled<2>([&](int i) { rows_[i] = of_rows_[64 * slab + 8 * i]; });
    if (slab == 0) unrolled<kHeld>([&](int j) { held_[j] = of_columns_[4 * j]; });
  }

  __device__ __forceinline__ void add(int slab, const float (&block)[64], float (&acc)[64]) {
    unrolled<8>([&](int n) {
      const int j = slab == 0 ? n : 7 - n, later = slab == 0 ? j + kHeld : j - kHeld;
      const float4 four = held_[j % kHeld];
      if (0 <= later && later < 8) held_[j % kHeld] = of_columns_[4 * later];
      const float columns[4] = {four.x, four.y, four.z, four.w};
      unrolled<8>([&](int i) { acc[8 * j + i] += columns[i / 4 * 2 + i % 2] * (rows_[i / 2 % 2] * block[8 * j + i]); });
    });
  }

 private:
  // Registers hold this many of a lane's eight vectors of the columns' scales. Shared memory is slow while the tensor
  // cores read it, so the second slab goes through the columns backwards, and starts with those that are held.
  static constexpr int kHeld = 6;

  const float* of_rows_;
  const float4* of_columns_;
  float rows_[2] = {};
  float4 held_[kHeld] = {};
};

using Fp8RowScales = Fp8Mainloop<RowScaling>;

}  // namespace verglas::hopper::gemm
