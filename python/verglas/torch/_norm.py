"""RMS norms over the last axis, computed in float32."""

from collections.abc import Collection

import torch
from torch import Tensor

from verglas.torch._autograd import Arguments, Results
from verglas.torch._fast_path import fast_path_for_any_shape
from verglas.torch._operator import Operator, empty_like_each, gradients_like
from verglas.torch._runtime import Engines


def _differentiate(given: Arguments, needed: Collection[str]) -> Results:
    results = norm_backward.gradients(given, needed)
    return results | {"d_residual": results["d_x"]}


norm_backward = Operator("rms_norm_backward", gradients_like("x", "weight", "gate"))
norm = Operator(
    "rms_norm",
    lambda x, residual, **_: empty_like_each(y=x, sum=residual),
    saves=lambda known: {"x": known.get("sum", known["x"]), "weight": known.get("weight"), "gate": known.get("gate")},
    backward=_differentiate,
)


def _promoted(x: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
    """Autocast leaves a mix of dtypes, such as a 16-bit branch and a float32 residual. The wider one is used."""
    if x.dtype == other.dtype or not torch.is_autocast_enabled(x.device.type):
        return x, other
    dtype = torch.promote_types(x.dtype, other.dtype)
    return x.to(dtype), other.to(dtype)


@fast_path_for_any_shape
def rms_norm(
    x: Tensor,
    weight: Tensor | None,
    *,
    eps: float = 1e-6,
    zero_centered: bool = False,
    gate: Tensor | None = None,
    gate_activation: str = "silu",
    group_size: int | None = None,
    norm_before_gate: bool = True,
    engine: Engines = None,
) -> Tensor:
    """x / sqrt(mean(x^2) + eps) * weight * activation(gate), in x's dtype.

    Args:
        x: [...,D] with any strides: bfloat16, float16 or float32.
        weight: [D] in any of those dtypes, or None.
        eps: at least 0.
        zero_centered: use 1 + weight, as Qwen does.
        gate: of x's shape and dtype.
        gate_activation: "silu" (Qwen) or "sigmoid" (Kimi).
        group_size: take a mean for each run of this many channels. The weight keeps the full width.
        norm_before_gate: False normalises x * activation(gate) instead, as most Mamba-2 models do.
        engine: the engine to use, or a list of engines in order of preference.
    """
    if gate is not None:
        x, gate = _promoted(x, gate)
    return norm(
        x=x,
        weight=weight,
        gate=gate,
        eps=eps,
        zero_centered=zero_centered,
        gate_activation=gate_activation,
        group_size=group_size,
        norm_before_gate=norm_before_gate,
        engine=engine,
    )["y"]


@fast_path_for_any_shape
def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    *,
    eps: float = 1e-6,
    zero_centered: bool = False,
    engine: Engines = None,
) -> tuple[Tensor, Tensor]:
    """`rms_norm(x + residual)` and `x + residual`, in one pass. `residual` has x's shape and dtype."""
    x, residual = _promoted(x, residual)
    outputs = norm(x=x, weight=weight, residual=residual, eps=eps, zero_centered=zero_centered, engine=engine)
    return outputs["y"], outputs["sum"]
