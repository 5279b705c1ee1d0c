// Lets kernels that want contiguous, aligned rows serve activations and gradients of any layout, such as the gradient
// of a sum, whose strides are 0. Such an operand is first copied into the workspace, and `explain()` says so.
//
// Weights, states, scales and indices are never copied, and neither is an operand that a kernel writes.
#pragma once

#include "verglas/engine.h"

namespace verglas::gpu {

/// Makes each kernel copy the operands for whose layout it would refuse a problem, and the large ones that it would
/// read slowly. The kernels keep their names.
void use_dense_copies(std::span<Kernel> kernels);

/// For a plan whose workspace has no room for copies: each kernel of one op again, as `<name>_without_copies`. Such a
/// kernel takes only the problems for which the other makes a copy.
std::vector<Kernel> without_dense_copies(std::span<const Kernel> kernels);

}  // namespace verglas::gpu
