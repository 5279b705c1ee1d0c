"""Depthwise causal convolutions."""

from collections.abc import Collection
from typing import Any

from torch import Tensor

from verglas.torch._autograd import Arguments, Results
from verglas.torch._fast_path import fast_path_for_any_shape
from verglas.torch._operator import Operator, autocast, empty_like_each, needs_gradient, sequences_of
from verglas.torch._runtime import Engines

_B2B_WEIGHTS = ("weights_proj", "weights_mixer", "skip_bias")


def _empty_in_order_of(x: Tensor) -> Tensor:
    batch, tokens, channels = x.shape
    if x.stride(1) == 1 and x.stride(2) != 1:
        return x.new_empty(batch, channels, tokens).transpose(1, 2)
    return x.new_empty(batch, tokens, channels)


def _fake_forward(x: Tensor, weight: Tensor, initial_state: Tensor | None, **others: Any) -> Results:
    outputs = {"y": _empty_in_order_of(x)}
    if not others["output_final_state"]:
        return outputs
    if initial_state is not None:
        return outputs | empty_like_each(final_state=initial_state)
    length = weight.shape[1] - 1 if others["state_length"] is None else others["state_length"]
    return outputs | {"final_state": x.new_empty(sequences_of(x, others["cu_seqlens"]), x.shape[2], length)}


def _fake_backward(x: Tensor, weight: Tensor, bias: Tensor | None, output_d_weights: bool, **others: Any) -> Results:
    outputs = {"d_x": _empty_in_order_of(x)} | empty_like_each(d_initial_state=others["initial_state"])
    return outputs | empty_like_each(d_weight=weight, d_bias=bias) if output_d_weights else outputs


def _fake_b2b_backward(output_d_weights: bool, **others: Any) -> Results:
    return empty_like_each(**{f"d_{name}": others[name] for name in ("x", *(_B2B_WEIGHTS if output_d_weights else ()))})


def _with_d_weights(given: Arguments, needed: Collection[str], weights: Collection[str]) -> Arguments:
    return given | {"output_d_weights": any(name in needed for name in weights)}


conv_backward = Operator("causal_conv1d_backward", _fake_backward)
conv = Operator(
    "causal_conv1d",
    _fake_forward,
    saves=("x", "weight", "bias", "initial_state", "cu_seqlens", "seq_idx"),
    backward=lambda given, needed: conv_backward.gradients(_with_d_weights(given, needed, ("weight", "bias")), needed),
)
b2b_backward = Operator("b2b_causal_conv1d_backward", _fake_b2b_backward)
b2b = Operator(
    "b2b_causal_conv1d",
    lambda x, **_: {"y": x.new_empty(x.shape[0], x.shape[1] // 3, x.shape[2])},
    saves=("x", *_B2B_WEIGHTS),
    backward=lambda given, needed: b2b_backward.gradients(_with_d_weights(given, needed, _B2B_WEIGHTS), needed),
)


@fast_path_for_any_shape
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
    checkpoint_offsets: Tensor | None = None,
    checkpoint_indices: Tensor | None = None,
    draft_states: Tensor | None = None,
    draft_indices: Tensor | None = None,
    draft_parents: Tensor | None = None,
    engine: Engines = None,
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
            A negative count marks a sequence without drafts, whose state is the first W-1 columns.
        cache_seqlens: [N] tokens seen so far. Makes each slot a ring, with token i in column i mod L.
        checkpoint_offsets: [N]. The state after that many of a sequence's tokens goes to its slot in
            `checkpoint_indices`. 0 means no checkpoint.
        checkpoint_indices: [N] other slots of `state_pool`. Padding means no checkpoint.
        draft_states: [R,D,C,L] in the pool's dtype, instead of `num_accepted_tokens`. A sequence of up to D drafts only
            reads its slot of the pool, and stores the state after token t at [row, t]. Without parents, the states of
            a row may be sliding windows of one buffer.
        draft_indices: [N], each sequence's row, by default n. A negative row marks a sequence without drafts.
        draft_parents: [N,D], the earlier token that each token follows, or -1. By default the drafts are a chain.
        engine: the engine to use, or a list of engines in order of preference.
    """
    serving = {
        "state_indices": state_indices,
        "has_initial_state": has_initial_state,
        "num_accepted_tokens": num_accepted_tokens,
        "cache_seqlens": cache_seqlens,
        "checkpoint_offsets": checkpoint_offsets,
        "checkpoint_indices": checkpoint_indices,
        "draft_states": draft_states,
        "draft_indices": draft_indices,
        "draft_parents": draft_parents,
        "null_slot": null_slot,
    }
    if state_pool is None:
        for option, value in serving.items():
            if value is not None:
                raise ValueError(f"causal_conv1d: {option} must not be given without state_pool")
    elif output_final_state:
        raise ValueError("causal_conv1d: output_final_state must be false with state_pool, which receives the states")
    elif needs_gradient(x, weight, bias, state_pool):
        raise ValueError("causal_conv1d: state_pool has no backward pass; use torch.no_grad(), or initial_state")
    outputs = conv(
        x=autocast(x),
        weight=weight,
        bias=bias,
        activation="none" if activation is None else "silu" if activation == "swish" else activation,
        cu_seqlens=cu_seqlens,
        seq_idx=seq_idx,
        initial_state=initial_state,
        output_final_state=output_final_state,
        state_length=state_length,
        state_pool=state_pool,
        engine=engine,
        **serving,
    )
    return outputs["y"], outputs.get("final_state")


@fast_path_for_any_shape
def b2b_causal_conv1d(
    x: Tensor, weights_proj: Tensor, weights_mixer: Tensor, skip_bias: Tensor, *, engine: Engines = None
) -> Tensor:
    """Hyena's two convolutions as one kernel. Returns y, [B,D,T].

    With p = conv(x, weights_proj) and u = p[3c+1] p[3c+2], y[c] = p[3c] (conv(u, weights_mixer) + skip_bias[c] u).

    Args:
        x: [B,3D,T].
        weights_proj: [3D,Wp], with Wp from 2 to 32.
        weights_mixer: [D,Wm], with Wm from 2 to 256.
        skip_bias: [D].
        engine: the engine to use, or a list of engines in order of preference.
    """
    weights = {"weights_proj": weights_proj, "weights_mixer": weights_mixer, "skip_bias": skip_bias}
    return b2b(x=autocast(x), **weights, engine=engine)["y"]
