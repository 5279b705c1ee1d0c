#include "engines/hopper/matmul/kernel.cuh"
#include "engines/hopper/matmul/narrow_weights.cuh"

namespace verglas::hopper::gemm {

Variant four_bit_weights() { return variant_of<NarrowWeights<4>>("4-bit weights, expanded in registers"); }

}  // namespace verglas::hopper::gemm
