#include "engines/hopper/delta_rule/scan/kernel.cuh"
#include "engines/hopper/delta_rule/vector/loading_producer.cuh"

namespace verglas::hopper::delta_rule {

template <>
void launch_backward_scans<gpu::fp16, ProducerKind::vector_loading>(const KeyInputs& in, const ScanArguments& forward,
                                                                    const ScanArguments& reverse, const ScanGrid& grid,
                                                                    ScanShape shape, const Call& call) {
  launch_two_scans<VectorLoadingProducer, gpu::fp16>(in, forward, reverse, grid, shape, call);
}

}  // namespace verglas::hopper::delta_rule
