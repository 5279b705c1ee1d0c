#include "engines/hopper/delta_rule/scalar/preparing_producer.cuh"
#include "engines/hopper/delta_rule/scan/kernel.cuh"

namespace verglas::hopper::delta_rule {

template <>
void launch_backward_scans<gpu::fp16, ProducerKind::preparing>(const KeyInputs& in, const ScanArguments& forward,
                                                               const ScanArguments& reverse, const ScanGrid& grid,
                                                               ScanShape shape, const Call& call) {
  launch_two_scans<PreparingProducer, gpu::fp16>(in, forward, reverse, grid, shape, call);
}

}  // namespace verglas::hopper::delta_rule
