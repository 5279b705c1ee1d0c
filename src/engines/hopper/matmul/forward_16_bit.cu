#include "engines/hopper/matmul/kernel.cuh"
#include "engines/hopper/matmul/mainloop_16_bit.cuh"

namespace verglas::hopper::gemm {

Variant forward_16_bit() { return variant_of<Forward16Bit>("16-bit operands"); }

}  // namespace verglas::hopper::gemm
