#pragma once

#include "engines/cuda/delta_rule/job.cuh"

namespace verglas::cuda_engine::delta_rule {

/// Runs the recurrence step by step in float32, reading and writing each state once. `warps` share a block.
void recur(const Call& call, const Job& job, const Ends& ends, int warps);

}  // namespace verglas::cuda_engine::delta_rule
