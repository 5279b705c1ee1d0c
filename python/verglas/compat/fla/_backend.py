"""Makes Verglas a backend of an installed FLA."""

import importlib
import inspect
from collections.abc import Callable
from typing import Any

from verglas.compat.fla import _delta_rule

# FLA's package for each function, and what releases before 0.6 call its registry.
_ENTRY_POINTS = (("gated_delta_rule", "chunk_gated_delta_rule", "gdr_registry"), ("kda", "chunk_kda", "kda_registry"))


def _backend(base: type, entry_point: Callable[..., Any]) -> type:
    """A backend for one function. It leaves to FLA the calls with arguments that Verglas does not support."""
    name = entry_point.__name__
    # The order of the later parameters differs between releases, so they are passed on by name.
    positions = list(inspect.signature(entry_point).parameters)

    def by_name(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(positions, args, strict=False), **kwargs)

    def run(self: object, *args: Any, **kwargs: Any) -> Any:
        return getattr(_delta_rule, name)(**by_name(args, kwargs))

    def verify(self: object, *args: Any, **kwargs: Any) -> tuple[bool, str | None]:
        given = by_name(args, kwargs)
        if given["q"].device.type not in ("cpu", "cuda"):
            return False, f"Verglas does not run on {given['q'].device.type}"
        try:
            _delta_rule._keywords(**given)
        except NotImplementedError as error:
            return False, str(error)
        return True, None

    members = {"backend_type": "verglas", "priority": -1, name: run, f"{name}_verifier": verify}
    return type("VerglasBackend", (base,), members)


def register() -> None:
    """Route FLA's `chunk_gated_delta_rule` and `chunk_kda`, and so its layers, to Verglas. Needs FLA 0.5.2 or later."""
    for package, name, registry in _ENTRY_POINTS:
        entry_point = getattr(importlib.import_module(f"fla.ops.{package}"), name)
        owner = importlib.import_module(f"fla.ops.{package}.backends")
        if hasattr(owner, registry):
            base = importlib.import_module("fla.ops.backends").BaseBackend
            getattr(owner, registry).register(_backend(base, entry_point)())
        else:
            backends = importlib.import_module("fla.backends")
            backends.register(entry_point)(_backend(backends.BaseBackend, entry_point))
