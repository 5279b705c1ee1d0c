#include "engines/cuda/delta_rule/scan_kernel.cuh"

namespace verglas::cuda_engine::delta_rule {

template void launch_scans<2>(const Call&, const Params&, const Chunks&, const Scans&, ScanShape);

}  // namespace verglas::cuda_engine::delta_rule
