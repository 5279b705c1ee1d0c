#include "verglas/ops/delta_layer.h"

#include <utility>

#include "ops/check.h"
#include "ops/views.h"
#include "verglas/ops/causal_conv1d.h"
#include "verglas/ops/matmul.h"

namespace verglas {
namespace {

// The rows of a gate in `in_proj`, which `projection` takes to `channels` if it is given.
int64_t rows_of_gate(const Operand& projection, int64_t channels) {
  if (!projection) return channels;
  require_axes(projection, "[channels,R]");
  require_shape(projection, "[channels,R]", {channels, projection.shape[1]});
  return projection.shape[1];
}

// What the layer's own shapes must be. The ops that it expands into check the rest.
template <class Inputs>
DeltaLayer::Outputs<TensorSpec> check_layer(const DeltaLayer& op, const Inputs& in) {
  require(op.variant == DeltaVariant::gated_delta_net || op.variant == DeltaVariant::kimi_delta_attention,
          "variant must be gated_delta_net or kimi_delta_attention");
  require_axes(in.x, "[T,D]");
  require_axes(in.conv_weight, "[C,W]");
  require_axes(in.A_log, "[HV]");
  require_axes(in.norm_weight, "[V]");
  const int64_t tokens = in.x.shape[0], hidden = in.x.shape[1], heads = in.A_log.shape[0],
                size = in.norm_weight.shape[0];
  require_range("the number of value heads", heads, 1, INT32_MAX);
  require_range("k_heads", op.k_heads, 1, heads);
  require_range("key_size", op.key_size, 1, DeltaRule::kMaxHeadSize);
  require_range("the size of a value head", size, 1, DeltaRule::kMaxValueSize);
  const int64_t values = heads * size, channels = 2 * op.k_heads * op.key_size + values;
  const int64_t gates = op.variant == DeltaVariant::gated_delta_net ? heads : heads * op.key_size;
  const int64_t rows = rows_of_gate(in.z_proj, values) + channels + heads + rows_of_gate(in.g_proj, gates);
  require_shape(in.in_proj, "[z + q + k + v + beta + g,D]", {rows, hidden});
  require_shape(in.conv_weight, "[C,W]", {channels, in.conv_weight.shape[1]});
  require_shape(in.dt_bias, "[G]", {gates});
  require_shape(in.out_proj, "[D,HV V]", {hidden, values});
  for (const Operand* weight : {&in.in_proj, &in.out_proj, &in.z_proj, &in.g_proj}) require_same_dtype(*weight, in.x);
  if (in.cu_seqlens) require_axes(in.cu_seqlens, "[N+1]");

  const int64_t sequences = in.cu_seqlens ? std::max<int64_t>(in.cu_seqlens.shape[0] - 1, 0) : 1;
  const auto dense = [&](const Dims& shape, DType dtype) { return TensorSpec::contiguous(dtype, shape, in.x.device); };
  const DType dtype = in.x.dtype;
  return {.y = dense_like(in.x),
          .final_conv_state =
              dense({sequences, channels, in.conv_weight.shape[1]}, in.conv_state ? in.conv_state.dtype : dtype),
          .final_state =
              dense({sequences, heads, op.key_size, size}, in.initial_state ? in.initial_state.dtype : DType::float32),
          .projection = dense({tokens, rows}, dtype),
          .convolved = dense({1, tokens, channels}, dtype),
          .o = dense({1, tokens, heads, size}, dtype)};
}

// Hands out the channels of a [T,*] or [1,T,*] tensor from the first to the last.
class Channels {
 public:
  Channels(Graph& graph, Value whole) : graph_(graph), whole_(whole), spec_(graph.spec(whole)) {}

  /// [T,count].
  Value rows(int64_t count) { return take({spec_.shape[-2], count}, {spec_.strides[-2], step()}, count); }
  /// [1,T,count].
  Value flat(int64_t count) {
    return take({1, spec_.shape[-2], count}, {batch_stride(), spec_.strides[-2], step()}, count);
  }
  /// [1,T,count,size].
  Value heads(int64_t count, int64_t size) {
    return take({1, spec_.shape[-2], count, size}, {batch_stride(), spec_.strides[-2], size * step(), step()},
                count * size);
  }

 private:
  int64_t step() const { return spec_.strides[-1]; }
  int64_t batch_stride() const { return spec_.shape[-2] * spec_.strides[-2]; }
  Value take(const Dims& shape, const Dims& strides, int64_t count) {
    return graph_.view(whole_, shape, strides, std::exchange(next_, next_ + count) * step());
  }

  Graph& graph_;
  Value whole_;
  TensorSpec spec_;
  int64_t next_ = 0;
};

// A dense [1,T,...] result as [T,channels].
Value as_rows(Graph& graph, Value x) {
  const TensorSpec spec = graph.spec(x);
  const int64_t channels = spec.rank() == 3 ? spec.shape[2] : spec.shape[2] * spec.shape[3];
  return graph.view(x, {spec.shape[1], channels}, {channels, 1});
}

Value linear(Graph& graph, Value x, Value weight) { return graph.add(Matmul{}, {x, weight}); }

Value input_gradient(Graph& graph, Value d_y, Value weight) { return linear(graph, d_y, transposed(graph, weight)); }

Value weight_gradient(Graph& graph, Value d_y, Value x) { return graph.add(GroupedMatmulWgrad{}, {d_y, x}); }

// The operands that lie in the projection. A gate of low rank is projected up, from `*_rows`.
struct Projected {
  Value z_rows, z, qkv, beta, g_rows, g;
};

template <class Inputs>
Projected split_projection(Graph& graph, const DeltaLayer& op, const Inputs& in, Value projection) {
  const auto size = [&](Value x, int axis) { return graph.spec(x).shape[axis]; };
  const auto up = [&](Value rows, Value weight) {
    return Channels(graph, weight ? linear(graph, rows, weight) : rows);
  };
  const int64_t heads = size(in.A_log, 0);
  Channels channels(graph, projection);
  Projected p;
  p.z_rows = channels.rows(size(in.z_proj ? in.z_proj : in.out_proj, 1));
  p.z = up(p.z_rows, in.z_proj).heads(heads, size(in.norm_weight, 0));
  p.qkv = channels.flat(size(in.conv_weight, 0));
  p.beta = channels.flat(heads);
  p.g_rows = channels.rows(in.g_proj ? size(in.g_proj, 1) : size(in.dt_bias, 0));
  Channels g = up(p.g_rows, in.g_proj);
  p.g = op.variant == DeltaVariant::gated_delta_net ? g.flat(heads) : g.heads(heads, op.key_size);
  return p;
}

// The inputs of `DeltaRule`, or those that `DeltaRuleBackward` shares with it.
template <class Rule, class Inputs>
Rule::template Inputs<Value> rule_inputs(Graph& graph, const DeltaLayer& op, const Inputs& in, const Projected& p,
                                         Value convolved) {
  Channels channels(graph, convolved);
  return {.q = channels.heads(op.k_heads, op.key_size),
          .k = channels.heads(op.k_heads, op.key_size),
          .v = channels.heads(graph.spec(in.A_log).shape[0], graph.spec(in.norm_weight).shape[0]),
          .g = p.g,
          .beta = p.beta,
          .initial_state = in.initial_state,
          .cu_seqlens = in.cu_seqlens,
          .A_log = in.A_log,
          .dt_bias = in.dt_bias};
}

DeltaRule rule_of(const DeltaLayer& op) {
  return {.variant = op.variant,
          .output_final_state = op.output_final_state,
          .use_qk_l2norm_in_kernel = true,
          .use_gate_in_kernel = true,
          .use_beta_sigmoid_in_kernel = true,
          .allow_neg_eigval = op.allow_neg_eigval};
}

Value gated_norm(Graph& graph, const DeltaLayer& op, Value o, Value weight, Value z) {
  return as_rows(graph, graph.add(RmsNorm{.eps = op.eps, .gate_activation = op.gate_activation}, {o, weight, z}));
}

template <class T>
DeltaLayer::Outputs<T> only_asked(const DeltaLayer& op, DeltaLayer::Outputs<T> out) {
  if (!op.output_final_state) out.final_conv_state = out.final_state = {};
  if (!op.output_saved) out.projection = out.convolved = out.o = {};
  return out;
}

}  // namespace

DeltaLayer::Outputs<TensorSpec> DeltaLayer::infer(const Inputs<Operand>& in) const {
  return only_asked(*this, check_layer(*this, in));
}

DeltaLayer::Outputs<Value> DeltaLayer::expand(Graph& graph, const Inputs<Value>& in) const {
  const Value projection = linear(graph, in.x, in.in_proj);
  const Projected p = split_projection(graph, *this, in, projection);
  const CausalConv1d convolution{ConvActivation::silu, output_final_state, graph.spec(in.conv_weight).shape[1]};
  const auto conv = graph.add(convolution, {p.qkv, in.conv_weight, in.conv_bias, in.conv_state, in.cu_seqlens});
  const auto rule = graph.add(rule_of(*this), rule_inputs<DeltaRule>(graph, *this, in, p, conv.y));
  const Value y = linear(graph, gated_norm(graph, *this, rule.o, in.norm_weight, p.z), in.out_proj);
  return only_asked<Value>(*this, {y, conv.final_state, rule.final_state, projection, conv.y, rule.o});
}

DeltaLayerBackward::Outputs<TensorSpec> DeltaLayerBackward::infer(const Inputs<Operand>& in) const {
  const DeltaLayer::Outputs<TensorSpec> forward = check_layer(*this, in);
  require_shape(in.projection, "[T,in_proj's rows]", forward.projection.shape);
  require(in.projection.is_contiguous(), "projection has strides ", in.projection.strides,
          ", but it must be dense, as the layer wrote it");
  require_shape(in.convolved, "[1,T,C]", forward.convolved.shape);
  require_shape(in.o, "[1,T,HV,V]", forward.o.shape);
  require_shape(in.d_y, "[T,D]", forward.y.shape);
  for (const Operand* x : {&in.projection, &in.convolved, &in.o, &in.d_y}) require_same_dtype(*x, in.x);
  return {dense_like(in.x),       dense_like(in.in_proj),     dense_like(in.conv_weight), dense_like(in.A_log),
          dense_like(in.dt_bias), dense_like(in.norm_weight), dense_like(in.out_proj),    dense_like(in.z_proj),
          dense_like(in.g_proj),  dense_like(in.conv_bias),   dense_like(in.conv_state),  dense_like(in.initial_state)};
}

DeltaLayerBackward::Outputs<Value> DeltaLayerBackward::expand(Graph& graph, const Inputs<Value>& in) const {
  Outputs<Value> out;
  const Projected p = split_projection(graph, *this, in, in.projection);
  out.d_out_proj = weight_gradient(graph, in.d_y, gated_norm(graph, *this, in.o, in.norm_weight, p.z));
  const Dims o = graph.spec(in.o).shape;
  const Value d_normed = Channels(graph, input_gradient(graph, in.d_y, in.out_proj)).heads(o[2], o[3]);
  const auto norm =
      graph.add(RmsNormBackward{.eps = eps, .gate_activation = gate_activation}, {in.o, in.norm_weight, p.z, d_normed});

  auto operands = rule_inputs<DeltaRuleBackward>(graph, *this, in, p, in.convolved);
  operands.d_o = norm.d_x;
  operands.d_final_state = in.d_final_state;
  const auto rule = graph.add(DeltaRuleBackward{rule_of(*this)}, operands);
  const Value d_qkv =
      graph.concatenate({as_rows(graph, rule.d_q), as_rows(graph, rule.d_k), as_rows(graph, rule.d_v)}, 1);
  const auto conv = graph.add(CausalConv1dBackward{ConvActivation::silu},
                              {.x = p.qkv,
                               .weight = in.conv_weight,
                               .bias = in.conv_bias,
                               .initial_state = in.conv_state,
                               .cu_seqlens = in.cu_seqlens,
                               .d_y = Channels(graph, d_qkv).flat(graph.spec(d_qkv).shape[1]),
                               .d_final_state = in.d_final_conv_state});

  const auto down = [&](Value d_gate, Value rows, Value weight, Value& d_weight) {
    d_gate = as_rows(graph, d_gate);
    if (!weight) return d_gate;
    d_weight = weight_gradient(graph, d_gate, rows);
    return input_gradient(graph, d_gate, weight);
  };
  const Value d_projection =
      graph.concatenate({down(norm.d_gate, p.z_rows, in.z_proj, out.d_z_proj), as_rows(graph, conv.d_x),
                         as_rows(graph, rule.d_beta), down(rule.d_g, p.g_rows, in.g_proj, out.d_g_proj)},
                        1);
  out.d_x = input_gradient(graph, d_projection, in.in_proj);
  out.d_in_proj = weight_gradient(graph, d_projection, in.x);
  std::tie(out.d_conv_weight, out.d_conv_bias, out.d_conv_state) =
      std::tie(conv.d_weight, conv.d_bias, conv.d_initial_state);
  std::tie(out.d_A_log, out.d_dt_bias, out.d_initial_state) =
      std::tie(rule.d_A_log, rule.d_dt_bias, rule.d_initial_state);
  out.d_norm_weight = norm.d_weight;
  return out;
}

}  // namespace verglas
