"""The peers' functions keep their operands' dtypes under autocast, where those of `verglas.torch` would cast them."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype that autocast uses on x's device, or None if it is off there."""
    device = x.device.type
    return torch.get_autocast_dtype(device) if not x.is_meta and torch.is_autocast_enabled(device) else None


def without_autocast(x: Tensor) -> AbstractContextManager[Any]:
    """Switches autocast off on x's device. That takes microseconds, so it is skipped if autocast is not on."""
    return nullcontext() if autocast_dtype(x) is None else torch.autocast(x.device.type, enabled=False)
