"""Functions that spell out their parameters, and leave the work to an implementation that they share."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

_P = ParamSpec("_P")
_R = TypeVar("_R")


def implemented_by(implementation: Callable[..., Any], *first: Any) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Give a function that has only a docstring the body `return implementation(*first, name, arguments)`.

    `name` is the function's. `arguments` has those that the caller gave, by name and without defaults; any that fall to
    `**kwargs` are a dict under "kwargs". Unlike `locals()`, `torch.compile` can trace this in every release.
    """

    def decorate(declaration: Callable[_P, _R]) -> Callable[_P, _R]:
        name, parameters = declaration.__name__, tuple(inspect.signature(declaration).parameters)
        takes_more = parameters[-1] == "kwargs"

        @functools.wraps(declaration)
        def call(*positional: _P.args, **keywords: _P.kwargs) -> _R:
            declaration(*positional, **keywords)  # Python raises if the arguments do not fit.
            arguments = dict(zip(parameters, positional, strict=False), **keywords)
            if takes_more:
                arguments["kwargs"] = {key: arguments.pop(key) for key in keywords if key not in parameters[:-1]}
            result: _R = implementation(*first, name, arguments)
            return result

        return call

    return decorate
