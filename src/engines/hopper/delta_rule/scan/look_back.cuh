// Finds how far back the summary scan of each split must start.
//
// The state that enters a run of chunks leaves it multiplied by their transitions. Where the bounds on those multiply
// to 2^-32, what is left is 256 times smaller than the rounding of that state in float32. The summary scan then starts
// there from zero. A head whose gates never get there takes the whole split, with its exact transition.
//
// For a vector gate the decay of the slowest channel is only an estimate: updates can move a state into a channel that
// has already had its decay, and out of one that has yet to have it. So there the summary scan also finds the run's
// transition M, a check reads it, and a second summary scan takes the whole of each split that fails.
#pragma once

#include "engines/hopper/delta_rule/inputs.cuh"
#include "engines/hopper/delta_rule/scan/merge.cuh"

namespace verglas::hopper::delta_rule {

/// Each fills the splits' `look_backs`. A vector gate's chunks must have been prepared.
void launch_scalar_look_back(const KeyInputs& in, const Splits& splits, const Ends& ends, const Call& call);
void launch_vector_look_back(const void* prepared_chunks, const Splits& splits, const Ends& ends, const Call& call);
void launch_look_back_check(const Splits& splits, int keys, const Call& call);

}  // namespace verglas::hopper::delta_rule
