"""How an operator saves for backward and is differentiated. The dispatcher and the eager fast path share it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from verglas import _core
from verglas.torch import _private
from verglas.torch._runtime import runtime

Arguments = dict[str, Any]
Results = Mapping[str, Any]
Saves = Sequence[str] | Callable[[Arguments], Arguments]
Backward = Callable[[Arguments, Collection[str]], Results]


def tensors_in(value: Any) -> list[Tensor]:
    return value if isinstance(value, list) else [value] if isinstance(value, Tensor) else []


@dataclass(slots=True)
class _Node:
    """All that backward knows of a call but its tensors. The fast path shares one among calls of a kind."""

    options: Arguments
    saved: Sequence[str]
    lengths: Mapping[str, int]
    """Of the saved lists, whose items come after the other saved tensors."""
    gradients: Sequence[str]
    """`d_<output>` for each result."""
    needed: Sequence[str]
    is_used: bool = False
    fast_path: _core._FastPath | None = None
    """Of the backward pass. It is made at the second use, since a call of a new shape may never come again."""


def _save(ctx: Any, node: _Node, saved: Sequence[Tensor | None], outputs: Sequence[Any], first: int) -> None:
    """`first` is the position of the first output that is not None."""
    ctx.node, ctx.first_output = node, (first, outputs[first].shape, outputs[first].dtype)
    ctx.save_for_backward(*saved)
    # Otherwise an output that nothing reads would get a gradient of zeros, which costs two passes over memory.
    ctx.set_materialize_grads(False)


def _take_tensors(ctx: Any, gradients: Sequence[Tensor | None]) -> list[Any]:
    """The gradients and the saved tensors. The list holds the last reference to one that nothing else needs."""
    tensors = [*gradients, *ctx.saved_tensors]
    _private.release_saved_tensors(ctx)
    first, shape, dtype = ctx.first_output
    if tensors[first] is None:  # Every backward op needs this one.
        tensors[first] = next((x.new_zeros(shape, dtype=dtype) for x in gradients if x is not None), None)
    return tensors


def _by_name(node: _Node, tensors: list[Any]) -> Arguments:
    """Empties the list, so that `backward` can free a tensor early by deleting it from the dict."""
    remaining = iter(tensors)
    given = {name: x for name, x in zip((*node.gradients, *node.saved), remaining, strict=False) if x is not None}
    for name, length in node.lengths.items():
        given[name] = [next(remaining) for _ in range(length)]
    tensors.clear()
    return node.options | given


class Derivative:
    """`options` names the arguments that are not tensors, and `lists` those that are lists of them.

    `ignores_layouts` says that `backward` runs the same ops whatever the gradients' strides are.
    """

    def __init__(
        self,
        name: str,
        options: Sequence[str],
        lists: Sequence[str],
        saves: Saves,
        backward: Backward | None,
        ignores_layouts: bool,
    ) -> None:
        self._name, self._options, self._lists, self._saves, self._backward = name, options, lists, saves, backward

        def forward(ctx: Any, node: _Node, saved: Sequence[Tensor], outputs: Any, *_: Tensor) -> Any:
            _save(ctx, node, saved, outputs, 0)
            return outputs

        def by_position(node: _Node, tensors: list[Any]) -> Any:
            results = self._differentiate(node, tensors, node.needed)
            return None, None, None, *[results.get("d_" + name) for name in node.needed]

        def differentiate(ctx: Any, *gradients: Tensor | None) -> Any:
            node, tensors = ctx.node, _take_tensors(ctx, gradients)
            if _private.is_observed() or torch.is_grad_enabled():
                return by_position(node, tensors)
            if not node.is_used:
                node.is_used = True
                return by_position(node, tensors)
            node.fast_path = node.fast_path or _core._FastPath(runtime, by_position, ignores_layouts)
            return node.fast_path.consume(node, torch.get_num_threads(), tensors)

        methods = {"forward": staticmethod(forward), "backward": staticmethod(differentiate)}
        self._apply = _private.raw_apply(type(name, (torch.autograd.Function,), methods))

    def link(self, arguments: Arguments, outputs: dict[str, Tensor], needed: Sequence[str]) -> dict[str, Tensor]:
        """Make the outputs of an eager run the results of one node of autograd's graph, with no dispatch."""
        node, saved = self._describe(arguments, outputs, needed)
        operands = saved, tuple(outputs.values()), *[arguments[name] for name in needed]
        return dict(zip(outputs, runtime.link(self._apply, node, operands), strict=True))

    def register(self, library: torch.library.Library, names: Sequence[str], outputs: Sequence[str]) -> None:
        """Register with the dispatcher, for the operator whose arguments and outputs have these names."""

        def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            arguments = dict(zip(names, inputs, strict=True))
            ctx.no_gradients = {name: [None] * len(arguments[name]) for name in self._lists}
            results = dict(zip(outputs, output if len(outputs) > 1 else (output,), strict=True))
            first = next(n for n, x in enumerate(results.values()) if x is not None)
            _save(ctx, *self._describe(arguments, results, ()), list(results.values()), first)

        def differentiate(ctx: Any, *gradients: Tensor | None) -> tuple[Any, ...]:
            flags = zip(names, ctx.needs_input_grad, strict=False)
            needed = [name for name, flag in flags if (any(flag) if name in self._lists else flag)]
            results = self._differentiate(ctx.node, _take_tensors(ctx, gradients), needed)
            found = {name: results["d_" + name] for name in needed if results.get("d_" + name) is not None}
            return tuple(map((ctx.no_gradients | found).get, names))

        torch.library.register_autograd(f"verglas::{self._name}", differentiate, setup_context=save, lib=library)

    def _describe(self, arguments: Arguments, outputs: Results, needed: Sequence[str]) -> tuple[_Node, tuple[Any, ...]]:
        """The node of a call, and the tensors to save."""
        known = arguments | {name: x for name, x in outputs.items() if x is not None}
        saved: Arguments = (
            self._saves(known) if callable(self._saves) else {name: known.get(name) for name in self._saves}
        )
        lists = {name: saved.pop(name) for name in self._lists if name in saved}
        saved = {name: x for name, x in saved.items() if x is not None}
        node = _Node(
            {name: arguments[name] for name in self._options},
            tuple(saved),
            {name: len(items) for name, items in lists.items()},
            ["d_" + name for name in outputs],
            needed,
        )
        return node, (*saved.values(), *[x for items in lists.values() for x in items])

    def _differentiate(self, node: _Node, tensors: list[Any], needed: Collection[str]) -> Results:
        if self._backward is None:
            raise NotImplementedError(f"{self._name} is not differentiable: Verglas's ops have no second derivative")
        given = _by_name(node, tensors)
        return {} if given.keys().isdisjoint(node.gradients) else self._backward(given, needed)
