"""Verglas inside other libraries' models."""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    """Each needs PyTorch and its library, so it is imported on first use."""
    try:
        return importlib.import_module(f"{__name__}.{name}")
    except ModuleNotFoundError as error:
        if error.name != f"{__name__}.{name}":
            raise
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}") from None
