// The sizes that `DeltaMixer` and `DeltaLayer` share.
#pragma once

#include "ops/check.h"
#include "verglas/graph.h"
#include "verglas/ops/delta_rule.h"

namespace verglas::layer {

struct Sizes {
  /// H, K, HV and V.
  int64_t k_heads, key_size, v_heads, value_size;
  bool has_vector_gate;

  /// The channels of q or k, of v or z, of g, and of the convolution.
  int64_t keys() const { return k_heads * key_size; }
  int64_t values() const { return v_heads * value_size; }
  int64_t gates() const { return has_vector_gate ? v_heads * key_size : v_heads; }
  int64_t channels() const { return 2 * keys() + values(); }
};

/// Without a norm, V is what the convolution's channels leave for it.
template <class O>
Sizes sizes_of(const O& op, const TensorSpec& a_log, const TensorSpec& norm_weight, const TensorSpec& conv_weight) {
  const int64_t values = conv_weight.shape[0] - 2 * op.k_heads * op.key_size;
  return {.k_heads = op.k_heads,
          .key_size = op.key_size,
          .v_heads = a_log.shape[0],
          .value_size = norm_weight ? norm_weight.shape[0] : values / a_log.shape[0],
          .has_vector_gate = op.variant == DeltaVariant::kimi_delta_attention};
}

/// For `expand`.
template <class O, class Inputs>
Sizes sizes_of(const Graph& graph, const O& op, const Inputs& in) {
  return sizes_of(op, graph.spec(in.A_log), in.norm_weight ? graph.spec(in.norm_weight) : TensorSpec{},
                  graph.spec(in.conv_weight));
}

/// For `infer`: checks the options and the parameters that the sizes follow from.
template <class O, class Inputs>
Sizes check_sizes(const O& op, const Inputs& in) {
  require(op.variant == DeltaVariant::gated_delta_net || op.variant == DeltaVariant::kimi_delta_attention,
          "variant must be gated_delta_net or kimi_delta_attention");
  require_axes(in.conv_weight, "[C,W]");
  require_axes(in.A_log, "[HV]");
  if (in.norm_weight) require_axes(in.norm_weight, "[V]");
  require_range("the number of value heads", in.A_log.shape[0], 1, INT32_MAX);
  require_range("k_heads", op.k_heads, 1, in.A_log.shape[0]);
  require_range("key_size", op.key_size, 1, DeltaRule::kMaxHeadSize);
  const Sizes s = sizes_of(op, in.A_log, in.norm_weight, in.conv_weight);
  require_range("the size of a value head", s.value_size, 1, DeltaRule::kMaxValueSize);
  return s;
}

/// The parameters' other shapes.
template <class Inputs>
void check_parameters(const Inputs& in, const Sizes& s) {
  require_shape(in.conv_weight, "[C,W]", {s.channels(), in.conv_weight.shape[1]});
  if (in.conv_bias) require_shape(in.conv_bias, "[C]", {s.channels()});
  require_shape(in.dt_bias, "[G]", {s.gates()});
  for (const Operand* x : {&in.conv_weight, &in.conv_bias, &in.A_log, &in.dt_bias, &in.norm_weight}) require_float(*x);
}

}  // namespace verglas::layer
