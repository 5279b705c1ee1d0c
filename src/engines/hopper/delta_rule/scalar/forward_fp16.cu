#include "engines/hopper/delta_rule/scalar/preparer.cuh"
#include "engines/hopper/delta_rule/scan/kernel.cuh"

namespace verglas::hopper::delta_rule {

template <>
void launch_forward_sweep<gpu::fp16, Gate::scalar>(const KeyInputs& in, const SweepArguments& forward,
                                                   const SweepGrid& grid, SweepShape shape, const Call& call) {
  const auto launch =
      shape.key_panels == 1 ? launch_one_sweep<ScalarFeed, gpu::fp16, 1> : launch_one_sweep<ScalarFeed, gpu::fp16, 2>;
  launch(in, forward, grid, shape, call);
}

}  // namespace verglas::hopper::delta_rule
