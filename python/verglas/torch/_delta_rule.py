"""Delta-rule linear attention. For each sequence and value head, with a K x V state S (* is elementwise):

S <- diag(exp g_t) S
S <- S + k_t (w_t * v_t - S' (b_t * k_t))'
o_t = scale S' q_t
"""

# mypy: disable-error-code="empty-body"

from typing import Any

import torch
from torch import Tensor

from verglas._declarations import implemented_by
from verglas.torch import _delta_operators as operators
from verglas.torch._fast_path import fast_path_for_any_shape
from verglas.torch._operator import autocast, needs_gradient
from verglas.torch._runtime import Engines
from verglas.torch._saved_states import are_worth_saving

Result = tuple[Tensor, Tensor | None]


def _autocast(arguments: dict[str, Any]) -> dict[str, Any]:
    """Under autocast q, k and v are cast, and gates stay in float32 or follow them."""
    for name in ("q", "k", "v", "d_o", "g", "beta", "b", "w"):
        x = arguments.get(name)
        if x is not None and (name in ("q", "k", "v", "d_o") or x.dtype != torch.float32):
            arguments[name] = autocast(x)
    return arguments


def _attend(variant: str, arguments: dict[str, Any]) -> Result:
    recompute, trains = arguments.pop("recompute", False), needs_gradient(*arguments.values())
    if trains and (arguments.get("state_pool") is not None or arguments.get("checkpoints") is not None):
        raise ValueError(f"{variant}: an input requires a gradient, but state_pool and checkpoints are forward only")
    arguments = _autocast(arguments)
    saves = trains and not recompute and are_worth_saving(arguments["q"], arguments.get("engine"))
    outputs = operators.forward(**arguments, variant=variant, output_saved_states=saves)
    return outputs["o"], outputs.get("final_state")


@fast_path_for_any_shape
@implemented_by(_attend)
def gated_delta_net(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    batch_invariant: bool = False,
    recompute: bool = False,
    engine: Engines = None,
    state_pool: Tensor | None = None,
    state_indices: Tensor | None = None,
    null_slot: int | None = None,
    has_initial_state: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    checkpoints: Tensor | None = None,
    checkpoint_every_n_tokens: int | None = None,
    checkpoint_offsets: Tensor | None = None,
    checkpoint_indices: Tensor | None = None,
    draft_states: Tensor | None = None,
    draft_indices: Tensor | None = None,
    draft_parents: Tensor | None = None,
) -> Result:
    """Gated DeltaNet: one decay for each head, with b = w = beta. Returns o and the final state or None.

    Args:
        q: [B,T,H,K], or with a multiple of HV heads, which then share states and set o's head count.
        k: [B,T,H,K]. K is from 1 to 256.
        v: [B,T,HV,V], like o. HV is a multiple of H, and V is from 1 to 512. q, k and v share a dtype: bfloat16,
            float16 or float32.
        g: [B,T,HV], the log of the decay, at most 0. Gates are float32 or of q's dtype.
        beta: [B,T,HV], from 0 to 2.

    Keyword Args:
        scale: K ** -0.5 by default.
        initial_state: [N,HV,K,V] for N sequences, in any of the three dtypes. Zero by default.
        output_final_state: also return the final state, in the initial state's dtype or float32.
        state_v_first: states are [N,HV,V,K].
        cu_seqlens: [N+1] int32 or int64 offsets of packed sequences, with B = 1. Tokens in no sequence get zeros.
        use_qk_l2norm_in_kernel: replace q and k by x / sqrt(sum(x^2) + 1e-6).
        use_gate_in_kernel: replace g by -exp(A_log) softplus(g + dt_bias).
        A_log: [HV]. Zero by default.
        dt_bias: [HV], or for a vector gate also [HV,K] or [HV K]. Zero by default.
        lower_bound: with `use_gate_in_kernel`, replace g by lower_bound sigmoid(exp(A_log) (g + dt_bias)) instead.
        use_beta_sigmoid_in_kernel: pass beta, or b and w, through a sigmoid.
        allow_neg_eigval: then double beta, or b.
        batch_invariant: the bits of a sequence's results depend on that sequence alone.
        recompute: keep nothing but the inputs for the backward pass, which then scans the state again. Otherwise
            `hopper` also keeps up to 800 bytes for each token and head of size 128, or 1400 with a vector gate.
        engine: the engine to use, or a list of engines in order of preference.

    For serving, forward only:
        state_pool: [slots,HV,K,V], updated in place, instead of the initial and the final state.
        state_indices: [N], the slot of each sequence. By default sequence n has slot n.
        null_slot: a slot that means padding, as negative ones and those past the pool do: zero output, no state.
        has_initial_state: bool [N]. False starts a sequence from zero, whatever its slot holds.
        num_accepted_tokens: [N], with `state_indices` [N,D]: start from slot [n, accepted[n] - 1], and store the
            state after token t in slot [n, t]. A negative count marks a sequence without drafts, in slot [n, 0].
        checkpoints: at least B (T // c) states. Receives the state after each full block of c tokens, sequence
            after sequence.
        checkpoint_every_n_tokens: c, a multiple of 64.
        checkpoint_offsets: instead, [N] multiples of 64. The state after that many of a sequence's tokens goes to its
            slot in `checkpoint_indices`. 0 means no checkpoint.
        checkpoint_indices: [N] other slots of `state_pool`. Padding means no checkpoint.
        draft_states: [R,D,...] states in the pool's dtype, instead of `num_accepted_tokens`. A sequence of up to D
            drafts only reads its slot of the pool, and stores the state after token t at [row, t].
        draft_indices: [N], each sequence's row, by default n. A negative row marks a sequence without drafts.
        draft_parents: [N,D], the earlier token that each token follows, or -1. By default the drafts are a chain.
    """


@fast_path_for_any_shape
@implemented_by(_attend)
def kimi_delta_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    batch_invariant: bool = False,
    recompute: bool = False,
    engine: Engines = None,
    state_pool: Tensor | None = None,
    state_indices: Tensor | None = None,
    null_slot: int | None = None,
    has_initial_state: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    checkpoints: Tensor | None = None,
    checkpoint_every_n_tokens: int | None = None,
    checkpoint_offsets: Tensor | None = None,
    checkpoint_indices: Tensor | None = None,
    draft_states: Tensor | None = None,
    draft_indices: Tensor | None = None,
    draft_parents: Tensor | None = None,
) -> Result:
    """KDA: as `gated_delta_net`, with one decay for each channel of the keys. g is [B,T,HV,K]."""


@fast_path_for_any_shape
@implemented_by(_attend)
def gated_delta_net_v2(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    b: Tensor,
    w: Tensor,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    batch_invariant: bool = False,
    recompute: bool = False,
    engine: Engines = None,
    state_pool: Tensor | None = None,
    state_indices: Tensor | None = None,
    null_slot: int | None = None,
    has_initial_state: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    checkpoints: Tensor | None = None,
    checkpoint_every_n_tokens: int | None = None,
    checkpoint_offsets: Tensor | None = None,
    checkpoint_indices: Tensor | None = None,
    draft_states: Tensor | None = None,
    draft_indices: Tensor | None = None,
    draft_parents: Tensor | None = None,
) -> Result:
    """GDN-2: as `gated_delta_net`, with a decay g and an erase gate b, [B,T,HV,K], and a write gate w, [B,T,HV,V]."""


@fast_path_for_any_shape
@implemented_by(_attend)
def gated_delta_product(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    num_householder: int,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    batch_invariant: bool = False,
    recompute: bool = False,
    engine: Engines = None,
    state_pool: Tensor | None = None,
    state_indices: Tensor | None = None,
    null_slot: int | None = None,
    has_initial_state: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    checkpoints: Tensor | None = None,
    checkpoint_every_n_tokens: int | None = None,
    checkpoint_offsets: Tensor | None = None,
    checkpoint_indices: Tensor | None = None,
    draft_states: Tensor | None = None,
    draft_indices: Tensor | None = None,
    draft_parents: Tensor | None = None,
) -> Result:
    """GDP: as `gated_delta_net`, but a token decays once, updates `num_householder` times and reads once.

    k, v and beta have that many rows for each token. `cu_seqlens` counts tokens.
    """


def _summarise(name: str, arguments: dict[str, Any]) -> Tensor | tuple[Tensor, Tensor]:
    if arguments.get("b") is not None:
        variant = "gated_delta_net_v2"
    elif arguments["g"].dim() == 4:
        variant = "kimi_delta_attention"
    else:
        variant = "gated_delta_net" if arguments.get("num_householder", 1) == 1 else "gated_delta_product"
    if name == "delta_rule_summary_backward":
        return operators.summary_backward(**_autocast(arguments), variant=variant)["d_state"]
    outputs = operators.summary(**_autocast(arguments), variant=variant)
    return outputs["transition"], outputs["state"]


@torch.no_grad()
@implemented_by(_summarise)
def delta_rule_summary(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None = None,
    *,
    b: Tensor | None = None,
    w: Tensor | None = None,
    num_householder: int = 1,
    scale: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    batch_invariant: bool = False,
    engine: Engines = None,
) -> tuple[Tensor, Tensor]:
    """M and N, such that each sequence, as a segment of a longer one, takes a state S to M @ S + N.

    The gates select the variant. M is [N,HV,K,K] and N has a state's shape; both are float32, outside autograd. With
    `state_v_first` both are transposed, and S goes to S @ M + N.
    """


@torch.no_grad()
@implemented_by(_summarise)
def delta_rule_summary_backward(
    d_o: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None = None,
    *,
    b: Tensor | None = None,
    w: Tensor | None = None,
    num_householder: int = 1,
    scale: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    batch_invariant: bool = False,
    engine: Engines = None,
) -> Tensor:
    """The gradient that `d_o` alone gives the state that enters each segment.

    With D the gradient of the state that leaves, and M from `delta_rule_summary`, the whole gradient is this plus
    M.mT @ D, or plus D @ M.mT with `state_v_first`.
    """
