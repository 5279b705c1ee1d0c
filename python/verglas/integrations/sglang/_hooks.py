"""Registers the plug-in's hooks with SGLang. No other module imports SGLang."""

import functools
from collections.abc import Callable
from typing import Any

from sglang.srt import runtime_context as context
from sglang.srt.environ import envs
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from torch import Tensor

from verglas.integrations._servers import first_of
from verglas.integrations._servers.devices import why_device_is_left
from verglas.integrations._servers.experts import why_experts_are_left
from verglas.integrations._servers.mixers import CHECKPOINT_ALIGNMENT, why_mixer_is_left
from verglas.integrations.sglang import SGLANG, _experts, _mixers

_ATTENTION = "sglang.srt.layers.attention"
_GDN = f"{_ATTENTION}.linear.gdn_backend.GDNAttnBackend"
_KDA = f"{_ATTENTION}.linear.kda_backend.KDAAttnBackend"
_MAMBA2 = f"{_ATTENTION}.hybrid_linear_attn_backend.Mamba2AttnBackend"
_BACKEND = f"{_ATTENTION}.hybrid_linear_attn_backend.MambaAttnBackendBase"
_KNOWN = [path.rpartition(".")[2] for path in (_GDN, _KDA, _MAMBA2)]


def _why_all_are_left() -> str | None:
    from sglang.srt.utils import is_cpu

    settings = context.get_exec()
    obstacles = {
        "SGLANG_USE_CPU_ENGINE repacks the weights": is_cpu(),
        "--enable-nvidia-megakernel runs whole layers itself": settings.kernel.enable_nvidia_megakernel,
        "the plug-in does not run under --enable-torch-compile": settings.graph.enable_torch_compile,
    }
    return first_of(obstacles) or why_device_is_left(context.get_device().device.partition(":")[0])


def _why_backend_is_left(backend: Any) -> str | None:
    settings, cache = context.get_exec(), backend.state_pool.mamba_cache
    replays = settings.mamba.enable_linear_replayssm or settings.mamba.enable_linear_replayssm_spec
    interval = context.mamba_cache_chunk_size() if settings.mamba.enable_mamba_extra_buffer else 0
    is_lossless = getattr(cache, "intermediate_ssm_u", None) is not None
    obstacles = {
        "ReplaySSM keeps states in a form of its own": replays,
        "lossless verification keeps drafts in a form of its own": is_lossless,
        "--enable-unified-memory keeps drafts inside the pool": backend.state_pool.verify_scratch_by_request_unit,
        "FlashInfer's verification commits drafts itself": backend.accept_count is not None,
        "it does not score several items in a request": settings.features.enable_mis,
        "it does not round states stochastically": settings.mamba.enable_mamba_cache_stochastic_rounding,
        "prefill is captured whole": settings.graph.cuda_graph_config.prefill.backend not in ("breakable", "disabled"),
        f"prefixes end at multiples of {interval} tokens, not of 64": interval % CHECKPOINT_ALIGNMENT,
    }
    return _why_all_are_left() or first_of(obstacles)


def _draft_rows(backend: Any, batch: Any, slots: Tensor) -> Tensor:
    from sglang.srt.layers.attention.linear.utils import select_verify_intermediate_state_indices as select

    pool_size, scratch_rows = backend.req_to_token_pool.size, backend.forward_metadata.verify_scratch_rows
    rows: Tensor = select(backend.verglas_rows, batch.req_pool_indices, lambda: slots >= 0, pool_size, scratch_rows)
    return rows


def _after_any_backend(_: None, backend: Any, *arguments: Any, **keywords: Any) -> None:
    backend.verglas_mixers = None
    if type(backend).__name__ not in _KNOWN:
        SGLANG.keeps(type(backend).__name__, "it does not know this backend")


def _after_known_backend(_: None, backend: Any, *arguments: Any, **keywords: Any) -> None:
    from sglang.srt.layers.attention.linear.utils import build_verify_intermediate_state_indices

    name = type(backend).__name__
    if name in _KNOWN and not SGLANG.keeps(name, _why_backend_is_left(backend)):
        backend.verglas_rows = build_verify_intermediate_state_indices(backend.req_to_token_pool.size, backend.device)
        is_invariant = bool(context.get_exec().deterministic.enable_deterministic_inference)
        rows = functools.partial(_draft_rows, backend)
        backend.verglas_mixers = _mixers.Mixers(backend, rows, batch_invariant=is_invariant)


@functools.cache
def _takes(backend: Any, activation: str, key_size: int, value_size: int) -> bool:
    """A backend first sees its layers when it runs them."""
    if backend.verglas_mixers is None:
        return False
    cache = backend.state_pool.mamba_cache
    why_not = why_mixer_is_left(activation, key_size, value_size, cache.conv[0].dtype, cache.temporal.dtype)
    return SGLANG.hands_over(type(backend).__name__, why_not)


def _delta_rule(
    stock: Callable[..., Any],
    backend: Any,
    layer: Any,
    forward_batch: Any,
    mixed_qkv: Any,
    a: Tensor,
    b: Tensor,
    **others: Any,
) -> Any:
    if not _takes(backend, layer.activation, layer.head_k_dim, layer.head_v_dim):
        return stock(backend, layer, forward_batch, mixed_qkv, a, b, **others)
    if isinstance(mixed_qkv, tuple):
        return backend.verglas_mixers.packed_gated_delta_net(layer, forward_batch, *mixed_qkv)
    out, is_kda = others.get("linear_attn_output"), type(backend).__name__ == "KDAAttnBackend"
    return backend.verglas_mixers.delta_rule(layer, forward_batch, mixed_qkv, a, b, out, is_kda=is_kda)


def _captures_prefill(stock: Callable[[Any], bool], backend: Any) -> bool:
    """That path has metadata of its own. Without it, prefill runs between the captured pieces."""
    return backend.verglas_mixers is None and stock(backend)


def _mamba2(
    stock: Callable[..., Any],
    backend: Any,
    mixer: Any,
    hidden_states: Tensor,
    output: Tensor | None,
    layer_id: int,
    forward_batch: Any,
    mup_vector: Tensor | None = None,
    **others: Any,
) -> Any:
    kind = type(mixer).__name__
    is_left = SGLANG.keeps(kind, None if kind == "MambaMixer2" else "it does not know this layer")
    if is_left or not _takes(backend, mixer.activation, mixer.ssm_state_size, mixer.head_dim):
        return stock(backend, mixer, hidden_states, output, layer_id, forward_batch, mup_vector, **others)
    projected, _ = mixer.in_proj(hidden_states)
    projected = projected if mup_vector is None else projected * mup_vector
    y = backend.verglas_mixers.mamba2(mixer, layer_id, forward_batch, projected)
    y, _ = mixer.out_proj(mixer.norm(y, projected[:, : y.shape[1]]))
    if output is not None:
        output[: len(y)] = y
    return y


class _Method(_experts.Method):
    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput

        return StandardCombineInput(self.run(layer, dispatch_output))


def _after_experts(_: None, layer: Any, *arguments: Any, **keywords: Any) -> None:
    settings, model, parallel = context.get_exec(), context.get_model(), context.get_parallel()
    is_offloaded = settings.offload.cpu_offload_gb > 0 or settings.offload.offload_group_size > 0
    drafts = context.get_spec()
    has_own_checkpoint = layer.is_draft and drafts.speculative_draft_model_path not in (None, model.model_path)
    obstacles = {
        f"--moe-a2a-backend is {settings.moe.moe_a2a_backend}": settings.moe.moe_a2a_backend != "none",
        "they have LoRA adapters": context.get_lora().enable_lora,
        "they move between ranks": settings.moe.enable_eplb or parallel.dwdp_size > 1,
        "they are offloaded": is_offloaded or settings.moe.enable_paged_experts or settings.moe.kt_weight_path,
        "the weight cache may hold repacked weights": model.weight_cache_mode != "off",
        "SGLANG_OPT_SM120_NVFP4_PHASE_LAYOUT transposes them in place": envs.SGLANG_OPT_SM120_NVFP4_PHASE_LAYOUT.get(),
        "they are those of a draft model with a checkpoint of its own": has_own_checkpoint,
        "their bits would depend on the batch": settings.deterministic.enable_deterministic_inference,
    }
    model_type = context.process_model_config().hf_text_config.model_type
    load_format = (layer.is_draft and drafts.speculative_draft_load_format) or model.load_format
    why_not = why_experts_are_left(model_type, layer.num_local_experts, load_format)
    _experts.take_over(layer, _Method, _why_all_are_left() or first_of(obstacles) or why_not)


@functools.cache
def install() -> None:
    HookRegistry.register(f"{_BACKEND}.__init__", _after_any_backend, HookType.AFTER)
    for backend in (_GDN, _KDA, _MAMBA2):
        HookRegistry.register(f"{backend}.__init__", _after_known_backend, HookType.AFTER)
    for backend in (_GDN, _KDA):
        HookRegistry.register(f"{backend}.forward_decode", _delta_rule, HookType.AROUND)
        HookRegistry.register(f"{backend}.forward_extend", _delta_rule, HookType.AROUND)
        HookRegistry.register(f"{backend}.supports_prefill_graph_extend", _captures_prefill, HookType.AROUND)
    HookRegistry.register(f"{_MAMBA2}.forward", _mamba2, HookType.AROUND)
    HookRegistry.register(
        "sglang.srt.layers.moe.fused_moe_triton.layer.FusedMoE.__init__", _after_experts, HookType.AFTER
    )
