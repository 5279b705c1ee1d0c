#include "engines/hopper/delta_rule/gdn_forward.cuh"

namespace verglas::hopper::delta_rule {

template void launch_gdn_forward<gpu::fp16>(const ForwardArguments&, ForwardShape, int, const Call&);

}  // namespace verglas::hopper::delta_rule
