#include "engines/hopper/matmul/mixed_input/kernel.cuh"

namespace verglas::hopper::mixed_input {

template KernelFunction kernel_for<gpu::fp16>(Unpacking unpacking);

}  // namespace verglas::hopper::mixed_input
