#include "engines/hopper/delta_rule/scalar/record_feed.cuh"
#include "engines/hopper/delta_rule/scan/kernel.cuh"

namespace verglas::hopper::delta_rule {

template <>
void launch_backward_sweeps<gpu::bf16, FeedKind::scalar_records>(const KeyInputs& in, const SweepArguments& forward,
                                                                 const SweepArguments& reverse, const SweepGrid& grid,
                                                                 SweepShape shape, const Call& call) {
  launch_two_sweeps<ScalarRecordFeed, gpu::bf16>(in, forward, reverse, grid, shape, call);
}

}  // namespace verglas::hopper::delta_rule
