"""The steps that recurrent layers share when they cannot run as one op."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from verglas.torch import causal_conv1d
from verglas.torch._delta_rule import Result

SILU = ("silu", "swish")
_Recurrence = Callable[..., Result]


def convolve(activation: str, x: Tensor, weight: Tensor, bias: Tensor | None, **keywords: Any) -> Result:
    """With any activation of Transformers. A final state has W inputs, as a cache does."""
    length = weight.shape[1] if keywords["output_final_state"] else None
    fused = "silu" if activation in SILU else None
    y, final = causal_conv1d(x, weight, bias, activation=fused, state_length=length, **keywords)
    if fused:
        return y, final
    from transformers.activations import ACT2FN

    return ACT2FN[activation](y), final


def through_drafts(
    prefill: _Recurrence,
    step: _Recurrence,
    tensors: list[Tensor],
    state: Tensor | None,
    state_shape: tuple[int, ...],
    drafts: int,
) -> tuple[Tensor, list[Tensor]]:
    """o, and the states that a cache keeps: that before the last `drafts` tokens, if new, and that after each one.

    `step` takes the drafts, and `prefill` the tokens before them. `tensors` are their positional arguments, [B,T,...].
    """
    batch, tokens = tensors[0].shape[:2]
    # A pool has no backward pass, so for gradients each draft is a call.
    calls = [(prefill, tokens - drafts)] * (tokens > drafts) + [(step, 1)] * (drafts if torch.is_grad_enabled() else 0)
    outputs, states, start = [], [], 0
    for function, length in calls:
        part = [x.narrow(1, start, length) for x in tensors]
        o, state = function(*part, initial_state=state, output_final_state=True)
        assert state is not None
        outputs.append(o)
        states.append(state)
        start += length
    if start < tokens:
        pool = tensors[0].new_empty(drafts, batch, *state_shape, dtype=torch.float32)
        pool[0] = 0 if state is None else state
        slots = torch.arange(drafts * batch, device=pool.device).view(drafts, batch).T
        serving = {"state_pool": pool.flatten(0, 1), "state_indices": slots}
        o, _ = step(*[x[:, start:] for x in tensors], **serving, num_accepted_tokens=slots.new_ones(batch))
        outputs.append(o)
        states += pool.unbind()
    return torch.cat(outputs, 1), states
