#include "engines/hopper/matmul/kernel.cuh"
#include "engines/hopper/matmul/narrow_weights.cuh"

namespace verglas::hopper::gemm {

Variant eight_bit_weights() { return variant_of<NarrowWeights<8>>("8-bit weights, expanded in registers"); }

}  // namespace verglas::hopper::gemm
