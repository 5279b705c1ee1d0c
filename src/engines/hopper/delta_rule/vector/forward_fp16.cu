#include "engines/hopper/delta_rule/scan/kernel.cuh"
#include "engines/hopper/delta_rule/vector/feed.cuh"

namespace verglas::hopper::delta_rule {

template <>
void launch_forward_sweep<gpu::fp16, FeedKind::vector_records>(const KeyInputs& in, const SweepArguments& forward,
                                                               const SweepGrid& grid, SweepShape shape,
                                                               const Call& call) {
  launch_one_sweep<VectorFeed, gpu::fp16>(in, forward, grid, shape, call);
}

}  // namespace verglas::hopper::delta_rule
