"""cuDNN Frontend's convolutions."""

import torch
from torch import Tensor

import verglas.torch
from verglas.compat import causal_conv1d as channels_first
from verglas.compat._autocast import without_autocast

__all__ = ["b2b_causal_conv1d", "causal_conv1d", "causal_conv1d_nwh", "causal_conv1d_update", "fft_causal_conv1d"]

_DIRECT_WIDTHS = range(2, 257)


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


def fft_causal_conv1d(x: Tensor, weight: Tensor) -> Tensor:
    """y[t] is the sum over j of weight[j] x[t - j], for x of shape [B,C,T] and a weight [C,W] of any width."""
    if x.dim() != 3 or weight.dim() != 2 or weight.shape[0] != x.shape[1] or weight.shape[1] == 0:
        raise ValueError(
            f"x has shape {list(x.shape)} and weight {list(weight.shape)}, but they must be [B,C,T] and [C,W]"
        )
    if weight.dtype != x.dtype or not x.is_floating_point():
        raise TypeError(f"x has dtype {x.dtype} and weight {weight.dtype}, but they must have one float dtype")
    length = x.shape[2]
    if min(weight.shape[1], length) == 1 or x.numel() == 0:
        return x * weight[:, :1]
    weight = weight[:, :length]
    with without_autocast(x):
        if weight.shape[1] in _DIRECT_WIDTHS and x.dtype != torch.float64:
            return verglas.torch.causal_conv1d(x.mT, weight.flip(1))[0].mT
        points, dtype = 1 << (length + weight.shape[1] - 2).bit_length(), torch.promote_types(x.dtype, torch.float32)
        spectrum = torch.fft.rfft(x.to(dtype), points) * torch.fft.rfft(weight.to(dtype), points)
        y: Tensor = torch.fft.irfft(spectrum, points)
        return y[..., :length].to(x.dtype).contiguous()
