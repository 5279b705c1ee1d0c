"""Registers `verglas::` operators with PyTorch's dispatcher."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from verglas.torch._private import in_forward_mode

_library = torch.library.Library("verglas", "FRAGMENT")


def _on_one_device(name: str, fake: Callable[..., Any]) -> Callable[..., Any]:
    """One operand on the meta device is enough to send a call to `fake`, whose outputs are uninitialised."""

    def checked(*arguments: Any, **keywords: Any) -> Any:
        names = [argument.name for argument in getattr(torch.ops.verglas, name).default._schema.arguments]
        given = [*zip(names, arguments, strict=False), *keywords.items()]
        tensors = [(key, x) for key, value in given for x in tree_leaves(value) if isinstance(x, Tensor)]
        for key, x in tensors:
            if x.device != tensors[0][1].device:
                first = f"{tensors[0][0]} is on {tensors[0][1].device}"
                raise ValueError(f"{name}: {key} is on {x.device}, but {first}; all operands must be on one device")
        return fake(*arguments, **keywords)

    return checked


def _without_tangents(run: Callable[..., Any]) -> Callable[..., Any]:
    def checked(*arguments: Any) -> Any:
        if in_forward_mode():
            raise NotImplementedError("Verglas's ops have no forward-mode derivative")
        return run(*arguments)

    return checked


def define(
    run: Callable[..., Any],
    fake: Callable[..., Any],
    *,
    schema: str | None = None,
    mutates: tuple[str, ...] = (),
    backward: Callable[..., Any] | None = None,
    setup_context: Callable[..., None] | None = None,
) -> Callable[..., Any]:
    """Register `run` under its name without leading underscores, by default with the schema of its annotations.

    `fake` takes the same arguments and returns empty outputs, keeping sizes symbolic.
    """
    name = run.__name__.lstrip("_")
    schema = schema or torch.library.infer_schema(run, mutates_args=mutates)
    _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, _without_tangents(run), "CompositeExplicitAutograd")
    torch.library.register_fake(f"verglas::{name}", _on_one_device(name, fake), lib=_library)
    if backward is not None:
        torch.library.register_autograd(f"verglas::{name}", backward, setup_context=setup_context, lib=_library)
    operator: Callable[..., Any] = getattr(torch.ops.verglas, name).default
    return operator


def in_order(outputs: Mapping[str, Tensor], *names: str) -> list[Tensor]:
    """Those of the named outputs that are present."""
    return [outputs[name] for name in names if name in outputs]


def gradients_by_input(
    results: Sequence[Tensor], inputs: Sequence[Tensor | None], *, others: int
) -> tuple[Tensor | None, ...]:
    """`results`, one for each input that is present, with None for the absent ones and for `others` more arguments."""
    remaining = iter(results)
    return *(None if x is None else next(remaining) for x in inputs), *(None,) * others


def refuse_second_derivative(ctx: Any, gradients: Sequence[Tensor]) -> None:
    """The backward pass of a backward pass."""
    raise NotImplementedError("Verglas's ops have no second derivative: their backward passes are not differentiable")


def autocast(x: Tensor) -> Tensor:
    """A float tensor in the autocast dtype of its device, if autocast is on there."""
    device = x.device.type
    if (
        not x.is_meta
        and x.dtype in (torch.float32, torch.float16, torch.bfloat16)
        and torch.is_autocast_enabled(device)
    ):
        return x.to(torch.get_autocast_dtype(device))
    return x
