"""What lies between a delta-rule layer's projections: convolution -> delta rule -> gated norm, as one op."""

from typing import Any

import torch
from torch import Tensor

from verglas.torch._autograd import Results
from verglas.torch._fast_path import fast_path_for_any_shape
from verglas.torch._operator import Operator, autocast, empty_like_each, needs_gradient
from verglas.torch._runtime import Engines
from verglas.torch._saved_states import are_worth_saving, empty_saved_states

State = tuple[Tensor, Tensor]
"""The convolution's state and the recurrence's, or a pool of each."""

_PROJECTIONS = ("projection", "z", "q", "k", "v", "beta", "g")
_PARAMETERS = ("conv_weight", "conv_bias", "A_log", "dt_bias", "norm_weight")
_DIFFERENTIABLE = (*_PROJECTIONS, *_PARAMETERS, "conv_state", "initial_state")


def _fake_forward(conv_weight: Tensor, conv_state: Tensor | None, initial_state: Tensor | None, **a: Any) -> Results:
    x = a["projection"] if a["q"] is None else a["q"]
    rows, heads, size = x.shape[:2], a["A_log"].shape[0], a["norm_weight"].shape[0]
    outputs: dict[str, Tensor | None] = {"y": x.new_empty(*rows, heads * size)}
    if a["output_saved"]:
        outputs |= {"convolved": x.new_empty(*rows, conv_weight.shape[0]), "o": x.new_empty(*rows, heads, size)}
    if a["output_saved_states"]:
        outputs["saved_states"] = empty_saved_states(x, a["variant"], rows[0] * rows[1] * heads, a["key_size"], size)
    if not a["output_final_state"]:
        return outputs
    sequences = rows[0] if a["cu_seqlens"] is None else a["cu_seqlens"].shape[0] - 1
    state = (size, a["key_size"]) if a["state_v_first"] else (a["key_size"], size)
    outputs["final_conv_state"] = x.new_empty(sequences, *conv_weight.shape)
    outputs["final_state"] = x.new_empty(sequences, heads, *state, dtype=torch.float32)
    return outputs | empty_like_each(final_conv_state=conv_state, final_state=initial_state)


mixer_backward = Operator(
    "delta_mixer_backward", lambda **a: empty_like_each(**{f"d_{x}": a[x] for x in _DIFFERENTIABLE})
)
mixer = Operator(
    "delta_mixer",
    _fake_forward,
    saves=(*_DIFFERENTIABLE, "cu_seqlens", "convolved", "o", "saved_states"),
    backward=mixer_backward.gradients,
)


def pair_of(name: str, states: State | None) -> tuple[Tensor | None, Tensor | None]:
    if states is None:
        return None, None
    if isinstance(states, Tensor) or len(states) != 2:
        raise TypeError(f"{name} must be a pair: the convolution's tensor, and the recurrence's")
    return states


@fast_path_for_any_shape
def delta_mixer(
    projection: Tensor | None,
    conv_weight: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    norm_weight: Tensor,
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
        norm_weight: [V].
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
    """
    inputs = {"projection": projection, "z": z, "q": q, "k": k, "v": v, "beta": beta, "g": g}
    for name, x in inputs.items():
        if x is not None and not (name in ("beta", "g") and x.dtype == torch.float32):
            inputs[name] = autocast(x)
    inputs |= dict(zip(_PARAMETERS, (conv_weight, conv_bias, A_log, dt_bias, norm_weight), strict=True))
    inputs["conv_state"], inputs["initial_state"] = pair_of("delta_mixer: initial_state", initial_state)
    inputs["conv_pool"], inputs["state_pool"] = pair_of("delta_mixer: state_pool", state_pool)
    trains, first = needs_gradient(*inputs.values()), inputs["projection" if q is None else "q"]
    outputs = mixer(
        **inputs,
        cu_seqlens=cu_seqlens,
        state_indices=state_indices,
        has_initial_state=has_initial_state,
        num_accepted_tokens=num_accepted_tokens,
        checkpoints=checkpoints,
        variant=variant,
        k_heads=k_heads,
        key_size=key_size,
        eps=eps,
        gate_activation=gate_activation,
        output_final_state=output_final_state,
        output_saved=trains,
        output_saved_states=trains and not recompute and first is not None and are_worth_saving(first, engine),
        allow_neg_eigval=allow_neg_eigval,
        state_v_first=state_v_first,
        batch_invariant=batch_invariant,
        scale=scale,
        lower_bound=lower_bound,
        null_slot=null_slot,
        checkpoint_every_n_tokens=checkpoint_every_n_tokens,
        engine=engine,
    )
    return outputs["y"], (outputs["final_conv_state"], outputs["final_state"]) if output_final_state else None
