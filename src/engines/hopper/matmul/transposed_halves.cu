#include "engines/hopper/matmul/halves.cuh"
#include "engines/hopper/matmul/kernel.cuh"

namespace verglas::hopper::gemm {

Variant transposed_halves() { return variant_of<TransposedHalves>("16-bit operands, transposed weights"); }

}  // namespace verglas::hopper::gemm
