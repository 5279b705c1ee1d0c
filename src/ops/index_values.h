// An index operand as plain data, which the host and GPU kernels both read.
#pragma once

#include "verglas/tensor.h"

namespace verglas {

/// An int32 or int64 operand of one or two axes. One that is absent has no rows.
struct IndexValues {
  const void* data = nullptr;
  int64_t rows = 0, columns = 1;
  int64_t strides[2] = {};
  bool is_int64 = false;
  std::string_view name{};

  IndexValues() = default;
  IndexValues(std::string_view operand, const TensorView& view)
      : data(view.data), is_int64(view.dtype == DType::int64), name(operand) {
    if (view) rows = view.shape[0], strides[0] = view.strides[0];
    if (view.rank() == 2) columns = view.shape[1], strides[1] = view.strides[1];
  }

  constexpr int64_t at(int64_t row, int64_t column = 0) const {
    const int64_t offset = row * strides[0] + column * strides[1];
    return is_int64 ? static_cast<const int64_t*>(data)[offset] : static_cast<const int32_t*>(data)[offset];
  }
};

}  // namespace verglas
