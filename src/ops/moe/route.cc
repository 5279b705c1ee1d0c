#include "verglas/ops/route.h"

#include "ops/matmul/operands.h"
#include "ops/moe/choices.h"
#include "verglas/ops/matmul.h"

namespace verglas {

int64_t moe::check_choices(const Operand& indices, const Operand& weights) {
  require_axes(indices, "[T,k]");
  require_index(indices);
  require(indices.elements() <= INT32_MAX, "the size of ", indices.name, " is ", indices.elements(),
          ", but it must be from 0 to ", INT32_MAX);
  matmul::check_factor(weights, "[T,k]", indices.shape);
  return indices.elements();
}

Route::Outputs<TensorSpec> Route::infer(const Inputs<Operand>& in) const {
  require_range("the number of experts", experts, 1, kMaxExperts);
  const int64_t rows = moe::check_choices(in.topk_indices, in.topk_weights);
  const Device device = in.topk_indices.device;
  return {.offsets = TensorSpec::contiguous(DType::int32, {experts}, device),
          .tokens = TensorSpec::contiguous(DType::int32, {rows}, device),
          .rows = TensorSpec::contiguous(DType::int32, in.topk_indices.shape, device),
          .prob = in.topk_weights ? TensorSpec::contiguous(DType::float32, {rows}, device) : TensorSpec{}};
}

Combine::Outputs<TensorSpec> Combine::infer(const Inputs<Operand>& in) const {
  require_axes(in.x, "[M,H]");
  require_float(in.x);
  require_range("the number of x's rows", in.x.shape[0], 0, INT32_MAX);
  moe::check_choices(in.rows);
  return {.y = TensorSpec::contiguous(in.x.dtype, {in.rows.shape[0], in.x.shape[1]}, in.x.device)};
}

RouteBackward::Outputs<TensorSpec> RouteBackward::infer(const Inputs<Operand>& in) const {
  const int64_t rows = moe::check_choices(in.rows);
  require_shape(in.d_prob, "[M]", {rows});
  require_float(in.d_prob);
  Outputs<TensorSpec> out{.d_topk_weights = TensorSpec::contiguous(DType::float32, in.rows.shape, in.rows.device)};
  if (!in.bias) {
    for (const Operand* x : {&in.d_y, &in.topk_indices, &in.offsets, &in.tokens, &in.prob}) {
      require_absent(*x, "without a bias");
    }
    return out;
  }
  require_axes(in.bias, "[E,H]");
  require_shape(in.d_y, "[T,H]", {in.rows.shape[0], in.bias.shape[1]});
  require_shape(in.topk_indices, "[T,k]", in.rows.shape);
  require_shape(in.offsets, "[E]", {in.bias.shape[0]});
  require_shape(in.tokens, "[M]", {rows});
  require_shape(in.prob, "[M]", {rows});
  matmul::check_offsets(in.offsets);
  for (const Operand* x : {&in.bias, &in.d_y, &in.prob}) require_float(*x);
  for (const Operand* x : {&in.topk_indices, &in.tokens}) require_index(*x);
  out.d_bias = TensorSpec::contiguous(DType::float32, in.bias.shape, in.bias.device);
  return out;
}

void RouteBackward::check_indices(const Inputs<TensorView>& in, const HostReader& read) const {
  require_offsets("offsets", in.offsets, in.d_prob.shape[0], read);
}

ScaleRows::Outputs<TensorSpec> ScaleRows::infer(const Inputs<Operand>& in) const {
  require_axes(in.x, "[M,N]");
  require_float(in.x);
  const int64_t rows = in.x.shape[0];
  const DType dtype = out_dtype.value_or(in.x.dtype);
  matmul::check_out_dtype(dtype);
  require(in.scale || in.other || out_dtype, "scale and other are both missing, and there is no out_dtype");
  matmul::check_factor(in.scale, "[M]", {rows});
  if (in.other_rows) {
    require_shape(in.other_rows, "[M]", {rows});
    require_index(in.other_rows);
    require_axes(in.other, "[R,N]");
    require_range("the number of other's rows", in.other.shape[0], 0, INT32_MAX);
    matmul::check_factor(in.other, "[R,N]", {in.other.shape[0], in.x.shape[1]});
  } else {
    matmul::check_factor(in.other, "[M,N]", in.x.shape);
  }
  return {.y = in.scale || !in.other ? TensorSpec::contiguous(dtype, in.x.shape, in.x.device) : TensorSpec{},
          .dots = in.other ? TensorSpec::contiguous(DType::float32, {rows}, in.x.device) : TensorSpec{}};
}

}  // namespace verglas
