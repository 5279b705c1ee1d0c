"""The Mamba-2 functions of the mamba-ssm package, under its names and signatures. It need not be installed.

`chunk_size` and `state_dtype` have no effect.
"""

import math
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from verglas.compat._autocast import without_autocast
from verglas.torch import mamba2, mamba2_mixer, mamba2_summary, rms_norm

__all__ = [
    "mamba_chunk_scan_combined",
    "mamba_inner_fn",
    "mamba_split_conv1d_scan_combined",
    "rmsnorm_fn",
    "selective_scan_fn",
    "selective_state_update",
]

_NO_MAMBA_1 = "is Mamba-1, which Verglas does not have. It has Mamba-2, with one decay and one step for each head"


def _limits(dt_limit: tuple[float, float]) -> dict[str, Any]:
    return {"dt_min": float(dt_limit[0]), "dt_max": float(dt_limit[1])}


def _like(x: Tensor, other: Tensor | None) -> Any:
    return None if other is None else other.to(x.dtype)


def _varlen_states(
    tensors: tuple[Tensor, Tensor, Tensor, Tensor], initial_states: Tensor | None, **keywords: Any
) -> Tensor:
    """The final state of each packed sequence. The first starts from the row's initial state."""
    log_decay, states = mamba2_summary(*tensors, **keywords)
    if initial_states is not None:
        states[:1] += log_decay[:1, :, None, None].exp() * initial_states.detach()
    return states


def mamba_chunk_scan_combined(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    return_varlen_states: bool = False,
    state_dtype: torch.dtype | None = None,
) -> Any:
    """See `verglas.torch.mamba2`. Returns y; then, if asked for, each row's final state, and each packed sequence's.

    Only `seq_idx` keeps packed sequences apart in y. `cu_seqlens` serves the last result alone, which has no gradient.
    """
    if return_varlen_states and cu_seqlens is None:
        raise ValueError("mamba_chunk_scan_combined: return_varlen_states needs cu_seqlens")
    B = _like(x, B)
    steps: dict[str, Any] = {"dt_bias": dt_bias, "dt_softplus": dt_softplus, **_limits(dt_limit)}
    initial = None if initial_states is None else initial_states.float()
    others: dict[str, Any] = {"D": D, "z": _like(x, z), "seq_idx": seq_idx, "initial_state": initial}
    with without_autocast(x):
        y, final = mamba2(x, dt, A, B, _like(x, C), **others, **steps, output_final_state=return_final_states)
        results = [y] if final is None else [y, final]
        if return_varlen_states:
            results.append(_varlen_states((x, dt, A, B), initial, **steps, cu_seqlens=cu_seqlens).to(C.dtype))
    return y if len(results) == 1 else tuple(results)


def _unexpanded(name: str, x: Tensor | None, axes: int) -> Any:
    """x without its last `axes`, along which it must not vary."""
    if x is None:
        return None
    if any(size > 1 and stride != 0 for size, stride in zip(x.shape[-axes:], x.stride()[-axes:], strict=True)):
        raise NotImplementedError(
            f"selective_state_update: {name} is not expanded with stride 0, so this {_NO_MAMBA_1}"
        )
    return x[..., 0] if axes == 1 else x[..., 0, 0]


@torch.no_grad()
def selective_state_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Tensor | None = None,
) -> Tensor:
    """The output for one token, [B,H,P]. `state`, [slots,H,P,N], is updated in place. A negative slot is padding.

    dt [B,H,P], A [H,P,N] and `dt_bias` [H,P] must be expanded from one value for each head. With a state of one head,
    [slots,P,N], all the operands leave out that axis.
    """
    if state.dim() not in (3, 4):
        raise ValueError(f"selective_state_update: state has shape {list(state.shape)}, but it must be [slots,H,P,N]")

    def token(value: Tensor | None) -> Any:
        return None if value is None else value[:, None, None] if value.dim() == 2 else value[:, None]

    def by_head(value: Tensor | None, rank: int) -> Tensor | None:
        return value[None] if value is not None and value.dim() < rank else value

    with without_autocast(x):
        y, _ = mamba2(
            token(x),
            _unexpanded("dt", token(dt), 1),
            _unexpanded("A", by_head(A, 3), 2),
            token(_like(x, B)),
            token(_like(x, C)),
            D=by_head(D, 2),
            z=token(_like(x, z)),
            dt_bias=_unexpanded("dt_bias", by_head(dt_bias, 2), 1),
            dt_softplus=dt_softplus,
            state_pool=state if state.dim() == 4 else state[:, None],
            state_indices=state_batch_indices,
        )
    return y.view(x.shape)


def mamba_split_conv1d_scan_combined(
    zxbcdt: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    dt_bias: Tensor,
    A: Tensor,
    D: Tensor,
    chunk_size: int,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    activation: str | None = "silu",
    rmsnorm_weight: Tensor | None = None,
    rmsnorm_eps: float = 1e-6,
    outproj_weight: Tensor | None = None,
    outproj_bias: Tensor | None = None,
    headdim: int | None = None,
    ngroups: int = 1,
    norm_before_gate: bool = True,
    state_dtype: torch.dtype | None = None,
) -> Any:
    """`verglas.torch.mamba2_mixer`, and then the projection. Returns y, and with `return_final_states` the scan's."""
    head_size = D.shape[1] if D.dim() == 2 else headdim
    if head_size is None:
        raise ValueError("mamba_split_conv1d_scan_combined: headdim is needed unless D is [H,P]")
    if outproj_weight is None and outproj_bias is not None:
        raise ValueError("mamba_split_conv1d_scan_combined: outproj_bias needs outproj_weight")
    extra = zxbcdt.shape[-1] - D.shape[0] * (head_size + 1) - conv1d_weight.shape[0]
    if extra > 0:
        raise NotImplementedError(f"mamba_split_conv1d_scan_combined: zxbcdt has {extra} columns for an MLP (d_ssm)")
    state: Any = None if initial_states is None else (None, initial_states.float())
    with without_autocast(zxbcdt):
        y, final = mamba2_mixer(
            zxbcdt,
            conv1d_weight,
            A,
            head_size=head_size,
            groups=ngroups,
            D=D,
            dt_bias=dt_bias,
            norm_weight=rmsnorm_weight,
            conv_bias=conv1d_bias,
            activation="silu" if activation == "swish" else activation,
            eps=rmsnorm_eps,
            norm_before_gate=norm_before_gate,
            seq_idx=seq_idx,
            initial_state=state,
            output_final_state=return_final_states,
            **_limits(dt_limit),
        )
    if outproj_weight is not None:
        y = linear(y, outproj_weight, outproj_bias)
    return y if final is None else (y, final[1])


def rmsnorm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
) -> Tensor:
    """The function of `layernorm_gated`: `verglas.torch.rms_norm`, with z as the gate. PyTorch adds a bias."""
    options: dict[str, Any] = {"eps": eps, "group_size": group_size, "norm_before_gate": norm_before_gate}
    if bias is None and (z is None or z.dtype == x.dtype):
        return rms_norm(x, weight, gate=z, **options)
    y = rms_norm(x.float(), weight, gate=None if z is None or norm_before_gate else z.float(), **options)
    y = y if bias is None else y + bias
    return (y * silu(z.float()) if z is not None and norm_before_gate else y).to(x.dtype)


def selective_scan_fn(*arguments: Any, **keywords: Any) -> NoReturn:
    """Raises `NotImplementedError`."""
    raise NotImplementedError(f"selective_scan_fn {_NO_MAMBA_1}")


def mamba_inner_fn(*arguments: Any, **keywords: Any) -> NoReturn:
    """Raises `NotImplementedError`."""
    raise NotImplementedError(f"mamba_inner_fn {_NO_MAMBA_1}")
