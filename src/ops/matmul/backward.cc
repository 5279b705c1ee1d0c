#include "ops/matmul/gradient_gemms.h"
#include "ops/matmul/operands.h"
#include "verglas/ops/matmul_backward.h"
#include "verglas/ops/route.h"

namespace verglas {
namespace {

using namespace matmul;

// The gradients that take the dot product of dgrad with x.
template <class O>
bool needs_unscaled_dgrad(const O& op) {
  return op.output_d_prob || op.output_d_alpha || op.output_d_row_scale;
}

void require_if(bool asked, std::string_view option, const Operand& needed) {
  require(!asked || needed, option, " is true, but ", needed.name, " is missing");
}

template <class Outputs>
void require_an_output(const Outputs& out) {
  require(std::apply([](const auto&... x) { return (static_cast<bool>(x) || ...); }, out.fields()),
          "no gradient is asked for: every output_d_ option is false");
}

// Adds the ops of one `GroupedMatmulBackward`.
class Expansion {
 public:
  Expansion(Graph& graph, const GroupedMatmulBackward& op, const GroupedMatmulBackward::Inputs<Value>& in)
      : graph_(graph),
        op_(op),
        in_(in),
        dtype_(graph.spec(op.x_format == Format::none   ? in.x
                          : op.w_format == Format::none ? in.w
                                                        : in.d_y)
                   .dtype),
        d_y_(converted(in.d_y, dtype_)) {}

  GroupedMatmulBackward::Outputs<Value> add() && {
    const bool shares_dgrad = needs_unscaled_dgrad(op_);
    if (op_.output_d_x && !shares_dgrad) {
      out_.d_x = dgrad({.prob = in_.prob, .alpha = in_.alpha, .row_scale = in_.row_scale}, dtype_);
    }
    if (shares_dgrad || op_.output_d_bias || op_.output_d_bias_scale) add_factor_gradients();
    if (op_.output_d_w) add_weight_gradient();
    return out_;
  }

 private:
  Value converted(Value x, DType dtype) {
    return graph_.spec(x).dtype == dtype ? x : graph_.add(ScaleRows{dtype}, x).y;
  }

  Value x_values() {
    if (!x_values_) x_values_ = values_of(graph_, {op_.x_format, in_.x, in_.x_scales, in_.x_norm}, dtype_);
    return x_values_;
  }

  // A GEMM result that lacks some of its factors may be out of float16's range.
  DType with_full_range() const { return dtype_ == DType::float16 ? DType::float32 : dtype_; }

  // `operands` holds the factors that the GEMM applies.
  Value dgrad(GroupedMatmul::Inputs<Value> operands, DType out_dtype) {
    operands.x = d_y_;
    operands.w = values_of(graph_, {op_.w_format, in_.w, in_.w_scales, in_.w_norm, in_.w_zeros}, dtype_);
    operands.offsets = in_.offsets;
    operands.w_pointers = in_.w_pointers;
    return add_dgrad(graph_, operands, op_.dgrad_format, out_dtype);
  }

  void add_factor_gradients() {
    MatmulFactorsBackward::Inputs<Value> operands{
        .offsets = in_.offsets, .prob = in_.prob, .alpha = in_.alpha, .row_scale = in_.row_scale};
    if (needs_unscaled_dgrad(op_)) {
      operands.dgrad = dgrad({}, with_full_range());
      operands.x = x_values();
    }
    if (in_.bias && (op_.output_d_prob || op_.output_d_bias || op_.output_d_bias_scale)) {
      std::tie(operands.d_y, operands.bias, operands.bias_scale) = std::tie(d_y_, in_.bias, in_.bias_scale);
    }
    const MatmulFactorsBackward factors{op_.output_d_x && !out_.d_x, op_.output_d_prob, op_.output_d_alpha,
                                        op_.output_d_row_scale,      op_.output_d_bias, op_.output_d_bias_scale};
    const auto [d_x, d_prob, d_alpha, d_row_scale, d_bias, d_bias_scale] = graph_.add(factors, operands);
    out_ = {d_x ? d_x : out_.d_x, {}, d_prob, d_alpha, d_row_scale, d_bias, d_bias_scale};
  }

  // prob row_scale, or absent if both are.
  Value row_factor() {
    if (!in_.prob || !in_.row_scale) return in_.prob ? in_.prob : in_.row_scale;
    const Value column = graph_.add(ScaleRows{DType::float32}, {as_column(graph_, in_.prob), in_.row_scale});
    return graph_.view(column, {graph_.spec(column).shape[0]}, {1});
  }

  void add_weight_gradient() {
    const DType operand_dtype = in_.row_scale ? with_full_range() : dtype_;
    Value factor = row_factor(), alpha = in_.alpha;
    // prob d_y may be out of float16's range, though the gradient is not.
    if (factor && operand_dtype == DType::float16) {
      const auto normalized = graph_.add(NormalizeProb{}, {factor, in_.offsets, alpha});
      factor = normalized.by_row, alpha = normalized.by_expert;
    }
    const Value dy = factor ? graph_.add(ScaleRows{operand_dtype}, {d_y_, factor}).y : d_y_;
    const Value x = op_.wgrad_format == Format::none ? converted(x_values(), operand_dtype) : x_values();
    out_.d_w = add_wgrad(graph_, {.dy = dy, .x = x, .offsets = in_.offsets, .alpha = alpha}, op_.wgrad_format, dtype_);
  }

  Graph& graph_;
  const GroupedMatmulBackward& op_;
  const GroupedMatmulBackward::Inputs<Value>& in_;
  DType dtype_;
  Value d_y_, x_values_;
  GroupedMatmulBackward::Outputs<Value> out_;
};

}  // namespace

GroupedMatmulBackward::Outputs<TensorSpec> GroupedMatmulBackward::infer(const Inputs<Operand>& in) const {
  const GroupedMatmul::Inputs<Operand> forward{in.x,        in.w,         in.offsets,    in.x_scales,         in.x_norm,
                                               in.w_scales, in.w_norm,    in.w_pointers, in.w_scale_pointers, in.prob,
                                               in.alpha,    in.row_scale, in.bias,       in.bias_scale,       {},
                                               in.w_zeros};
  const TensorSpec y = GroupedMatmul{x_format, w_format}.infer(forward).y;
  require_shape(in.d_y, "[M,N]", y.shape);
  require_float(in.d_y);
  require_if(output_d_prob, "output_d_prob", in.prob);
  require_if(output_d_alpha, "output_d_alpha", in.alpha);
  require_if(output_d_row_scale, "output_d_row_scale", in.row_scale);
  require_if(output_d_bias, "output_d_bias", in.bias);
  require_if(output_d_bias_scale, "output_d_bias_scale", in.bias_scale);
  if (output_d_x || needs_unscaled_dgrad(*this)) {
    check_dgrad_format(dgrad_format, in.d_y);
    if (w_format != Format::none || dgrad_format != Format::none) {
      require_absent(in.w_pointers, "for a dgrad with a w_format or a dgrad_format; stack the experts");
    }
  }

  const DType dtype = x_format == Format::none || w_format == Format::none ? y.dtype : in.d_y.dtype;
  const int64_t depth = in.x.shape[1] << encoding_of(x_format).packing();
  const auto of = [](const Operand& x, bool asked) { return if_asked(asked, DType::float32, x.shape, x); };
  const Outputs<TensorSpec> out{.d_x = if_asked(output_d_x, dtype, {y.shape[0], depth}, in.x),
                                .d_w = if_asked(output_d_w, dtype, {in.offsets.shape[0], y.shape[1], depth}, in.x),
                                .d_prob = of(in.prob, output_d_prob),
                                .d_alpha = of(in.alpha, output_d_alpha),
                                .d_row_scale = of(in.row_scale, output_d_row_scale),
                                .d_bias = of(in.bias, output_d_bias),
                                .d_bias_scale = of(in.bias_scale, output_d_bias_scale)};
  require_an_output(out);
  return out;
}

GroupedMatmulBackward::Outputs<Value> GroupedMatmulBackward::expand(Graph& graph, const Inputs<Value>& in) const {
  return Expansion(graph, *this, in).add();
}

MatmulFactorsBackward::Outputs<TensorSpec> MatmulFactorsBackward::infer(const Inputs<Operand>& in) const {
  require_present(in.offsets);
  const int64_t experts = check_offsets(in.offsets);
  require(in.dgrad || in.d_y, "dgrad and d_y are both missing");
  require_axes(in.dgrad ? in.dgrad : in.d_y, in.dgrad ? "[M,K]" : "[M,N]");
  const int64_t rows = (in.dgrad ? in.dgrad : in.d_y).shape[0];
  if (in.dgrad) {
    require_shape(in.x, "[M,K]", in.dgrad.shape);
  } else {
    require_absent(in.x, "without dgrad");
  }
  if (in.d_y) {
    require_axes(in.d_y, "[M,N]");
    require_shape(in.d_y, "[M,N]", {rows, in.d_y.shape[1]});
    require_shape(in.bias, "[E,N]", {experts, in.d_y.shape[1]});
  } else {
    for (const Operand* x : {&in.bias, &in.bias_scale}) require_absent(*x, "without d_y");
  }
  for (const Operand* x : {&in.dgrad, &in.x, &in.d_y, &in.bias}) require_float(*x);
  for (const Operand* factor : {&in.prob, &in.row_scale, &in.bias_scale}) check_factor(*factor, "[M]", {rows});
  check_factor(in.alpha, "[E]", {experts});
  require_if(output_d_x, "output_d_x", in.dgrad);
  require_if(output_d_prob, "output_d_prob", in.dgrad);
  require_if(output_d_alpha, "output_d_alpha", in.dgrad);
  require_if(output_d_row_scale, "output_d_row_scale", in.dgrad);
  require_if(output_d_bias, "output_d_bias", in.bias);
  require_if(output_d_bias_scale, "output_d_bias_scale", in.bias);

  const auto floats = [&](bool asked, const Dims& shape) { return if_asked(asked, DType::float32, shape, in.offsets); };
  const Outputs<TensorSpec> out{.d_x = output_d_x ? dense_like(in.x) : TensorSpec{},
                                .d_prob = floats(output_d_prob, {rows}),
                                .d_alpha = floats(output_d_alpha, {experts}),
                                .d_row_scale = floats(output_d_row_scale, {rows}),
                                .d_bias = floats(output_d_bias, in.bias.shape),
                                .d_bias_scale = floats(output_d_bias_scale, {rows})};
  require_an_output(out);
  return out;
}

void MatmulFactorsBackward::check_indices(const Inputs<TensorView>& in, const HostReader& read) const {
  require_offsets("offsets", in.offsets, (in.dgrad ? in.dgrad : in.d_y).shape[0], read);
}

NormalizeProb::Outputs<TensorSpec> NormalizeProb::infer(const Inputs<Operand>& in) const {
  require_axes(in.prob, "[M]");
  require_float(in.prob);
  require_present(in.offsets);
  const int64_t experts = check_offsets(in.offsets);
  check_factor(in.alpha, "[E]", {experts});
  return {.by_row = TensorSpec::contiguous(DType::float32, in.prob.shape, in.prob.device),
          .by_expert = TensorSpec::contiguous(DType::float32, {experts}, in.prob.device)};
}

void NormalizeProb::check_indices(const Inputs<TensorView>& in, const HostReader& read) const {
  require_offsets("offsets", in.offsets, in.prob.shape[0], read);
}

}  // namespace verglas
