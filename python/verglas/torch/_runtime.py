"""Runs ops and graphs on PyTorch tensors. The extension plans, caches and launches; memory comes from PyTorch."""

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from verglas import _core
from verglas.torch import _private

Builder = Callable[..., Mapping[str, _core.Value]]
"""`build(graph, values, **options)` adds ops that read the named input values, and returns the outputs by name."""
Engines = str | Sequence[str] | None
"""The name of the one engine to use, or several in order of preference."""


def dtype_name(dtype: torch.dtype) -> str:
    """What the graph interface calls a dtype."""
    return str(dtype).removeprefix("torch.")


def engine_names(engine: Engines) -> str | None:
    """`engine` as C++ takes it."""
    if engine is None or isinstance(engine, str):
        return engine
    if not engine:
        raise ValueError("engine is an empty list, but it must name at least one engine")
    return ", ".join(engine)


def _placement(name: str, device: str) -> tuple[dict[str, Any], torch.dtype | None]:
    dtype = getattr(torch, name)
    # In deterministic mode PyTorch fills new memory, which it cannot do in all of these dtypes.
    as_bytes = dtype.is_floating_point and dtype.itemsize == 1
    return {"dtype": torch.uint8 if as_bytes else dtype, "device": torch.device(device)}, dtype if as_bytes else None


runtime = _core._Runtime(
    tensor_types=[Tensor, torch.nn.Parameter],
    dtype_type=torch.dtype,
    placement=_placement,
    empty=torch.empty,
    empty_strided=torch.empty_strided,
    current_stream=_private.current_raw_stream,
    threads=torch.get_num_threads,
    mark_written=_private.increment_versions,
    to_dlpack=_private.to_dlpack,
)
_graph_numbers = itertools.count()


def run_op(
    op: str,
    inputs: Mapping[str, Tensor | None],
    options: Mapping[str, Hashable],
    engine: Engines,
    into: Mapping[str, Tensor] | None = None,
) -> dict[str, Tensor]:
    """Run an op on the current stream, outside autograd, and return its outputs.

    Arguments that are None are left out. Outputs that are named in `into` are written there; the others are allocated.
    """
    return runtime.call(op, {**inputs, **options, "engine": engine_names(engine)}, dict(into or ()), None)


@lru_cache(maxsize=4096)
def _named_graph(build: Builder, options: tuple[tuple[str, Hashable], ...]) -> tuple[str, Builder]:
    return f"graph {next(_graph_numbers)}", partial(build, **dict(options))


def run_graph(
    build: Builder,
    inputs: Mapping[str, Tensor | None],
    options: Mapping[str, Hashable],
    engine: Engines,
    into: Mapping[str, Tensor] | None = None,
) -> dict[str, Tensor]:
    """`run_op` for the graph that `build` makes. It is part of the cache key, so it must be a module-level function."""
    name, bound = _named_graph(build, tuple(options.items()))
    return runtime.call(name, {**inputs, "engine": engine_names(engine)}, dict(into or ()), bound)
