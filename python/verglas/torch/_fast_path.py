"""The short path of an eager call: from the arguments straight to the plan that like arguments led to before."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from verglas import _core
from verglas.torch._private import is_autocasting, is_observed
from verglas.torch._runtime import runtime

_P = ParamSpec("_P")
_R = TypeVar("_R")


def _autocast_dtypes() -> list[torch.dtype | None]:
    return [torch.get_autocast_dtype(x) if torch.is_autocast_enabled(x) else None for x in ("cpu", "cuda")]


def fast_path(function: Callable[_P, _R], *, ignores_layouts: bool = False) -> Callable[_P, _R]:
    """Skip `function` when it is known what one plan it would run.

    What `function` does must follow from its options and its tensors' layouts, and it must read and write its
    arguments and its results through `runtime` alone. A call that needs gradients gets its autograd node too.
    `function` is not skipped in a call that a compiler, a mode, the profiler or a tensor subclass has to see.
    """
    cached_calls = _core._FastPath(runtime, function, ignores_layouts)

    def call(*arguments: _P.args, **keywords: _P.kwargs) -> _R:
        if is_observed():
            return function(*arguments, **keywords)
        settings = torch.get_num_threads(), _autocast_dtypes() if is_autocasting() else None
        result: _R = cached_calls.call(torch.is_grad_enabled(), settings, arguments, keywords)
        return result

    # torch.compile counts its compilations for each code object, so the functions must not share one.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return functools.wraps(function, updated=())(call)


def fast_path_for_any_shape(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """`fast_path` for a function that reads no size or stride, and nor do its operators' `saves` and `backward`.

    It is then skipped for a new shape too, for which its op is only planned again.
    """
    return fast_path(function, ignores_layouts=True)
