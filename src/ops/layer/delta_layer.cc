#include "verglas/ops/delta_layer.h"

#include "ops/layer/channels.h"
#include "ops/layer/sizes.h"
#include "ops/views.h"
#include "verglas/ops/delta_mixer.h"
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
  require_present(in.norm_weight);
  const layer::Sizes s = layer::check_sizes(op, in);
  require_axes(in.x, "[T,D]");
  const int64_t tokens = in.x.shape[0], hidden = in.x.shape[1];
  const int64_t rows =
      rows_of_gate(in.z_proj, s.values()) + s.channels() + s.v_heads + rows_of_gate(in.g_proj, s.gates());
  require_shape(in.in_proj, "[z + q + k + v + beta + g,D]", {rows, hidden});
  layer::check_parameters(in, s);
  require_shape(in.out_proj, "[D,HV V]", {hidden, s.values()});
  for (const Operand* weight : {&in.in_proj, &in.out_proj, &in.z_proj, &in.g_proj}) require_same_dtype(*weight, in.x);
  if (in.cu_seqlens) require_axes(in.cu_seqlens, "[N+1]");

  const int64_t sequences = in.cu_seqlens ? std::max<int64_t>(in.cu_seqlens.shape[0] - 1, 0) : 1;
  const Dims conv_state{sequences, s.channels(), in.conv_weight.shape[1]};
  if (in.conv_state) require_shape(in.conv_state, "[N,C,W]", conv_state);
  const auto dense = [&](const Dims& shape, DType dtype) { return TensorSpec::contiguous(dtype, shape, in.x.device); };
  const DType dtype = in.x.dtype;
  return {.y = dense_like(in.x),
          .final_conv_state = dense(conv_state, in.conv_state ? in.conv_state.dtype : dtype),
          .final_state = dense({sequences, s.v_heads, s.key_size, s.value_size},
                               in.initial_state ? in.initial_state.dtype : DType::float32),
          .projection = dense({tokens, rows}, dtype),
          .convolved = dense({1, tokens, s.channels()}, dtype),
          .o = dense({1, tokens, s.v_heads, s.value_size}, dtype)};
}

// [T,channels] as [1,T,channels].
Value as_batch(Graph& graph, Value x) {
  const TensorSpec spec = graph.spec(x);
  return graph.view(x, {1, spec.shape[0], spec.shape[1]},
                    {spec.shape[0] * spec.strides[0], spec.strides[0], spec.strides[1]});
}

// A dense [1,T,channels] as [T,channels].
Value as_rows(Graph& graph, Value x) {
  const Dims shape = graph.spec(x).shape;
  return graph.view(x, {shape[1], shape[2]}, {shape[2], 1});
}

Value linear(Graph& graph, Value x, Value weight) { return graph.add(Matmul{}, {x, weight}); }

Value input_gradient(Graph& graph, Value d_y, Value weight) { return linear(graph, d_y, transposed(graph, weight)); }

Value weight_gradient(Graph& graph, Value d_y, Value x) { return graph.add(GroupedMatmulWgrad{}, {d_y, x}); }

// The columns of the projection. A gate of low rank has yet to be projected up.
struct Columns {
  Value z, qkv, beta, g;
};

template <class Inputs>
Columns split_projection(Graph& graph, const layer::Sizes& s, const Inputs& in, Value projection) {
  const auto rank_or = [&](Value weight, int64_t channels) { return weight ? graph.spec(weight).shape[1] : channels; };
  layer::Channels channels(graph, projection);
  return {.z = channels.take(rank_or(in.z_proj, s.values())),
          .qkv = channels.take(s.channels()),
          .beta = channels.take(s.v_heads),
          .g = channels.take(rank_or(in.g_proj, s.gates()))};
}

// The inputs that `DeltaMixer` and `DeltaMixerBackward` share.
template <class Mixer, class Inputs>
Mixer::template Inputs<Value> mixer_inputs(Graph& graph, const Inputs& in, const Columns& columns) {
  const auto up = [&](Value gate, Value weight) {
    return as_batch(graph, weight ? linear(graph, gate, weight) : gate);
  };
  return {.projection = as_batch(graph, columns.qkv),
          .conv_weight = in.conv_weight,
          .A_log = in.A_log,
          .dt_bias = in.dt_bias,
          .norm_weight = in.norm_weight,
          .z = up(columns.z, in.z_proj),
          .beta = as_batch(graph, columns.beta),
          .g = up(columns.g, in.g_proj),
          .conv_bias = in.conv_bias,
          .cu_seqlens = in.cu_seqlens,
          .conv_state = in.conv_state,
          .initial_state = in.initial_state};
}

DeltaMixer mixer_of(const DeltaLayer& op) {
  return {.variant = op.variant,
          .k_heads = op.k_heads,
          .key_size = op.key_size,
          .eps = op.eps,
          .gate_activation = op.gate_activation,
          .output_final_state = op.output_final_state,
          .output_saved = op.output_saved,
          .allow_neg_eigval = op.allow_neg_eigval};
}

// The mixer's y, which is cheaper to compute again from o than to save.
Value recomputed_y(Graph& graph, const DeltaLayer& op, const DeltaMixerBackward::Inputs<Value>& in) {
  const Value gate = layer::as_heads(graph, in.z, graph.spec(in.norm_weight).shape[0]);
  const Value y =
      graph.add(RmsNorm{.eps = op.eps, .gate_activation = op.gate_activation}, {in.o, in.norm_weight, gate});
  return as_rows(graph, layer::as_channels(graph, y));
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
  const Columns columns = split_projection(graph, layer::sizes_of(graph, *this, in), in, projection);
  const auto mixer = graph.add(mixer_of(*this), mixer_inputs<DeltaMixer>(graph, in, columns));
  const Value y = linear(graph, as_rows(graph, mixer.y), in.out_proj);
  return only_asked<Value>(*this, {y, mixer.final_conv_state, mixer.final_state, projection, mixer.convolved, mixer.o});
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
  const Columns columns = split_projection(graph, layer::sizes_of(graph, *this, in), in, in.projection);
  auto operands = mixer_inputs<DeltaMixerBackward>(graph, in, columns);
  operands.convolved = in.convolved;
  operands.o = in.o;
  const Value d_out_proj = weight_gradient(graph, in.d_y, recomputed_y(graph, *this, operands));
  operands.d_y = as_batch(graph, input_gradient(graph, in.d_y, in.out_proj));
  operands.d_final_conv_state = in.d_final_conv_state;
  operands.d_final_state = in.d_final_state;
  const auto mixer = graph.add(DeltaMixerBackward{mixer_of(*this)}, operands);

  Outputs<Value> out{.d_conv_weight = mixer.d_conv_weight,
                     .d_A_log = mixer.d_A_log,
                     .d_dt_bias = mixer.d_dt_bias,
                     .d_norm_weight = mixer.d_norm_weight,
                     .d_out_proj = d_out_proj,
                     .d_conv_bias = mixer.d_conv_bias,
                     .d_conv_state = mixer.d_conv_state,
                     .d_initial_state = mixer.d_initial_state};
  const auto down = [&](Value d_gate, Value rows, Value weight, Value& d_weight) {
    d_gate = as_rows(graph, d_gate);
    if (!weight) return d_gate;
    d_weight = weight_gradient(graph, d_gate, rows);
    return input_gradient(graph, d_gate, weight);
  };
  const Value d_projection =
      graph.concatenate({down(mixer.d_z, columns.z, in.z_proj, out.d_z_proj), as_rows(graph, mixer.d_projection),
                         as_rows(graph, mixer.d_beta), down(mixer.d_g, columns.g, in.g_proj, out.d_g_proj)},
                        1);
  out.d_x = input_gradient(graph, d_projection, in.in_proj);
  out.d_in_proj = weight_gradient(graph, d_projection, in.x);
  return out;
}

}  // namespace verglas
