#include "engines/hopper/mamba2/scan/kernel.cuh"

namespace verglas::hopper::mamba2 {

template void launch_scan<gpu::fp16>(const Call& call, const ScanParams& params, bool has_results);

}  // namespace verglas::hopper::mamba2
