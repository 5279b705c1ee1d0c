"""The short path of an eager call: from the arguments straight to the plan that like arguments led to before."""

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import _C, Tensor
from torch.autograd import forward_ad, profiler

from verglas import _core

_P = ParamSpec("_P")
_R = TypeVar("_R")


class _Run(NamedTuple):
    runner: _core._Runner
    given: Sequence[Tensor]
    allocated: Sequence[Tensor]


class _Recording(threading.local):
    runs: list[_Run] | None = None


_recording = _Recording()


def note_run(runner: _core._Runner, tensors: Sequence[Tensor], given: int) -> None:
    """Report a run of a plan, with its ports' tensors, to the call that is being recorded, if there is one."""
    if _recording.runs is not None:
        _recording.runs.append(_Run(runner, tensors[:given], tensors[given:]))


def _pattern(result: Any, numbers: Mapping[int, int]) -> Any:
    """`result` with each tensor replaced by its number. Raises KeyError for anything else."""
    if type(result) in (tuple, list):
        return type(result)(_pattern(item, numbers) for item in result)
    return None if result is None else numbers[id(result)]


def _record(
    function: Callable[..., Any], tensors: list[Tensor], arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[Any, tuple[_core._Runner, list[int], Any] | None]:
    """Make the call. If it ran one plan, on its own arguments, and returned that plan's outputs, say how."""
    runs = _recording.runs = []
    try:
        result = function(*arguments, **keywords)
    finally:
        _recording.runs = None
    if len(runs) != 1:
        return result, None
    runner, given, allocated = runs[0]
    numbers = {id(x): number for number, x in enumerate((*tensors, *allocated))}
    try:
        return result, (runner, [numbers[id(x)] for x in given], _pattern(result, numbers))
    except KeyError:
        return result, None


def fast_path(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Skip `function`, and the dispatcher, when it is known what one plan they would run.

    What `function` does must follow from its options and its tensors' layouts, and it must read and write its
    arguments and its results through `run_graph` alone. A call that needs a gradient, or that a compiler, a mode, the
    profiler or a tensor subclass has to see, takes the long way.
    """
    cached_calls = _core._FastPath(function, _record, [Tensor, torch.nn.Parameter], [torch.dtype], _C._to_dlpack)

    def call(*arguments: _P.args, **keywords: _P.kwargs) -> _R:
        if (
            torch.compiler.is_compiling()
            or _C._len_torch_dispatch_stack()
            or _C._is_torch_function_mode_enabled()
            or _C._are_functorch_transforms_active()
            or _C._is_tracing()
            or _C._is_any_autocast_enabled()
            or forward_ad._current_level >= 0
            or profiler._is_profiler_enabled
            or _recording.runs is not None
        ):
            return function(*arguments, **keywords)
        result: _R = cached_calls.call(torch.is_grad_enabled(), torch.get_num_threads(), arguments, keywords)
        return result

    # torch.compile counts its compilations for each code object, so the functions must not share one.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return functools.wraps(function, updated=())(call)
