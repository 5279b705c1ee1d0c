"""The functions of the causal-conv1d package, under its names and signatures. It need not be installed."""

from typing import Any

import torch
from torch import Tensor

from verglas.compat._autocast import without_autocast
from verglas.torch import causal_conv1d

__all__ = ["causal_conv1d_fn", "causal_conv1d_update"]


def _require_rank(function: str, x: Tensor, ranks: tuple[int, ...], axes: str) -> None:
    if x.dim() not in ranks:
        raise ValueError(f"{function}: x has shape {list(x.shape)}, but it must be {axes}")


def _convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, final_states_out: Tensor | None, **keywords: Any
) -> Tensor | tuple[Tensor, Tensor]:
    _require_rank("causal_conv1d", x, (3,), "[B,C,T]")
    with without_autocast(x):
        y, states = causal_conv1d(x.transpose(1, 2), weight, bias, **keywords)
    if states is None:
        return y.transpose(1, 2)
    if final_states_out is not None and final_states_out.shape != states.shape:
        given, wanted = list(final_states_out.shape), list(states.shape)
        raise ValueError(f"causal_conv1d: final_states_out has shape {given}, but it must be {wanted}")
    return y.transpose(1, 2), states if final_states_out is None else final_states_out.copy_(states)


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`verglas.torch.causal_conv1d` for x of shape [B,C,T]. Returns y, and with `return_final_states` those too."""
    return _convolve(
        x,
        weight,
        bias,
        final_states_out,
        activation=activation,
        seq_idx=seq_idx,
        initial_state=initial_states,
        output_final_state=return_final_states,
    )


@torch.no_grad()
def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """The output for x, [B,C] or [B,C,T], after the inputs in `conv_state`, which is updated in place."""
    _require_rank("causal_conv1d_update", x, (2, 3), "[B,C] or [B,C,T]")
    with without_autocast(x):
        y, _ = causal_conv1d(
            x.unsqueeze(1) if x.dim() == 2 else x.transpose(1, 2),
            weight,
            bias,
            activation=activation,
            state_pool=conv_state,
            state_indices=conv_state_indices,
            cache_seqlens=cache_seqlens,
        )
    return y.squeeze(1) if x.dim() == 2 else y.transpose(1, 2)
