#pragma once

#include "engines/cuda/delta_rule/params.cuh"

namespace verglas::cuda_engine::delta_rule {

/// Why the call is one for the chunked kernels, if it is.
std::optional<Refusal> refuse_unless_decode(const DeltaRule& op, const DeltaRule::Inputs<Operand>& in);

/// The recurrence step by step in float32, for any decode call.
Decision configure_recurrent(const Problem& problem);

}  // namespace verglas::cuda_engine::delta_rule
