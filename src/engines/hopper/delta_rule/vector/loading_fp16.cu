#include "engines/hopper/delta_rule/scan/kernel.cuh"
#include "engines/hopper/delta_rule/vector/loading_producer.cuh"

namespace verglas::hopper::delta_rule {

template ScanLauncher launch_scan<VectorLoadingProducer, gpu::fp16, false>;

}  // namespace verglas::hopper::delta_rule
