#include "engines/hopper/delta_rule/scalar/preparing_feed.cuh"
#include "engines/hopper/delta_rule/scan/kernel.cuh"

namespace verglas::hopper::delta_rule {

template <>
void launch_backward_sweeps<gpu::fp16, FeedKind::preparing>(const KeyInputs& in, const SweepArguments& forward,
                                                            const SweepArguments& reverse, const SweepGrid& grid,
                                                            SweepShape shape, const Call& call) {
  launch_two_sweeps<PreparingFeed, gpu::fp16>(in, forward, reverse, grid, shape, call);
}

}  // namespace verglas::hopper::delta_rule
