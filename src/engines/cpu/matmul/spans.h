// Moves parts of rows between matrices, float or block-scaled, and float32 scratch.
#pragma once

#include "ops/matmul/row_tiles.h"
#include "ops/matmul/work.h"

namespace verglas::cpu::VERGLAS_ISA::gemm {

using namespace matmul;

struct Span {
  int64_t batch, row, column, count;
};

/// Block-scaled values are q s / `norm`.
void load_span(float* values, const Matrix& m, const Span& at, float norm = 1);

/// To a float matrix. Does nothing if it is absent.
void store_span(const float* values, const Matrix& m, const Span& at);

/// The largest magnitude, or infinity if there is a NaN.
float amax_of(const float* values, int64_t count);

/// Quantises up to one block, whose largest magnitude is `amax`.
void store_block(const float* values, const Matrix& m, const Span& at, float amax);

/// The end of an expert's rows. Without offsets, one expert has them all.
int64_t expert_end(const TensorView& offsets, int64_t expert, int64_t rows);

/// Writes the tiles of each expert's rows, in order, and gives their count. Writes `padded_offsets` if that is present.
int64_t find_tiles(RowTile* tiles, Tiling tiling, const Work& work, int64_t rows);

void add_epilogue_kernels(std::vector<Kernel>& kernels);

}  // namespace verglas::cpu::VERGLAS_ISA::gemm
