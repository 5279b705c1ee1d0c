"""The private names of PyTorch that Verglas uses. No other module may use one, since any release can change them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import _C
from torch.autograd import forward_ad, profiler

to_dlpack = _C._to_dlpack
"""Unlike `Tensor.__dlpack__`, it does not synchronise streams."""
increment_versions = _C._increment_version
is_autocasting = _C._is_any_autocast_enabled
assert_async = torch._assert_async
current_raw_stream: Callable[[int], int] | None = getattr(_C, "_cuda_getCurrentRawStream", None)
"""None in a build without CUDA. `torch.cuda.current_stream` makes a Stream, which costs more than a launch does."""


def version_of(x: torch.Tensor) -> int:
    return x._version


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling the module runs hooks of its own."""
    forward = module._forward_hooks or module._forward_pre_hooks
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)


def varlen_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    offsets: torch.Tensor,
    longest: int,
    dropout: float,
    scale: float | None,
) -> torch.Tensor:
    """Causal flash attention within each sequence, on [T,heads,size], with a derivative. The offsets are int32."""
    attend = torch.ops.aten._flash_attention_forward
    o: torch.Tensor = attend(q, k, v, offsets, offsets, longest, longest, dropout, True, False, scale=scale)[0]
    return o


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_observed() -> bool:
    """Whether a compiler, a mode, a transform, a tracer or the profiler has to see each operator."""
    return bool(
        torch.compiler.is_compiling()
        or _C._len_torch_dispatch_stack()
        or _C._is_torch_function_mode_enabled()
        or _C._are_functorch_transforms_active()
        or _C._is_tracing()
        or forward_ad._current_level >= 0
        or profiler._is_profiler_enabled
    )


def raw_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python wrapper, which serves only the transforms of `torch.func`."""
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    return apply


def release_saved_tensors(ctx: Any) -> None:
    """Let them go before the backward pass ends, unless the graph is retained."""
    if not torch.compiler.is_compiling():
        ctx.maybe_clear_saved_tensors()
