"""The families' RMS norms."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from verglas.integrations.transformers import _modules
from verglas.integrations.transformers._families import NORMS
from verglas.torch import rms_norm


def _zero_centered(self: Any, x: Tensor) -> Tensor:
    return rms_norm(x, self.weight, eps=self.eps, zero_centered=True)


def _plain(self: Any, hidden_states: Tensor) -> Tensor:
    return rms_norm(hidden_states, self.weight, eps=self.variance_epsilon)


def _forward(run: Callable[..., Tensor], module: nn.Module, /, *arguments: Any, **keywords: Any) -> Any:
    return (_modules.call_replaced if _modules.is_overridden(module) else run)(module, *arguments, **keywords)


def is_candidate(module: nn.Module) -> bool:
    return (_modules.stock_class(module) or type(module)).__name__.endswith("RMSNorm")


def why_left(module: nn.Module) -> str | None:
    if _modules.look_up(NORMS, module) is None:
        return "Verglas does not know this class"
    if getattr(module, "group_size", None) is not None:
        return "it normalises groups of channels"
    return _modules.why_customised(module)


def enable(module: nn.Module) -> None:
    _modules.replace_forward(module, _forward, _plain if _modules.look_up(NORMS, module) == "plain" else _zero_centered)


def op_of(module: nn.Module) -> str | None:
    return "rms_norm" if _modules.is_replaced(module) and why_left(module) is None else None
