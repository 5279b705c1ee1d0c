"""Runs the convolution and the recurrence of a server's layer on the server's own pools."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from verglas.integrations._servers import first_of
from verglas.torch import causal_conv1d, delta_mixer, mamba2

Pools = tuple[Tensor, Tensor]
"""The convolution's, as `[slots,C,L]`, and the recurrence's."""

CHECKPOINT_ALIGNMENT = 64
_POOL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class Rows(NamedTuple):
    """Requests whose tokens are adjacent. Without keywords they are one sequence, which touches no pool."""

    keywords: Mapping[str, Any]
    """The serving keywords of a mixer, but for the pools."""
    tokens: slice = slice(None)

    def of(self, x: Tensor) -> Tensor:
        """Their part of `[T,...]`: `[1,T,C]` if they are packed, or `[N,1,C]` if each has one token."""
        is_packed = not self.keywords or "cu_seqlens" in self.keywords
        return x[self.tokens].flatten(1).unsqueeze(0 if is_packed else 1)

    def on(self, pools: Pools | tuple[()], width: int) -> dict[str, Any]:
        """All serving keywords. Both servers pad with slot 0."""
        if not self.keywords:
            return {}
        conv_pool, pool = pools  # type: ignore[misc]
        if "num_accepted_tokens" not in self.keywords:  # The other columns are room for drafts.
            conv_pool = conv_pool[..., : width - 1]
        return {**self.keywords, "state_pool": (conv_pool, pool), "null_slot": 0}


def decodes(slots: Tensor) -> Rows:
    """One token for each slot, from the first token on."""
    return Rows({"state_indices": slots}, slice(len(slots)))


def why_mixer_is_left(activation: str, key_size: int, value_size: int, *pool_dtypes: torch.dtype) -> str | None:
    """For Mamba-2 the sizes are the state's and the head's."""
    obstacles = {
        f"the convolution's activation is {activation}": activation not in ("silu", "swish"),
        f"a head's state is {key_size} x {value_size}, beyond 256 x 512": key_size > 256 or value_size > 512,
    }
    return first_of(obstacles | {f"a pool is {dtype}": dtype not in _POOL_DTYPES for dtype in pool_dtypes})


def run_delta_rule(
    rows: Rows,
    pools: Pools | tuple[()],
    *,
    qkv: Tensor,
    beta: Tensor,
    g: Tensor,
    out: Tensor,
    z: Tensor | None = None,
    conv_weight: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    norm_weight: Tensor | None = None,
    **options: Any,
) -> None:
    """`delta_mixer` on a server's shapes: activations are `[T,...]`, and parameters may have more axes."""
    delta_mixer(
        rows.of(qkv),
        conv_weight.flatten(1),
        A_log.flatten(),
        dt_bias.flatten(),
        norm_weight,
        beta=rows.of(beta),
        g=rows.of(g),
        z=None if z is None else rows.of(z),
        out=rows.of(out),
        state_v_first=True,
        **rows.on(pools, conv_weight.shape[-1]),
        **options,
    )


def _apart(keywords: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A mixer's serving keywords as those of its convolution and those of its recurrence."""
    conv, scan = ({name: x[i] if isinstance(x, tuple) else x for name, x in keywords.items()} for i in (0, 1))
    if "num_accepted_tokens" in conv:
        conv["state_indices"] = conv["state_indices"][:, 0]
    return conv, scan


def run_mamba2(layer: Any, rows: Rows, pools: Pools | tuple[()], projected: Tensor, **options: Any) -> Tensor:
    """The `MambaMixer2` of either server up to its gated norm, which may span ranks. Gives `[T,H P]` for the rows.

    Args:
        projected: `[T,*]`, which ends with the channels of x, B, C and dt.
    """
    weight, heads = layer.conv1d.weight.flatten(1), len(layer.A)
    channels, inner = len(weight), heads * layer.head_dim
    xBC, dt = rows.of(projected)[..., -channels - heads :].split([channels, heads], 2)
    conv, scan = _apart(rows.on(pools, weight.shape[1]))
    xBC, _ = causal_conv1d(xBC, weight, layer.conv1d.bias, activation="silu", **conv)
    x = xBC[..., :inner].unflatten(2, (heads, layer.head_dim))
    B, C = xBC[..., inner:].unflatten(2, (2, -1, layer.ssm_state_size)).unbind(2)
    y, _ = mamba2(x, dt, layer.A, B, C, D=layer.D, dt_bias=layer.dt_bias, dt_softplus=True, **scan, **options)
    return y.flatten(2).flatten(0, 1)
