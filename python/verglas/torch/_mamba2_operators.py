"""The `verglas::mamba2*` operators."""

from typing import Any

import torch
from torch import Tensor

from verglas.torch._autograd import Results
from verglas.torch._operator import Operator, gradients_like, sequences_of

_DIFFERENTIABLE = ("x", "dt", "A", "B", "C", "D", "z", "dt_bias", "initial_state")
_SPAN, _TILE = 128, 64


def empty_saved_states(
    x: Tensor, cu_seqlens: Tensor | None, heads: int, head_size: int, state_size: int
) -> Tensor | None:
    """For a fake. x is any [B,T,...] tensor of the activations' dtype."""
    if not x.is_cuda:
        return None
    sequences, tokens = sequences_of(x, cu_seqlens), x.shape[1]
    if cu_seqlens is None:
        spans = sequences * torch.sym_max((tokens + _SPAN - 1) // _SPAN, 1)
    else:
        spans = torch.sym_min(sequences, 1) * (tokens // _SPAN + sequences)
    tiles = ((head_size + _TILE - 1) // _TILE) * ((state_size + _TILE - 1) // _TILE)
    dtype = torch.float32 if x.dtype == torch.float32 else torch.bfloat16
    return x.new_empty((spans, heads, tiles, _TILE * _TILE), dtype=dtype)


def _empty_states(x: Tensor, B: Tensor, cu_seqlens: Tensor | None, dtype: torch.dtype = torch.float32) -> Tensor:
    return x.new_empty((sequences_of(x, cu_seqlens), *x.shape[2:], B.shape[3]), dtype=dtype)


def _fake_forward(
    x: Tensor, B: Tensor, cu_seqlens: Tensor | None, initial_state: Tensor | None, **options: Any
) -> Results:
    dtype = torch.float32 if initial_state is None else initial_state.dtype
    sizes = x.shape[2], x.shape[3], B.shape[3]
    return {
        "y": x.new_empty(x.shape),
        "final_state": _empty_states(x, B, cu_seqlens, dtype) if options["output_final_state"] else None,
        "saved_states": empty_saved_states(x, cu_seqlens, *sizes) if options["output_saved"] else None,
    }


def _fake_summary(name: str, x: Tensor, B: Tensor, cu_seqlens: Tensor | None) -> Results:
    state = _empty_states(x, B, cu_seqlens)
    return {"log_decay": state.new_empty(state.shape[:2]), name: state}


backward = Operator("mamba2_backward", gradients_like(*_DIFFERENTIABLE))
forward = Operator(
    "mamba2",
    _fake_forward,
    saves=(*_DIFFERENTIABLE, "cu_seqlens", "seq_idx", "saved_states"),
    backward=backward.gradients,
)
summary = Operator("mamba2_summary", lambda x, B, cu_seqlens, **_: _fake_summary("state", x, B, cu_seqlens))
summary_backward = Operator(
    "mamba2_summary_backward", lambda d_y, C, cu_seqlens, **_: _fake_summary("d_state", d_y, C, cu_seqlens)
)
