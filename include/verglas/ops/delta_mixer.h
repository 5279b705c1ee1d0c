// What lies between the projections of a GDN or KDA layer:
//
//   q, k, v = silu(causal_conv1d(q, k, v))
//   o       = delta_rule(q, k, v, g, beta), with q and k normalised, and beta and g activated, in the kernel
//   y       = rms_norm(o) activation(z), for each value head; or without `norm_weight`, o itself
//
// It expands into those ops. Each reads its channels in place, and backward writes their gradients in place.
#pragma once

#include "verglas/graph.h"
#include "verglas/ops/delta_rule.h"
#include "verglas/ops/rms_norm.h"

namespace verglas {

struct DeltaMixer {
  static constexpr std::string_view kName = "delta_mixer";
  static constexpr std::string_view kInPlace = "conv_pool, state_pool, checkpoints, conv_draft_states, draft_states";
  static constexpr std::string_view kWindows = "conv_draft_states";

  /// `gated_delta_net` or `kimi_delta_attention`.
  DeltaVariant variant = DeltaVariant::gated_delta_net;
  /// H and K. HV and V follow from `A_log`, and `norm_weight` or `conv_weight`.
  int64_t k_heads = 0, key_size = 128;
  /// As in `RmsNorm`.
  double eps = 1e-6;
  GateActivation gate_activation = GateActivation::silu;
  bool output_final_state = false;
  /// Also give what `DeltaMixerBackward` needs.
  bool output_saved = false;
  /// The rest are as in `DeltaRule`.
  bool allow_neg_eigval = false, state_v_first = false, batch_invariant = false;
  std::optional<double> scale{}, lower_bound{};
  std::optional<int64_t> null_slot{}, checkpoint_every_n_tokens{};
  bool output_saved_states = false;
  VERGLAS_FIELDS(variant, k_heads, key_size, eps, gate_activation, output_final_state, output_saved, allow_neg_eigval,
                 state_v_first, batch_invariant, scale, lower_bound, null_slot, checkpoint_every_n_tokens,
                 output_saved_states)

  /// With C = 2 H K + HV V, and G = HV for GDN or HV K for KDA. N counts the sequences: B, or those of `cu_seqlens`.
  template <class T>
  struct Inputs {
    /// [B,T,*]: the channels of z, q, k, v, beta and g, in that order, without those that are given separately. It is
    /// absent if all are.
    T projection{};
    T conv_weight{};  ///< [C,W]: the rows of q, k and v
    T A_log{};        ///< [HV]
    T dt_bias{};      ///< [G]

    // All that follow are optional.
    T norm_weight{};  ///< [V]. Without it there is no norm and no z
    /// Separate projections: [B,T,HV V], [B,T,H K], [B,T,H K], [B,T,HV V], [B,T,HV] and [B,T,G]. q, k and v are given
    /// all or none, and then take a convolution each. All share a dtype, but beta and g may be float32.
    T z{}, q{}, k{}, v{}, beta{}, g{};
    T conv_bias{};      ///< [C]
    T cu_seqlens{};     ///< [N+1] token offsets of packed sequences, with B = 1
    T conv_state{};     ///< [N,C,L] with L >= W-1: the inputs before each sequence
    T initial_state{};  ///< [N,HV,K,V]

    /// For serving, both or neither, in place of the initial and final states: [slots,C,L] and [slots,HV,K,V].
    T conv_pool{}, state_pool{};
    /// As in `DeltaRule`. With `num_accepted_tokens`, `state_indices` is [N,D]. The convolution then uses slot [n,0],
    /// as in `CausalConv1d`, and needs L >= W-2+D.
    T state_indices{}, has_initial_state{}, num_accepted_tokens{}, checkpoints{};
    /// Both pools receive these checkpoints.
    T checkpoint_offsets{}, checkpoint_indices{};
    /// The first two are given both or neither: the `draft_states` of the convolution, and those of the recurrence.
    T conv_draft_states{}, draft_states{}, draft_indices{}, draft_parents{};
    VERGLAS_FIELDS(projection, conv_weight, A_log, dt_bias, norm_weight, z, q, k, v, beta, g, conv_bias, cu_seqlens,
                   conv_state, initial_state, conv_pool, state_pool, state_indices, has_initial_state,
                   num_accepted_tokens, checkpoints, checkpoint_offsets, checkpoint_indices, conv_draft_states,
                   draft_states, draft_indices, draft_parents)
  };

  /// y and `convolved` can only be written dense, and so can `final_conv_state` if q, k and v are separate.
  template <class T>
  struct Outputs {
    T y{};  ///< [B,T,HV V]
    /// If asked for: like `conv_state` and `initial_state`. Without those, [N,C,W] in y's dtype, and float32.
    T final_conv_state{}, final_state{};
    T convolved{}, o{};  ///< if asked for: [B,T,C], and with a norm [B,T,HV,V]
    T saved_states{};    ///< as in `DeltaRule`
    VERGLAS_FIELDS(y, final_conv_state, final_state, convolved, o, saved_states)
  };

  Outputs<TensorSpec> infer(const Inputs<Operand>& in) const;
  Outputs<Value> expand(Graph& graph, const Inputs<Value>& in) const;
};

/// The gradients of `DeltaMixer`, whose options it has, as in `DeltaMixerBackward{mixer}`. Pools have none.
struct DeltaMixerBackward : DeltaMixer {
  static constexpr std::string_view kName = "delta_mixer_backward";

  template <class T>
  struct Inputs {
    T projection{}, conv_weight{}, A_log{}, dt_bias{}, norm_weight{}, z{}, q{}, k{}, v{}, beta{}, g{};
    T conv_bias{}, cu_seqlens{}, conv_state{}, initial_state{};
    T convolved{}, o{};                                       ///< what the mixer saved
    T d_y{};                                                  ///< like y
    T d_final_conv_state{}, d_final_state{}, saved_states{};  ///< optional
    VERGLAS_FIELDS(projection, conv_weight, A_log, dt_bias, norm_weight, z, q, k, v, beta, g, conv_bias, cu_seqlens,
                   conv_state, initial_state, convolved, o, d_y, d_final_conv_state, d_final_state, saved_states)
  };

  /// Each has its input's shape and dtype, and is absent if that is. Those of the projections can only be written
  /// dense, and so can those of the convolution's operands if q, k and v are separate.
  template <class T>
  struct Outputs {
    T d_projection{}, d_conv_weight{}, d_A_log{}, d_dt_bias{}, d_norm_weight{};
    T d_z{}, d_q{}, d_k{}, d_v{}, d_beta{}, d_g{}, d_conv_bias{}, d_conv_state{}, d_initial_state{};
    VERGLAS_FIELDS(d_projection, d_conv_weight, d_A_log, d_dt_bias, d_norm_weight, d_z, d_q, d_k, d_v, d_beta, d_g,
                   d_conv_bias, d_conv_state, d_initial_state)
  };

  Outputs<TensorSpec> infer(const Inputs<Operand>& in) const;
  Outputs<Value> expand(Graph& graph, const Inputs<Value>& in) const;
};

}  // namespace verglas
