#include "verglas/ops/fused_matmul.h"

#include "ops/matmul/glu_of.h"
#include "ops/matmul/operands.h"
#include "verglas/ops/hadamard.h"
#include "verglas/ops/hadamard_backward.h"
#include "verglas/ops/matmul.h"
#include "verglas/ops/matmul_backward.h"

namespace verglas {
namespace {

using matmul::glu_of;

// The inputs of `GroupedMatmul` or its backward op, but for d_y.
template <class Gemm, class O, class Inputs>
auto gemm_inputs(const O& op, const Inputs& in) {
  typename Gemm::template Inputs<decltype(in.x)> gemm;
  const auto shared = [](auto& x) {
    return std::tie(x.x, x.w, x.offsets, x.x_scales, x.x_norm, x.w_scales, x.w_norm, x.w_pointers, x.w_scale_pointers,
                    x.alpha, x.row_scale, x.bias, x.bias_scale, x.w_zeros);
  };
  shared(gemm) = shared(in);
  if (!op.activation) gemm.prob = in.prob;
  return gemm;
}

// Refuses what belongs to a step that is left out.
template <class O>
void check_steps(const O& op, const Operand& signs) {
  const bool has_glu_options = op.glu_layout != GluLayout::halves || op.limit || op.offset || op.slope ||
                               op.lower_limit || op.cap || op.value_cap;
  require(op.activation || !has_glu_options, "an option of the activation is given, but activation is missing");
  if (!op.hadamard) require_absent(signs, "without hadamard");
}

// As `Op` checks it, so that an error says which step's `size` it means.
TensorSpec check_hadamard(int64_t size, const Operand& x, const Operand& signs) {
  return Op(Hadamard{size}).infer(std::array{x, signs, Operand{}})[0];
}

void check_compute_format(const FusedMatmul& op, const FusedMatmul::Inputs<Operand>& in) {
  require(op.x_format == Format::none && op.w_format == Format::none && !in.w_pointers,
          "compute_format is for float tensors, but x or w is block-scaled, or w is a list");
  Quantize{op.compute_format}.infer({in.x});
}

Value add_gemm(Graph& graph, const FusedMatmul& op, GroupedMatmul::Inputs<Value> in) {
  if (op.compute_format == Format::none) return graph.add(GroupedMatmul{op.x_format, op.w_format, op.out_dtype}, in);
  const DType dtype = op.out_dtype.value_or(graph.spec(in.x).dtype);
  // The offsets keep the rows past the last one out of the norm.
  const auto x = graph.add(Quantize{op.compute_format}, {.x = in.x, .offsets = in.offsets});
  const auto w = graph.add(Quantize{op.compute_format}, in.w);
  std::tie(in.x, in.x_scales, in.x_norm) = std::tie(x.data, x.scales, x.norm);
  std::tie(in.w, in.w_scales, in.w_norm) = std::tie(w.data, w.scales, w.norm);
  return graph.add(GroupedMatmul{op.compute_format, op.compute_format, dtype}, in);
}

// The activation gives d_prob, if there is one.
GroupedMatmulBackward gemm_backward(const FusedMatmulBackward& op) {
  return {.x_format = op.x_format,
          .w_format = op.w_format,
          .output_d_x = op.output_d_x,
          .output_d_w = op.output_d_w,
          .output_d_prob = op.output_d_prob && !op.activation,
          .output_d_alpha = op.output_d_alpha,
          .output_d_row_scale = op.output_d_row_scale,
          .output_d_bias = op.output_d_bias,
          .output_d_bias_scale = op.output_d_bias_scale,
          .dgrad_format = op.compute_format,
          .wgrad_format = op.compute_format};
}

bool needs_glu_alone(const FusedMatmulBackward& op) {
  return op.activation && op.output_d_prob && !op.output_d_x && !op.output_d_w && !op.output_d_alpha &&
         !op.output_d_row_scale && !op.output_d_bias && !op.output_d_bias_scale;
}

}  // namespace

FusedMatmul::Outputs<TensorSpec> FusedMatmul::infer(const Inputs<Operand>& in) const {
  check_steps(*this, in.signs);
  require(activation || !output_c, "output_c is true, but activation is missing");
  const TensorSpec c = GroupedMatmul{x_format, w_format, out_dtype}.infer(gemm_inputs<GroupedMatmul>(*this, in)).y;
  if (compute_format != Format::none) check_compute_format(*this, in);
  TensorSpec y = activation ? glu_of<Glu>(*this, *activation).infer({{c, "c"}, in.prob, in.offsets}).y : c;
  if (hadamard) y = check_hadamard(*hadamard, {y, "x"}, in.signs);

  const TensorSpec kept = output_c ? c : TensorSpec{};
  if (out_format == Format::none) {
    require_absent(in.norm, "without out_format");
    require(scale_layout == ScaleLayout::row_major, "scale_layout must not be given without out_format");
    return {.y = y, .c = kept};
  }
  const auto q = Quantize{out_format, scale_layout}.infer({{y, "x"}, in.norm});
  return {.c = kept, .data = q.data, .scales = q.scales, .found_norm = q.norm};
}

FusedMatmul::Outputs<Value> FusedMatmul::expand(Graph& graph, const Inputs<Value>& in) const {
  const Value c = add_gemm(graph, *this, gemm_inputs<GroupedMatmul>(*this, in));
  Value y = activation ? graph.add(glu_of<Glu>(*this, *activation), {c, in.prob, in.offsets}).y : c;
  if (hadamard) y = graph.add(Hadamard{*hadamard}, {y, in.signs});

  const Value kept = output_c ? c : Value{};
  if (out_format == Format::none) return {.y = y, .c = kept};
  const auto q = graph.add(Quantize{out_format, scale_layout}, {y, in.norm});
  return {.c = kept, .data = q.data, .scales = q.scales, .found_norm = q.norm};
}

FusedMatmulBackward::Outputs<TensorSpec> FusedMatmulBackward::infer(const Inputs<Operand>& in) const {
  check_steps(*this, in.signs);
  if (hadamard) check_hadamard(*hadamard, in.d_y, in.signs);
  require(!output_d_prob || in.prob, "output_d_prob is true, but prob is missing");
  auto operands = gemm_inputs<GroupedMatmulBackward>(*this, in);
  TensorSpec glu_d_prob;
  if (activation) {
    glu_d_prob = glu_of<GluBackward>(*this, *activation).infer({in.d_y, in.c, in.prob, in.offsets}).d_prob;
  } else {
    require_absent(in.c, "without an activation");
  }
  if (needs_glu_alone(*this)) return {.d_prob = glu_d_prob};
  // d_c is like c.
  operands.d_y = activation ? in.c : in.d_y;
  const auto [d_x, d_w, d_prob, d_alpha, d_row_scale, d_bias, d_bias_scale] = gemm_backward(*this).infer(operands);
  return {d_x, d_w, activation && output_d_prob ? glu_d_prob : d_prob, d_alpha, d_row_scale, d_bias, d_bias_scale};
}

FusedMatmulBackward::Outputs<Value> FusedMatmulBackward::expand(Graph& graph, const Inputs<Value>& in) const {
  auto operands = gemm_inputs<GroupedMatmulBackward>(*this, in);
  operands.d_y = hadamard ? graph.add(HadamardBackward{*hadamard}, {in.d_y, in.signs}).d_x : in.d_y;
  Value glu_d_prob;
  if (activation) {
    const auto glu = graph.add(glu_of<GluBackward>(*this, *activation), {operands.d_y, in.c, in.prob, in.offsets});
    operands.d_y = glu.d_c, glu_d_prob = glu.d_prob;
  }
  if (needs_glu_alone(*this)) return {.d_prob = glu_d_prob};
  const auto [d_x, d_w, d_prob, d_alpha, d_row_scale, d_bias, d_bias_scale] = graph.add(gemm_backward(*this), operands);
  return {d_x, d_w, activation && output_d_prob ? glu_d_prob : d_prob, d_alpha, d_row_scale, d_bias, d_bias_scale};
}

}  // namespace verglas
