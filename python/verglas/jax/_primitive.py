"""One JAX primitive for every op. The op's declaration gives its shapes, and the extension's handler runs it."""

from collections.abc import Mapping, Sequence
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from verglas import _core

Engines = str | Sequence[str] | None
"""The name of the one engine to use, or several in order of preference."""
OPS = {op.name: op for op in _core.ops()}
_ATTRIBUTE_TYPES = {bool: np.bool_, int: np.int64, float: np.float64, str: str}
_ON_A_GPU = "saved_states"
"""The one operand that no op has on a CPU."""


class _Call(NamedTuple):
    """All of a call but its arrays."""

    op: str
    inputs: tuple[str, ...]
    options: tuple[tuple[str, Any], ...]
    engine: str

    def written(self) -> list[str]:
        return [name for name in self.inputs if name in OPS[self.op].written_inputs]


def _build(call: _Call, arrays: Sequence[Any], device: str) -> tuple[_core.Graph, dict[str, jax.ShapeDtypeStruct]]:
    """The call's graph, and its results: the op's outputs, then the inputs that it writes."""
    graph, inputs, results = _core.Graph(), dict(zip(call.inputs, arrays, strict=True)), {}
    specs = {name: _core.TensorSpec(x.dtype.name, x.shape, device=device) for name, x in inputs.items()}
    values = {name: graph.input(name, spec) for name, spec in specs.items()}
    for name, value in graph.add(call.op, **values, **dict(call.options)).items():
        spec = graph.spec(value)
        graph.output(name, value, _core.TensorSpec(spec.dtype, spec.shape, device=device))
        results[name] = jax.ShapeDtypeStruct(spec.shape, jax.numpy.dtype(spec.dtype))
    return graph, results | {
        name: jax.ShapeDtypeStruct(inputs[name].shape, inputs[name].dtype) for name in call.written()
    }


def _results(call: _Call, arrays: Sequence[Any]) -> dict[str, jax.ShapeDtypeStruct]:
    """Tracing does not know the platform, so they are a GPU's. They differ from a CPU's only in having `_ON_A_GPU`."""
    return _build(call, arrays, "cuda")[1]


def _abstract(*arrays: Any, call: _Call) -> list[Any]:
    return [arrays[0].update(shape=x.shape, dtype=x.dtype, weak_type=False) for x in _results(call, arrays).values()]


@cache
def _target(platform: str) -> str:
    jax.ffi.register_ffi_target("verglas", _core._xla_handler(platform == "cuda"), platform.replace("cuda", "CUDA"))
    return "verglas"


def _custom_call(platform: str, *arrays: Array, call: _Call) -> list[Array]:
    """XLA allocates the workspace as one more result, so the op is planned here for its size."""
    graph, results = _build(call, arrays, platform)
    workspace = jax.ShapeDtypeStruct((graph.plan(engine=call.engine or None).workspace_bytes,), np.uint8)
    aliases = {call.inputs.index(name): list(results).index(name) for name in call.written()}
    function = jax.ffi.ffi_call(_target(platform), [*results.values(), workspace], input_output_aliases=aliases)
    outputs = function(
        *arrays,
        **{name: _ATTRIBUTE_TYPES[type(value)](value) for name, value in call.options},
        op=call.op,
        engine=call.engine,
        threads=np.int64(_core.devices()[-1].processors if platform == "cpu" else 0),
        inputs=",".join(call.inputs),
        outputs=",".join(results),
    )
    return list(outputs[:-1])


def _on_cpu(*arrays: Array, call: _Call) -> list[Array]:
    inputs = {name: x for name, x in zip(call.inputs, arrays, strict=True) if name != _ON_A_GPU}
    outputs = _custom_call("cpu", *inputs.values(), call=call._replace(inputs=tuple(inputs)))
    for position, (name, x) in enumerate(_results(call, arrays).items()):
        if name == _ON_A_GPU:
            outputs.insert(position, jax.numpy.zeros_like(arrays[0], x.dtype, x.shape))
    return outputs


@lru_cache(maxsize=1024)
def _compiled(call: _Call) -> Any:
    return jax.jit(partial(_primitive.bind, call=call))


def _one_by_one(arrays: Sequence[Array], axes: Sequence[int | None], *, call: _Call) -> tuple[list[Array], list[int]]:
    """The rule of `vmap`: a loop over the mapped axis."""
    mapped = {i: jax.numpy.moveaxis(arrays[i], axis, 0) for i, axis in enumerate(axes) if axis is not None}
    results = jax.lax.map(
        lambda one: _primitive.bind(*[one.get(i, x) for i, x in enumerate(arrays)], call=call), mapped
    )
    return results, [0] * len(results)


_primitive = Primitive("verglas")
_primitive.multiple_results = True
_primitive.def_abstract_eval(_abstract)
_primitive.def_impl(lambda *arrays, call: _compiled(call)(*arrays))
batching.primitive_batchers[_primitive] = _one_by_one
mlir.register_lowering(_primitive, mlir.lower_fun(_on_cpu), platform="cpu")
mlir.register_lowering(_primitive, mlir.lower_fun(partial(_custom_call, "cuda")), platform="cuda")


def _option(op: str, name: str, value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    if type(value) not in _ATTRIBUTE_TYPES:
        raise TypeError(
            f"{op}: {name} is a {type(value).__name__}, but it must be a bool, a number or a string that is not traced"
        )
    return value


def engine_names(engine: Engines) -> str:
    if engine is not None and len(engine) == 0:
        raise ValueError("engine is empty, but it must name at least one engine")
    return engine if isinstance(engine, str) else ", ".join(engine or ())


def run_op(op: str, arguments: Mapping[str, Any]) -> dict[str, Array]:
    """The op's outputs and written inputs, by name. Of `arguments` it takes its inputs, its options and `engine`."""
    given = {name: x for name, x in arguments.items() if x is not None}
    inputs = {name: given[name] for name in OPS[op].input_names if name in given}
    options = tuple((name, _option(op, name, given[name])) for name in OPS[op].options if name in given)
    call = _Call(op, tuple(inputs), options, engine_names(given.get("engine")))
    names = _results(call, list(inputs.values()))
    return dict(zip(names, _primitive.bind(*inputs.values(), call=call), strict=True))
