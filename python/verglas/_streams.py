"""Chooses the CUDA stream of a run on DLPack arrays, and orders it after the work that produces them."""

import sys
from typing import Any

# DLPack forbids the handle 0, and numbers the legacy default stream 1.
_DLPACK_DEFAULT_STREAM = 1


def _instances(arrays: list[Any], module: str, name: str) -> list[Any]:
    """The arrays of one framework, which has none unless the caller has imported it."""
    kind = getattr(sys.modules.get(module), name, ())
    return [x for x in arrays if isinstance(x, kind)]


def _current_stream(arrays: list[Any], device: int) -> int:
    """DLPack has no call that makes a producer wait for its consumer, so the run must join the producer's stream."""
    if _instances(arrays, "torch", "Tensor"):
        return int(sys.modules["torch"].cuda.current_stream(device).cuda_stream)
    if _instances(arrays, "cupy", "ndarray"):
        return int(sys.modules["cupy"].cuda.get_current_stream(device).ptr)
    return 0


def ordered_stream(arrays: list[Any], device: int, stream: int | None) -> int:
    """`stream`, or else the current one of the arrays' framework. It then waits for all that writes the arrays."""
    tensors = _instances(arrays, "torch", "Tensor")
    current = _current_stream(arrays, device)
    stream = current if stream is None else stream
    if tensors and stream != current:
        # PyTorch orders whole streams, so one tensor stands for all. It exports only from the current device.
        with sys.modules["torch"].cuda.device(device):
            tensors[0].detach().__dlpack__(stream=stream or _DLPACK_DEFAULT_STREAM)
    ordered = {id(x) for x in tensors}
    for x in arrays:
        if id(x) not in ordered and hasattr(x, "__dlpack__"):
            x.__dlpack__(stream=stream or _DLPACK_DEFAULT_STREAM)
    return stream
