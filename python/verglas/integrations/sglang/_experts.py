"""Turns the quantisation method of SGLang's `FusedMoE` into one that keeps the checkpoint's layout."""

from typing import Any

from torch import Tensor

from verglas.integrations._servers import derive, first_of
from verglas.integrations._servers.experts import (
    Experts,
    activation_options,
    why_blocks_are_left,
    why_gptq_is_left,
    why_integers_are_left,
)
from verglas.integrations.sglang import SGLANG

# With the others, the loader reorders weights or the router leaves its choice to the kernel.
_RUNNERS = ("triton", "marlin", "deep_gemm", "cutlass", "flashinfer_cutlass")
_TRANSPOSED = ("CompressedTensorsWNA16MoE", "CompressedTensorsWNA16TritonMoE", "CompressedTensorsWNA16DeepGemmMoE")


def _why_fp8_is_left(method: Any, inner_size: int) -> str | None:
    if method.is_fp4_expert or not method.quant_config.is_checkpoint_fp8_serialized:
        return "the checkpoint does not hold them in FP8"
    blocks = method.weight_block_size, method.w2_weight_block_size
    return why_blocks_are_left(blocks[0], inner_size) or why_blocks_are_left(blocks[1], 0)


def _why_format_is_left(layer: Any, scheme: Any) -> str | None:
    inner_size = layer.intermediate_size_per_partition
    match type(scheme).__name__:
        case (
            "UnquantizedFusedMoEMethod"
            | "CompressedTensorsW4A4Nvfp4MoE"
            | "CompressedTensorsW4A16Nvfp4MoE"
            | "CompressedTensorsW4A16Mxfp4MoE"
        ):
            return None
        case "Mxfp4MoEMethod":
            return "SGLang has padded their hidden size" if scheme.hidden_size != layer.hidden_size else None
        case "Fp8MoEMethod":
            return _why_fp8_is_left(scheme, inner_size)
        case "CompressedTensorsW8A8Fp8MoE":
            return why_blocks_are_left(scheme.weight_block_size, inner_size)
        case "ModelOptFp8MoEMethod":
            return None if scheme.quant_config.is_checkpoint_fp8_serialized else "they are not stored in FP8"
        case "ModelOptNvFp4FusedMoEMethod":
            config = scheme.quant_config
            is_plain = config.is_checkpoint_nvfp4_serialized and config.group_size == 16
            return None if is_plain else "they are not stored in plain NVFP4"
        case name if name in _TRANSPOSED:
            if not scheme.sym:
                return "SGLang does not load their zero points as the checkpoint has them"
            reorders = scheme.actorder not in (None, "static", "weight")
            return why_integers_are_left(scheme.num_bits, scheme.group_size, reorders=reorders)
        case "GPTQMarlinMoEScheme":
            return why_gptq_is_left(scheme.quant_config)
        case "AWQMoEScheme":
            return why_integers_are_left(scheme.quant_config.weight_bits, scheme.quant_config.group_size)
        case name:
            return f"it does not read the weights of {name}"


def _why_left(layer: Any) -> str | None:
    config, dispatcher = layer.moe_runner_config, layer.dispatcher
    if type(layer).__name__ != "FusedMoE" or type(dispatcher).__name__ != "StandardDispatcher":
        return "SGLang fuses them with its all-to-all"
    runner = getattr(layer.runner_backend, "value", layer.runner_backend)
    needs_triton = runner not in _RUNNERS or dispatcher.fp4_allgather
    needs_triton |= dispatcher.skip_local_expert_mapping and layer.moe_ep_size > 1
    return first_of(
        {
            f"their runner is {runner}; pass --moe-runner-backend triton": needs_triton,
            "they have biases": layer.with_bias,
            "their activation is clamped": config.swiglu_limit is not None,
            "the router's weights apply to their inputs": config.apply_router_weight_on_input,
            "the model sums their outputs itself": config.no_combine or config.no_combine_rows,
        }
    )


class Method:
    verglas_experts: Experts
    load_up_proj_weight_first = False

    def process_weights_after_loading(self, layer: Any) -> None:
        self.verglas_experts.load(layer)

    def restore_weights_before_loading(self, layer: Any) -> None:
        pass

    def run(self, layer: Any, dispatched: Any) -> Tensor:
        """The ids are local already, or -1."""
        routing, factor = dispatched.topk_output, layer.moe_runner_config.routed_scaling_factor
        is_scaled = factor in (None, 1) or layer.should_fuse_routed_scaling_factor_in_topk
        weights = routing.topk_weights if is_scaled else routing.topk_weights * factor
        return self.verglas_experts(layer, dispatched.hidden_states, routing.topk_ids, weights)


def take_over(layer: Any, overrides: type[Method], why_not: str | None) -> None:
    """`layer` is built, but its weights are not loaded yet."""
    method, config = layer.quant_method, layer.moe_runner_config
    scheme = layer.scheme or method
    name = config.activation + ("" if config.is_gated else "_no_mul")
    activation = activation_options(name, config.gemm1_alpha, config.gemm1_clamp_limit)
    why_not = why_not or _why_left(layer) or _why_format_is_left(layer, scheme)
    if SGLANG.hands_over("experts", why_not or (None if activation else f"it lacks this form of {name}")):
        assert activation is not None
        method.__class__ = derive(type(method), overrides)
        method.load_up_proj_weight_first = False  # Some methods have set it on themselves.
        method.verglas_experts = Experts(activation, transposed=type(scheme).__name__ in _TRANSPOSED)
