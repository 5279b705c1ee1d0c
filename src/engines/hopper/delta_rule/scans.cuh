// The launches that the forward and the backward pass share: the prepare kernel, if the producer loads its chunks; the
// summary scans and their merge, if sequences may be split; and the scans themselves.
#pragma once

#include "engines/hopper/delta_rule/setup.cuh"

namespace verglas::hopper::delta_rule {

/// `dtype` is that of q. `reverse` is null in the forward pass.
void run_scans(const Setup& setup, DType dtype, const KeyInputs& in, const ScanArguments& forward,
               const ScanArguments* reverse, const Call& call);

}  // namespace verglas::hopper::delta_rule
