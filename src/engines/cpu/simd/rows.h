// Moves rows between a caller's tensor, of any float dtype and stride, and dense float32 scratch.
#pragma once

#include "verglas/tensor.h"

namespace verglas::cpu::VERGLAS_ISA {

/// row[i] = x[offset + i stride] for i < count. x is bfloat16, float16 or float32; offsets are in elements.
void load_row(float* row, const TensorView& x, int64_t offset, int64_t stride, int64_t count);

/// x[offset + i stride] = row[i], rounded to nearest even.
void store_row(const float* row, const TensorView& x, int64_t offset, int64_t stride, int64_t count);

}  // namespace verglas::cpu::VERGLAS_ISA
