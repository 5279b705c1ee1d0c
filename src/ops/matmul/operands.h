// The checks and shapes that the ops of this family share.
#pragma once

#include "ops/check.h"
#include "ops/matmul/formats.h"

namespace verglas::matmul {

/// The operands of a float or block-scaled tensor.
template <class T>
struct Encoded {
  Format format = Format::none;
  T data{}, scales{}, norm{}, zeros{};
};

/// Accepts absent offsets. Gives E, or 0 for those.
int64_t check_offsets(const Operand& offsets);

/// An optional float operand.
void check_factor(const Operand& factor, std::string_view axes, const Dims& shape);

void check_out_dtype(DType dtype);

/// An optional constant of a tensor that holds `experts` matrices.
void check_norm(const Operand& norm, Format format, int64_t experts);

/// The shape of the scales that `Quantize` gives to a tensor of `shape`. 128 rows share a scale if `tall`.
Dims scales_shape(const Dims& shape, Format format, ScaleLayout layout, Axis axis, bool tall);

/// Checks a float or block-scaled tensor of rank 2 or 3, and gives the shape of its values. It is expert weights if
/// `experts` is given.
Dims check_tensor(const Encoded<Operand>& x, Axis axis, std::optional<int64_t> experts = {});

}  // namespace verglas::matmul
