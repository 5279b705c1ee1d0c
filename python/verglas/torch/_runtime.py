"""Runs graphs on PyTorch tensors: one cached plan for each layout, with outputs and workspace from PyTorch."""

from collections.abc import Callable, Hashable, Mapping
from functools import cache, lru_cache, partial
from types import MappingProxyType

import torch
from torch import Tensor

from verglas import _core
from verglas.torch._fast_path import note_run

Builder = Callable[..., Mapping[str, _core.Value]]
"""`build(graph, values, **options)` adds ops that read the named input values, and returns the outputs by name."""

_Layout = tuple[str, torch.dtype, torch.Size, tuple[int, ...], torch.device, int]
_NONE: Mapping[str, Tensor] = MappingProxyType({})


def dtype_name(dtype: torch.dtype) -> str:
    """What the graph interface calls a dtype."""
    return str(dtype).removeprefix("torch.")


def _spec(layout: _Layout) -> _core.TensorSpec:
    name, dtype, shape, strides, device, misalignment = layout
    _core.check_tensor(name, dtype_name(dtype), str(device))
    alignment = misalignment & -misalignment or 16
    return _core.TensorSpec(dtype_name(dtype), shape, strides, device=str(device), alignment=alignment)


def _allocator(spec: _core.TensorSpec, device: torch.device) -> Callable[[], Tensor]:
    dtype = getattr(torch, spec.dtype)
    if dtype.is_floating_point and dtype.itemsize == 1:
        # In deterministic mode PyTorch fills new memory, which it cannot do in all of these dtypes.
        make_bytes = _allocator(_core.TensorSpec("uint8", spec.shape, spec.strides), device)
        return lambda: make_bytes().view(dtype)
    if spec.shape and spec.strides == _core.TensorSpec(spec.dtype, spec.shape).strides:
        return partial(torch.empty, *spec.shape, dtype=dtype, device=device)  # PyTorch parses this form fastest.
    return partial(torch.empty_strided, spec.shape, spec.strides, dtype=dtype, device=device)


@lru_cache(maxsize=4096)
def _prepare(
    build: Builder,
    options: tuple[tuple[str, Hashable], ...],
    layouts: tuple[_Layout, ...],
    given_outputs: int,
    engine: str | None,
    threads: int,
) -> tuple[_core._Runner, list[str]]:
    """The plan, and the names of its outputs."""
    split = len(layouts) - given_outputs
    graph = _core.Graph()
    results = dict(build(graph, {x[0]: graph.input(x[0], _spec(x)) for x in layouts[:split]}, **dict(options)))
    for layout in layouts[split:]:
        graph.output(layout[0], results.pop(layout[0]), _spec(layout))
    for name, value in results.items():
        graph.output(name, value)

    device = layouts[0][4]
    cpu = _core.DeviceInfo("cpu", name="PyTorch's threads", processors=threads)
    plan = graph.plan(engine=engine, device=cpu if device.type == "cpu" else None)
    ports = plan.ports
    runner = _core._Runner(
        plan,
        [_allocator(port.spec, device) for port in ports[len(layouts) :]],
        _allocator(_core.TensorSpec("uint8", [plan.workspace_bytes]), device) if plan.workspace_bytes else None,
        # torch.cuda.current_stream() builds a Stream object, which costs more than the launch does.
        None if device.type == "cpu" else partial(torch._C._cuda_getCurrentRawStream, device.index),
        torch._C._increment_version,
    )
    return runner, [port.name for port in ports[split:]]


def run_graph(
    build: Builder,
    inputs: Mapping[str, Tensor | None],
    options: Mapping[str, Hashable],
    engine: str | None,
    into: Mapping[str, Tensor] = _NONE,
) -> dict[str, Tensor]:
    """Run the graph that `build` makes, on the current stream, and return its outputs.

    `build` is part of the cache key, so it must be a module-level function. Inputs that are None are left out of its
    values. Outputs that are named in `into` are written there; the others are allocated.
    """
    # PyTorch has dropped any tangents by now, and would take the derivative to be zero.
    if torch.autograd.forward_ad._current_level >= 0:
        raise NotImplementedError("Verglas's ops have no forward-mode derivative")
    given = [(name, x) for name, x in (*inputs.items(), *into.items()) if x is not None]
    layouts = tuple([(name, x.dtype, x.shape, x.stride(), x.device, x.data_ptr() & 15) for name, x in given])
    runner, names = _prepare(build, tuple(options.items()), layouts, len(into), engine, torch.get_num_threads())
    tensors = runner.run([x for _, x in given])
    note_run(runner, tensors, len(given))
    return dict(zip(names, tensors[len(given) - len(into) :], strict=True))


@cache
def _one_node(op: str) -> Builder:
    def build(graph: _core.Graph, values: Mapping[str, _core.Value], **options: object) -> Mapping[str, _core.Value]:
        return graph.add(op, **options, **values)

    return build


def run_op(
    op: str,
    inputs: Mapping[str, Tensor | None],
    options: Mapping[str, Hashable],
    engine: str | None,
    into: Mapping[str, Tensor] = _NONE,
) -> dict[str, Tensor]:
    """`run_graph` for a graph of one op, with the op's own names for its operands and options."""
    return run_graph(_one_node(op), inputs, options, engine, into)
