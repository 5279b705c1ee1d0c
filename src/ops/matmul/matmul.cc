#include "verglas/ops/matmul.h"

#include "ops/index_rules.h"
#include "ops/matmul/operands.h"

namespace verglas {
namespace {

using namespace matmul;

DType result_dtype(std::optional<DType> asked, const Operand& a, Format a_format, const Operand& b, Format b_format) {
  if (a_format == Format::none && b_format == Format::none) require_same_dtype(b, a);
  const DType dtype = asked.value_or(a_format == Format::none   ? a.dtype
                                     : b_format == Format::none ? b.dtype
                                                                : DType::bfloat16);
  check_out_dtype(dtype);
  return dtype;
}

// The shape that `x`, whose values have `shape`, has in the GEMM.
Dims gathered(Dims shape, const Operand& x, const Operand& rows) {
  if (!rows) return shape;
  require_axes(rows, "[M]");
  require_index(rows);
  require(shape[0] <= INT32_MAX, "with ", rows.name, ", the number of ", x.name, "'s rows is ", shape[0],
          ", but it must be from 0 to ", INT32_MAX);
  shape[0] = rows.shape[0];
  return shape;
}

// What the grouped and the dense op have in common. `experts` is absent for the dense one.
template <class O>
TensorSpec check_gemm(const O& op, const typename O::template Inputs<Operand>& in, std::optional<int64_t> experts,
                      const Operand& x_rows = {}) {
  require_axes(in.x, "[M,K]");
  const Dims x = gathered(check_tensor({op.x_format, in.x, in.x_scales, in.x_norm}, Axis::features), in.x, x_rows);
  const Dims w = check_tensor({op.w_format, in.w, in.w_scales, in.w_norm, in.w_zeros}, Axis::features, experts);
  require(w[-1] == x[1], "w has K = ", w[-1], ", but x has K = ", x[1]);
  for (const Operand* factor : {&in.prob, &in.row_scale, &in.bias_scale}) check_factor(*factor, "[M]", {x[0]});
  check_factor(in.alpha, "[E]", {experts.value_or(1)});
  check_factor(in.bias, experts ? "[E,N]" : "[N]", experts ? Dims{*experts, w[-2]} : Dims{w[-2]});
  if (!in.bias) require_absent(in.bias_scale, "without a bias");
  const DType dtype = result_dtype(op.out_dtype, in.x, op.x_format, in.w, op.w_format);
  return TensorSpec::contiguous(dtype, {x[0], w[-2]}, in.x.device);
}

void check_pointers(const Operand& pointers, int64_t experts) {
  require_shape(pointers, "[E]", {experts});
  require_dtype(pointers, {DType::int64});
  require(pointers.is_contiguous(), pointers.name, " has stride ", pointers.strides[0], ", but it must be contiguous");
}

}  // namespace

GroupedMatmul::Outputs<TensorSpec> GroupedMatmul::infer(const Inputs<Operand>& in) const {
  require_present(in.offsets);
  const int64_t experts = check_offsets(in.offsets);
  if (in.w_pointers) {
    require_axes(in.w, "[N,K]");
    check_pointers(in.w_pointers, experts);
  } else {
    require_axes(in.w, "[E,N,K]");
    require(in.w.shape[0] == experts, "w has ", in.w.shape[0], " experts, but offsets has ", experts);
  }
  if (in.w_pointers && w_format != Format::none) {
    check_pointers(in.w_scale_pointers, experts);
  } else {
    require_absent(in.w_scale_pointers, "without w_pointers and a format");
  }
  return {.y = check_gemm(*this, in, experts, in.x_rows)};
}

void GroupedMatmul::check_indices(const Inputs<TensorView>& in, const HostReader& read) const {
  require_offsets("offsets", in.offsets, (in.x_rows ? in.x_rows : in.x).shape[0], read);
  rules::require_addresses("w_pointers", in.w_pointers, in.w, read);
  rules::require_addresses("w_scale_pointers", in.w_scale_pointers, in.w_scales, read);
}

Matmul::Outputs<TensorSpec> Matmul::infer(const Inputs<Operand>& in) const {
  require_axes(in.w, "[N,K]");
  return {.y = check_gemm(*this, in, std::nullopt)};
}

GroupedMatmulWgrad::Outputs<TensorSpec> GroupedMatmulWgrad::infer(const Inputs<Operand>& in) const {
  require_axes(in.dy, "[M,N]");
  require_axes(in.x, "[M,K]");
  if (dy_format != Format::none) require_absent(in.dy_rows, "with a dy_format");
  if (x_format != Format::none || in.dy_rows) require_absent(in.x_rows, "with an x_format or with dy_rows");
  const Dims dy = gathered(check_tensor({dy_format, in.dy, in.dy_scales, in.dy_norm}, Axis::tokens), in.dy, in.dy_rows);
  const Dims x = gathered(check_tensor({x_format, in.x, in.x_scales, in.x_norm}, Axis::tokens), in.x, in.x_rows);
  require(x[0] == dy[0], "x has ", x[0], " rows, but dy has ", dy[0]);
  const Dims shape = in.offsets ? Dims{check_offsets(in.offsets), dy[1], x[1]} : Dims{dy[1], x[1]};
  check_factor(in.alpha, "[E]", {in.offsets ? shape[0] : 1});
  const DType dtype = result_dtype(out_dtype, in.dy, dy_format, in.x, x_format);
  if (!in.accumulator) return {.dw = TensorSpec::contiguous(dtype, shape, in.x.device)};

  require_shape(in.accumulator, in.offsets ? "[E,N,K]" : "[N,K]", shape);
  require_dtype(in.accumulator, {DType::float32});
  require<InvalidDType>(!out_dtype || dtype == DType::float32, "out_dtype is ", dtype,
                        ", but an accumulator is float32");
  return {};
}

void GroupedMatmulWgrad::check_indices(const Inputs<TensorView>& in, const HostReader& read) const {
  require_offsets("offsets", in.offsets, (in.x_rows ? in.x_rows : in.x).shape[0] << encoding_of(x_format).packing(),
                  read);
}

}  // namespace verglas
