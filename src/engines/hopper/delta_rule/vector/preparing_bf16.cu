// The producer has no registers to spare, and its shared memory leaves no L1 cache for spills.
#define VERGLAS_OPAQUE_LANE

#include "engines/hopper/delta_rule/scan/kernel.cuh"
#include "engines/hopper/delta_rule/vector/preparing_producer.cuh"

namespace verglas::hopper::delta_rule {

template ScanLauncher launch_scan<VectorPreparingProducer, gpu::bf16, false>;

}  // namespace verglas::hopper::delta_rule
