"""FLA's short convolution. Its states hold W inputs, and its residual is added after the activation."""

from typing import Any

import torch
from torch import Tensor

import verglas.torch
from verglas.compat._autocast import without_autocast
from verglas.compat.fla._keywords import check_keywords


def _require_weight(weight: Tensor | None) -> Tensor:
    if weight is None:
        raise NotImplementedError("verglas.compat.fla does not support a convolution without weight")
    return weight


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, **keywords: Any) -> tuple[Tensor, Tensor | None]:
    if (
        weight.dim() == 2 and weight.shape[1] == 1
    ):  # The op needs two taps, and FLA's state of one input suits that too.
        weight = torch.nn.functional.pad(weight, (1, 0))
    with without_autocast(x):
        return verglas.torch.causal_conv1d(x, weight, bias, **keywords)


def _finish(y: Tensor, residual: Tensor | None, shape: torch.Size) -> Tensor:
    """FLA's result is contiguous, and it reads the residual as a flat array."""
    y = y.contiguous().view(shape)
    return y if residual is None else (y + residual.reshape(shape)).to(y.dtype)


def causal_conv1d(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool | None = False,
    activation: str | None = None,
    backend: str | None = "triton",
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: object = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """See `verglas.torch.causal_conv1d`."""
    check_keywords("causal_conv1d", {**kwargs, "cp_context": cp_context}, ("seq_idx",), cu_seqlens is not None)
    weight = _require_weight(weight)
    y, state = _convolve(
        x.flatten(2) if x.dim() > 3 else x,
        weight,
        bias,
        activation=activation,
        cu_seqlens=cu_seqlens,
        seq_idx=kwargs.get("seq_idx") if cu_seqlens is None else None,
        initial_state=initial_state,
        output_final_state=bool(output_final_state),
        state_length=weight.shape[-1],
    )
    return _finish(y, residual, x.shape), None if state is None else state.to(x.dtype)


@torch.no_grad()
def causal_conv1d_update(
    x: Tensor,
    cache: Tensor | None,
    residual: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> tuple[Tensor, Tensor | None]:
    """One token for each of N sequences: x is [N,C], [N,1,C] or [1,N,C]. Returns y and `cache`, updated in place."""
    weight = _require_weight(weight)
    if weight.shape[0] not in (*x.shape[-1:], x.shape[2:].numel()):
        raise ValueError(f"causal_conv1d_update: x has shape {list(x.shape)}, but weight has {len(weight)} channels")
    y, _ = _convolve(x.reshape(-1, 1, weight.shape[0]), weight, bias, activation=activation, state_pool=cache)
    return _finish(y, residual, x.shape), cache
