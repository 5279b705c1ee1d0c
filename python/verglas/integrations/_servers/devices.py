"""The devices on which a plug-in takes layers over."""

import torch

from verglas import engines


def why_device_is_left(kind: str) -> str | None:
    """`kind` is the type of a `torch.device`."""
    if kind == "cpu":
        return None
    if kind != "cuda" or torch.version.hip is not None:
        return "it needs an NVIDIA GPU or a CPU"
    status = next(engine for engine in engines() if engine.name == "cuda")
    return None if status.available else status.reason
