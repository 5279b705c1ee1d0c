"""Mamba-2."""

# mypy: disable-error-code="empty-body"

from typing import Any

from jax import Array

from verglas._declarations import implemented_by
from verglas.jax._primitive import Engines
from verglas.jax._vjp import Result, differentiable, saves_states, with_states


def _scan(op: str, arguments: dict[str, Any]) -> Result:
    outputs = differentiable(op, arguments, ["mamba2_backward"], {"output_saved": saves_states(arguments)})
    return with_states(outputs["y"], outputs)


@implemented_by(_scan)
def mamba2(
    x: Array,
    dt: Array,
    A: Array,
    B: Array,
    C: Array,
    *,
    D: Array | None = None,
    z: Array | None = None,
    dt_bias: Array | None = None,
    dt_softplus: bool = False,
    dt_min: float | None = None,
    dt_max: float | None = None,
    A_is_log: bool = False,
    initial_state: Array | None = None,
    output_final_state: bool = False,
    cu_seqlens: Array | None = None,
    seq_idx: Array | None = None,
    batch_invariant: bool = False,
    recompute: bool = False,
    engine: Engines = None,
    state_pool: Array | None = None,
    state_indices: Array | None = None,
    null_slot: int | None = None,
    has_initial_state: Array | None = None,
    num_accepted_tokens: Array | None = None,
    checkpoints: Array | None = None,
    checkpoint_every_n_tokens: int | None = None,
    checkpoint_offsets: Array | None = None,
    checkpoint_indices: Array | None = None,
    draft_states: Array | None = None,
    draft_indices: Array | None = None,
    draft_parents: Array | None = None,
) -> Result:
    """See `verglas.torch.mamba2`."""
