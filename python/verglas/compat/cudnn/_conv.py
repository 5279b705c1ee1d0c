"""cuDNN Frontend's convolutions."""

from torch import Tensor

import verglas.torch
from verglas.compat import causal_conv1d as channels_first
from verglas.compat._autocast import without_autocast

__all__ = ["b2b_causal_conv1d", "causal_conv1d", "causal_conv1d_nwh", "causal_conv1d_update"]


def b2b_causal_conv1d(x: Tensor, weights_proj: Tensor, weights_mixer: Tensor, skip_bias: Tensor) -> Tensor:
    """See `verglas.torch.b2b_causal_conv1d`."""
    with without_autocast(x):
        return verglas.torch.b2b_causal_conv1d(x, weights_proj, weights_mixer, skip_bias)


def _activation(name: str | None) -> str | None:
    return None if name == "identity" else name


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    *,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    backend: str = "auto",
) -> Tensor | tuple[Tensor, Tensor]:
    """`verglas.torch.causal_conv1d` for x of shape [B,C,T]. Returns y, and with `return_final_states` those too."""
    if final_states_out is not None and not return_final_states:
        raise ValueError("final_states_out needs return_final_states")
    return channels_first._convolve(
        x,
        weight,
        bias,
        final_states_out,
        activation=_activation(activation),
        seq_idx=seq_idx,
        cu_seqlens=cu_seqlens,
        initial_state=initial_states,
        output_final_state=return_final_states,
    )


def causal_conv1d_nwh(x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str = "identity") -> Tensor:
    """`verglas.torch.causal_conv1d` for a weight of shape [W,C]."""
    with without_autocast(x):
        return verglas.torch.causal_conv1d(x, weight.t(), bias, activation=_activation(activation))[0]


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    *,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """The output for x, [N,C], after the inputs in `conv_state`, which is updated in place."""
    return channels_first.causal_conv1d_update(
        x, conv_state, weight, bias, _activation(activation), cache_seqlens, conv_state_indices
    )
