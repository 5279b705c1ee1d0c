// Copies a tensor of any strides into a dense one.
#pragma once

#include "verglas/engine.h"

namespace verglas::gpu {

/// Launches the copy. Elements have 2 or 4 bytes. `target` has the source's shape, and is dense in some order of axes.
void strided_copy(const Call& call, const TensorView& source, const TensorView& target);

}  // namespace verglas::gpu
