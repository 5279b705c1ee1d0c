// The gradient of the initial state of a float16 call.
#pragma once

#include "engines/hopper/delta_rule/scan/scan.cuh"

namespace verglas::hopper::delta_rule {

struct InitialGradientArguments {
  /// b may be beta. A scalar has no stride along the channels.
  gpu::Tensor<4> q, k, g, b, d_o, d_z;
  SavedChunks reverse;
  StateTensor result;
};

/// Comes after the scans, and before dV takes the place of dZ.
void launch_initial_gradient(const KeyInputs& in, const InitialGradientArguments& args, int sequences,
                             const Call& call);

}  // namespace verglas::hopper::delta_rule
