"""The experts of any mixture-of-experts model, through Transformers' own interface for them."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from verglas.integrations.transformers._activations import fused_activation, record_activation
from verglas.integrations.transformers._modules import stock_class, why_customised
from verglas.integrations.transformers._quantized import StoredWeights, is_fp8_experts, weights_of, why_fp8_is_left
from verglas.torch import grouped_matmul, moe

_NAME = "verglas"
_STOCK_CONFIG = "_verglas_stock_config"


def _forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    names = ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
    up, down = (weights_of(module, name) for name in names)
    up_bias, down_bias = (getattr(module, f"{name}_bias") if module.has_bias else None for name in names)
    options = fused_activation(module)
    if options is not None:
        y = moe(
            hidden_states, top_k_index, top_k_weights, up, down, gate_up_bias=up_bias, down_bias=down_bias, **options
        )
        return y.to(hidden_states.dtype)

    # The model's own activation runs between two grouped matmuls. Another rank's experts sort past the last offset.
    experts, order = top_k_index.flatten().sort(stable=True)
    offsets = torch.searchsorted(experts, torch.arange(1, up.shape[0] + 1, device=experts.device))
    c = grouped_matmul(hidden_states[order // top_k_index.shape[1]], up, offsets, bias=up_bias)
    h = module._apply_gate(c) if module.has_gate else module.act_fn(c)
    rows = grouped_matmul(h, down, offsets, bias=down_bias, prob=top_k_weights.flatten()[order])
    assert isinstance(rows, Tensor)
    return rows[order.argsort()].view(*top_k_index.shape, down.shape[1]).sum(1).to(hidden_states.dtype)


def is_candidate(module: nn.Module) -> bool:
    has_list = isinstance(getattr(module, "experts", None), nn.ModuleList | nn.ModuleDict)
    return has_list or hasattr(type(module), "_apply_gate") or type(module).__name__.endswith("Experts")


def why_left(module: nn.Module) -> str | None:
    if is_fp8_experts(module):
        return why_fp8_is_left(module)
    if stock_class(module) is None:
        return "it is not Transformers' own code, or is quantised and needs enable's checkpoint argument"
    if not all(hasattr(module, flag) for flag in ("config", "has_gate", "has_bias", "is_transposed", "_apply_gate")):
        return "it does not use Transformers' interface for experts"
    return "it ends in a norm" if getattr(module, "has_post_expert_norm", False) else why_customised(module)


class _Registration:
    """Making one registers the implementation. An enabled module holds one, so unpickling it does so too."""

    def __init__(self) -> None:
        from transformers.integrations.finegrained_fp8 import FP8ExpertsInterface
        from transformers.integrations.moe import ExpertsInterface

        FP8ExpertsInterface.register(_NAME, _forward)
        ExpertsInterface.register(_NAME, _forward)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Registration, ()


def enable(module: Any) -> None:
    module._verglas_registration = _Registration()
    # The module reads its choice from its configuration, which other models may share.
    module.config = copy.deepcopy(vars(module).setdefault(_STOCK_CONFIG, module.config))
    module.config._experts_implementation = _NAME
    record_activation(module)


def op_of(module: nn.Module) -> str | None:
    if _STOCK_CONFIG not in vars(module) or why_left(module) is not None:
        return None
    return "grouped_matmul" if fused_activation(module) is None else "moe"


def disable(module: Any) -> None:
    if _STOCK_CONFIG in vars(module) and not any(isinstance(x, StoredWeights) for x in module.children()):
        module.config = vars(module).pop(_STOCK_CONFIG)
        del module._verglas_activation, module._verglas_registration
