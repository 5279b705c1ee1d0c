// Checks the Mamba-2 mixer's own shapes, and expands it into the convolution, the scan and the norm, which check the
// rest.
#include "verglas/ops/mamba2_mixer.h"

#include "ops/layer/channels.h"
#include "ops/layer/conv_states.h"
#include "ops/mamba2/sizes.h"
#include "verglas/ops/rms_norm.h"

namespace verglas {
namespace {

using layer::as_channels;
using layer::as_heads;
using layer::Channels;

// The channels of z or x, of B or C, and of dt.
struct Widths {
  int64_t values, keys, heads;

  Widths(const Mamba2Mixer& op, const TensorSpec& rates, const TensorSpec& conv_weight)
      : values(rates.shape[0] * op.head_size), keys((conv_weight.shape[0] - values) / 2), heads(rates.shape[0]) {}

  int64_t convolved() const { return values + 2 * keys; }
};

template <class Inputs>
Widths check_widths(const Mamba2Mixer& op, const Inputs& in) {
  require_axes(in.projection, "[B,T,channels]");
  require_axes(in.conv_weight, "[C,W]");
  mamba::require_one_rate_each(in.A);
  require_range("the number of heads", in.A.shape[0], 1, INT32_MAX);
  require_range("head_size", op.head_size, 1, Mamba2::kMaxHeadSize);
  require(op.groups > 0 && in.A.shape[0] % op.groups == 0, "groups is ", op.groups, ", but it must divide A's ",
          in.A.shape[0], " heads");
  const Widths w(op, in.A, in.conv_weight);
  require(w.keys > 0 && w.keys % op.groups == 0 && w.convolved() == in.conv_weight.shape[0], "conv_weight has ",
          in.conv_weight.shape[0], " rows, but it must have H P + 2 G N, with H P = ", w.values,
          " and G = ", op.groups);
  const Dims& rows = in.projection.shape;
  require_shape(in.projection, "[B,T, H P + C + H]", {rows[0], rows[1], w.values + w.convolved() + w.heads});
  if (in.conv_bias) require_shape(in.conv_bias, "[C]", {w.convolved()});
  if (in.norm_weight) require_shape(in.norm_weight, "[H P]", {w.values});
  for (const Operand* x : {&in.projection, &in.conv_weight, &in.conv_bias, &in.norm_weight}) require_float(*x);
  return w;
}

// Checks the operands that forward and backward share, and gives every output, whether it is asked for or not.
template <class Inputs>
Mamba2Mixer::Outputs<TensorSpec> check_mixer(const Mamba2Mixer& op, const Inputs& in) {
  const Widths w = check_widths(op, in);
  const Operand& x = in.projection;
  if (in.cu_seqlens) require_packing(in.cu_seqlens, x);
  const mamba::Sizes s{.batch = x.shape[0],
                       .tokens = x.shape[1],
                       .sequences = in.cu_seqlens ? in.cu_seqlens.shape[0] - 1 : x.shape[0],
                       .heads = w.heads,
                       .head_size = op.head_size,
                       .groups = op.groups,
                       .state_size = w.keys / op.groups,
                       .packed = static_cast<bool>(in.cu_seqlens)};
  const auto dense = [&](const Dims& shape, DType dtype) { return TensorSpec::contiguous(dtype, shape, x.device); };
  const TensorSpec y = dense({s.batch, s.tokens, w.values}, x.dtype);
  return {.y = y,
          .final_conv_state = dense(layer::check_conv_states(in.conv_state, "[S,C,L]", s.sequences, in.conv_weight),
                                    in.conv_state ? in.conv_state.dtype : x.dtype),
          .final_state = dense(s.state_shape(), in.initial_state ? in.initial_state.dtype : DType::float32),
          .convolved = dense({s.batch, s.tokens, w.convolved()}, x.dtype),
          .o = in.norm_weight ? y : TensorSpec{},
          .saved_states = mamba::saved_states_of(s, x)};
}

struct Projected {
  Widths widths;
  Value z, convolved, dt;

  template <class Inputs>
  Projected(Graph& graph, const Mamba2Mixer& op, const Inputs& in)
      : widths(op, graph.spec(in.A), graph.spec(in.conv_weight)) {
    Channels channels(graph, in.projection);
    z = channels.take(widths.values);
    convolved = channels.take(widths.convolved());
    dt = channels.take(widths.heads);
  }
};

template <class Norm>
Norm norm_of(const Mamba2Mixer& op, const Widths& widths) {
  return {.eps = op.eps,
          .group_size = op.group_size.value_or(widths.values / op.groups),
          .norm_before_gate = op.norm_before_gate};
}

Mamba2 scan_of(const Mamba2Mixer& op) {
  return {.dt_softplus = true,
          .dt_min = op.dt_min,
          .dt_max = op.dt_max,
          .A_is_log = op.A_is_log,
          .output_final_state = op.output_final_state,
          .output_saved = op.output_saved && !op.recompute,
          .batch_invariant = op.batch_invariant,
          .null_slot = op.null_slot,
          .checkpoint_every_n_tokens = op.checkpoint_every_n_tokens};
}

// The inputs that `Mamba2` and `Mamba2Backward` share. Without a norm the scan applies the gate.
template <class Scan, class Inputs>
Scan::template Inputs<Value> scan_inputs(Graph& graph, const Mamba2Mixer& op, const Inputs& in, const Projected& p,
                                         Value convolved) {
  Channels channels(graph, convolved);
  const int64_t state_size = p.widths.keys / op.groups;
  return {.x = as_heads(graph, channels.take(p.widths.values), op.head_size),
          .dt = p.dt,
          .A = in.A,
          .B = as_heads(graph, channels.take(p.widths.keys), state_size),
          .C = as_heads(graph, channels.take(p.widths.keys), state_size),
          .D = in.D,
          .z = in.norm_weight ? Value{} : as_heads(graph, p.z, op.head_size),
          .dt_bias = in.dt_bias,
          .initial_state = in.initial_state,
          .cu_seqlens = in.cu_seqlens,
          .seq_idx = in.seq_idx};
}

// A result with its heads as channels, dense and whole, as an output must be. This copies nothing.
Value flattened(Graph& graph, Value x) { return graph.concatenate({as_channels(graph, x)}, 2); }

}  // namespace

Mamba2Mixer::Outputs<TensorSpec> Mamba2Mixer::infer(const Inputs<Operand>& in) const {
  Outputs<TensorSpec> out = check_mixer(*this, in);
  layer::check_pools(*this, in, {out.final_state.shape[0], out.y.shape[1]}, "[slots,H,P,N]");
  if (!output_final_state) out.final_conv_state = out.final_state = {};
  if (!output_saved) out.convolved = out.o = {};
  if (!scan_of(*this).output_saved || in.projection.device.type != DeviceType::cuda) out.saved_states = {};
  return out;
}

Mamba2Mixer::Outputs<Value> Mamba2Mixer::expand(Graph& graph, const Inputs<Value>& in) const {
  const Projected p(graph, *this, in);
  CausalConv1d convolution{.activation = activation, .output_final_state = output_final_state, .null_slot = null_slot};
  if (!in.conv_state && !in.conv_pool) convolution.state_length = graph.spec(in.conv_weight).shape[1];
  const auto conv = graph.add(convolution, layer::conv_with_serving(graph, in,
                                                                    {.x = p.convolved,
                                                                     .weight = in.conv_weight,
                                                                     .bias = in.conv_bias,
                                                                     .initial_state = in.conv_state,
                                                                     .cu_seqlens = in.cu_seqlens,
                                                                     .seq_idx = in.seq_idx,
                                                                     .state_pool = in.conv_pool,
                                                                     .draft_states = in.conv_draft_states}));
  const Value convolved = flattened(graph, conv.y);
  const auto scan =
      graph.add(scan_of(*this), layer::with_serving(in, scan_inputs<Mamba2>(graph, *this, in, p, convolved)));
  const Value o = flattened(graph, scan.y);

  const Value y = in.norm_weight ? graph.add(norm_of<RmsNorm>(*this, p.widths), {o, in.norm_weight, p.z}).y : o;
  return {.y = y,
          .final_conv_state = conv.final_state,
          .final_state = scan.final_state,
          .convolved = output_saved ? convolved : Value{},
          .o = output_saved && in.norm_weight ? o : Value{},
          .saved_states = scan.saved_states};
}

Mamba2MixerBackward::Outputs<TensorSpec> Mamba2MixerBackward::infer(const Inputs<Operand>& in) const {
  const Mamba2Mixer::Outputs<TensorSpec> forward = check_mixer(*this, in);
  require_shape(in.convolved, "[B,T,C]", forward.convolved.shape);
  in.norm_weight ? require_shape(in.o, "[B,T,H P]", forward.y.shape) : require_absent(in.o, "without norm_weight");
  require_shape(in.d_y, "[B,T,H P]", forward.y.shape);
  for (const Operand* x : {&in.convolved, &in.o, &in.d_y}) require_same_dtype(*x, in.projection);
  if (in.d_final_conv_state) require_shape(in.d_final_conv_state, "[S,C,L]", forward.final_conv_state.shape);
  return {dense_like(in.projection), dense_like(in.conv_weight), dense_like(in.A),
          dense_like(in.D),          dense_like(in.dt_bias),     dense_like(in.norm_weight),
          dense_like(in.conv_bias),  dense_like(in.conv_state),  dense_like(in.initial_state)};
}

Mamba2MixerBackward::Outputs<Value> Mamba2MixerBackward::expand(Graph& graph, const Inputs<Value>& in) const {
  const Projected p(graph, *this, in);
  RmsNormBackward::Outputs<Value> norm{.d_x = in.d_y};
  if (in.norm_weight) norm = graph.add(norm_of<RmsNormBackward>(*this, p.widths), {in.o, in.norm_weight, p.z, in.d_y});

  auto operands = scan_inputs<Mamba2Backward>(graph, *this, in, p, in.convolved);
  operands.saved_states = in.saved_states;
  operands.d_y = as_heads(graph, norm.d_x, head_size);
  operands.d_final_state = in.d_final_state;
  const auto scan = graph.add(Mamba2Backward{scan_of(*this)}, operands);
  const Value d_convolved =
      graph.concatenate({as_channels(graph, scan.d_x), as_channels(graph, scan.d_B), as_channels(graph, scan.d_C)}, 2);

  const auto conv = graph.add(CausalConv1dBackward{activation}, {.x = p.convolved,
                                                                 .weight = in.conv_weight,
                                                                 .bias = in.conv_bias,
                                                                 .initial_state = in.conv_state,
                                                                 .cu_seqlens = in.cu_seqlens,
                                                                 .seq_idx = in.seq_idx,
                                                                 .d_y = d_convolved,
                                                                 .d_final_state = in.d_final_conv_state});
  const Value d_z = in.norm_weight ? norm.d_gate : as_channels(graph, scan.d_z);
  return {.d_projection = graph.concatenate({d_z, conv.d_x, scan.d_dt}, 2),
          .d_conv_weight = conv.d_weight,
          .d_A = scan.d_A,
          .d_D = scan.d_D,
          .d_dt_bias = scan.d_dt_bias,
          .d_norm_weight = norm.d_weight,
          .d_conv_bias = conv.d_bias,
          .d_conv_state = conv.d_initial_state,
          .d_initial_state = scan.d_initial_state};
}

}  // namespace verglas
