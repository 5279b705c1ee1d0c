// A tensor as the rows that a norm works on: every axis but the last, flattened.
#pragma once

#include "verglas/ops/rms_norm.h"

namespace verglas::rms {

/// Makes each group of channels a row of its own, in a norm's inputs or outputs. The weight and its gradient keep their
/// shape, so row r has their columns from (r mod groups) times its width.
template <class O, class Tensors>
Tensors in_groups(const O& op, Tensors tensors) {
  const auto divide = [&](TensorSpec& x) {
    if (!x || !op.group_size || x.shape[-1] <= *op.group_size) return;
    const int64_t stride = x.strides[-1];
    x.shape[-1] /= *op.group_size, x.strides[-1] *= *op.group_size;
    x.shape.push_back(*op.group_size), x.strides.push_back(stride);
  };
  const Tensors given = tensors;
  std::apply([&](auto&... x) { (divide(x), ...); }, tensors.fields());
  if constexpr (requires { tensors.weight; }) tensors.weight = given.weight;
  if constexpr (requires { tensors.d_weight; }) tensors.d_weight = given.d_weight;
  return tensors;
}

/// How many rows share out the weight, for inputs that are `in_groups`.
template <class Inputs>
int64_t weight_groups(const Inputs& in) {
  return in.weight && in.x.shape[-1] > 0 ? in.weight.shape[0] / in.x.shape[-1] : 1;
}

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
