#pragma once

#include "host/carver.h"
#include "verglas/tensor.h"

namespace verglas {

/// A dense tensor in a kernel's workspace.
inline TensorView carve_tensor(Carver& workspace, DType dtype, const Dims& shape) {
  const TensorSpec spec = TensorSpec::contiguous(dtype, shape);
  return {workspace.take<std::byte>(spec.elements() * size_of(dtype)), spec};
}

}  // namespace verglas
