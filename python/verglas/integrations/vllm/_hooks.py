"""Registers the plug-in's layers with vLLM. No other module imports vLLM."""

import functools
import importlib
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from vllm import envs
from vllm.compilation import backends
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.custom_op import PluggableLayer, op_registry_oot
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.platforms import current_platform

from verglas.integrations._servers import derive, first_of
from verglas.integrations._servers.devices import why_device_is_left
from verglas.integrations.vllm import VLLM, _experts, _mixers


def _why_all_are_left() -> str | None:
    if get_current_vllm_config().kernel_config.monokernel:
        return "--monokernel runs whole layers itself"
    return why_device_is_left(current_platform.device_type)


class _Mixer(_mixers.Mixer):
    def __init__(self: Any, *arguments: Any, **keywords: Any) -> None:
        stock: Any = type(self).__base__
        stock.__init__(self, *arguments, **keywords)
        if VLLM.hands_over(type(self).__name__, _why_all_are_left() or self.why_left()):
            self.verglas_channels_first = is_conv_state_dim_first()
            self.verglas_batch_invariant = bool(envs.VLLM_BATCH_INVARIANT)
            if current_platform.is_cpu():
                self.conv1d.quant_method = None  # It would only repack the filter.
            self.take_over()
        else:
            self.__class__ = stock

    def verglas_metadata(self: Any) -> Any:
        return (get_forward_context().attn_metadata or {}).get(self.prefix)


class _GatedDeltaNet(_Mixer, _mixers.GatedDeltaNet):
    pass


class _KimiDeltaAttention(_Mixer, _mixers.KimiDeltaAttention):
    _forward = eager_break_during_capture(_mixers.KimiDeltaAttention._forward)


class _Mamba2(_Mixer, _mixers.Mamba2):
    pass


class _RoutedExperts:
    def _get_quant_method(self, *arguments: Any) -> Any:
        method = RoutedExperts._get_quant_method(self, *arguments)
        invariance = {"their bits would depend on the batch": envs.VLLM_BATCH_INVARIANT}
        config, why_not = get_current_vllm_config(), _why_all_are_left() or first_of(invariance)
        is_draft = config.speculative_config is not None and backends.model_tag != "backbone"
        _experts.take_over(self, method, config, why_not, is_draft=is_draft)
        return method


_LAYERS = "vllm.model_executor.layers"
_OVERRIDES = {
    "QwenGatedDeltaNetAttention": (f"{_LAYERS}.mamba.gdn.qwen_gdn_linear_attn", _GatedDeltaNet),
    "OlmoHybridGatedDeltaNetAttention": (f"{_LAYERS}.mamba.gdn.olmo_gdn_linear_attn", _GatedDeltaNet),
    "KimiGatedDeltaNetAttention": (f"{_LAYERS}.mamba.gdn.kimi_gdn_linear_attn", _KimiDeltaAttention),
    "KimiK3DeltaAttention": ("vllm.models.kimi_k3.nvidia.kda", _KimiDeltaAttention),
    "MambaMixer2": (f"{_LAYERS}.mamba.mamba_mixer2", _Mamba2),
    "RoutedExperts": (f"{_LAYERS}.fused_moe.routed_experts", _RoutedExperts),
}


def _report_unknown(parent: nn.Module, name: str, layer: nn.Module | None) -> None:
    if isinstance(layer, MambaBase | RoutedExperts) and type(layer).__name__ not in _OVERRIDES:
        VLLM.keeps(type(layer).__name__, "it does not know this layer")


@functools.cache
def install() -> None:
    # Other platforms have other classes of the same names.
    if not (current_platform.is_cuda() or current_platform.is_cpu()):
        VLLM.keeps("every layer", "it needs an NVIDIA GPU or a CPU")
        return
    # vLLM hashes these variables into the key of its compiled graphs, which differ with the plug-in.
    envs.environment_variables[VLLM.switch] = lambda: True
    register_module_module_registration_hook(_report_unknown)
    for name, (module, overrides) in _OVERRIDES.items():
        if not VLLM.keeps(name, "another plug-in has replaced it" if name in op_registry_oot else None):
            PluggableLayer.register_oot(derive(getattr(importlib.import_module(module), name), overrides), name)
