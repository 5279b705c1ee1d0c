#include "engines/hopper/matmul/kernel.cuh"
#include "engines/hopper/matmul/narrow_weights.cuh"

namespace verglas::hopper::gemm {

Variant four_bit_decode() {
  return variant_of<NarrowWeights<4, 16, 4>>("4-bit weights, expanded in registers, few rows");
}

}  // namespace verglas::hopper::gemm
