#pragma once

#include "verglas/tensor.h"

namespace verglas::gpu {

/// Whether each row along x's last axis is contiguous, and starts where a load of `width` elements is aligned.
inline bool has_aligned_rows(const TensorSpec& x, int width) {
  for (int axis = 0; axis < x.rank() - 1; ++axis) {
    if (x.shape[axis] > 1 && x.strides[axis] % width != 0) return false;
  }
  return x.strides[-1] == 1 && x.alignment >= width * size_of(x.dtype);
}

}  // namespace verglas::gpu
