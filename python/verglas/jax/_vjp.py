"""An op with its derivative. As in PyTorch, names connect it to its backward ops."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero

from verglas.jax._primitive import OPS, run_op

_Arrays = dict[str, Any]
Result = tuple[Array, Array | None] | tuple[Array, Array | None, Array]
"""The output; the final state, the new `state_pool` or None; and the new `checkpoints` or `draft_states`."""


def _gradients(ops: Sequence[str], given: _Arrays, needed: _Arrays) -> _Arrays:
    """Runs the backward ops in order, each on the results of those before it. `output_d_x` follows `needed`."""
    for op in ops:
        requests = {name: name.removeprefix("output_d_") in needed for name in OPS[op].options if "output_d_" in name}
        if "output_d_weights" in requests:
            requests["output_d_weights"] = "weight" in needed or "bias" in needed
        if not needed.keys() <= {name.removeprefix("d_") for name in given if name.startswith("d_")}:
            given = given | run_op(op, given | requests)
    return given


def _varying_alike(inputs: _Arrays) -> _Arrays:
    """Under `shard_map`, makes all inputs vary over the same mesh axes. JAX then sums a shared one's gradient."""
    own = {name: jax.typeof(x).manual_axis_type.varying for name, x in inputs.items()}
    missing = {name: tuple(frozenset().union(*own.values()) - axes) for name, axes in own.items()}
    return {name: jax.lax.pcast(x, missing[name], to="varying") if missing[name] else x for name, x in inputs.items()}


def with_states(y: Array, outputs: Mapping[str, Array]) -> Result:
    state = outputs.get("final_state", outputs.get("state_pool"))
    others = outputs.get("checkpoints", outputs.get("draft_states"))
    return (y, state) if others is None else (y, state, others)


def saves_states(arguments: Mapping[str, Any]) -> bool:
    """Whether a recurrent op should keep states for its backward pass, which only a GPU does."""
    return not arguments.get("recompute") and jax.default_backend() == "gpu"


def differentiable(
    op: str, arguments: Mapping[str, Any], backward: Sequence[str], for_backward: Mapping[str, Any] | None = None
) -> dict[str, Array]:
    """`run_op` with a derivative. `for_backward` has the options that make the op output what `backward` needs too."""
    inputs = {name: jax.numpy.asarray(x) for name in OPS[op].input_names if (x := arguments.get(name)) is not None}
    options = {name: x for name, x in arguments.items() if name not in OPS[op].input_names}
    saved = {name for x in backward for name in OPS[x].input_names}
    first = OPS[op].output_names[0]

    def forward(primals: _Arrays) -> tuple[_Arrays, Any]:
        if written := [name for name in OPS[op].written_inputs if name in primals]:
            raise ValueError(f"{op}: an input needs a gradient, but {written[0]} is forward only")
        arrays = {name: x.value for name, x in primals.items()}
        outputs = run_op(op, arrays | options | dict(for_backward or {}))
        kept = {name: x for name, x in (arrays | outputs).items() if name in saved}
        # An empty array carries a gradient's dtype to the backward pass.
        needed = {name: jax.numpy.empty(0, x.value.dtype) for name, x in primals.items() if x.perturbed}
        return {name: x for name, x in outputs.items() if name not in saved}, (kept, needed)

    def pull_back(residuals: Any, cotangents: _Arrays) -> tuple[_Arrays]:
        kept, needed = residuals
        given = {f"d_{name}": x for name, x in cotangents.items() if not isinstance(x, SymbolicZero)}
        if f"d_{first}" not in given:  # Every backward op needs this one.
            given[f"d_{first}"] = jax.numpy.zeros(cotangents[first].shape, cotangents[first].dtype)
        found = _gradients(backward, options | kept | given, needed)
        return ({name: found[f"d_{name}"].astype(needed[name].dtype) if name in needed else None for name in inputs},)

    function = jax.custom_vjp(lambda arrays: run_op(op, arrays | options))
    function.defvjp(forward, pull_back, symbolic_zeros=True)
    results: dict[str, Array] = function(_varying_alike(inputs))
    return results
