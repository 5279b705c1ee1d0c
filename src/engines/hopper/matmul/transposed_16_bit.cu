#include "engines/hopper/matmul/kernel.cuh"
#include "engines/hopper/matmul/mainloop_16_bit.cuh"

namespace verglas::hopper::gemm {

Variant transposed_16_bit() { return variant_of<Transposed16Bit>("16-bit operands, transposed weights"); }

}  // namespace verglas::hopper::gemm
