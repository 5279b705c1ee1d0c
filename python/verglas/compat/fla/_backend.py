"""Makes Verglas a backend of an installed FLA."""

import importlib
import inspect
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from verglas import _core
from verglas.compat.fla import _delta_rule
from verglas.compat.fla._arguments import translate
from verglas.torch._runtime import dtype_name

# FLA's package for each function, what releases before 0.6 call its registry, and the variant of the op.
_ENTRY_POINTS = (
    ("gated_delta_rule", "chunk_gated_delta_rule", "gdr_registry", "gated_delta_net"),
    ("kda", "chunk_kda", "kda_registry", "kimi_delta_attention"),
)


class _Layout(NamedTuple):
    dtype: torch.dtype
    shape: torch.Size
    device: torch.device


@lru_cache(maxsize=1024, typed=True)
def _why_unsupported(variant: str, **arguments: Any) -> str:
    """Plans the op, so that its own rules and this machine's engines decide. A tensor is given as its `_Layout`."""
    graph = _core.Graph()
    values = {
        name: graph.input(name, _core.TensorSpec(dtype_name(x.dtype), x.shape, device=str(x.device)))
        for name, x in arguments.items()
        if isinstance(x, _Layout)
    }
    graph.output("o", graph.add("delta_rule", variant=variant, **{**arguments, **values})["o"])
    return graph.why_unsupported()


def _described(x: Any) -> Any:
    return _Layout(x.dtype, x.shape, x.device) if isinstance(x, torch.Tensor) else x


def _backend(base: type, entry_point: Callable[..., Any], variant: str) -> type:
    """A backend for one function. It leaves to FLA every call that Verglas would refuse."""
    name = entry_point.__name__
    function = getattr(_delta_rule, name)
    # The order of the later parameters differs between releases, so they are passed on by name.
    positions, parameters = list(inspect.signature(entry_point).parameters), inspect.signature(function).parameters

    def by_name(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(positions, args, strict=False), **kwargs)

    def run(self: object, *args: Any, **kwargs: Any) -> Any:
        return function(**by_name(args, kwargs))

    def verify(self: object, *args: Any, **kwargs: Any) -> tuple[bool, str | None]:
        others = by_name(args, kwargs)
        named = {key: others.pop(key) for key in parameters if key in others}
        try:
            _delta_rule.check_static_shapes(named)
            arguments = translate(name, named | {"kwargs": others})
            reason = _why_unsupported(variant, **{key: _described(x) for key, x in arguments.items()})
        except (NotImplementedError, TypeError, ValueError, _core.NotSupported) as error:
            reason = str(error)
        return not reason, reason or None

    members = {"backend_type": "verglas", "priority": -1, name: run, f"{name}_verifier": verify}
    return type("VerglasBackend", (base,), members)


def register() -> None:
    """Route FLA's `chunk_gated_delta_rule` and `chunk_kda`, and so its layers, to Verglas. Needs FLA 0.5.2 or later.

    FLA still runs the calls that Verglas cannot.
    """
    for package, name, registry, variant in _ENTRY_POINTS:
        entry_point = getattr(importlib.import_module(f"fla.ops.{package}"), name)
        owner = importlib.import_module(f"fla.ops.{package}.backends")
        if hasattr(owner, registry):
            base = importlib.import_module("fla.ops.backends").BaseBackend
            getattr(owner, registry).register(_backend(base, entry_point, variant)())
        else:
            backends = importlib.import_module("fla.backends")
            backends.register(entry_point)(_backend(backends.BaseBackend, entry_point, variant))
