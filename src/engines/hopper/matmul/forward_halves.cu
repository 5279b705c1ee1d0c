#include "engines/hopper/matmul/halves.cuh"
#include "engines/hopper/matmul/kernel.cuh"

namespace verglas::hopper::gemm {

Variant forward_halves() { return variant_of<ForwardHalves>("16-bit operands"); }

}  // namespace verglas::hopper::gemm
