// Routing and the sums that undo it. They are bound by memory or by latency, so both GPU engines use the same ones.
#pragma once

#include "ops/matmul/matrix.h"
#include "verglas/engine.h"

namespace verglas::moe {

Kernel route_kernel();
Kernel combine_kernel();
Kernel route_backward_kernel();
Kernel scale_rows_kernel();
Kernel factors_backward_kernel();
Kernel normalize_prob_kernel();

/// The op `Combine`.
void launch_combine(const matmul::Matrix& x, const TensorView& rows, const TensorView& sums, const Call& call);

}  // namespace verglas::moe
