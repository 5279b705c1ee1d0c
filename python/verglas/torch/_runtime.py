"""Runs graphs on PyTorch tensors: one cached plan for each layout, with outputs and workspace from PyTorch."""

from collections.abc import Callable, Hashable, Mapping
from functools import cache, lru_cache
from types import MappingProxyType
from typing import NamedTuple

import torch
from torch import Tensor

from verglas import _core

Builder = Callable[..., Mapping[str, _core.Value]]
"""`build(graph, values, **options)` adds ops that read the named input values, and returns the outputs by name."""

_Layout = tuple[str, torch.dtype, torch.Size, tuple[int, ...], torch.device, int]
_NONE: Mapping[str, Tensor] = MappingProxyType({})


class _Prepared(NamedTuple):
    plan: _core.Plan
    device: torch.device
    workspace_bytes: int
    allocated: list[tuple[str, tuple[int, ...], tuple[int, ...], torch.dtype]]
    updated_inputs: list[str]


def dtype_name(dtype: torch.dtype) -> str:
    """What the graph interface calls a dtype."""
    return str(dtype).removeprefix("torch.")


def _spec(layout: _Layout) -> _core.TensorSpec:
    name, dtype, shape, strides, device, misalignment = layout
    _core.check_tensor(name, dtype_name(dtype), str(device))
    alignment = misalignment & -misalignment or 16
    return _core.TensorSpec(dtype_name(dtype), shape, strides, device=str(device), alignment=alignment)


@lru_cache(maxsize=4096)
def _prepare(
    build: Builder,
    options: tuple[tuple[str, Hashable], ...],
    layouts: tuple[_Layout, ...],
    given_outputs: int,
    engine: str | None,
    threads: int,
) -> _Prepared:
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
    allocated = [(x.name, x.spec.shape, x.spec.strides, getattr(torch, x.spec.dtype)) for x in ports[len(layouts) :]]
    return _Prepared(plan, device, plan.workspace_bytes, allocated, [x.name for x in ports[:split] if x.is_written])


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
    addresses = []
    layouts = []
    for name, x in (*inputs.items(), *into.items()):
        if x is not None:
            address = x.data_ptr()
            addresses.append(address)
            layouts.append((name, x.dtype, x.shape, x.stride(), x.device, address & 15))
    plan, device, workspace_bytes, allocated, updated_inputs = _prepare(
        build, tuple(options.items()), tuple(layouts), len(into), engine, torch.get_num_threads()
    )

    outputs = dict(into)
    for name, shape, strides, dtype in allocated:
        outputs[name] = x = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        addresses.append(x.data_ptr())
    workspace = torch.empty(workspace_bytes, dtype=torch.uint8, device=device) if workspace_bytes else None
    # torch.cuda.current_stream() builds a Stream object, which costs more than the launch does.
    stream = 0 if device.index is None or device.type == "cpu" else torch._C._cuda_getCurrentRawStream(device.index)
    plan._run_addresses(addresses, 0 if workspace is None else workspace.data_ptr(), stream)
    if updated_inputs or into:
        written = [inputs[name] for name in updated_inputs] + list(into.values())
        torch.autograd.graph.increment_version([x for x in written if x is not None])
    return outputs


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
