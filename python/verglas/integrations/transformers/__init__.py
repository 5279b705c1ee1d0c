"""Speeds up a Hugging Face Transformers model in place: `enable(model)`.

It takes the linear-attention layers and RMS norms of qwen3_next, qwen3_5, qwen3_5_moe, kimi_linear and olmo_hybrid,
and the experts of any mixture-of-experts model. Its classes, parameters, `state_dict` and caches stay as they are.
"""

import warnings
from functools import partial
from typing import TypeVar

from torch import nn

from verglas.integrations.transformers import _experts, _linear_attention, _norms, _packing

__all__ = ["disable", "enable"]

_Model = TypeVar("_Model", bound=nn.Module)
_REPLACED = "_verglas_replaced"


def _forward_name(module: nn.Module) -> str:
    """Accelerate wraps the `forward` of a model that spans devices, and keeps the inner one under this name."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def enable(model: _Model) -> _Model:
    """Run the model's linear attention, RMS norms and experts on Verglas, and return it. Warns if it has none."""
    # A checkpoint's own code may use the same class names for other layers.
    stock = [module for module in model.modules() if type(module).__module__.startswith("transformers.models.")]
    found = [(x, forward) for x in stock if (forward := _linear_attention.forward_for(x) or _norms.forward_for(x))]
    experts = [module for module in stock if _experts.is_experts(module)]
    if not found and not experts:
        warnings.warn(f"{type(model).__name__} has no layer that Verglas can speed up, and is unchanged", stacklevel=2)
    for module in experts:
        _experts.enable(module)
    for module, forward in found:
        name = _forward_name(module)
        vars(module).setdefault(_REPLACED, vars(module).get(name))
        # Unlike a bound method, this survives pickling.
        setattr(module, name, partial(forward, module))
    mixers = {module for module, forward in found if forward is _linear_attention.forward}
    for module in stock:
        layers = getattr(module, "layers", None)
        if isinstance(layers, nn.ModuleList) and not mixers.isdisjoint(layers.modules()):
            _packing.enable(module)
    return model


def disable(model: _Model) -> _Model:
    """Undo `enable`, and return the model."""
    for module in model.modules():
        _experts.disable(module)
        _packing.disable(module)
        if _REPLACED not in vars(module):
            continue
        name, previous = _forward_name(module), vars(module).pop(_REPLACED)
        if previous is None and name == "forward":
            del module.forward
        else:
            setattr(module, name, previous or partial(type(module).forward, module))
    return model
