"""Mamba-2. For each sequence and head, with a P x N state S:

d   = clamp(softplus(dt_t + dt_bias), dt_min, dt_max)
S  <- exp(A d) S + d x_t B_t'
y_t = (S C_t + D x_t) silu(z_t)
"""

# mypy: disable-error-code="empty-body"

from typing import Any

import torch
from torch import Tensor

from verglas._declarations import implemented_by
from verglas.torch import _mamba2_operators as operators
from verglas.torch._fast_path import fast_path_for_any_shape
from verglas.torch._operator import autocast, needs_gradient
from verglas.torch._runtime import Engines


def _autocast(arguments: dict[str, Any]) -> dict[str, Any]:
    activations = ("x", "B", "C", "z", "d_y")
    return {name: autocast(x) if name in activations and x is not None else x for name, x in arguments.items()}


def _scan(name: str, arguments: dict[str, Any]) -> tuple[Tensor, Tensor | None]:
    recompute, trains = arguments.pop("recompute", False), needs_gradient(*arguments.values())
    if trains and (arguments.get("state_pool") is not None or arguments.get("checkpoints") is not None):
        raise ValueError(f"{name}: an input requires a gradient, but state_pool and checkpoints are forward only")
    outputs = operators.forward(**_autocast(arguments), output_saved=trains and not recompute)
    return outputs["y"], outputs.get("final_state")


def _summarize(name: str, arguments: dict[str, Any]) -> tuple[Tensor, Tensor]:
    operator = operators.summary if name == "mamba2_summary" else operators.summary_backward
    with torch.no_grad():
        log_decay, state = operator(**_autocast(arguments)).values()
    return log_decay, state


@fast_path_for_any_shape
@implemented_by(_scan)
def mamba2(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_min: float | None = None,
    dt_max: float | None = None,
    A_is_log: bool = False,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    seq_idx: Tensor | None = None,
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
) -> tuple[Tensor, Tensor | None]:
    """Mamba-2's scan, for training, prefill and decode. Returns y, like x, and the final state or None.

    Args:
        x: [B,T,H,P], with P from 1 to 512. x, B, C and z share a dtype: bfloat16, float16 or float32. Each other float
            may have any of those.
        dt: [B,T,H].
        A: [H], at most 0. A decay for each element of the state is Mamba-1, which Verglas does not have.
        B: [B,T,G,N], with N from 1 to 256. Head h uses group h // (H // G).
        C: like B.

    Keyword Args:
        D: [H] or [H,P].
        z: like x.
        dt_bias: [H].
        dt_softplus: pass dt + dt_bias through a softplus.
        dt_min: the least step. A clamped step has no gradient.
        dt_max: the largest step.
        A_is_log: A holds log(-A), as models store it.
        initial_state: [S,H,P,N] for S sequences. Zero by default.
        output_final_state: also return the final state, in the initial state's dtype or float32.
        cu_seqlens: [S+1] int32 or int64 offsets of packed sequences, with B = 1. Tokens in no sequence get zeros.
        seq_idx: instead, [B,T] ids. Where the id changes, the state restarts from zero. A row has one initial and one
            final state.
        batch_invariant: the bits of a sequence's results depend on that sequence alone.
        recompute: keep nothing but the inputs for the backward pass. Otherwise a GPU also keeps a state for every 128
            tokens, which with N = 128 is as large as x.
        engine: the engine to use, or a list of engines in order of preference.

    For serving, forward only:
        state_pool: [slots,H,P,N], updated in place, instead of the initial and the final state.
        state_indices: [S], the slot of each sequence. By default sequence n has slot n.
        null_slot: a slot that means padding, as negative ones and those past the pool do: zero output, no state.
        has_initial_state: bool [S]. False starts a sequence from zero, whatever its slot holds.
        num_accepted_tokens: [S], with `state_indices` [S,drafts]: start from slot [n, accepted[n] - 1], and store the
            state after token t in slot [n, t]. A negative count marks a sequence without drafts, in slot [n, 0].
        checkpoints: at least B (T // c) states. Receives the state after each full block of c tokens, sequence
            after sequence.
        checkpoint_every_n_tokens: c, a multiple of 64.
        checkpoint_offsets: instead, [S] multiples of 64. The state after that many of a sequence's tokens goes to its
            slot in `checkpoint_indices`. 0 means no checkpoint.
        checkpoint_indices: [S] other slots of `state_pool`. Padding means no checkpoint.
        draft_states: [R,drafts,...] states in the pool's dtype, instead of `num_accepted_tokens`. A sequence of
            drafts only reads its slot of the pool, and stores the state after token t at [row, t].
        draft_indices: [S], each sequence's row, by default n. A negative row marks a sequence without drafts.
        draft_parents: [S,drafts], the earlier token that each token follows, or -1. By default the drafts are a chain.
    """


@fast_path_for_any_shape
@implemented_by(_summarize)
def mamba2_summary(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    *,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_min: float | None = None,
    dt_max: float | None = None,
    A_is_log: bool = False,
    cu_seqlens: Tensor | None = None,
    batch_invariant: bool = False,
    engine: Engines = None,
) -> tuple[Tensor, Tensor]:
    """What each sequence, as a segment of a longer one, does to a state: S becomes exp(log_decay) S + state.

    Takes `mamba2`'s arguments. Returns `log_decay` [S,H] and `state` [S,H,P,N], in float32 and without gradients.
    """


@fast_path_for_any_shape
@implemented_by(_summarize)
def mamba2_summary_backward(
    d_y: Tensor,
    dt: Tensor,
    A: Tensor,
    C: Tensor,
    *,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_min: float | None = None,
    dt_max: float | None = None,
    A_is_log: bool = False,
    cu_seqlens: Tensor | None = None,
    batch_invariant: bool = False,
    engine: Engines = None,
) -> tuple[Tensor, Tensor]:
    """What each segment does to the gradient of the state after it: E becomes exp(log_decay) E + d_state.

    `d_y` is the gradient of the segment's y. Returns `log_decay` and `d_state`, as `mamba2_summary` does.
    """
