#include "engines/hopper/matmul/fp8_block.cuh"
#include "engines/hopper/matmul/kernel.cuh"

namespace verglas::hopper::gemm {

Variant fp8_blocks() { return variant_of<Fp8Blocks>("FP8 operands"); }

}  // namespace verglas::hopper::gemm
