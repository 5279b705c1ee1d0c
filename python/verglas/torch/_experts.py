"""The mixture-of-experts layer."""

from functools import partial

from torch import Tensor

from verglas.torch import _moe_operators as operators
from verglas.torch._fast_path import fast_path_for_any_shape
from verglas.torch._matmul import Operand, _parts
from verglas.torch._operator import needs_gradient
from verglas.torch._runtime import Engines


@fast_path_for_any_shape
def moe(
    x: Tensor,
    topk_indices: Tensor,
    topk_weights: Tensor,
    gate_up: Operand,
    down: Operand,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: str = "swiglu",
    glu_layout: str = "halves",
    limit: float | None = None,
    offset: float | None = None,
    slope: float | None = None,
    lower_limit: float | None = None,
    cap: float | None = None,
    value_cap: float | None = None,
    compute_format: str | None = None,
    out: Tensor | None = None,
    engine: Engines = None,
) -> Tensor:
    """The sum over each token's experts e of `weight * (activation(x @ gate_up[e].T + bias) @ down[e].T + bias)`.

    Nothing is read on the host, so a call can be captured in a CUDA graph and replayed with other routing. Every float
    tensor gets a gradient. Backward keeps only the inputs and the pre-activation.

    Args:
        x: `[T,H]`. The result has its shape and dtype.
        topk_indices: `[T,k]`, int32 or int64. An index outside `[0,E)` adds nothing.
        topk_weights: `[T,k]`, of any float dtype.
        gate_up: `[E,2I,H]`, or `[E,I,H]` for "srelu"; and down `[E,H,I]`. Each has x's dtype, with either inner axis
            contiguous, or is a `QuantizedTensor`. With "fp8_block" in blocks of 128 x 128 or 1 x 128, the
            activations are quantised to it too.
        gate_up_bias: `[E,2I]`, and down_bias `[E,H]`, of any float dtype.
        activation: With the options from `glu_layout` to `value_cap`, as in `grouped_matmul_glu`.
        compute_format: For float weights, as in `grouped_matmul`. "fp8_block" is FP8 training.
        out: Receives the result, and is returned. It must not overlap x. Forward only.
    """
    if not isinstance(x, Tensor):
        raise TypeError(f"moe: x is a {type(x).__name__}, but it must be a Tensor")
    arguments = _parts("x", x) | _parts("gate_up", gate_up) | _parts("down", down)
    arguments |= {"topk_weights": topk_weights, "gate_up_bias": gate_up_bias, "down_bias": down_bias}
    glu = {"activation": activation, "glu_layout": glu_layout, "limit": limit, "offset": offset, "slope": slope}
    glu |= {"lower_limit": lower_limit, "cap": cap, "value_cap": value_cap}
    trains = needs_gradient(*arguments.values())
    options = {
        "output_c": trains,
        "compute_format": "none" if compute_format is None else compute_format,
        "engine": engine,
    }
    call = operators.moe if out is None else partial(operators.moe.into, "y", out)
    return call(**arguments, **glu, **options, topk_indices=topk_indices)["y"]
