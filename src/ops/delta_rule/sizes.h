// The sizes and constants of a delta-rule problem, as every engine reads them.
#pragma once

#include <algorithm>
#include <cmath>

#include "ops/serving.h"
#include "verglas/ops/delta_rule.h"

namespace verglas::delta {

constexpr double kNormEpsilon = 1e-6;

struct Sizes {
  int64_t batch, tokens;
  /// N: the batch size, or the number of packed sequences.
  int64_t sequences;
  int64_t q_heads, k_heads, v_heads;
  int64_t key_size, value_size;

  int64_t out_heads() const { return std::max(q_heads, v_heads); }
};

/// `in` is the inputs of a delta-rule op, of any operand type, with checked ranks.
template <class Inputs>
Sizes sizes_of(const Inputs& in) {
  return {.batch = in.q.shape[0],
          .tokens = in.q.shape[1],
          .sequences = in.cu_seqlens ? in.cu_seqlens.shape[0] - 1 : in.q.shape[0],
          .q_heads = in.q.shape[2],
          .k_heads = in.k.shape[2],
          .v_heads = in.v.shape[2],
          .key_size = in.q.shape[3],
          .value_size = in.v.shape[3]};
}

/// Whether the sequences are on average no longer than a decode.
inline bool is_mostly_decodes(const Sizes& s) { return s.batch * s.tokens <= kMostDecodeTokens * s.sequences; }

inline double scale_of(const DeltaRule& op, const Sizes& sizes) {
  return op.scale.value_or(1 / std::sqrt(static_cast<double>(sizes.key_size)));
}

inline bool has_vector_gate(DeltaVariant variant) {
  return variant == DeltaVariant::kimi_delta_attention || variant == DeltaVariant::gated_delta_net_v2;
}

/// A state's spec or view with its axes in the order [N,HV,K,V], whichever way it is stored.
template <class Tensor>
Tensor key_first(Tensor state, const DeltaRule& op) {
  if (state && op.state_v_first) {
    std::swap(state.shape[2], state.shape[3]);
    std::swap(state.strides[2], state.strides[3]);
  }
  return state;
}

/// The shape of the initial and the final state, as stored.
inline Dims state_shape(const DeltaRule& op, const Sizes& s) {
  return op.state_v_first ? Dims{s.sequences, s.v_heads, s.value_size, s.key_size}
                          : Dims{s.sequences, s.v_heads, s.key_size, s.value_size};
}

/// The inputs of op O, filled with those that `in`, the inputs of another op of the family, shares with it.
template <class O = DeltaRule, class Inputs>
auto shared_inputs(const Inputs& in) {
  typename O::template Inputs<decltype(in.q)> to;
  const auto shared = [](auto& x) {
    return std::tie(x.q, x.k, x.v, x.g, x.beta, x.b, x.w, x.cu_seqlens, x.A_log, x.dt_bias);
  };
  shared(to) = shared(in);
  if constexpr (requires { to.initial_state = in.initial_state; }) to.initial_state = in.initial_state;
  return to;
}

/// Whether dt_bias has a value for each channel of a head.
template <class Inputs>
bool has_bias_by_channel(const Inputs& in) {
  return in.dt_bias && in.dt_bias.elements() != in.v.shape[2];
}

/// A_log, dt_bias or a gradient of one as [HV,K]. The last stride is 0 if it has one value for each head.
template <class Tensor>
Tensor by_channel(Tensor parameter, const Sizes& sizes) {
  if (!parameter || parameter.rank() == 2) return parameter;
  const int64_t stride = parameter.strides[0];
  parameter.strides = parameter.shape[0] == sizes.v_heads ? Dims{stride, 0} : Dims{stride * sizes.key_size, stride};
  parameter.shape = {sizes.v_heads, sizes.key_size};
  return parameter;
}

}  // namespace verglas::delta
