#include "engines/cuda/delta_rule/sweep.cuh"

namespace verglas::cuda_engine::delta_rule {

template void launch_sweeps<2>(const Call&, const Job&, const Chunks&, const Sweeps&, SweepShape);

}  // namespace verglas::cuda_engine::delta_rule
