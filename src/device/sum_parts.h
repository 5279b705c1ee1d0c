// Adds up partial sums in a fixed order, so that gradients of weights need no atomics.
#pragma once

#include <array>

#include "verglas/engine.h"

namespace verglas::gpu {

/// `parts` is a dense [count, columns] array, and this launches the sum of its rows. The results, each of one or two
/// axes or absent, take consecutive columns, with their first axis running fastest.
void sum_parts(const Call& call, const float* parts, int64_t count, int64_t columns,
               const std::array<TensorView, 3>& results);

}  // namespace verglas::gpu
