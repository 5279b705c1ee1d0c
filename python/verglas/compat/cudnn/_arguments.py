"""What every function does with its arguments, which it passes around by name."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

from torch import Tensor

from verglas._declarations import implemented_by

Arguments = Mapping[str, Any]
_P = ParamSpec("_P")
_T = TypeVar("_T")


def declared(implementation: Callable[[Arguments], Any]) -> Callable[[Callable[_P, _T]], Callable[_P, _T]]:
    """Give a function that has only a docstring the body `return implementation(given)`, with defaults in `given`."""

    def decorate(declaration: Callable[_P, _T]) -> Callable[_P, _T]:
        defaults = {name: x.default for name, x in inspect.signature(declaration).parameters.items()}
        return implemented_by(lambda _, arguments: implementation({**defaults, **arguments}))(declaration)

    return decorate


def unsupported(what: str) -> NotImplementedError:
    return NotImplementedError(f"verglas.compat.cudnn does not support {what}")


def look_up(name: str, value: object, table: Mapping[Any, _T]) -> _T:
    if value not in table:
        raise unsupported(f"{name}={value!r}; it takes {', '.join(map(repr, table))}")
    return table[value]


def check_shape(name: str, x: Tensor, shape: Sequence[int]) -> None:
    if list(x.shape) != list(shape):
        raise ValueError(f"{name} has shape {list(x.shape)}, but it must be {list(shape)}")
