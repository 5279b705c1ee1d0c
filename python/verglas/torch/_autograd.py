"""How an operator saves for backward and is differentiated. The dispatcher and the eager fast path share it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from verglas.torch import _private

Arguments = dict[str, Any]
Results = Mapping[str, Any]
Saves = Sequence[str] | Callable[[Arguments], Arguments]
Backward = Callable[[Arguments, Collection[str]], Results]


def tensors_in(value: Any) -> list[Tensor]:
    return value if isinstance(value, list) else [value] if isinstance(value, Tensor) else []


class Derivative:
    """`options` has the defaults of the arguments that are not tensors. `Operator` describes the others."""

    def __init__(
        self, name: str, options: Arguments, saves: Saves, backward: Backward | None, intermediates: Collection[str]
    ) -> None:
        self._name, self._options, self._backward, self._intermediates = name, options, backward, intermediates
        self._pick = saves if callable(saves) else lambda known: {name: known.get(name) for name in saves}

    def eager_function(self, run: Callable[[Arguments], dict[str, Tensor]]) -> Callable[..., dict[str, Tensor]]:
        """`apply(arguments, needed)`, which calls `run` as one node of autograd's graph, with no dispatch."""

        def forward(ctx: Any, arguments: Arguments, needed: list[str], outputs: Arguments, *_: Tensor) -> Any:
            outputs |= run(arguments)
            ctx.needed = needed
            self._save(ctx, arguments, outputs)
            return tuple(outputs.values())

        def backward(ctx: Any, *gradients: Tensor | None) -> Any:
            results = self._differentiate(ctx, gradients, ctx.needed)
            return None, None, None, *[results.get("d_" + name) for name in ctx.needed]

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        raw_apply = _private.raw_apply(type(self._name, (torch.autograd.Function,), methods))

        def apply(arguments: Arguments, needed: list[str]) -> dict[str, Tensor]:
            outputs: Arguments = {}
            results = raw_apply(arguments, needed, outputs, *[arguments[name] for name in needed])
            return dict(zip(outputs, results, strict=True))

        return apply

    def register(self, library: torch.library.Library, names: Sequence[str], outputs: Sequence[str]) -> None:
        """Register with the dispatcher, for the operator whose arguments and outputs have these names."""

        def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            ctx.lengths = {name: len(x) for name, x in zip(names, inputs, strict=True) if isinstance(x, list)}
            results = dict(zip(outputs, output if len(outputs) > 1 else (output,), strict=True))
            self._save(ctx, dict(zip(names, inputs, strict=True)), results)

        def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Any, ...]:
            flags = zip(names, ctx.needs_input_grad, strict=False)
            needed = [name for name, flag in flags if (any(flag) if name in ctx.lengths else flag)]
            results = self._differentiate(ctx, gradients, needed)
            found = {name: results["d_" + name] for name in needed if results.get("d_" + name) is not None}
            return tuple(found.get(name, [None] * ctx.lengths[name] if name in ctx.lengths else None) for name in names)

        if outputs:
            torch.library.register_autograd(f"verglas::{self._name}", backward, setup_context=save, lib=library)

    def _save(self, ctx: Any, arguments: Arguments, outputs: Results) -> None:
        present = {name: x for name, x in outputs.items() if x is not None}
        saved = {name: x for name, x in self._pick(arguments | present).items() if x is not None}
        ctx.save_for_backward(*[x for value in saved.values() for x in (value if type(value) is list else (value,))])
        ctx.saved_names = [(name, len(x) if type(x) is list else None) for name, x in saved.items()]
        ctx.options = {name: arguments.get(name, default) for name, default in self._options.items()}
        first = next(iter(present.values()))
        ctx.output_names, ctx.first_output = tuple(outputs), (next(iter(present)), first.shape, first.dtype)
        if self._intermediates:
            ctx.mark_non_differentiable(*[present[name] for name in self._intermediates if name in present])
        # Otherwise an output that nothing reads would get a gradient of zeros, which costs two passes over memory.
        ctx.set_materialize_grads(False)

    def _differentiate(self, ctx: Any, gradients: Sequence[Tensor | None], needed: Collection[str]) -> Results:
        if self._backward is None:
            raise NotImplementedError(f"{self._name} is not differentiable: Verglas's ops have no second derivative")
        given = {"d_" + name: x for name, x in zip(ctx.output_names, gradients, strict=True) if x is not None}
        if not given:
            return {}
        name, shape, dtype = ctx.first_output
        if "d_" + name not in given:  # Every backward op needs this one.
            given["d_" + name] = next(iter(given.values())).new_zeros(shape, dtype=dtype)
        given |= _saved_by_name(ctx)
        # `backward` can now free a tensor early, by deleting it from `given`.
        _private.release_saved_tensors(ctx)
        given |= ctx.options
        return self._backward(given, needed)


def _saved_by_name(ctx: Any) -> Arguments:
    tensors = iter(ctx.saved_tensors)
    return {name: next(tensors) if n is None else [next(tensors) for _ in range(n)] for name, n in ctx.saved_names}
