#include "engines/hopper/delta_rule/scalar/preparing_producer.cuh"
#include "engines/hopper/delta_rule/scan/kernel.cuh"

namespace verglas::hopper::delta_rule {

template ScanLauncher launch_scan<PreparingProducer, gpu::fp16, false>;
template ScanLauncher launch_scan<PreparingProducer, gpu::fp16, true>;

}  // namespace verglas::hopper::delta_rule
