"""Keeps the `kernels` package from undoing `enable`.

Transformers has that package choose the `forward` of its mixers and norms again, in each `train()` and `eval()` of a
model from `from_pretrained`. It skips a module for which the `kernel_condition` of its class is false.
"""

import sys
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

from torch import nn

_MARK = "_verglas_keeps_forward"


def _may_replace(own_condition: Callable[[nn.Module], bool] | None, module: nn.Module) -> bool:
    return _MARK not in vars(module) and (not own_condition or own_condition(module))


class _Mark:
    """Making one gives the class its condition. Unpickling makes one too, as another process needs."""

    def __init__(self, cls: Any) -> None:
        self._cls = cls
        condition = getattr(cls, "kernel_condition", None)
        if getattr(condition, "func", None) is not _may_replace:
            cls.kernel_condition = staticmethod(partial(_may_replace, condition))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Mark, (self._cls,)


def keep_forward(module: nn.Module) -> None:
    if hasattr(type(module), "kernel_layer_name"):
        vars(module)[_MARK] = _Mark(type(module))


def release_forward(module: nn.Module) -> None:
    vars(module).pop(_MARK, None)


def has_hub_forward(module: nn.Module, forward: Any) -> bool:
    """Whether `forward` is a kernel from the Hub, which stands for the forward of the module's class."""
    if "_kernel_repo" not in vars(module):
        return False
    # That name outlasts a later assignment to `forward`. Asking the repository for its layer could download it again.
    loaded = getattr(sys.modules.get("kernels._internals.layer.layer"), "_CACHED_LAYER", {})
    layer = loaded.get(module._kernel_repo)
    return layer is not None and forward == MethodType(layer.forward, module)
