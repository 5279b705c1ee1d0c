#include "engines/hopper/matmul/kernel.cuh"
#include "engines/hopper/matmul/wgrad.cuh"

namespace verglas::hopper::gemm {

Variant wgrad_16_bit() { return variant_of<Wgrad16Bit>("16-bit operands, summed over tokens"); }

}  // namespace verglas::hopper::gemm
