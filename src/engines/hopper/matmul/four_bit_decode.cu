#include "engines/hopper/matmul/four_bit_decode.cuh"
#include "engines/hopper/matmul/kernel.cuh"

namespace verglas::hopper::gemm {

Variant four_bit_decode() { return variant_of<FourBitDecode>("4-bit weights, expanded in registers, few rows"); }

}  // namespace verglas::hopper::gemm
