// The launches that both passes share: the records, if the feed loads them; the summaries and their fold, if sequences
// may be cut; and the sweeps proper.
#pragma once

#include "engines/hopper/delta_rule/setup.cuh"

namespace verglas::hopper::delta_rule {

/// `dtype` is that of q. `reverse` is null in the forward pass.
void run_sweeps(const Setup& setup, DType dtype, const KeyInputs& in, const SweepArguments& forward,
                const SweepArguments* reverse, const Call& call);

}  // namespace verglas::hopper::delta_rule
