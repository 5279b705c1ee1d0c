// Delta-rule linear attention. For each sequence and value head, with a K x V state S (* is elementwise):
//
//   S <- diag(exp g_t) S
//   u  = w_t * v_t - S' (b_t * k_t)
//   S <- S + k_t u'
//   o_t = scale S' q_t
//
// The engines take the tokens in chunks, by the WY representation of arXiv 2406.06484; docs/delta_rule.md has the
// algebra. GDN is from arXiv 2412.06464, KDA from 2510.26692, and GDP from 2502.10297.
#pragma once

#include "verglas/op.h"

namespace verglas {

enum class DeltaVariant : uint8_t {
  /// GDN: g is a scalar for each head; b and w are both the scalar beta.
  gated_delta_net,
  /// KDA: g is a K-vector; b and w are both the scalar beta.
  kimi_delta_attention,
  /// GDN-2: g and b are K-vectors, and w is a V-vector.
  gated_delta_net_v2,
  /// GDP: as GDN, but each token decays once, updates `num_householder` times and reads once.
  gated_delta_product,
};

constexpr std::string_view enumerator_names(DeltaVariant /*tag*/) {
  return "gated_delta_net, kimi_delta_attention, gated_delta_net_v2, gated_delta_product";
}

struct DeltaRule {
  static constexpr std::string_view kName = "delta_rule";
  static constexpr std::string_view kInPlace = "state_pool, checkpoints, draft_states";
  /// The largest K, and the largest V.
  static constexpr int64_t kMaxHeadSize = 256, kMaxValueSize = 512;

  DeltaVariant variant = DeltaVariant::gated_delta_net;
  /// K^-0.5 if absent.
  std::optional<double> scale{};
  bool output_final_state = false;
  /// States are [N,HV,V,K] instead of [N,HV,K,V].
  bool state_v_first = false;
  /// Replace q and k by x / sqrt(sum(x^2) + 1e-6).
  bool use_qk_l2norm_in_kernel = false;
  /// Replace g by -exp(A_log) softplus(g + dt_bias), or with `lower_bound` by
  /// lower_bound sigmoid(exp(A_log) (g + dt_bias)).
  bool use_gate_in_kernel = false;
  std::optional<double> lower_bound{};
  /// Pass beta (or b and w) through a sigmoid. `allow_neg_eigval` then doubles beta (or b).
  bool use_beta_sigmoid_in_kernel = false;
  bool allow_neg_eigval = false;
  /// Make the bits of a sequence's results depend on that sequence alone.
  bool batch_invariant = false;
  /// n below. It is 1 for every variant but GDP.
  int64_t num_householder = 1;
  /// A slot of `state_pool` that means padding. Negative slots and those past the pool's end always do.
  std::optional<int64_t> null_slot{};
  /// c below, a multiple of 64.
  std::optional<int64_t> checkpoint_every_n_tokens{};
  /// Also give `saved_states`, with which `DeltaRuleBackward` does not scan the state again.
  bool output_saved_states = false;
  VERGLAS_FIELDS(variant, scale, output_final_state, state_v_first, use_qk_l2norm_in_kernel, use_gate_in_kernel,
                 lower_bound, use_beta_sigmoid_in_kernel, allow_neg_eigval, batch_invariant, num_householder, null_slot,
                 checkpoint_every_n_tokens, output_saved_states)

  /// q, k and v share one dtype: bfloat16, float16 or float32. The gates have that one or float32. States have any
  /// of the three.
  template <class T>
  struct Inputs {
    T q{};              ///< [B,T,H,K], or with a multiple of HV heads, which then share states
    T k{};              ///< [B,nT,H,K]
    T v{};              ///< [B,nT,HV,V]; value head h uses key head h / (HV/H)
    T g{};              ///< log decay, at most 0: [B,T,HV], or [B,T,HV,K] for KDA and GDN-2
    T beta{};           ///< [B,nT,HV]; not for GDN-2
    T b{};              ///< [B,T,HV,K]; GDN-2 only
    T w{};              ///< [B,T,HV,V]; GDN-2 only
    T initial_state{};  ///< optional: [N,HV,K,V], where N counts the sequences
    T cu_seqlens{};     ///< optional, int32 or int64: [N+1] token offsets of packed sequences, with B = 1
    T A_log{};          ///< optional: [HV]
    T dt_bias{};        ///< optional: [HV], or [HV,K] or [HV K] for a vector gate

    // For serving, and all optional.
    /// In place of the initial and final states: [slots,HV,K,V]. A sequence whose slot is
    /// padding has zero output and touches no state.
    T state_pool{};
    /// [N]: each sequence's slot. Without it, sequence n has slot n.
    T state_indices{};
    /// bool [N]: false starts a sequence from zero, whatever its slot holds.
    T has_initial_state{};
    /// [N], with `state_indices` [N,D]: start from slot [n,accepted[n]-1], and store the state after token t in slot
    /// [n,t], if there is one. A negative count marks a sequence without drafts, whose slot is [n,0].
    T num_accepted_tokens{};
    /// At least B floor(T/c) states. Receives the state after each full block of c tokens,
    /// sequence after sequence. The places of a sequence that is padding are skipped.
    T checkpoints{};
    /// Instead, both [N]: the state after the first `checkpoint_offsets[n]` tokens, a multiple of 64, goes to slot
    /// `checkpoint_indices[n]` of the pool. An offset of 0 or a slot that is padding means no checkpoint.
    T checkpoint_offsets{}, checkpoint_indices{};
    /// Instead of `num_accepted_tokens`, in the pool's dtype: [R,D,HV,K,V]. A sequence of up to D drafts only reads its
    /// slot of the pool, and stores the state after token t at [row,t].
    T draft_states{};
    /// [N]: each sequence's row, by default n. A negative row marks a sequence without drafts.
    T draft_indices{};
    /// [N,D]: the earlier token whose state each token starts from, or -1 for the pool's. By default the token before.
    T draft_parents{};
    VERGLAS_FIELDS(q, k, v, g, beta, b, w, initial_state, cu_seqlens, A_log, dt_bias, state_pool, state_indices,
                   has_initial_state, num_accepted_tokens, checkpoints, checkpoint_offsets, checkpoint_indices,
                   draft_states, draft_indices, draft_parents)
  };

  template <class T>
  struct Outputs {
    T o{};            ///< [B,T,max(HV, q's heads),V] in v's dtype; zero for tokens that are in no sequence
    T final_state{};  ///< if asked for: like `initial_state`, and float32 without one
    /// If asked for, and only on a GPU: bytes whose layout is the engine's own. Give them unchanged to the backward op,
    /// with the same inputs, options and engines.
    T saved_states{};
    VERGLAS_FIELDS(o, final_state, saved_states)
  };

  std::string_view label() const;
  Outputs<TensorSpec> infer(const Inputs<Operand>& in) const;
  void check_indices(const Inputs<TensorView>& in, const HostReader& read) const;
};

// The ops below have the options of `DeltaRule`, as in `DeltaRuleBackward{op}`, and its rules on the inputs they share.

/// The gradients of every float input.
struct DeltaRuleBackward : DeltaRule {
  static constexpr std::string_view kName = "delta_rule_backward";

  template <class T>
  struct Inputs {
    T q{}, k{}, v{}, g{}, beta{}, b{}, w{}, initial_state{}, cu_seqlens{}, A_log{}, dt_bias{};
    T d_o{};            ///< like o
    T d_final_state{};  ///< optional: of a state's shape
    T saved_states{};   ///< optional, from the forward op. Without it the states are computed again
    VERGLAS_FIELDS(q, k, v, g, beta, b, w, initial_state, cu_seqlens, A_log, dt_bias, d_o, d_final_state, saved_states)
  };

  /// Each has its input's shape and dtype, and is absent if that is. Tokens in no sequence get zeros.
  template <class T>
  struct Outputs {
    T d_q{}, d_k{}, d_v{}, d_g{}, d_beta{}, d_b{}, d_w{}, d_initial_state{}, d_A_log{}, d_dt_bias{};
    VERGLAS_FIELDS(d_q, d_k, d_v, d_g, d_beta, d_b, d_w, d_initial_state, d_A_log, d_dt_bias)
  };

  std::string_view label() const;
  Outputs<TensorSpec> infer(const Inputs<Operand>& in) const;
  void check_indices(const Inputs<TensorView>& in, const HostReader& read) const;
};

/// What each sequence, as a segment of a longer one, does to a state: S becomes M S + N.
struct DeltaRuleSummary : DeltaRule {
  static constexpr std::string_view kName = "delta_rule_summary";

  template <class T>
  struct Inputs {
    T q{}, k{}, v{}, g{}, beta{}, b{}, w{}, cu_seqlens{}, A_log{}, dt_bias{};
    VERGLAS_FIELDS(q, k, v, g, beta, b, w, cu_seqlens, A_log, dt_bias)
  };

  /// float32. With `state_v_first` both are transposed, like the states.
  template <class T>
  struct Outputs {
    T transition{};  ///< M: [N,HV,K,K]
    T state{};       ///< N, the final state after a zero one: [N,HV,K,V]
    VERGLAS_FIELDS(transition, state)
  };

  std::string_view label() const;
  Outputs<TensorSpec> infer(const Inputs<Operand>& in) const;
  void check_indices(const Inputs<TensorView>& in, const HostReader& read) const;
};

/// What each segment does to the gradient of the state after it: D becomes M' D + d_state, with the summary's M.
struct DeltaRuleSummaryBackward : DeltaRule {
  static constexpr std::string_view kName = "delta_rule_summary_backward";

  template <class T>
  struct Inputs {
    T q{}, k{}, v{}, g{}, beta{}, b{}, w{}, cu_seqlens{}, A_log{}, dt_bias{};
    T d_o{};  ///< like o
    VERGLAS_FIELDS(q, k, v, g, beta, b, w, cu_seqlens, A_log, dt_bias, d_o)
  };

  template <class T>
  struct Outputs {
    T d_state{};  ///< float32, of a state's shape
    VERGLAS_FIELDS(d_state)
  };

  std::string_view label() const;
  Outputs<TensorSpec> infer(const Inputs<Operand>& in) const;
  void check_indices(const Inputs<TensorView>& in, const HostReader& read) const;
};

}  // namespace verglas
