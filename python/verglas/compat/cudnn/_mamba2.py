"""cuDNN Frontend's Mamba-2, on packed [T,H,P] inputs."""

# mypy: disable-error-code="empty-body"

import math
from typing import Any

import torch
from torch import Tensor

import verglas.torch
from verglas.compat._autocast import without_autocast
from verglas.compat.cudnn._arguments import Arguments, check_shape, declared
from verglas.compat.cudnn._states import Recurrence


def _rows(x: Tensor, dt: Tensor, A: Tensor, keys: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """As a batch of one."""
    if x.dim() != 3 or keys.dim() != 3 or dt.dim() != 2:
        raise ValueError("dt must be [tokens, heads], and the other activations [tokens, heads or groups, size]")
    return x[None], dt[None], A, keys[None]


def _steps(dt_bias: Tensor | None, dt_softplus: bool, dt_min: float, dt_max: float | None) -> dict[str, Any]:
    return {"dt_bias": dt_bias, "dt_softplus": dt_softplus, "dt_min": dt_min, "dt_max": dt_max}


def _after(summary: tuple[Tensor, Tensor], name: str, state: Tensor | None) -> tuple[Tensor, Tensor]:
    """What becomes of `state`, and the transition to base 2."""
    log_decay, result = summary
    if state is not None:
        check_shape(name, state, result.shape)
        result = result + log_decay.exp()[..., None, None] * state.detach()
    return result, log_decay / math.log(2)


class _Scan(Recurrence):
    def __init__(self, given: Arguments) -> None:
        x, dt, A, B = _rows(*(given[name] for name in ("x", "dt", "A", "B")))
        super().__init__(given, x, B.shape[3])
        self.operands = x, dt, A, B, given["C"][None]
        self.transition_shape = (x.shape[2],)

    def run(self, **states: Any) -> tuple[Tensor, Tensor | None]:
        given, (x, dt, A, B, C) = self.given, self.operands
        keywords = {name: given[name] for name in ("D", "cu_seqlens", "batch_invariant")}
        keywords |= _steps(*(given[name] for name in ("dt_bias", "dt_softplus", "dt_min", "dt_max")))
        return verglas.torch.mamba2(
            x, dt, A, B, C, z=None if given["z"] is None else given["z"][None], **keywords, **states
        )

    def carry(self, state: Tensor, transition: Tensor) -> Tensor:
        return state * transition.exp2()[:, None, None]


@declared(lambda given: _Scan(given).results())
def mamba2(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    cu_seqlens: Tensor,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    z: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    checkpoint_every_n_tokens: int = 0,
    dt_softplus: bool = True,
    dt_min: float = 0.0,
    dt_max: float | None = None,
    batch_invariant: bool = False,
    state_indices: Tensor | None = None,
    overwrite_initial_state: bool = False,
    plan_name: str | None = None,
    checkpoint_dtype: torch.dtype | None = None,
    preceding_state_update: Tensor | None = None,
    preceding_transition: Tensor | None = None,
    checkpoint_after_block: bool = False,
) -> tuple[Tensor, ...]:
    """See `verglas.torch.mamba2`. It returns what the linear attention does."""


def mamba2_summary(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    cu_seqlens: Tensor,
    *,
    initial_state: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = True,
    dt_min: float = 0.0,
    dt_max: float | None = None,
    batch_invariant: bool = False,
    plan_name: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Each sequence's final state, and log2 of its decay, [sequences,H]. Both are float32, without gradients."""
    keywords: dict[str, Any] = _steps(dt_bias, dt_softplus, dt_min, dt_max) | {"batch_invariant": batch_invariant}
    with without_autocast(x):
        summary = verglas.torch.mamba2_summary(*_rows(x, dt, A, B), cu_seqlens=cu_seqlens, **keywords)
    return _after(summary, "initial_state", initial_state)


def mamba2_summary_bwd(
    dy: Tensor,
    dt: Tensor,
    A: Tensor,
    C: Tensor,
    cu_seqlens: Tensor,
    *,
    d_final_state: Tensor | None = None,
    dt_bias: Tensor | None = None,
    output_transition: bool = False,
    dt_softplus: bool = True,
    dt_min: float = 0.0,
    dt_max: float | None = None,
    batch_invariant: bool = False,
    plan_name: str | None = None,
) -> Any:
    """The gradient of each sequence's initial state, and with `output_transition` also log2 of its decay."""
    keywords: dict[str, Any] = _steps(dt_bias, dt_softplus, dt_min, dt_max) | {"batch_invariant": batch_invariant}
    with without_autocast(dy):
        summary = verglas.torch.mamba2_summary_backward(*_rows(dy, dt, A, C), cu_seqlens=cu_seqlens, **keywords)
    results = _after(summary, "d_final_state", d_final_state)
    return results if output_transition else results[0]
