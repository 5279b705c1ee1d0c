"""Recognises the modules of Transformers, whatever has been done to them, and replaces what they run."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

from torch import Tensor, nn

from verglas.integrations.transformers._hub_kernels import has_hub_forward, keep_forward, release_forward
from verglas.torch._private import has_hooks

_T = TypeVar("_T")
_REPLACED, _REPLACEMENT, _WAS_CALLED = "_verglas_replaced", "_verglas_replacement", "_verglas_was_called"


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


def _is_replacement(module: nn.Module, forward: Any) -> bool:
    """torch.compile cannot compare two partial objects, so this compares their functions."""
    return isinstance(forward, partial) and forward.func is getattr(module, _REPLACEMENT, None)


def why_customised(module: nn.Module) -> str | None:
    """Why the module does not run the `forward` of its class in Transformers, apart from `replace_forward`."""
    if is_overridden(module):
        return "its class overrides forward"
    own = vars(module).get(_forward_name(module))
    own = vars(module)[_REPLACED] if _is_replacement(module, own) else own
    is_of_class = own is None or getattr(own, "__func__", getattr(own, "func", None)) is type(module).forward
    return None if is_of_class or has_hub_forward(module, own) else "something else has replaced its forward"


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
    vars(module).update({name: replacement, _REPLACEMENT: function, _WAS_CALLED: False})
    keep_forward(module)


def is_replaced(module: nn.Module) -> bool:
    return _REPLACED in vars(module)


def _is_reassigned(module: nn.Module) -> bool:
    """Whether `forward` has been assigned to since `replace_forward`. The new one may or may not call the old."""
    return hasattr(module, _REPLACEMENT) and not _is_replacement(module, module.forward)


def note_call(module: nn.Module) -> None:
    """A replacement calls this, for `was_bypassed`."""
    if _is_reassigned(module):
        setattr(module, _WAS_CALLED, True)


def was_bypassed(module: nn.Module) -> bool:
    """Whether the module has another `forward` by now, which has not called the replacement since the last asking."""
    if not _is_reassigned(module):
        return False
    was_called = getattr(module, _WAS_CALLED)
    setattr(module, _WAS_CALLED, False)
    return not was_called


def call_replaced(module: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Call what the module ran before `replace_forward`."""
    if module._verglas_replaced is None:
        return type(module).forward(module, *arguments, **keywords)
    return module._verglas_replaced(*arguments, **keywords)


def restore_forward(module: nn.Module) -> None:
    if _REPLACED not in vars(module):
        return
    name, previous = _forward_name(module), vars(module).pop(_REPLACED)
    del vars(module)[_REPLACEMENT], vars(module)[_WAS_CALLED]
    release_forward(module)
    if previous is None and name == "forward":
        vars(module).pop(name, None)
    else:
        setattr(module, name, previous or partial(type(module).forward, module))
