#include "verglas/ops/moe.h"

#include "ops/matmul/glu_of.h"
#include "ops/matmul/gradient_gemms.h"
#include "ops/matmul/operands.h"
#include "ops/moe/choices.h"
#include "verglas/ops/route.h"

namespace verglas {
namespace {

using matmul::add_dgrad, matmul::add_wgrad, matmul::Encoded, matmul::glu_of, matmul::if_asked, matmul::values_of;

// Gives M.
int64_t check_tokens(const Operand& x, const Operand& indices, const Operand& weights = {}) {
  require_axes(x, "[T,H]");
  require_float(x);
  const int64_t rows = moe::check_choices(indices, weights);
  require(indices.shape[0] == x.shape[0], indices.name, " has ", indices.shape[0], " tokens, but ", x.name, " has ",
          x.shape[0]);
  return rows;
}

// Gives the shape of the values. Their axis number `hidden` is H.
Dims check_weights(const Encoded<Operand>& w, std::string_view axes, int hidden, const Operand& x) {
  require_axes(w.data, axes);
  const int64_t experts = w.data.shape[0];
  require_range("the number of experts", experts, 1, kMaxExperts);
  const Dims shape = matmul::check_tensor(w, Axis::features, experts);
  if (w.format == Format::none) require_same_dtype(w.data, x);
  require(shape[hidden] == x.shape[1], w.data.name, " has shape ", shape, ", but it must be ", axes, " with ", x.name,
          "'s H = ", x.shape[1]);
  return shape;
}

int64_t columns_of_c(Activation activation, int64_t intermediate) {
  return activation == Activation::srelu ? intermediate : 2 * intermediate;
}

template <class O, class Inputs>
auto gate_up_of(const O& op, const Inputs& in) {
  return Encoded<decltype(in.gate_up)>{op.gate_up_format, in.gate_up, in.gate_up_scales, in.gate_up_norm,
                                       in.gate_up_zeros};
}

template <class O, class Inputs>
auto down_of(const O& op, const Inputs& in) {
  return Encoded<decltype(in.down)>{op.down_format, in.down, in.down_scales, in.down_norm, in.down_zeros};
}

Encoded<Value> quantized(Graph& graph, Value x, Format format) {
  const auto q = graph.add(Quantize{.format = format}, x);
  return {format, q.data, q.scales, q.norm};
}

// Whether stored weights have the blocks of DeepSeek-V3's recipe, which quantises the activations too.
bool takes_fp8_activations(const Graph& graph, const Encoded<Value>& w) {
  if (w.format != Format::fp8_block) return false;
  const Dims shape = graph.spec(w.data).shape, scales = graph.spec(w.scales).shape;
  const auto has_blocks = [&](bool tall) {
    return scales == matmul::scales_shape(shape, w.format, ScaleLayout::row_major, Axis::features, tall);
  };
  return scales.size() > shape.size() || has_blocks(true) || has_blocks(false);
}

// The op multiplies x by w'. x is quantised before w, so that the kernel that computes x can do it.
Value multiply(Graph& graph, GroupedMatmul::Inputs<Value> in, Encoded<Value> w, Format compute_format) {
  const DType dtype = graph.spec(in.x).dtype;
  const Format format = takes_fp8_activations(graph, w) ? w.format : compute_format;
  const Encoded<Value> x = format == Format::none ? Encoded<Value>{format, in.x} : quantized(graph, in.x, format);
  if (compute_format != Format::none) w = quantized(graph, w.data, compute_format);
  std::tie(in.x, in.x_scales, in.x_norm) = std::tie(x.data, x.scales, x.norm);
  std::tie(in.w, in.w_scales, in.w_norm, in.w_zeros) = std::tie(w.data, w.scales, w.norm, w.zeros);
  return graph.add(GroupedMatmul{x.format, w.format, dtype}, in);
}

Results<Route> route(Graph& graph, Value expert_weights, const Route::Inputs<Value>& choices) {
  return graph.add(Route{graph.spec(expert_weights).shape[0]}, choices);
}

}  // namespace

Moe::Outputs<TensorSpec> Moe::infer(const Inputs<Operand>& in) const {
  const int64_t rows = check_tokens(in.x, in.topk_indices, in.topk_weights);
  require_present(in.topk_weights);
  const Dims up = check_weights(gate_up_of(*this, in), "[E,2I,H]", 2, in.x);
  const Dims down = check_weights(down_of(*this, in), "[E,H,I]", 1, in.x);
  require(down[0] == up[0], "down has ", down[0], " experts, but gate_up has ", up[0]);
  require(up[1] == columns_of_c(activation, down[2]), "gate_up has ", up[1],
          " rows for each expert, but down's I = ", down[2], " and this activation need ",
          columns_of_c(activation, down[2]));
  require(compute_format == Format::none || (gate_up_format == Format::none && down_format == Format::none),
          "compute_format is for float weights, but gate_up or down is block-scaled");
  require(in.gate_up_norm.rank() != 2 || in.gate_up_norm.elements() == 1 || glu_layout == GluLayout::halves,
          "gate_up_norm is [E,2], one for the gates and one for the values, so glu_layout must be halves");
  matmul::check_factor(in.gate_up_bias, "[E,2I]", {up[0], up[1]});
  matmul::check_factor(in.down_bias, "[E,H]", {down[0], down[1]});
  return {.y = dense_like(in.x), .c = if_asked(output_c, in.x.dtype, {rows, up[1]}, in.x)};
}

// prob is applied before the second GEMM, so that backward needs none of that GEMM's results.
Moe::Outputs<Value> Moe::expand(Graph& graph, const Inputs<Value>& in) const {
  const auto [offsets, tokens, rows, prob] = route(graph, in.down, {in.topk_indices, in.topk_weights});
  const Value c = multiply(graph, {.x = in.x, .offsets = offsets, .bias = in.gate_up_bias, .x_rows = tokens},
                           gate_up_of(*this, in), compute_format);
  const Value h = graph.add(glu_of<Glu>(*this, activation), {c, prob, offsets});
  const Value by_row =
      multiply(graph, {.x = h, .offsets = offsets, .bias = in.down_bias, .bias_scale = in.down_bias ? prob : Value{}},
               down_of(*this, in), compute_format);
  return {.y = graph.add(Combine{}, {by_row, rows}), .c = output_c ? c : Value{}};
}

MoeDownBackward::Outputs<TensorSpec> MoeDownBackward::infer(const Inputs<Operand>& in) const {
  const int64_t rows = check_tokens(in.d_y, in.topk_indices, in.topk_weights);
  require_present(in.topk_weights);
  const Dims down = check_weights(down_of(*this, in), "[E,H,I]", 1, in.d_y);
  require_shape(in.c, "[T k,2I]", {rows, columns_of_c(activation, down[2])});
  require_same_dtype(in.c, in.d_y);
  matmul::check_dgrad_format(dgrad_format, in.d_y);
  matmul::check_factor(in.down_bias, "[E,H]", {down[0], down[1]});
  return {.d_c = dense_like(in.c),
          .d_topk_weights = TensorSpec::contiguous(DType::float32, in.topk_weights.shape, in.d_y.device),
          .d_down = if_asked(output_d_down, in.d_y.dtype, down, in.d_y),
          .d_gate_up_bias = if_asked(output_d_gate_up_bias, DType::float32, {down[0], in.c.shape[1]}, in.d_y),
          .d_down_bias = if_asked(static_cast<bool>(in.down_bias), DType::float32, in.down_bias.shape, in.d_y)};
}

MoeDownBackward::Outputs<Value> MoeDownBackward::expand(Graph& graph, const Inputs<Value>& in) const {
  const auto [offsets, tokens, rows, prob] = route(graph, in.down, {in.topk_indices, in.topk_weights});
  const DType dtype = graph.spec(in.d_y).dtype;
  const Value w = values_of(graph, down_of(*this, in), dtype);
  const Value dh = add_dgrad(graph, {.x = in.d_y, .w = w, .offsets = offsets, .x_rows = tokens}, dgrad_format, dtype);
  auto derivative = glu_of<GluBackward>(*this, activation);
  derivative.output_d_bias = output_d_gate_up_bias;
  derivative.output_y = output_d_down;
  const auto [d_c, d_prob, d_gate_up_bias, h] = graph.add(derivative, {dh, in.c, prob, offsets});

  RouteBackward::Inputs<Value> routing{d_prob, rows};
  if (in.down_bias) routing = {d_prob, rows, in.down_bias, in.d_y, in.topk_indices, offsets, tokens, prob};
  const auto [d_topk_weights, d_down_bias] = graph.add(RouteBackward{}, routing);
  Value d_down;
  if (h) d_down = add_wgrad(graph, {.dy = in.d_y, .x = h, .offsets = offsets, .dy_rows = tokens}, wgrad_format, dtype);
  return {d_c, d_topk_weights, d_down, d_gate_up_bias, d_down_bias};
}

MoeUpBackward::Outputs<TensorSpec> MoeUpBackward::infer(const Inputs<Operand>& in) const {
  const int64_t rows = check_tokens(in.x, in.topk_indices);
  const Dims up = check_weights(gate_up_of(*this, in), "[E,2I,H]", 2, in.x);
  require_shape(in.d_c, "[T k,2I]", {rows, up[1]});
  require_same_dtype(in.d_c, in.x);
  require(output_d_x || output_d_gate_up, "output_d_x and output_d_gate_up are both false");
  if (output_d_x) matmul::check_dgrad_format(dgrad_format, in.d_c);
  return {.d_x = if_asked(output_d_x, in.x.dtype, in.x.shape, in.x),
          .d_gate_up = if_asked(output_d_gate_up, in.x.dtype, up, in.x)};
}

MoeUpBackward::Outputs<Value> MoeUpBackward::expand(Graph& graph, const Inputs<Value>& in) const {
  const auto [offsets, tokens, rows, prob] = route(graph, in.gate_up, {in.topk_indices});
  const DType dtype = graph.spec(in.x).dtype;
  Outputs<Value> out;
  if (output_d_x) {
    const Value w = values_of(graph, gate_up_of(*this, in), dtype);
    out.d_x = graph.add(Combine{}, {add_dgrad(graph, {in.d_c, w, offsets}, dgrad_format, dtype), rows});
  }
  if (output_d_gate_up) {
    out.d_gate_up =
        add_wgrad(graph, {.dy = in.d_c, .x = in.x, .offsets = offsets, .x_rows = tokens}, wgrad_format, dtype);
  }
  return out;
}

}  // namespace verglas
