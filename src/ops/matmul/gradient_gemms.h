// dgrad and wgrad, for the backward ops that expand into them.
#pragma once

#include "ops/matmul/operands.h"
#include "verglas/graph.h"
#include "verglas/ops/matmul.h"

namespace verglas::matmul {

/// Dense, or absent if it is not asked for.
TensorSpec if_asked(bool asked, DType dtype, const Dims& shape, const Operand& beside);

/// Whether `d_y`, the first operand of a dgrad, can be quantised to `format`.
void check_dgrad_format(Format format, const Operand& d_y);

/// A float tensor as it is, or a block-scaled one dequantised to `dtype`. Both GEMMs sum over an axis that the blocks
/// of the forward pass do not run along, so they start from these values.
Value values_of(Graph& graph, const Encoded<Value>& x, DType dtype);

/// Adds `in.x` times `in.w`, which is not transposed as it is in the forward pass. Both are float tensors.
Value add_dgrad(Graph& graph, GroupedMatmul::Inputs<Value> in, Format format, DType out_dtype);

/// Adds the wgrad of two float tensors.
Value add_wgrad(Graph& graph, const GroupedMatmulWgrad::Inputs<Value>& in, Format format, DType out_dtype);

/// A vector as a matrix of one column.
Value as_column(Graph& graph, Value x);

}  // namespace verglas::matmul
