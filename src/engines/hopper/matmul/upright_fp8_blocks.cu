#include "engines/hopper/matmul/fp8_block.cuh"
#include "engines/hopper/matmul/kernel.cuh"

namespace verglas::hopper::gemm {

Variant upright_fp8_blocks() { return variant_of<UprightFp8Blocks>("FP8 operands, many rows"); }

}  // namespace verglas::hopper::gemm
