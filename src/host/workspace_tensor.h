#pragma once

#include "host/workspace_allocator.h"
#include "verglas/tensor.h"

namespace verglas {

/// A dense tensor in a kernel's workspace.
inline TensorView allocate_tensor(WorkspaceAllocator& workspace, DType dtype, const Dims& shape) {
  const TensorSpec spec = TensorSpec::contiguous(dtype, shape);
  return {workspace.allocate<std::byte>(spec.elements() * size_of(dtype)), spec};
}

}  // namespace verglas
