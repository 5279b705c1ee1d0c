#include "engines/hopper/moe/kernel.cuh"

namespace verglas::hopper::few_tokens {

template KernelFunction kernel_for<gpu::bf16>(const Params& params);

}  // namespace verglas::hopper::few_tokens
