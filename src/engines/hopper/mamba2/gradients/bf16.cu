#include "engines/hopper/mamba2/gradients/kernel.cuh"

namespace verglas::hopper::mamba2 {

template void launch_gradients<gpu::bf16>(const Call& call, const GradientParams& params, int processors);

}  // namespace verglas::hopper::mamba2
