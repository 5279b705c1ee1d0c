// Routing and the sums that undo it. They are bound by memory or by latency, so both GPU engines use the same ones.
#pragma once

#include "verglas/engine.h"

namespace verglas::moe {

Kernel route_kernel();
Kernel combine_kernel();
Kernel route_backward_kernel();
Kernel scale_rows_kernel();
Kernel factors_backward_kernel();
Kernel normalize_prob_kernel();

}  // namespace verglas::moe
