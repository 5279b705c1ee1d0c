// What lies between the projections of a Mamba-2 layer:
//
//   x, B, C = activation(causal_conv1d(x, B, C))
//   o       = mamba2(x, dt, A, B, C), with the softplus
//   y       = rms_norm(o silu(z)), or rms_norm(o) silu(z), or without a norm's weight o silu(z)
//
// It expands into those ops. Each reads its channels in place, and backward writes their gradients in place.
#pragma once

#include "verglas/graph.h"
#include "verglas/ops/causal_conv1d.h"

namespace verglas {

struct Mamba2Mixer {
  static constexpr std::string_view kName = "mamba2_mixer";
  static constexpr std::string_view kInPlace = "conv_pool, state_pool, checkpoints, conv_draft_states, draft_states";
  static constexpr std::string_view kWindows = "conv_draft_states";

  /// P and G. H follows from `A`, and N from `conv_weight`.
  int64_t head_size = 64, groups = 1;
  ConvActivation activation = ConvActivation::silu;
  /// As in `RmsNorm`, but the norm has G groups unless `group_size` is given.
  double eps = 1e-6;
  std::optional<int64_t> group_size{};
  bool norm_before_gate = false;
  bool output_final_state = false;
  /// Also give what `Mamba2MixerBackward` needs. With `recompute` that leaves out `saved_states`.
  bool output_saved = false, recompute = false;
  /// The rest are as in `Mamba2`.
  std::optional<double> dt_min{}, dt_max{};
  bool A_is_log = false, batch_invariant = false;
  std::optional<int64_t> null_slot{}, checkpoint_every_n_tokens{};
  VERGLAS_FIELDS(head_size, groups, activation, eps, group_size, norm_before_gate, output_final_state, output_saved,
                 recompute, dt_min, dt_max, A_is_log, batch_invariant, null_slot, checkpoint_every_n_tokens)

  /// With C = H P + 2 G N. S counts the sequences: the rows of the batch, or those of `cu_seqlens`.
  template <class T>
  struct Inputs {
    T projection{};   ///< [B,T, H P + C + H]: the channels of z, x, B, C and dt, in that order
    T conv_weight{};  ///< [C,W]: the rows of x, B and C
    T A{};            ///< [H]

    // All that follow are optional.
    T D{}, dt_bias{};  ///< as in `Mamba2`
    T norm_weight{};   ///< [H P]
    T conv_bias{};     ///< [C]
    /// At most one: [S+1] token offsets of packed sequences with B = 1, or [B,T] ids, as both ops take them.
    T cu_seqlens{}, seq_idx{};
    T conv_state{};     ///< [S,C,L] with L >= W-1: the inputs before each sequence
    T initial_state{};  ///< [S,H,P,N]
    /// For serving, as in `DeltaMixer`. The pools are [slots,C,L] and [slots,H,P,N].
    T conv_pool{}, state_pool{}, state_indices{}, has_initial_state{}, num_accepted_tokens{}, checkpoints{};
    /// Both pools receive these checkpoints.
    T checkpoint_offsets{}, checkpoint_indices{};
    /// The first two are given both or neither: the `draft_states` of the convolution, and those of the recurrence.
    T conv_draft_states{}, draft_states{}, draft_indices{}, draft_parents{};
    VERGLAS_FIELDS(projection, conv_weight, A, D, dt_bias, norm_weight, conv_bias, cu_seqlens, seq_idx, conv_state,
                   initial_state, conv_pool, state_pool, state_indices, has_initial_state, num_accepted_tokens,
                   checkpoints, checkpoint_offsets, checkpoint_indices, conv_draft_states, draft_states, draft_indices,
                   draft_parents)
  };

  /// y and all that is saved can only be written dense.
  template <class T>
  struct Outputs {
    T y{};  ///< [B,T,H P]
    /// If asked for: like `conv_state` and `initial_state`. Without those, [S,C,W] in y's dtype, and float32.
    T final_conv_state{}, final_state{};
    /// If asked for: [B,T,C]; [B,T,H P] if there is a norm; and on a GPU what `Mamba2` saves.
    T convolved{}, o{}, saved_states{};
    VERGLAS_FIELDS(y, final_conv_state, final_state, convolved, o, saved_states)
  };

  Outputs<TensorSpec> infer(const Inputs<Operand>& in) const;
  Outputs<Value> expand(Graph& graph, const Inputs<Value>& in) const;
};

/// The gradients of `Mamba2Mixer`, whose options it has, as in `Mamba2MixerBackward{mixer}`. Pools have none.
struct Mamba2MixerBackward : Mamba2Mixer {
  static constexpr std::string_view kName = "mamba2_mixer_backward";

  template <class T>
  struct Inputs {
    T projection{}, conv_weight{}, A{}, D{}, dt_bias{}, norm_weight{}, conv_bias{}, cu_seqlens{}, seq_idx{};
    T conv_state{}, initial_state{};
    T convolved{}, o{}, saved_states{};       ///< what the mixer saved
    T d_y{};                                  ///< like y
    T d_final_conv_state{}, d_final_state{};  ///< optional
    VERGLAS_FIELDS(projection, conv_weight, A, D, dt_bias, norm_weight, conv_bias, cu_seqlens, seq_idx, conv_state,
                   initial_state, convolved, o, saved_states, d_y, d_final_conv_state, d_final_state)
  };

  /// Each has its input's shape and dtype, and is absent if that is. `d_projection` can only be written dense.
  template <class T>
  struct Outputs {
    T d_projection{}, d_conv_weight{}, d_A{}, d_D{}, d_dt_bias{}, d_norm_weight{}, d_conv_bias{};
    T d_conv_state{}, d_initial_state{};
    VERGLAS_FIELDS(d_projection, d_conv_weight, d_A, d_D, d_dt_bias, d_norm_weight, d_conv_bias, d_conv_state,
                   d_initial_state)
  };

  Outputs<TensorSpec> infer(const Inputs<Operand>& in) const;
  Outputs<Value> expand(Graph& graph, const Inputs<Value>& in) const;
};

}  // namespace verglas
