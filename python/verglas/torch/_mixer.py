"""What lies between a delta-rule layer's projections: convolution -> delta rule -> gated norm, as one op."""

# mypy: disable-error-code="empty-body"

from typing import Any

import torch
from torch import Tensor

from verglas._declarations import implemented_by
from verglas.torch._autograd import Arguments, Results
from verglas.torch._fast_path import fast_path_for_any_shape
from verglas.torch._operator import Operator, autocast, empty_like_each, gradients_like, needs_gradient, sequences_of
from verglas.torch._runtime import Engines
from verglas.torch._saved_states import are_worth_saving, empty_saved_states

State = tuple[Tensor, Tensor]
"""The convolution's state and the recurrence's, or a pool of each."""

_PROJECTIONS = ("projection", "z", "q", "k", "v", "beta", "g")
_PARAMETERS = ("conv_weight", "conv_bias", "A_log", "dt_bias", "norm_weight")
_PAIRS = {"initial_state": "conv_state", "state_pool": "conv_pool", "draft_states": "conv_draft_states"}
_DIFFERENTIABLE = (*_PROJECTIONS, *_PARAMETERS, "conv_state", "initial_state")


def value_size_of(conv_weight: Tensor, A_log: Tensor, k_heads: int, key_size: int, **_: Any) -> int:
    return (conv_weight.shape[0] - 2 * k_heads * key_size) // A_log.shape[0]


def empty_final_states(x: Tensor, state_shape: tuple[int, ...], a: Arguments) -> dict[str, Tensor]:
    """For the fake of a mixer with the arguments `a`. x is any [B,T,...] tensor of the activations' dtype."""
    if not a["output_final_state"]:
        return {}
    sequences = sequences_of(x, a["cu_seqlens"])
    return {
        "final_conv_state": x.new_empty(sequences, *a["conv_weight"].shape),
        "final_state": x.new_empty(sequences, *state_shape, dtype=torch.float32),
    } | empty_like_each(final_conv_state=a["conv_state"], final_state=a["initial_state"])


def _fake_forward(**a: Any) -> Results:
    x = a["projection"] if a["q"] is None else a["q"]
    rows, heads = x.shape[:2], a["A_log"].shape[0]
    size = value_size_of(**a)
    outputs: dict[str, Tensor | None] = {"y": x.new_empty(*rows, heads * size)}
    if a["output_saved"]:
        outputs["convolved"] = x.new_empty(*rows, a["conv_weight"].shape[0])
        outputs["o"] = None if a["norm_weight"] is None else x.new_empty(*rows, heads, size)
    if a["output_saved_states"]:
        outputs["saved_states"] = empty_saved_states(x, a["cu_seqlens"], a["variant"], heads, a["key_size"], size)
    state = (size, a["key_size"]) if a["state_v_first"] else (a["key_size"], size)
    return outputs | empty_final_states(x, (heads, *state), a)


mixer_backward = Operator("delta_mixer_backward", gradients_like(*_DIFFERENTIABLE))
mixer = Operator(
    "delta_mixer",
    _fake_forward,
    saves=(*_DIFFERENTIABLE, "cu_seqlens", "convolved", "o", "saved_states"),
    backward=mixer_backward.gradients,
)


def split_pairs(name: str, given: dict[str, Any]) -> None:
    """Move the first tensor of each pair among a mixer's arguments to the input that the convolution has for it."""
    for pair, first in _PAIRS.items():
        if (states := given.get(pair)) is None:
            continue
        if isinstance(states, Tensor) or len(states) != 2:
            raise TypeError(f"{name}: {pair} must be a pair: the convolution's tensor, and the recurrence's")
        given[first], given[pair] = states


def results_of(operator: Operator, given: dict[str, Any], **options: Any) -> tuple[Tensor, State | None]:
    out = given.pop("out", None)
    outputs = operator(**given, **options) if out is None else operator.into("y", out, **given, **options)
    return outputs["y"], (outputs["final_conv_state"], outputs["final_state"]) if "final_state" in outputs else None


def _mix(name: str, given: dict[str, Any]) -> tuple[Tensor, State | None]:
    for part in _PROJECTIONS:
        if (x := given.get(part)) is not None and not (part in ("beta", "g") and x.dtype == torch.float32):
            given[part] = autocast(x)
    split_pairs(name, given)
    recompute, trains = given.pop("recompute", False), needs_gradient(*given.values())
    first = given["projection"] if given.get("q") is None else given["q"]
    saves = trains and not recompute and first is not None and are_worth_saving(first, given.get("engine"))
    return results_of(mixer, given, output_saved=trains, output_saved_states=saves)


@fast_path_for_any_shape
@implemented_by(_mix)
def delta_mixer(
    projection: Tensor | None,
    conv_weight: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    norm_weight: Tensor | None = None,
    *,
    k_heads: int,
    key_size: int = 128,
    variant: str = "gated_delta_net",
    z: Tensor | None = None,
    q: Tensor | None = None,
    k: Tensor | None = None,
    v: Tensor | None = None,
    beta: Tensor | None = None,
    g: Tensor | None = None,
    conv_bias: Tensor | None = None,
    eps: float = 1e-6,
    gate_activation: str = "silu",
    scale: float | None = None,
    lower_bound: float | None = None,
    allow_neg_eigval: bool = False,
    batch_invariant: bool = False,
    recompute: bool = False,
    cu_seqlens: Tensor | None = None,
    initial_state: State | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    state_pool: State | None = None,
    state_indices: Tensor | None = None,
    null_slot: int | None = None,
    has_initial_state: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    checkpoints: Tensor | None = None,
    checkpoint_every_n_tokens: int | None = None,
    checkpoint_offsets: Tensor | None = None,
    checkpoint_indices: Tensor | None = None,
    draft_states: State | None = None,
    draft_indices: Tensor | None = None,
    draft_parents: Tensor | None = None,
    out: Tensor | None = None,
    engine: Engines = None,
) -> tuple[Tensor, State | None]:
    """All of a GDN or KDA layer between its projections. Returns y, [B,T,HV V], and the final state or None.

    q, k, v = silu(causal_conv1d(q, k, v))
    y = rms_norm(delta_rule(q, k, v, g, beta)) activation(z)

    The delta rule normalises q and k, and activates beta and g. The keywords that are not listed here are those of
    `gated_delta_net`.

    Args:
        projection: [B,T,*]: the channels of z, q, k, v, beta and g, in that order, without those that are given
            separately. None if all are.
        conv_weight: [C,W], with C = 2 H K + HV V.
        A_log: [HV].
        dt_bias: [G], with G = HV for GDN or HV K for KDA.
        norm_weight: [V]. Without it there is no norm and no z, and y is the delta rule's result.
        k_heads: H.
        key_size: K.
        variant: "gated_delta_net" or "kimi_delta_attention".
        z: [B,T,HV V].
        q: [B,T,H K]. q, k and v are given all or none, and then take a convolution each.
        k: [B,T,H K].
        v: [B,T,HV V].
        beta: [B,T,HV]. The projections share a dtype, but a separate beta or g may be float32.
        g: [B,T,G].
        conv_bias: [C].
        eps: the norm's.
        gate_activation: "silu" or "sigmoid", for z.
        initial_state: a pair: the convolution's, [N,C,L] with L >= W-1, and the delta rule's, [N,HV,K,V].
        output_final_state: also return such a pair. Without an initial state, L is W.
        state_pool: a pair, [slots,C,L] and [slots,HV,K,V], which is updated in place. Forward only.
        num_accepted_tokens: [N], with `state_indices` [N,D]. The convolution uses slot [n,0], and needs L >= W-2+D.
        checkpoint_offsets: both states go to the slots `checkpoint_indices`.
        draft_states: a pair, with rows of states like those of the two pools.
        out: receives y, and is returned as it. Forward only.
    """
