"""The families' RMS norms."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from verglas.torch import rms_norm


def _zero_centered(self: Any, x: Tensor) -> Tensor:
    return rms_norm(x, self.weight, eps=self.eps, zero_centered=True)


def _plain(self: Any, hidden_states: Tensor) -> Tensor:
    return rms_norm(hidden_states, self.weight, eps=self.variance_epsilon)


_FORWARDS: dict[str, Callable[..., Tensor]] = {
    "Qwen3NextRMSNorm": _zero_centered,
    "Qwen3_5RMSNorm": _zero_centered,
    "Qwen3_5MoeRMSNorm": _zero_centered,
    "KimiLinearRMSNorm": _plain,
    "OlmoHybridRMSNorm": _plain,
}


def forward_for(module: nn.Module) -> Callable[..., Tensor] | None:
    return _FORWARDS.get(type(module).__name__)
