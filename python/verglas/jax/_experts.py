"""The mixture-of-experts layer."""

# mypy: disable-error-code="empty-body"

from typing import Any

from jax import Array

from verglas._declarations import implemented_by
from verglas.jax._primitive import Engines
from verglas.jax._vjp import differentiable


def _mix(op: str, arguments: dict[str, Any]) -> Array:
    chosen = arguments.get("compute_format") or "none"
    formats = dict.fromkeys(("compute_format", "dgrad_format", "wgrad_format"), chosen)
    return differentiable(op, arguments | formats, ["moe_down_backward", "moe_up_backward"], {"output_c": True})["y"]


@implemented_by(_mix)
def moe(
    x: Array,
    topk_indices: Array,
    topk_weights: Array,
    gate_up: Array,
    down: Array,
    *,
    gate_up_bias: Array | None = None,
    down_bias: Array | None = None,
    activation: str = "swiglu",
    glu_layout: str = "halves",
    limit: float | None = None,
    offset: float | None = None,
    slope: float | None = None,
    lower_limit: float | None = None,
    cap: float | None = None,
    value_cap: float | None = None,
    compute_format: str | None = None,
    engine: Engines = None,
) -> Array:
    """See `verglas.torch.moe`. The weights are float arrays."""
