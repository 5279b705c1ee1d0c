// Finds how far back the summary scan of each split must start.
//
// The state that enters a run of chunks leaves it multiplied by their transitions. Where the bounds on those multiply
// to 2^-32, what is left is 256 times smaller than the rounding of that state in float32. The summary scan then starts
// there from zero. A head whose gates never get there takes the whole split, with its exact transition.
#pragma once

#include "engines/hopper/delta_rule/inputs.cuh"
#include "engines/hopper/delta_rule/scan/merge.cuh"

namespace verglas::hopper::delta_rule {

/// log2 of a bound on how much some tokens lengthen a state. An update I - beta k k' lengthens none if its step size
/// beta |k|^2 is from 0 to 2, and the decay is then the bound. Each lane of a warp has two of the step sizes.
__device__ inline float log2_growth(float2 step_sizes, float log2_decay) {
  const auto contracts = [](float x) { return x >= 0 && x <= 2; };
  return __all_sync(gpu::kAllLanes, contracts(step_sizes.x) && contracts(step_sizes.y)) != 0 ? log2_decay : INFINITY;
}

/// Each fills the splits' `look_backs`. A vector gate's chunks must have been prepared.
void launch_scalar_look_back(const KeyInputs& in, const Splits& splits, const Ends& ends, const Call& call);
void launch_vector_look_back(const void* prepared_chunks, const Splits& splits, const Ends& ends, const Call& call);

}  // namespace verglas::hopper::delta_rule
