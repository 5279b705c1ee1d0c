// Checks a run's memory against its plan.
#pragma once

#include "verglas/plan.h"

namespace verglas::detail {

/// The view bound to port number `port`. It is found at once when the bindings are in the ports' order.
const TensorView& bound_view(std::span<const Port> ports, std::span<const Binding> bindings, size_t port);

/// Throws unless each port has one binding that matches it, and nothing that is written overlaps anything else.
void check_bindings(const Plan& plan, std::span<const Binding> bindings, Workspace workspace);

}  // namespace verglas::detail
