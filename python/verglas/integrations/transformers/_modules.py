"""Recognises the modules of Transformers, whatever has been done to them, and replaces what they run."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

from torch import Tensor, nn

from verglas.torch._private import has_hooks

_T = TypeVar("_T")
_REPLACED = "_verglas_replaced"


def is_stock(code: Any) -> bool:
    """Whether a class or function is one of Transformers' own. A checkpoint's code may use the same names."""
    return bool(code.__module__.startswith("transformers.models."))


def stock_class(module: nn.Module) -> type[nn.Module] | None:
    """The module's class in Transformers. FSDP2, parametrisations and users put subclasses over it."""
    return next((x for x in type(module).__mro__ if is_stock(x)), None)


def look_up(table: Mapping[str, _T], module: nn.Module) -> _T | None:
    """The module's entry in a table by the names of Transformers' classes."""
    stock = stock_class(module)
    return None if stock is None else table.get(stock.__name__)


def parameters_of(module: nn.Module) -> tuple[str, ...]:
    """The names of the parameters of the class's `forward`, without `self`. A `*args` stands for its base's."""
    names: list[str] = []
    for forward in (vars(x)["forward"] for x in type(module).__mro__ if "forward" in vars(x)):
        for parameter in list(inspect.signature(forward).parameters.values())[1 + len(names) :]:
            if parameter.kind is parameter.VAR_POSITIONAL:
                break
            names.append(parameter.name)
        else:
            break
    return tuple(names)


def by_name(
    parameters: tuple[str, ...], module: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> dict[str, Any]:
    """A call's arguments. `parameters` are those that the module had at `enable`, which a subclass may have changed."""
    if arguments and is_overridden(module):
        parameters = parameters_of(module)
    return dict(zip(parameters, arguments, strict=False), **keywords)


def is_overridden(module: nn.Module) -> bool:
    """Whether the class's `forward` is not Transformers' own. A module's class can change between calls."""
    return not is_stock(type(module).forward)


def _forward_name(module: nn.Module) -> str:
    """Accelerate wraps the `forward` of a model that spans devices, and keeps the inner one under this name."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def why_customised(module: nn.Module) -> str | None:
    """Why the module does not run the `forward` of its class in Transformers, apart from `replace_forward`."""
    if is_overridden(module):
        return "its class overrides forward"
    own = vars(module).get(_REPLACED, vars(module).get(_forward_name(module)))
    is_of_class = own is None or getattr(own, "__func__", getattr(own, "func", None)) is type(module).forward
    return None if is_of_class else "something else has replaced its forward"


def can_be_fused(module: nn.Module) -> bool:
    """Whether a kernel may read the module's parameters in place of calling it.

    It may not if the module is wrapped, as by PEFT, or has hooks, as FSDP2's are. That can change between calls.
    """
    return not is_overridden(module) and "forward" not in module.__dict__ and not has_hooks(module)


def _copies_of_parameters(conv: Any) -> tuple[Tensor, Tensor | None]:
    return conv.weight.squeeze(1).clone(), None if conv.bias is None else conv.bias.clone()


def conv_parameters(conv: Any) -> tuple[Tensor, Tensor | None]:
    """The weight, [C,W], and the bias of a depthwise `Conv1d`. The stock layers read them too, and do not call it."""
    if not (hasattr(conv, "unshard") or hasattr(conv, "_hf_hook")):
        return conv.weight.squeeze(1), conv.bias
    # FSDP2 gathers a module's parameters, and Accelerate loads offloaded ones, only while the module is being called.
    name = _forward_name(conv)
    forward = getattr(conv, name)
    setattr(conv, name, partial(_copies_of_parameters, conv))
    try:
        parameters: tuple[Tensor, Tensor | None] = conv()
    finally:
        setattr(conv, name, forward)
    return parameters


def replace_forward(module: nn.Module, function: Callable[..., Any], *first: Any) -> None:
    """Make the module run `function(*first, module, ...)`, unless its forward has been replaced here already."""
    if _REPLACED in vars(module):
        return
    name = _forward_name(module)
    vars(module)[_REPLACED] = vars(module).get(name)
    # Unlike a bound method, this survives pickling. Transformers reads the signatures of forwards, hence `__wrapped__`.
    replacement = partial(function, *first, module)
    vars(replacement)["__wrapped__"] = partial(type(module).forward, module)
    setattr(module, name, replacement)


def is_replaced(module: nn.Module) -> bool:
    return _REPLACED in vars(module)


def call_replaced(module: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Call what the module ran before `replace_forward`."""
    if module._verglas_replaced is None:
        return type(module).forward(module, *arguments, **keywords)
    return module._verglas_replaced(*arguments, **keywords)


def restore_forward(module: nn.Module) -> None:
    if _REPLACED not in vars(module):
        return
    name, previous = _forward_name(module), vars(module).pop(_REPLACED)
    if previous is None and name == "forward":
        del module.forward
    else:
        setattr(module, name, previous or partial(type(module).forward, module))
