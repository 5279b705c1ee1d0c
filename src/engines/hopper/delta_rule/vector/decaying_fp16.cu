#include "engines/hopper/delta_rule/scan/kernel.cuh"
#include "engines/hopper/delta_rule/vector/decaying_producer.cuh"

namespace verglas::hopper::delta_rule {

template ScanLauncher launch_scan<DecayingProducer, gpu::fp16, false>;
template ScanLauncher launch_scan<DecayingProducer, gpu::fp16, true>;

}  // namespace verglas::hopper::delta_rule
