// Kernels that let other GPUs run all of the `blackwell` engine but CUTLASS's block-scaled kernel.
#pragma once

#include "engines/blackwell/engine.h"
#include "support/array.h"

namespace verglas::test {

/// The engine's own launcher, over CUTLASS's pointer-array kernel for sm_90 in bfloat16.
blackwell::GroupedKernel hopper_twin();

/// Plain loops over the same groups, in each format. Like the tensor cores, they find scales by CUTLASS's layouts, and
/// multiply in the whole of the last atom along K.
std::vector<blackwell::FormatKernel> stand_ins();

/// What CUTLASS's own layout makes of [rows, blocks] row-major scales, with zeros for padding.
std::vector<uint8_t> laid_out_by_cutlass(const Array& scales, int block);

}  // namespace verglas::test
