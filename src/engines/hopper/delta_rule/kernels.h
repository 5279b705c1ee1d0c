#pragma once

#include "verglas/engine.h"

namespace verglas::hopper::delta_rule {

Decision configure_forward(const Problem& problem);
Decision configure_backward(const Problem& problem);
Decision configure_summary(const Problem& problem);
Decision configure_summary_backward(const Problem& problem);

}  // namespace verglas::hopper::delta_rule
