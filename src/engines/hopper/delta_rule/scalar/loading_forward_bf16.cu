#include "engines/hopper/delta_rule/scalar/loading_producer.cuh"
#include "engines/hopper/delta_rule/scan/kernel.cuh"

namespace verglas::hopper::delta_rule {

template <>
void launch_forward_scan<gpu::bf16, ProducerKind::scalar_loading>(const KeyInputs& in, const ScanArguments& forward,
                                                                  const ScanGrid& grid, ScanShape shape,
                                                                  const Call& call) {
  launch_one_scan<ScalarLoadingProducer, gpu::bf16>(in, forward, grid, shape, call);
}

}  // namespace verglas::hopper::delta_rule
