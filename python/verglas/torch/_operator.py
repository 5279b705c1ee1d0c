"""A C++ op as a `verglas::` operator of PyTorch's dispatcher, with a fast path for eager calls."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from verglas.torch import _private
from verglas.torch._autograd import Arguments, Backward, Derivative, Results, Saves, tensors_in
from verglas.torch._runtime import engine_names, runtime
from verglas.torch._signature import OPS, Argument, arguments_of, schema_of

_library = torch.library.Library("verglas", "FRAGMENT")
_PLAIN_TENSOR = Argument(Tensor, optional=False).plain_types()
_FULL_ALIGNMENT = 16


class Operator:
    """Takes an op's inputs, its options and `engine` as keywords, and returns the outputs that it has, by name.

    An op that can write inputs is registered twice, since autograd takes only operators that write nothing: without
    those inputs, and with them as `<name>_update`.

    Args:
        op: the name of the C++ op.
        fake: takes every argument as a keyword, and returns empty outputs by name, keeping sizes symbolic.
        saves: the inputs and outputs that `backward` needs, or a function that picks them from a dict of all.
        backward: `backward(given, needed)` returns `d_<input>` for at least the inputs in `needed`. `given` has the
            saved tensors, the options, `engine` and `d_<output>`. The `gradients` of a backward op's operator is one.
            It must not change a tensor in place but through an operator, since the fast path repeats only those.
        reads_layouts: whether the ops that `backward` runs depend on the sizes or strides of its tensors.

    An operator whose arguments or outputs are not just its op's also takes these:
        run: computes the outputs from a dict of the arguments, with `run_graph` or `run_op`.
        name: the operator's.
        extra: the annotations of more arguments, such as `int | None` or `list[Tensor]`.
        outputs: their names, if they are not the op's.
    """

    def __init__(
        self,
        op: str,
        fake: Callable[..., Results],
        *,
        saves: Saves = (),
        backward: Backward | None = None,
        reads_layouts: bool = False,
        run: Callable[[Arguments], dict[str, Tensor]] | None = None,
        name: str | None = None,
        extra: Mapping[str, Any] | None = None,
        outputs: Sequence[str] | None = None,
    ) -> None:
        arguments = arguments_of(op, extra or {})
        self.__name__, self._op = name or op, op
        self.outputs = tuple(OPS[op].output_names if outputs is None else outputs)
        self.defaults = {name: x.default for name, x in arguments.items()}
        self.fake = fake
        self._run = run or (lambda given: runtime.call(op, given, {}, None))
        self._plain_types = {name: x.plain_types() for name, x in arguments.items()}
        self._written = tuple(name for name, x in arguments.items() if x.is_written)
        self._requests = {name: name.removeprefix("output_d_") for name in arguments if name.startswith("output_d_")}
        options = [name for name, x in arguments.items() if x.kind not in (Tensor, list[Tensor])]
        lists = [name for name, x in arguments.items() if x.kind == list[Tensor]]
        self._derivative = Derivative(self.__name__, options, lists, saves, backward, ignores_layouts=not reads_layouts)
        self._has_own_run = run is not None

        self._functional = self._register(self.__name__, {k: x for k, x in arguments.items() if not x.is_written})
        self._derivative.register(_library, self._functional[1], self.outputs)
        self._update = self._register(f"{self.__name__}_update", arguments) if self._written else self._functional

    @property
    def signatures(self) -> dict[str, tuple[str, ...]]:
        """The names of the arguments of each of its operators in `torch.ops.verglas`, by that operator's name."""
        update = {f"{self.__name__}_update": self._update[1]} if self._written else {}
        return {self.__name__: self._functional[1], **update}

    def __call__(self, **arguments: Any) -> dict[str, Tensor]:
        if not _private.is_observed():
            needed = runtime.inspect(arguments, self._plain_types, torch.is_grad_enabled())
            if needed == []:
                return self._run_eagerly(arguments)
            if needed and not self._writes(arguments):
                return self._derivative.link(self.defaults | arguments, self._run_eagerly(arguments), needed)
        operator, flat = self.pack(**arguments)
        results = operator(*flat)
        results = (results,) if len(self.outputs) == 1 else results or ()
        return {name: x for name, x in zip(self.outputs, results, strict=True) if x is not None}

    def into(self, output: str, out: Tensor, /, **arguments: Any) -> dict[str, Tensor]:
        """The same call with one of its outputs in `out`, for an operator without `run`. It has no gradient."""
        if not isinstance(out, Tensor):
            raise TypeError(f"{self.__name__}: out is a {type(out).__name__}, but it must be a Tensor")
        if needs_gradient(out, *arguments.values()):
            raise ValueError(f"{self.__name__}: an input requires a gradient, but a call with out has none")
        types = self._plain_types | {"out": _PLAIN_TENSOR}
        is_plain = not _private.is_observed() and runtime.inspect({**arguments, "out": out}, types, False) is not None
        if is_plain and out.is_contiguous() and out.data_ptr() % _FULL_ALIGNMENT == 0:
            return runtime.call(self._op, arguments, {output: out}, None)
        # The call may update a pool, so a bad `out` must be found before it.
        wanted = self.fake(**self.defaults | arguments)[output]
        assert wanted is not None
        if (out.shape, out.dtype, out.device) != (wanted.shape, wanted.dtype, wanted.device):
            found, needed = (f"{x.dtype} {list(x.shape)} on {x.device}" for x in (out, wanted))
            raise ValueError(f"{self.__name__}: out is {found}, but the result is {needed}")
        if any(size > 1 and stride == 0 for size, stride in zip(out.shape, out.stride(), strict=True)):
            raise ValueError(f"{self.__name__}: out has strides {list(out.stride())}, so its elements overlap")
        outputs = self(**arguments)
        return outputs | {output: out.copy_(outputs[output])}

    def pack(self, **arguments: Any) -> tuple[Any, tuple[Any, ...]]:
        """The dispatcher's operator for a call, and its positional arguments."""
        given = {**self.defaults, **arguments, "engine": engine_names(arguments.get("engine"))}
        if len(given) != len(self.defaults):
            raise TypeError(f"{self.__name__}: there is no argument {', '.join(given.keys() - self.defaults.keys())}")
        writes = self._writes(given)
        if writes and needs_gradient(*given.values()):
            raise ValueError(f"{self.__name__}: an input requires a gradient, but a call that writes inputs has none")
        operator, names = self._update if writes else self._functional
        return operator, tuple([given[name] for name in names])

    def gradients(self, given: Arguments, needed: Collection[str]) -> dict[str, Tensor]:
        """Call a backward op on those of `given` that it takes. An option `output_d_<input>` follows `needed`."""
        arguments = {name: x for name, x in given.items() if name in self.defaults}
        for option, name in self._requests.items():
            arguments.setdefault(option, name in needed)
        return self(**arguments)

    def _writes(self, arguments: Arguments) -> bool:
        return any([arguments.get(name) is not None for name in self._written])  # noqa: C419 (a list is faster)

    def _run_eagerly(self, arguments: Arguments) -> dict[str, Tensor]:
        return self._run(self.defaults | arguments if self._has_own_run else arguments)

    def _register(self, name: str, arguments: Mapping[str, Argument]) -> tuple[Any, tuple[str, ...]]:
        names = tuple(arguments)
        _library.define(name + schema_of(arguments, len(self.outputs)), tags=(torch.Tag.pt2_compliant_tag,))
        _library.impl(name, partial(self._unpacked, self._run_dispatched, names), "CompositeExplicitAutograd")
        torch.library.register_fake(f"verglas::{name}", partial(self._unpacked, self._run_fake, names), lib=_library)
        return getattr(torch.ops.verglas, name).default, names

    def _unpacked(
        self, function: Callable[[Arguments], Results], names: Sequence[str], *flat: Any, **named: Any
    ) -> Any:
        outputs = function(self.defaults | dict(zip(names, flat, strict=False)) | named)
        results = tuple(outputs.get(name) for name in self.outputs)
        return results[0] if len(results) == 1 else results or None

    def _run_dispatched(self, arguments: Arguments) -> Results:
        # PyTorch has dropped any tangents by now, and would take the derivative to be zero.
        if _private.in_forward_mode():
            raise NotImplementedError("Verglas's ops have no forward-mode derivative")
        return self._run(arguments)

    def _run_fake(self, arguments: Arguments) -> Results:
        """One operand on the meta device is enough to send a call here, and its outputs would be uninitialised."""
        (first, device), *others = [(name, x.device) for name, value in arguments.items() for x in tensors_in(value)]
        for name, other in others:
            if other != device:
                problem = f"{name} is on {other}, but {first} is on {device}"
                raise ValueError(f"{self.__name__}: {problem}; all operands must be on one device")
        return self.fake(**arguments)


def needs_gradient(*values: Any) -> bool:
    """Whether autograd would record a call with these arguments."""
    return torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in values)


def empty_like_each(**tensors: Tensor | None) -> dict[str, Tensor]:
    """For a fake: a dense tensor like each that is present."""
    return {name: x.new_empty(x.shape) for name, x in tensors.items() if x is not None}


def gradients_like(*inputs: str) -> Callable[..., Results]:
    """The fake of a backward op that gives a dense gradient to each of these inputs that is present."""
    return lambda **given: empty_like_each(**{f"d_{name}": given[name] for name in inputs})


def sequences_of(x: Tensor, cu_seqlens: Tensor | None) -> int:
    return x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1


def autocast(x: Tensor) -> Tensor:
    """A float tensor in the autocast dtype of its device, if autocast is on there."""
    if not _private.is_autocasting() or x.is_meta or x.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return x
    device = x.device.type
    return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x
