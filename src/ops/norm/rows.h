// A tensor as the rows that a norm works on: every axis but the last, flattened.
#pragma once

#include "verglas/ops/rms_norm.h"

namespace verglas::rms {

inline int64_t row_count(const TensorSpec& x) { return x.shape[-1] == 0 ? 0 : x.elements() / x.shape[-1]; }

/// In elements.
inline int64_t row_offset(const TensorSpec& x, int64_t row) {
  int64_t offset = 0;
  for (int axis = x.rank() - 2; axis >= 0; --axis) {
    offset += row % x.shape[axis] * x.strides[axis];
    row /= x.shape[axis];
  }
  return offset;
}

}  // namespace verglas::rms
