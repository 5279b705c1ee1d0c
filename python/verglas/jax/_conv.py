"""The depthwise causal convolution."""

# mypy: disable-error-code="empty-body"

from typing import Any

from jax import Array

from verglas._declarations import implemented_by
from verglas.jax._primitive import Engines
from verglas.jax._vjp import Result, differentiable, with_states


def _convolve(op: str, arguments: dict[str, Any]) -> Result:
    if arguments.get("activation") == "swish":
        arguments["activation"] = "silu"
    outputs = differentiable(op, arguments, ["causal_conv1d_backward"])
    return with_states(outputs["y"], outputs)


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
    checkpoint_offsets: Array | None = None,
    checkpoint_indices: Array | None = None,
    draft_states: Array | None = None,
    draft_indices: Array | None = None,
    draft_parents: Array | None = None,
    engine: Engines = None,
) -> Result:
    """See `verglas.torch.causal_conv1d`."""
