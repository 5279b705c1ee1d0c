"""The arguments and results of a PyTorch operator, read from the declaration of its C++ op."""

from collections.abc import Mapping
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor

from verglas import _core

OPS = {op.name: op for op in _core.ops()}
_OPTION_TYPES = {"boolean": bool, "integer": int, "real": float, "dtype": torch.dtype, "enumerator": str}
# For each Python type: its name in a schema, and the exact types of the values that the dispatcher passes on unchanged.
_TYPES: dict[Any, tuple[str, set[type]]] = {
    Tensor: ("Tensor", {Tensor, torch.nn.Parameter}),
    list[Tensor]: ("Tensor[]", {list}),
    bool: ("bool", {bool}),
    int: ("SymInt", {int}),
    float: ("float", {float, int}),
    str: ("str", {str}),
    torch.dtype: ("ScalarType", {torch.dtype}),
}


class Argument(NamedTuple):
    kind: Any
    """A key of `_TYPES`."""
    optional: bool
    default: Any = None
    is_written: bool = False

    def plain_types(self) -> frozenset[type]:
        return frozenset(_TYPES[self.kind][1] | ({type(None)} if self.optional else set()))


def _declared_by(op: _core.Op) -> dict[str, Argument]:
    arguments = {name: Argument(Tensor, True, is_written=name in op.written_inputs) for name in op.input_names}
    for name, (kind, optional) in op.option_types.items():
        value = op.options[name]
        default = getattr(torch, value) if kind == "dtype" and isinstance(value, str) else value
        arguments[name] = Argument(_OPTION_TYPES[kind], optional, default)
    return arguments


def _annotated_as(annotation: Any) -> Argument:
    if type(None) in get_args(annotation):
        return Argument(get_args(annotation)[0], True)
    return Argument(annotation, False, annotation())


def arguments_of(op: str, extra: Mapping[str, Any]) -> dict[str, Argument]:
    """The inputs and options of the op, then those that `extra` annotates, then the engine."""
    annotated = {name: _annotated_as(annotation) for name, annotation in extra.items()}
    return _declared_by(OPS[op]) | annotated | {"engine": Argument(str, True)}


def schema_of(arguments: Mapping[str, Argument], outputs: int) -> str:
    """As in a backward operator of ATen, an output that a call does not have is an undefined tensor, or None."""
    declarations = (
        f"{_TYPES[x.kind][0]}{f'(a{number}!)' if x.is_written else ''}{'?' if x.optional else ''} {name}"
        for number, (name, x) in enumerate(arguments.items())
    )
    return f"({', '.join(declarations)}) -> ({', '.join(['Tensor'] * outputs)})"
