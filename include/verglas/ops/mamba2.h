// Mamba-2, from arXiv 2405.21060. For each sequence and head, with a P x N state S:
//
//   d   = clamp(softplus(dt_t + dt_bias), dt_min, dt_max)
//   S  <- exp(A d) S + d x_t B_t'
//   y_t = (S C_t + D x_t) silu(z_t)
//
// The engines take the tokens in chunks; docs/mamba2.md has the algebra. Mamba-1, which has a decay for each element of
// the state, is a different recurrence, and Verglas does not have it.
#pragma once

#include "verglas/op.h"

namespace verglas {

struct Mamba2 {
  static constexpr std::string_view kName = "mamba2";
  static constexpr std::string_view kInPlace = "state_pool, checkpoints, draft_states";
  /// The largest P, and the largest N.
  static constexpr int64_t kMaxHeadSize = 512, kMaxStateSize = 256;

  /// Without it the softplus is left out.
  bool dt_softplus = false;
  /// The bounds of d. A clamped d has no gradient.
  std::optional<double> dt_min{}, dt_max{};
  /// The input A holds log(-A), as models store it.
  bool A_is_log = false;
  bool output_final_state = false;
  /// Also give `saved_states`, which spare `Mamba2Backward` a pass.
  bool output_saved = false;
  /// Make the bits of a sequence's results depend on that sequence alone.
  bool batch_invariant = false;
  /// A slot of `state_pool` that means padding. Negative slots and those past the pool's end always do.
  std::optional<int64_t> null_slot{};
  /// A multiple of 64.
  std::optional<int64_t> checkpoint_every_n_tokens{};
  VERGLAS_FIELDS(dt_softplus, dt_min, dt_max, A_is_log, output_final_state, output_saved, batch_invariant, null_slot,
                 checkpoint_every_n_tokens)

  /// x, B, C and z share one dtype: bfloat16, float16 or float32. Each other float has any of those. A state is
  /// [H,P,N], and S counts the sequences: the rows of the batch, or those of `cu_seqlens`.
  template <class T>
  struct Inputs {
    T x{};       ///< [B,T,H,P]
    T dt{};      ///< [B,T,H]
    T A{};       ///< [H], at most 0
    T B{}, C{};  ///< [B,T,G,N]; head h uses group h / (H/G)

    // All that follow are optional.
    T D{};              ///< [H] or [H,P]
    T z{};              ///< like x
    T dt_bias{};        ///< [H]
    T initial_state{};  ///< [S,H,P,N]
    T cu_seqlens{};     ///< int32 or int64: [S+1] token offsets of packed sequences, with B = 1
    /// Instead, int32 or int64 [B,T]: where the id changes, the state restarts from zero, and not even a NaN passes.
    /// A row has one initial and one final state.
    T seq_idx{};
    /// For serving, as in `DeltaRule`.
    T state_pool{}, state_indices{}, has_initial_state{}, num_accepted_tokens{}, checkpoints{};
    T checkpoint_offsets{}, checkpoint_indices{}, draft_states{}, draft_indices{}, draft_parents{};
    VERGLAS_FIELDS(x, dt, A, B, C, D, z, dt_bias, initial_state, cu_seqlens, seq_idx, state_pool, state_indices,
                   has_initial_state, num_accepted_tokens, checkpoints, checkpoint_offsets, checkpoint_indices,
                   draft_states, draft_indices, draft_parents)
  };

  template <class T>
  struct Outputs {
    T y{};            ///< like x; zero for tokens that are in no sequence
    T final_state{};  ///< if asked for: like `initial_state`, and float32 without one
    /// If asked for, and only on a GPU: the state before every 128 tokens, in the kernels' own layout. It can only be
    /// written dense, and parts of it may stay unwritten.
    T saved_states{};
    VERGLAS_FIELDS(y, final_state, saved_states)
  };

  Outputs<TensorSpec> infer(const Inputs<Operand>& in) const;
  void check_indices(const Inputs<TensorView>& in, const HostReader& read) const;
};

// The ops below have the options of `Mamba2`, as in `Mamba2Backward{op}`, and its rules on the inputs they share.

/// The gradients of every float input.
struct Mamba2Backward : Mamba2 {
  static constexpr std::string_view kName = "mamba2_backward";

  template <class T>
  struct Inputs {
    T x{}, dt{}, A{}, B{}, C{}, D{}, z{}, dt_bias{}, initial_state{}, cu_seqlens{}, seq_idx{};
    T saved_states{};   ///< optional: what the forward op saved. Without them the states are computed again
    T d_y{};            ///< like x
    T d_final_state{};  ///< optional: [S,H,P,N]
    VERGLAS_FIELDS(x, dt, A, B, C, D, z, dt_bias, initial_state, cu_seqlens, seq_idx, saved_states, d_y, d_final_state)
  };

  /// Each has its input's shape and dtype, and is absent if that is. Tokens in no sequence get zeros.
  template <class T>
  struct Outputs {
    T d_x{}, d_dt{}, d_A{}, d_B{}, d_C{}, d_D{}, d_z{}, d_dt_bias{}, d_initial_state{};
    VERGLAS_FIELDS(d_x, d_dt, d_A, d_B, d_C, d_D, d_z, d_dt_bias, d_initial_state)
  };

  Outputs<TensorSpec> infer(const Inputs<Operand>& in) const;
  void check_indices(const Inputs<TensorView>& in, const HostReader& read) const;
};

/// What each sequence, as a segment of a longer one, does to a state: S becomes exp(log_decay) S + state.
struct Mamba2Summary : Mamba2 {
  static constexpr std::string_view kName = "mamba2_summary";

  template <class T>
  struct Inputs {
    T x{}, dt{}, A{}, B{}, dt_bias{}, cu_seqlens{};
    VERGLAS_FIELDS(x, dt, A, B, dt_bias, cu_seqlens)
  };

  /// float32.
  template <class T>
  struct Outputs {
    T log_decay{};  ///< [S,H]: the sum of A d, in which a term below -88 may count as -88
    T state{};      ///< [S,H,P,N]: the final state after a zero one
    VERGLAS_FIELDS(log_decay, state)
  };

  Outputs<TensorSpec> infer(const Inputs<Operand>& in) const;
  void check_indices(const Inputs<TensorView>& in, const HostReader& read) const;
};

/// What each segment does to the gradient of the state after it: E becomes exp(log_decay) E + d_state.
struct Mamba2SummaryBackward : Mamba2 {
  static constexpr std::string_view kName = "mamba2_summary_backward";

  template <class T>
  struct Inputs {
    T d_y{};  ///< in the place of x
    T dt{}, A{}, C{}, z{}, dt_bias{}, cu_seqlens{};
    VERGLAS_FIELDS(d_y, dt, A, C, z, dt_bias, cu_seqlens)
  };

  /// As in `Mamba2Summary`.
  template <class T>
  struct Outputs {
    T log_decay{}, d_state{};
    VERGLAS_FIELDS(log_decay, d_state)
  };

  Outputs<TensorSpec> infer(const Inputs<Operand>& in) const;
  void check_indices(const Inputs<TensorView>& in, const HostReader& read) const;
};

}  // namespace verglas
