#include "engines/hopper/matmul/kernel.cuh"
#include "engines/hopper/matmul/wgrad.cuh"

namespace verglas::hopper::gemm {

Variant wgrad_halves() { return variant_of<WgradHalves>("16-bit operands, summed over tokens"); }

}  // namespace verglas::hopper::gemm
