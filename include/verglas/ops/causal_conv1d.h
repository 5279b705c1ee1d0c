// Depthwise causal convolution. For each sequence, with the inputs before it zero or taken from a state:
//
//   y[t,c] = activation(bias[c] + sum over j < W of weight[c,j] x[t - (W-1) + j, c])
//
// A state holds a sequence's last L >= W-1 inputs, the newest last.
#pragma once

#include "verglas/op.h"

namespace verglas {

enum class ConvActivation : uint8_t { none, silu };

constexpr std::string_view enumerator_names(ConvActivation /*tag*/) { return "none, silu"; }

struct CausalConv1d {
  static constexpr std::string_view kName = "causal_conv1d";
  static constexpr std::string_view kInPlace = "state_pool, draft_states", kWindows = "draft_states";
  static constexpr int64_t kMinWidth = 2, kMaxWidth = 256;

  ConvActivation activation = ConvActivation::none;
  bool output_final_state = false;
  /// L. By default that of the state which is given, or W-1.
  std::optional<int64_t> state_length{};
  /// A slot that means padding, as negative and out-of-range slots always do: zero output, and no state touched.
  std::optional<int64_t> null_slot{};
  VERGLAS_FIELDS(activation, output_final_state, state_length, null_slot)

  /// Floats are bfloat16, float16 or float32, each as it likes, and indices int32 or int64. All after `weight` are
  /// optional. N counts the states: B, or the sequences of `cu_seqlens`.
  template <class T>
  struct Inputs {
    T x{};              ///< [B,T,C]
    T weight{};         ///< [C,W]
    T bias{};           ///< [C]
    T initial_state{};  ///< [N,C,L]
    T cu_seqlens{};     ///< [N+1] token offsets of packed sequences, with B = 1
    /// [B,T]: each run of equal ids is a sequence, and a negative id is padding. A row's state enters its first
    /// sequence and leaves its last.
    T seq_idx{};
    T state_pool{};         ///< [slots,C,L], updated in place: both the initial and the final states
    T state_indices{};      ///< [N]: each state's slot; by default n
    T has_initial_state{};  ///< [N], bool: false starts from zero, whatever the slot holds
    /// [N], for speculation with L = W-1 + drafts. The history is the W-1 columns from `accepted - 1`. The slot then
    /// receives, from column 0, the last W-2 of those and the new tokens. More than L are refused, except with
    /// `cu_seqlens`, where the slot receives the last L. A negative count marks a sequence without drafts, whose
    /// state is the first W-1 columns.
    T num_accepted_tokens{};
    /// [N] tokens seen so far, which makes each slot a ring: token i of a sequence lies in column i mod L.
    T cache_seqlens{};
    /// As in `DeltaRule`, but an offset may be any number of tokens.
    T checkpoint_offsets{}, checkpoint_indices{};
    /// As in `DeltaRule`, with `draft_states` [R,D,C,L]. A token is convolved with its ancestors. Without parents, the
    /// states of a row may be sliding windows: D and L then have the same stride.
    T draft_states{}, draft_indices{}, draft_parents{};
    VERGLAS_FIELDS(x, weight, bias, initial_state, cu_seqlens, seq_idx, state_pool, state_indices, has_initial_state,
                   num_accepted_tokens, cache_seqlens, checkpoint_offsets, checkpoint_indices, draft_states,
                   draft_indices, draft_parents)
  };

  template <class T>
  struct Outputs {
    T y{};            ///< like x, and in its memory order; zero for tokens that are in no sequence
    T final_state{};  ///< if asked for: [N,C,L] in the dtype of `initial_state`, or of x
    VERGLAS_FIELDS(y, final_state)
  };

  Outputs<TensorSpec> infer(const Inputs<Operand>& in) const;
  void check_indices(const Inputs<TensorView>& in, const HostReader& read) const;
};

/// The gradients of `CausalConv1d`, each with the shape and dtype of its input.
struct CausalConv1dBackward {
  static constexpr std::string_view kName = "causal_conv1d_backward";

  ConvActivation activation = ConvActivation::none;
  /// False leaves out `d_weight` and `d_bias`, which are nearly half of the work of a wide filter.
  bool output_d_weights = true;
  VERGLAS_FIELDS(activation, output_d_weights)

  template <class T>
  struct Inputs {
    T x{}, weight{}, bias{}, initial_state{}, cu_seqlens{}, seq_idx{};
    T d_y{};            ///< like x
    T d_final_state{};  ///< optional: [N,C,L]
    VERGLAS_FIELDS(x, weight, bias, initial_state, cu_seqlens, seq_idx, d_y, d_final_state)
  };

  template <class T>
  struct Outputs {
    T d_x{}, d_weight{}, d_bias{}, d_initial_state{};
    VERGLAS_FIELDS(d_x, d_weight, d_bias, d_initial_state)
  };

  Outputs<TensorSpec> infer(const Inputs<Operand>& in) const;
  void check_indices(const Inputs<TensorView>& in, const HostReader& read) const;
};

}  // namespace verglas
