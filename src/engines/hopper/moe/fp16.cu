#include "engines/hopper/moe/kernel.cuh"

namespace verglas::hopper::few_tokens {

template KernelFunction kernel_for<gpu::fp16>(const Params& params);

}  // namespace verglas::hopper::few_tokens
