"""The depthwise causal convolution."""

# mypy: disable-error-code="empty-body"

from typing import Any

from jax import Array

from verglas._declarations import implemented_by
from verglas.jax._primitive import Engines
from verglas.jax._vjp import differentiable


def _convolve(op: str, arguments: dict[str, Any]) -> tuple[Array, Array | None]:
    if arguments.get("activation") == "swish":
        arguments["activation"] = "silu"
    outputs = differentiable(op, arguments, ["causal_conv1d_backward"])
    return outputs["y"], outputs.get("final_state", outputs.get("state_pool"))


@implemented_by(_convolve)
def causal_conv1d(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    activation: str | None = None,
    cu_seqlens: Array | None = None,
    seq_idx: Array | None = None,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    state_length: int | None = None,
    state_pool: Array | None = None,
    state_indices: Array | None = None,
    null_slot: int | None = None,
    has_initial_state: Array | None = None,
    num_accepted_tokens: Array | None = None,
    cache_seqlens: Array | None = None,
    engine: Engines = None,
) -> tuple[Array, Array | None]:
    """See `verglas.torch.causal_conv1d`. Returns y, and the final state, the new `state_pool` or None."""
