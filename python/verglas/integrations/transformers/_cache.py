"""A layer's entry in a cache of Transformers. It is left just as the stock layer would leave it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

CACHE_NAMES = ("cache", "past_key_values", "cache_params")
"""The argument's name since Transformers 5.27, and its earlier ones."""


def cache_in(keywords: Mapping[str, Any]) -> Any:
    for name in CACHE_NAMES:
        if keywords.get(name) is not None:
            return keywords[name]
    return None


def _kept(state: Tensor) -> Tensor:
    """The cache is overwritten before a backward pass would read it."""
    return state.clone() if torch.is_grad_enabled() else state


def conv_state(cache: Any, index: int, width: int) -> Tensor | None:
    """The last `width` inputs, [B,C,width], or None at the start of the sequences."""
    if cache is None or not cache.has_previous_state(index, state_idx=0):
        return None
    state = cache.layers[index].conv_states[0]
    # A cache that records its past holds all the inputs, however many.
    return _kept(state if state.shape[2] == width else nn.functional.pad(state, (width - state.shape[2], 0)))


def recurrent_state(cache: Any, index: int) -> Tensor:
    return _kept(cache.layers[index].recurrent_states[0])


def states_to_keep(cache: Any, index: int, tokens: int) -> int:
    """How many of the last tokens are drafts, which assisted generation may take back."""
    if cache is None or not cache.layers[index].record_past:
        return 0
    return min(tokens, getattr(cache.layers[index], "recurrent_states_to_keep", 0))


def can_step_in_place(cache: Any, index: int, tokens: int) -> bool:
    """Whether a kernel may update the states of a cache that has some, where they lie. `count_token` must follow."""
    return tokens == 1 and not (torch.is_grad_enabled() or cache.layers[index].record_past)


def count_token(cache: Any, index: int) -> None:
    if hasattr(cache.layers[index], "cumulative_length_linear"):
        cache.layers[index].cumulative_length_linear.add_(1)


def store_conv_state(cache: Any, index: int, state: Tensor, inputs: Sequence[Tensor]) -> None:
    """`inputs` are the convolution's, in parts of shape [B,T,*], and `state` is the final state that they led to."""
    entry = cache.layers[index]
    if entry.record_past:
        cache.update_conv_state(torch.cat(list(inputs), 2).mT, index, conv_kernel_size=state.shape[2])
        return
    # Later versions count the tokens that pass through update_conv_state, which is not given all of them here.
    count = getattr(entry, "cumulative_length_linear", None)
    tokens = None if count is None else count + inputs[0].shape[1]
    if entry.has_previous_state[0]:
        entry.conv_states[0].copy_(state)
    else:
        cache.update_conv_state(state, index, conv_kernel_size=state.shape[2])
    if tokens is not None:
        entry.cumulative_length_linear.copy_(tokens)
