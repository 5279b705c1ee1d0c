"""Depthwise causal convolutions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from verglas.torch._fast_path import fast_path
from verglas.torch._library import autocast, define, gradients_by_input, in_order, refuse_second_derivative
from verglas.torch._runtime import run_op

_OPERANDS = ("x", "weight", "bias", "initial_state", "cu_seqlens", "seq_idx")
_SIGNATURE = "Tensor x, Tensor weight, Tensor? bias, Tensor? initial_state, Tensor? cu_seqlens, Tensor? seq_idx"
_POOL_OPERANDS = ("state_pool", "state_indices", "has_initial_state", "num_accepted_tokens", "cache_seqlens")
_B2B_OPERANDS = ("x", "weights_proj", "weights_mixer", "skip_bias")
_B2B_SIGNATURE = ", ".join(f"Tensor {name}" for name in _B2B_OPERANDS)


def _empty_in_order_of(x: Tensor, *_: Any) -> Tensor:
    batch, tokens, channels = x.shape
    if x.stride(1) == 1 and x.stride(2) != 1:
        return x.new_empty(batch, channels, tokens).transpose(1, 2)
    return x.new_empty(batch, tokens, channels)


def _causal_conv1d(*arguments: Any) -> list[Tensor]:
    *tensors, activation, output_final_state, state_length, engine = arguments
    options = {"activation": activation, "output_final_state": output_final_state, "state_length": state_length}
    outputs = run_op("causal_conv1d", dict(zip(_OPERANDS, tensors, strict=True)), options, engine)
    return in_order(outputs, "y", "final_state")


def _fake_forward(*arguments: Any) -> list[Tensor]:
    x, weight, _, initial_state, cu_seqlens, _, _, output_final_state, state_length, _ = arguments
    if not output_final_state:
        return [_empty_in_order_of(x)]
    if initial_state is not None:
        return [_empty_in_order_of(x), initial_state.new_empty(initial_state.shape)]
    states = x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    length = weight.shape[1] - 1 if state_length is None else state_length
    return [_empty_in_order_of(x), x.new_empty(states, x.shape[2], length)]


def _causal_conv1d_backward(*arguments: Any) -> list[Tensor]:
    *tensors, activation, output_d_weights, engine = arguments
    inputs = dict(zip((*_OPERANDS, "d_y", "d_final_state"), tensors, strict=True))
    options = {"activation": activation, "output_d_weights": output_d_weights}
    outputs = run_op("causal_conv1d_backward", inputs, options, engine)
    return in_order(outputs, "d_x", "d_weight", "d_bias", "d_initial_state")


def _differentiated(tensors: Sequence[Any], output_d_weights: bool) -> list[Any]:
    """x, weight, bias and the initial state, with None for those that get no gradient."""
    x, weight, bias, initial_state = tensors[:4]
    return [x, weight, bias, initial_state] if output_d_weights else [x, None, None, initial_state]


def _fake_backward(*arguments: Any) -> list[Tensor]:
    x, *others = _differentiated(arguments, output_d_weights=arguments[-2])
    return [_empty_in_order_of(x), *(t.new_empty(t.shape) for t in others if t is not None)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    *tensors, ctx.activation, _, _, ctx.engine = inputs
    ctx.save_for_backward(*tensors)


def _differentiate(ctx: Any, gradients: list[Tensor]) -> tuple[Tensor | None, ...]:
    tensors = ctx.saved_tensors
    d_final_state = gradients[1] if len(gradients) > 1 else None
    output_d_weights = any(ctx.needs_input_grad[1:3])
    results = _backward(*tensors, gradients[0], d_final_state, ctx.activation, output_d_weights, ctx.engine)
    return gradients_by_input(results, _differentiated(tensors, output_d_weights), others=6)


def _causal_conv1d_update(*arguments: Any) -> Tensor:
    *tensors, activation, null_slot, state_length, engine = arguments
    inputs = dict(zip(_OPERANDS + _POOL_OPERANDS, tensors, strict=True))
    options = {"activation": activation, "null_slot": null_slot, "state_length": state_length}
    return run_op("causal_conv1d", inputs, options, engine)["y"]


_forward = define(
    _causal_conv1d,
    _fake_forward,
    schema=f"({_SIGNATURE}, str activation, bool output_final_state, SymInt? state_length, str? engine) -> Tensor[]",
    backward=_differentiate,
    setup_context=_save,
)
_backward = define(
    _causal_conv1d_backward,
    _fake_backward,
    schema=f"({_SIGNATURE}, Tensor d_y, Tensor? d_final_state, str activation, bool output_d_weights, "
    "str? engine) -> Tensor[]",
    backward=refuse_second_derivative,
)
_update = define(
    _causal_conv1d_update,
    _empty_in_order_of,
    schema=f"({_SIGNATURE}, Tensor(a!) state_pool, Tensor? state_indices, Tensor? has_initial_state, "
    "Tensor? num_accepted_tokens, Tensor? cache_seqlens, str activation, int? null_slot, SymInt? state_length, "
    "str? engine) -> Tensor",
)


@fast_path
def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    cu_seqlens: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_length: int | None = None,
    state_pool: Tensor | None = None,
    state_indices: Tensor | None = None,
    null_slot: int | None = None,
    has_initial_state: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    cache_seqlens: Tensor | None = None,
    engine: str | None = None,
) -> tuple[Tensor, Tensor | None]:
    """A depthwise convolution over each token and those before it. Returns y and the final state or None.

    y[t,c] = activation(bias[c] + sum over j of weight[c,j] x[t - (W-1) + j, c])

    Args:
        x: [B,T,C] with any strides. y has its dtype and memory order. Floats are bfloat16, float16 or float32.
        weight: [C,W], with W from 2 to 256.
        bias: [C].
        activation: None, or "silu" (also called "swish").
        cu_seqlens: [N+1] offsets of packed sequences, with B = 1. Tokens in no sequence get zeros.
        seq_idx: [B,T]. Each run of equal ids is a sequence, and a negative id is padding. A row has one state, which
            enters its first sequence and leaves its last.
        initial_state: [N,C,L], the L >= W-1 inputs before each sequence, the newest last. Zero by default.
        output_final_state: also return the last L inputs.
        state_length: L, by default that of the state which is given, or W-1.
        state_pool: [slots,C,L], the initial states, which are replaced by the final ones. Forward only.
        state_indices: [N], each sequence's slot. A negative or out-of-range slot is padding, which gives zero output
            and touches no state.
        null_slot: another slot that means padding.
        has_initial_state: [N] bool. False starts from zero, whatever the slot holds.
        num_accepted_tokens: [N], for speculation with L = W-1 + drafts. The history starts at column `accepted - 1`.
        cache_seqlens: [N] tokens seen so far. Makes each slot a ring, with token i in column i mod L.
        engine: the one engine to use.
    """
    name = "none" if activation is None else "silu" if activation == "swish" else activation
    tensors = (autocast(x), weight, bias, initial_state, cu_seqlens, seq_idx)
    serving = (state_indices, has_initial_state, num_accepted_tokens, cache_seqlens)
    if state_pool is None:
        for option, value in zip((*_POOL_OPERANDS[1:], "null_slot"), (*serving, null_slot), strict=True):
            if value is not None:
                raise ValueError(f"causal_conv1d: {option} must not be given without state_pool")
        y, *states = _forward(*tensors, name, output_final_state, state_length, engine)
        return y, states[0] if states else None
    if output_final_state:
        raise ValueError("causal_conv1d: output_final_state must be false with state_pool, which receives the states")
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, weight, bias, state_pool)):
        raise ValueError("causal_conv1d: state_pool has no backward pass; use torch.no_grad(), or initial_state")
    return _update(*tensors, state_pool, *serving, name, null_slot, state_length, engine), None


def _b2b_causal_conv1d(*arguments: Any) -> Tensor:
    *tensors, engine = arguments
    return run_op("b2b_causal_conv1d", dict(zip(_B2B_OPERANDS, tensors, strict=True)), {}, engine)["y"]


def _b2b_causal_conv1d_backward(*arguments: Any) -> list[Tensor]:
    *tensors, output_d_weights, engine = arguments
    inputs = dict(zip((*_B2B_OPERANDS, "d_y"), tensors, strict=True))
    outputs = run_op("b2b_causal_conv1d_backward", inputs, {"output_d_weights": output_d_weights}, engine)
    return in_order(outputs, *(f"d_{name}" for name in _B2B_OPERANDS))


def _fake_b2b_backward(*arguments: Any) -> list[Tensor]:
    *tensors, _, output_d_weights, _ = arguments
    return [t.new_empty(t.shape) for t in (tensors if output_d_weights else tensors[:1])]


def _differentiate_b2b(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
    d_x, *d_weights = _b2b_backward(*ctx.saved_tensors, d_y, any(ctx.needs_input_grad[1:]), ctx.engine)
    return d_x, *(d_weights or [None] * 3), None


def _save_b2b(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.engine = inputs
    ctx.save_for_backward(*tensors)


_b2b_backward = define(
    _b2b_causal_conv1d_backward,
    _fake_b2b_backward,
    schema=f"({_B2B_SIGNATURE}, Tensor d_y, bool output_d_weights, str? engine) -> Tensor[]",
    backward=refuse_second_derivative,
)
_b2b_forward = define(
    _b2b_causal_conv1d,
    lambda x, *_: x.new_empty(x.shape[0], x.shape[1] // 3, x.shape[2]),
    schema=f"({_B2B_SIGNATURE}, str? engine) -> Tensor",
    backward=_differentiate_b2b,
    setup_context=_save_b2b,
)


@fast_path
def b2b_causal_conv1d(
    x: Tensor, weights_proj: Tensor, weights_mixer: Tensor, skip_bias: Tensor, *, engine: str | None = None
) -> Tensor:
    """Hyena's two convolutions as one kernel. Returns y, [B,D,T].

    With p = conv(x, weights_proj) and u = p[3c+1] p[3c+2], y[c] = p[3c] (conv(u, weights_mixer) + skip_bias[c] u).

    Args:
        x: [B,3D,T].
        weights_proj: [3D,Wp], with Wp from 2 to 32.
        weights_mixer: [D,Wm], with Wm from 2 to 256.
        skip_bias: [D].
        engine: the one engine to use.
    """
    y: Tensor = _b2b_forward(autocast(x), weights_proj, weights_mixer, skip_bias, engine)
    return y
