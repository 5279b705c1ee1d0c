"""Turns vLLM's quantisation method for a layer of experts into one that keeps the checkpoint's layout."""

from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from verglas.integrations._servers import derive, first_of
from verglas.integrations._servers.experts import (
    Experts,
    activation_options,
    why_blocks_are_left,
    why_experts_are_left,
    why_gptq_is_left,
    why_integers_are_left,
)
from verglas.integrations.vllm import VLLM


def _why_format_is_left(method: Any) -> str | None:
    inner_size = method.moe.intermediate_size_per_partition
    match type(method).__name__:
        case (
            "UnquantizedFusedMoEMethod"
            | "ModelOptFp8MoEMethod"
            | "ModelOptMxFp8FusedMoE"
            | "CompressedTensorsW8A8Mxfp8MoEMethod"
            | "Mxfp4MoEMethod"
            | "CompressedTensorsW4A4Mxfp4MoEMethod"
            | "CompressedTensorsW4A4Nvfp4MoEMethod"
        ):
            return None
        case "Fp8MoEMethod":
            return why_blocks_are_left(method.moe_block_shape, inner_size)
        case "CompressedTensorsW8A8Fp8MoEMethod":
            return why_blocks_are_left(method.weight_block_size, inner_size)
        case "ModelOptNvFp4FusedMoE":
            is_plain = not method.csf_scales and method.quant_config.group_size == 16
            return None if is_plain else "their scales are not plain NVFP4"
        case "CompressedTensorsWNA16MoEMethod":
            return why_integers_are_left(method.num_bits, method.group_size)
        case "AutoGPTQMoEMethod":
            return why_gptq_is_left(method.quant_config)
        case "AutoAWQMoEMethod":
            config = method.quant_config
            zeros = {"their AWQ weights have no zero points": not config.zero_point}
            return first_of(zeros) or why_integers_are_left(config.weight_bits, config.group_size)
        case name:
            return f"it does not read the weights of {name}"


def _why_left(layer: Any, config: Any, is_draft: bool) -> str | None:
    moe, offload = layer.moe_config, config.offload_config
    model, drafts = config.model_config, config.speculative_config
    # vLLM builds most draft models under the target's configuration.
    is_foreign = is_draft and drafts.draft_model_config.model != model.model
    obstacles = {
        f"--moe-backend is {moe.moe_backend}": moe.moe_backend != "auto",
        "they have LoRA adapters": moe.is_lora_enabled,
        "they have biases": moe.has_bias,
        "their activation is clamped": layer.swiglu_limit is not None,
        "the router's weights apply to their inputs": layer.apply_router_weight_on_input,
        "vLLM fuses them with its all-to-all": moe.moe_parallel_config.use_all2all_kernels,
        "they move between ranks (EPLB)": moe.moe_parallel_config.enable_eplb,
        "they are offloaded": offload.uva.cpu_offload_gb > 0 or offload.prefetch.offload_group_size > 0,
        "they are those of a draft model with a checkpoint of its own": is_foreign,
    }
    loader = (is_draft and drafts.draft_load_config) or config.load_config
    model_type = model.hf_text_config.model_type
    return first_of(obstacles) or why_experts_are_left(model_type, moe.num_local_experts, loader.load_format)


class Method:
    """Without a kernel object of vLLM's, routing, shared experts and communication all stay vLLM's."""

    verglas_experts: Experts
    verglas_local_ids: Tensor | None
    is_monolithic = accepts_quantized_input = skip_forward_padding = has_unpadded_output = False

    def maybe_roundup_sizes(self, hidden_size: int, intermediate_size: int, *_: Any) -> tuple[int, int]:
        return hidden_size, intermediate_size

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        self.verglas_experts.load(layer)
        if not hasattr(self, "verglas_local_ids"):  # Padding has the id -1, which picks the added entry.
            self.verglas_local_ids = None if layer.expert_map is None else pad(layer.expert_map, (0, 1), value=-1)

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any) -> Tensor:
        ids = topk_ids if self.verglas_local_ids is None else self.verglas_local_ids[topk_ids]
        return self.verglas_experts(layer, x, ids, topk_weights)


def take_over(layer: Any, method: Any, config: Any, why_not: str | None, *, is_draft: bool) -> None:
    """`method` has not made its weights yet, and `config` is the `VllmConfig`."""
    moe, name = layer.moe_config, layer.activation.value
    caps = (moe.activation_situ_beta, moe.activation_situ_linear_beta) if name == "situ" else (None, None)
    activation = activation_options(name, *caps)
    why_not = why_not or _why_left(layer, config, is_draft) or _why_format_is_left(method)
    if VLLM.hands_over("experts", why_not or (None if activation else f"their activation is {name}")):
        assert activation is not None
        method.__class__ = derive(type(method), Method)
        method.verglas_experts = Experts(activation)
        method.experts_cls, method.supports_pre_processed_weights = None, False
