"""The activations of Transformers' experts, as options of `moe`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from verglas.integrations.transformers._quantized import is_fp8_experts
from verglas.torch._private import has_hooks

Options = dict[str, Any] | None

_GATED = {
    "SiLU": "swiglu",
    "SiLUActivation": "swiglu",
    "GELUTanh": "geglu",
    "NewGELUActivation": "geglu",
    "GELUActivation": "geglu_erf",
}
_UNGATED = {"ReLUSquaredActivation": "srelu"}


def _plain(module: Any) -> Options:
    activation = (_GATED if module.has_gate else _UNGATED).get(type(module.act_fn).__name__)
    return None if activation is None else {"activation": activation}


def _clamped(limit: float | None, slope: float = 1.0, offset: float = 0.0, layout: str = "halves") -> Options:
    if limit is None or limit <= 0:
        return None
    return {"activation": "clamped_swiglu", "glu_layout": layout, "limit": limit, "slope": slope, "offset": offset}


def _clamped_before_act_fn(module: Any) -> Options:
    return _clamped(module.limit) if _plain(module) == {"activation": "swiglu"} else None


def _plain_without_limit(module: Any) -> Options:
    """These clamp the activation's result, which `moe` cannot."""
    return _plain(module) if module.limit is None else None


def _capped(cap: float, value_cap: float) -> Options:
    return {"activation": "situglu", "cap": cap, "value_cap": value_cap}


def _inkling(module: Any) -> Options:
    names = [type(x).__name__.replace("Loop", "") for x in module.act_fn.modules()]
    if names != ["Inkling2SoftcappedSwiGLU", "Inkling2Softcap", "Inkling2Softcap"]:
        return None
    return _capped(module.act_fn.gate_softcap.softcap, module.act_fn.up_softcap.softcap)


def _fp8(module: Any) -> Options:
    """The FP8 class has one gate for all families, which settings of the model may clamp or cap."""
    if getattr(module, "gate_softcap", None) is not None:
        return _capped(module.gate_softcap, module.up_softcap)
    if getattr(module, "swiglu_alpha", None) is not None:
        return _clamped(getattr(module, "swiglu_limit", module.limit), module.swiglu_alpha, 1.0)  # As in 5.17.
    if getattr(module, "limit", None) is not None:
        return None if getattr(module, "limit_after_act", False) else _clamped_before_act_fn(module)
    x = torch.tensor([-1e4, -3, 0.5, 3, 1e4], device="cpu")
    return _plain(module) if torch.equal(module._apply_gate(torch.cat([x, x])), module.act_fn(x) * x) else None


# By the class that defines `_apply_gate`.
_GATES: dict[str, Callable[[Any], Options]] = {
    "_default_apply_gate": _plain,
    "BailingHybridExperts": _plain_without_limit,
    "BeamExperts": _plain,
    "DeepseekV4Experts": _clamped_before_act_fn,
    "Glm5NextTextExperts": lambda x: _clamped(x.swiglu_limit),
    "GptOssExperts": lambda x: _clamped(x.limit, x.alpha, 1.0, "interleaved"),
    "HYV4Experts": lambda x: _clamped(x.swiglu_limit),
    "HYV4VLExperts": lambda x: _clamped(x.swiglu_limit),
    "Inkling2Experts": _inkling,
    "Inkling2LoopExperts": _inkling,
    "MiniMaxM3VLExperts": lambda x: _clamped(x.swiglu_limit, x.swiglu_alpha, 1.0),
    "OpenAIPrivacyFilterExperts": lambda x: _clamped(x.limit, x.alpha, 1.0),
    "Step3p7Experts": _plain_without_limit,
}


def _options_of(module: Any) -> Options:
    gate = type(module)._apply_gate
    if not module.has_gate:
        return _plain(module)
    if not gate.__module__.startswith("transformers."):
        return None
    find = _fp8 if is_fp8_experts(module) else _GATES.get(gate.__qualname__.removesuffix("._apply_gate"))
    return None if find is None else find(module)


def _parts(module: Any) -> list[Any]:
    """`act_fn` and the modules in it."""
    activation = getattr(module, "act_fn", None)
    return list(activation.modules()) if isinstance(activation, nn.Module) else [activation]


def _has_to_be_called(part: Any) -> bool:
    if not isinstance(part, nn.Module):
        return False
    is_patched = "forward" in part.__dict__ and "_old_forward" not in part.__dict__  # Not by Accelerate.
    return is_patched or has_hooks(part)


def record_activation(module: Any) -> None:
    classes = [type(x).__name__ for x in _parts(module)]
    module._verglas_activation = _options_of(module), type(module)._apply_gate, classes


def fused_activation(module: Any) -> Options:
    """The options that were recorded, unless the activation has hooks or has been changed, and so has to be called."""
    recorded: tuple[Options, Any, list[str]] = module._verglas_activation
    options, gate, classes = recorded
    parts = _parts(module)
    if type(module)._apply_gate is not gate or [type(x).__name__ for x in parts] != classes:
        return None
    return None if any(_has_to_be_called(x) for x in parts) else options
