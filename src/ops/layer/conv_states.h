// The states of a mixer's convolution, which go with those of its recurrence.
#pragma once

#include "ops/check.h"
#include "ops/serving.h"
#include "verglas/graph.h"
#include "verglas/ops/causal_conv1d.h"

namespace verglas::layer {

/// The shape of `count` states of the convolution. Their length is that of `states`, or W if that is absent.
inline Dims check_conv_states(const Operand& states, std::string_view axes, int64_t count, const Operand& conv_weight) {
  const int64_t channels = conv_weight.shape[0], width = conv_weight.shape[1];
  if (!states) return {count, channels, width};
  require_axes(states, axes);
  require_shape(states, axes, {count, channels, states.shape[2]});
  require(states.shape[2] >= width - 1, states.name, " has shape ", states.shape, ", but it must be ", axes,
          " with L at least W-1 = ", width - 1);
  require_float(states);
  return states.shape;
}

/// `axes` are those of `state_pool`.
template <class O, class Inputs>
void check_pools(const O& op, const Inputs& in, SequenceSizes sizes, std::string_view axes) {
  require(!in.conv_pool == !in.state_pool, "conv_pool and state_pool must both be given, or neither");
  require(!in.conv_draft_states == !in.draft_states,
          "conv_draft_states and draft_states must both be given, or neither");
  if (in.state_pool) require_axes(in.state_pool, axes);
  check_serving(serving_of(op, in), sizes, Drafts::slot_each, in.initial_state, op.output_final_state);
  if (!in.state_pool) return;
  require_absent(in.conv_state, "with conv_pool, which holds the initial states");
  // A slot past the end of a pool is padding, so it must be past the end of both or of neither.
  check_conv_states(in.conv_pool, "[slots,C,L]", in.state_pool.shape[0], in.conv_weight);
  if (in.draft_states) {
    const Dims &rows = in.draft_states.shape, &pool = in.conv_pool.shape;
    require_shape(in.conv_draft_states, "[R,D,C,L]", {rows[0], rows[1], pool[1], pool[2]});
    require_same_dtype(in.conv_draft_states, in.conv_pool);
  }
  if (!in.num_accepted_tokens) return;
  const int64_t length = in.conv_weight.shape[1] - 2 + in.state_indices.shape[1];
  require(in.conv_pool.shape[2] >= length, "conv_pool has shape ", in.conv_pool.shape, ", but for ",
          in.state_indices.shape[1], " drafts it must be [slots,C,L] with L at least W-2+D = ", length);
}

/// `conv` with a mixer's serving operands, but for the pool and the draft states. The convolution keeps all the drafts
/// of a sequence in the first of its slots.
template <class Inputs>
CausalConv1d::Inputs<Value> conv_with_serving(Graph& graph, const Inputs& in, CausalConv1d::Inputs<Value> conv) {
  share_serving(in, conv);
  conv.state_indices = in.state_indices;
  if (!in.num_accepted_tokens) return conv;
  const TensorSpec spec = graph.spec(in.state_indices);
  conv.state_indices = graph.view(in.state_indices, {spec.shape[0]}, {spec.strides[0]});
  return conv;
}

/// The inputs of a mixer's recurrence, with all its serving operands.
template <class Inputs, class Recurrence>
Recurrence with_serving(const Inputs& in, Recurrence recurrence) {
  share_serving(in, recurrence);
  recurrence.state_pool = in.state_pool, recurrence.state_indices = in.state_indices;
  recurrence.checkpoints = in.checkpoints, recurrence.draft_states = in.draft_states;
  return recurrence;
}

}  // namespace verglas::layer
