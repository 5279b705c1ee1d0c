// Expands the mixer into the convolution, the delta rule and the norm.
//
// `Graph::concatenate` copies nothing: the ops write into their parts of the result. With one part it only makes that
// part dense and whole, as an output must be.
#include "verglas/ops/delta_mixer.h"

#include <utility>

#include "ops/layer/channels.h"
#include "ops/layer/conv_states.h"
#include "ops/layer/sizes.h"
#include "verglas/ops/causal_conv1d.h"

namespace verglas {
namespace {

using layer::as_channels;
using layer::as_heads;
using layer::Channels;
using layer::narrowed;
using layer::Sizes;

// The projections, wherever they lie, in the shapes that the ops take.
struct Projected {
  Value z;
  /// The input of each convolution: q, k and v together, or one by one.
  std::vector<Value> qkv;
  Value beta, g;
};

template <class Inputs>
Projected split_projection(Graph& graph, const Inputs& in, const Sizes& s) {
  Channels packed(graph, in.projection);
  Projected p{.z = in.norm_weight ? as_heads(graph, in.z ? in.z : packed.take(s.values()), s.value_size) : Value{},
              .qkv = in.q ? std::vector{in.q, in.k, in.v} : std::vector{packed.take(s.channels())},
              .beta = in.beta ? in.beta : packed.take(s.v_heads),
              .g = in.g ? in.g : packed.take(s.gates())};
  if (s.has_vector_gate) p.g = as_heads(graph, p.g, s.key_size);
  return p;
}

// Calls `add(x, part)` for each convolution, where `part(tensor, axis)` is that convolution's channels of a tensor.
template <class Add>
auto for_each_convolution(Graph& graph, const Projected& p, Add add) {
  int64_t first = 0, count = 0;
  const auto part = [&](Value tensor, int axis) { return narrowed(graph, tensor, axis, first, count); };
  std::vector<decltype(add(Value{}, part))> results;
  for (const Value x : p.qkv) {
    first += std::exchange(count, graph.spec(x).shape[2]);
    results.push_back(add(x, part));
  }
  return results;
}

// One output of all the convolutions, with their channels along `axis`.
template <class Result, class Outputs>
Value joined(Graph& graph, const std::vector<Result>& results, Value Outputs::* output, int axis) {
  if (results.size() == 1 || !(results[0].*output)) return results[0].*output;
  return graph.concatenate({results[0].*output, results[1].*output, results[2].*output}, axis);
}

CausalConv1d::Outputs<Value> convolve(Graph& graph, const DeltaMixer& op, const DeltaMixer::Inputs<Value>& in,
                                      const Projected& p) {
  CausalConv1d conv{
      .activation = ConvActivation::silu, .output_final_state = op.output_final_state, .null_slot = op.null_slot};
  if (!in.conv_state && !in.conv_pool) conv.state_length = graph.spec(in.conv_weight).shape[1];
  const auto results = for_each_convolution(graph, p, [&](Value x, const auto& part) {
    return graph.add(conv, layer::conv_with_serving(graph, in,
                                                    {.x = x,
                                                     .weight = part(in.conv_weight, 0),
                                                     .bias = part(in.conv_bias, 0),
                                                     .initial_state = part(in.conv_state, 1),
                                                     .cu_seqlens = in.cu_seqlens,
                                                     .state_pool = part(in.conv_pool, 1),
                                                     .draft_states = part(in.conv_draft_states, 2)}));
  });
  using Outputs = CausalConv1d::Outputs<Value>;
  // A concatenated value always reaches memory, which would rule out the fused decode step.
  const bool is_saved_alone = op.output_saved && results.size() == 1;
  return {.y = is_saved_alone ? graph.concatenate({results[0].y}, 2) : joined(graph, results, &Outputs::y, 2),
          .final_state = joined(graph, results, &Outputs::final_state, 1)};
}

DeltaRule rule_of(const DeltaMixer& op) {
  return {.variant = op.variant,
          .scale = op.scale,
          .output_final_state = op.output_final_state,
          .state_v_first = op.state_v_first,
          .use_qk_l2norm_in_kernel = true,
          .use_gate_in_kernel = true,
          .lower_bound = op.lower_bound,
          .use_beta_sigmoid_in_kernel = true,
          .allow_neg_eigval = op.allow_neg_eigval,
          .batch_invariant = op.batch_invariant,
          .null_slot = op.null_slot,
          .checkpoint_every_n_tokens = op.checkpoint_every_n_tokens,
          .output_saved_states = op.output_saved_states};
}

// The inputs that `DeltaRule` and `DeltaRuleBackward` share.
template <class Rule, class Inputs>
Rule::template Inputs<Value> rule_inputs(Graph& graph, const Inputs& in, const Sizes& s, const Projected& p,
                                         Value convolved) {
  Channels channels(graph, convolved);
  return {.q = as_heads(graph, channels.take(s.keys()), s.key_size),
          .k = as_heads(graph, channels.take(s.keys()), s.key_size),
          .v = as_heads(graph, channels.take(s.values()), s.value_size),
          .g = p.g,
          .beta = p.beta,
          .initial_state = in.initial_state,
          .cu_seqlens = in.cu_seqlens,
          .A_log = in.A_log,
          .dt_bias = in.dt_bias};
}

// Gives each projection's gradient to its own output if it is separate, and otherwise to its part of `d_projection`.
void gather_gradients(Graph& graph, const DeltaMixerBackward::Inputs<Value>& in, const Projected& d,
                      DeltaMixerBackward::Outputs<Value>& out) {
  std::vector<Value> packed;
  const auto place = [&](Value separate, Value gradient) -> Value {
    gradient = as_channels(graph, gradient);
    if (separate) return graph.concatenate({gradient}, 2);
    packed.push_back(gradient);
    return {};
  };
  if (d.z) out.d_z = place(in.z, d.z);
  out.d_q = place(in.q, d.qkv[0]);
  if (in.q) {
    out.d_k = place(in.k, d.qkv[1]);
    out.d_v = place(in.v, d.qkv[2]);
  }
  out.d_beta = place(in.beta, d.beta);
  out.d_g = place(in.g, d.g);
  if (in.projection) out.d_projection = graph.concatenate(packed, 2);
}

}  // namespace

DeltaMixer::Outputs<Value> DeltaMixer::expand(Graph& graph, const Inputs<Value>& in) const {
  const Sizes s = layer::sizes_of(graph, *this, in);
  const Projected p = split_projection(graph, in, s);
  const auto conv = convolve(graph, *this, in, p);
  const auto rule = graph.add(rule_of(*this), layer::with_serving(in, rule_inputs<DeltaRule>(graph, in, s, p, conv.y)));
  const RmsNorm norm{.eps = eps, .gate_activation = gate_activation};
  const Value y = in.norm_weight ? graph.add(norm, {rule.o, in.norm_weight, p.z}).y : rule.o;
  return {.y = graph.concatenate({as_channels(graph, y)}, 2),
          .final_conv_state = conv.final_state,
          .final_state = rule.final_state,
          .convolved = output_saved ? conv.y : Value{},
          .o = output_saved && in.norm_weight ? rule.o : Value{},
          .saved_states = rule.saved_states};
}

DeltaMixerBackward::Outputs<Value> DeltaMixerBackward::expand(Graph& graph, const Inputs<Value>& in) const {
  const Sizes s = layer::sizes_of(graph, *this, in);
  const Projected p = split_projection(graph, in, s);
  RmsNormBackward::Outputs<Value> norm{.d_x = as_heads(graph, in.d_y, s.value_size)};
  if (in.norm_weight)
    norm = graph.add(RmsNormBackward{.eps = eps, .gate_activation = gate_activation},
                     {in.o, in.norm_weight, p.z, norm.d_x});

  auto operands = rule_inputs<DeltaRuleBackward>(graph, in, s, p, in.convolved);
  operands.d_o = norm.d_x;
  operands.d_final_state = in.d_final_state;
  operands.saved_states = in.saved_states;
  const auto rule = graph.add(DeltaRuleBackward{rule_of(*this)}, operands);
  const Value d_convolved =
      graph.concatenate({as_channels(graph, rule.d_q), as_channels(graph, rule.d_k), as_channels(graph, rule.d_v)}, 2);

  const auto convs = for_each_convolution(graph, p, [&](Value x, const auto& part) {
    return graph.add(CausalConv1dBackward{ConvActivation::silu}, {.x = x,
                                                                  .weight = part(in.conv_weight, 0),
                                                                  .bias = part(in.conv_bias, 0),
                                                                  .initial_state = part(in.conv_state, 1),
                                                                  .cu_seqlens = in.cu_seqlens,
                                                                  .d_y = part(d_convolved, 2),
                                                                  .d_final_state = part(in.d_final_conv_state, 1)});
  });
  using Conv = CausalConv1dBackward::Outputs<Value>;
  Outputs<Value> out{.d_conv_weight = joined(graph, convs, &Conv::d_weight, 0),
                     .d_A_log = rule.d_A_log,
                     .d_dt_bias = rule.d_dt_bias,
                     .d_norm_weight = norm.d_weight,
                     .d_conv_bias = joined(graph, convs, &Conv::d_bias, 0),
                     .d_conv_state = joined(graph, convs, &Conv::d_initial_state, 1),
                     .d_initial_state = rule.d_initial_state};
  // A node's results stand for the first of them, which is d_x.
  gather_gradients(graph, in, {norm.d_gate, {convs.begin(), convs.end()}, rule.d_beta, rule.d_g}, out);
  return out;
}

}  // namespace verglas
