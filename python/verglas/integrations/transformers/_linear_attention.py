"""The families' linear-attention layers. Their projections are called as modules, so adapters on them still apply."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from verglas.integrations.transformers._packing import offsets_at
from verglas.torch._mixer import State, delta_mixer

_SEPARATE = ("z", "q", "k", "v", "beta", "g")


class _Parts(NamedTuple):
    """A layer as keywords of `delta_mixer`, but for its convolution and its norm."""

    projections: dict[str, Tensor]
    others: dict[str, Any]
    norm: Any
    out_proj: nn.Module


def _of_gdn(layer: Any) -> dict[str, Any]:
    return {"A_log": layer.A_log, "dt_bias": layer.dt_bias, "k_heads": layer.num_k_heads, "key_size": layer.head_k_dim}


def _qwen3_5(layer: Any, x: Tensor) -> _Parts:
    linears = {"z": layer.in_proj_z, "projection": layer.in_proj_qkv, "beta": layer.in_proj_b, "g": layer.in_proj_a}
    return _Parts({name: linear(x) for name, linear in linears.items()}, _of_gdn(layer), layer.norm, layer.out_proj)


def _qwen3_next(layer: Any, x: Tensor) -> _Parts:
    # Each key head's q, k, v and z lie together, so they are gathered: one pass over the projection.
    q, k, v, z, b, a = layer.fix_query_key_value_ordering(layer.in_proj_qkvz(x), layer.in_proj_ba(x))
    projections = {name: part.flatten(2) for name, part in zip(_SEPARATE, (z, q, k, v, b, a), strict=True)}
    return _Parts(projections, _of_gdn(layer), layer.norm, layer.out_proj)


def _olmo_hybrid(layer: Any, x: Tensor) -> _Parts:
    linears = (layer.g_proj, layer.q_proj, layer.k_proj, layer.v_proj, layer.b_proj, layer.a_proj)
    projections = {name: linear(x) for name, linear in zip(_SEPARATE, linears, strict=True)}
    return _Parts(
        projections, _of_gdn(layer) | {"allow_neg_eigval": layer.allow_neg_eigval}, layer.o_norm, layer.o_proj
    )


def _kimi_linear(layer: Any, x: Tensor) -> _Parts:
    decay = layer.forget_gate
    z, g = layer.g_b_proj(layer.g_a_proj(x)), decay.f_b_proj(decay.f_a_proj(x))
    parts = (z, layer.q_proj(x), layer.k_proj(x), layer.v_proj(x), layer.b_proj(x), g)
    options = {"variant": "kimi_delta_attention", "k_heads": layer.num_heads, "key_size": layer.head_dim}
    others = {"A_log": decay.A_log.flatten(), "dt_bias": decay.dt_bias, **options}
    return _Parts(dict(zip(_SEPARATE, parts, strict=True)), others, layer.o_norm, layer.o_proj)


_FAMILIES = {
    "Qwen3NextGatedDeltaNet": _qwen3_next,
    "Qwen3_5GatedDeltaNet": _qwen3_5,
    "Qwen3_5MoeGatedDeltaNet": _qwen3_5,
    "KimiLinearDeltaAttention": _kimi_linear,
    "OlmoHybridGatedDeltaNet": _olmo_hybrid,
}


def _offsets(keywords: dict[str, Any]) -> Tensor | None:
    """Where packed samples start, in the rows laid end to end."""
    offsets: Tensor | None = keywords.get("cu_seq_lens_q")
    seq_idx = keywords.get("seq_idx")
    if offsets is not None or seq_idx is None:
        return offsets
    return offsets_at(seq_idx.diff() != 0)


def _cached_state(cache: Any, index: int, width: int) -> State | None:
    if not cache.has_previous_state(index, state_idx=0):
        return None
    entry = cache.layers[index]
    conv, recurrent = entry.conv_states[0], entry.recurrent_states[0]
    if conv.shape[2] != width:  # A cache that records its past holds all the inputs, however many.
        conv = nn.functional.pad(conv, (width - conv.shape[2], 0))
    # The cache is overwritten before a backward pass would read it.
    return (conv.clone(), recurrent.clone()) if torch.is_grad_enabled() else (conv, recurrent)


def _update_cache(cache: Any, index: int, state: State, projections: dict[str, Tensor]) -> None:
    qkv = [projections[name] for name in ("projection", "q", "k", "v") if name in projections]
    conv, recurrent = state
    entry = cache.layers[index]
    # Later versions count the tokens that pass through update_conv_state, which is not given all of them here.
    count = getattr(entry, "cumulative_length_linear", None)
    tokens = None if count is None else count + qkv[0].shape[1]
    if entry.record_past:
        cache.update_conv_state(torch.cat(qkv, 2).mT, index, conv_kernel_size=conv.shape[2])
    elif entry.has_previous_state[0]:
        entry.conv_states[0].copy_(conv)
    else:
        cache.update_conv_state(conv, index, conv_kernel_size=conv.shape[2])
    cache.update_recurrent_state(recurrent, index)
    if tokens is not None:
        entry.cumulative_length_linear.copy_(tokens)


def _mix(layer: Any, parts: _Parts, conv_weight: Tensor, **keywords: Any) -> tuple[Tensor, State | None]:
    arguments: dict[str, Any] = {"projection": None, **parts.projections, **parts.others, **keywords}
    return delta_mixer(
        conv_weight=conv_weight,
        conv_bias=layer.conv1d.bias,
        norm_weight=parts.norm.weight,
        eps=parts.norm.variance_epsilon,
        gate_activation=parts.norm.activation,
        **arguments,
    )


def _count_token(entry: Any) -> None:
    if hasattr(entry, "cumulative_length_linear"):
        entry.cumulative_length_linear.add_(1)


def forward(
    self: Any, hidden_states: Tensor, cache: Any = None, attention_mask: Tensor | None = None, **keywords: Any
) -> Tensor:
    cache = keywords.get("cache_params", cache)  # Its name in Transformers 5.17.
    if cache is not None and getattr(cache.layers[self.layer_idx], "recurrent_states_to_keep", 0) > 0:
        raise NotImplementedError("this cache keeps the state after each draft token; call disable(model) to use it")
    x = hidden_states if attention_mask is None else (hidden_states * attention_mask[..., None]).to(hidden_states.dtype)
    batch, tokens, _ = x.shape
    parts = _FAMILIES[type(self).__name__](self, x)
    weight = self.conv1d.weight.squeeze(1)
    state = None if cache is None else _cached_state(cache, self.layer_idx, weight.shape[1])

    offsets = _offsets(keywords)
    if (
        offsets is not None
        and offsets.is_cpu
        and not torch.compiler.is_compiling()
        and offsets[-1] <= (batch - 1) * tokens
    ):
        raise ValueError(f"cu_seq_lens_q ends at {offsets[-1]}, but it must span all {batch} rows, laid end to end")
    if offsets is not None and state is not None:
        if offsets.shape[0] != batch + 1:
            raise ValueError(
                f"a cache holds {batch} sequences, so {offsets.shape[0] - 1} packed ones cannot continue it"
            )
        offsets = None
    out_proj: Callable[[Tensor], Tensor] = parts.out_proj
    if state is not None and tokens == 1 and not (torch.is_grad_enabled() or cache.layers[self.layer_idx].record_past):
        y, _ = _mix(self, parts, weight, state_pool=state)  # The cache's states are updated where they lie.
        _count_token(cache.layers[self.layer_idx])
        return out_proj(y)
    packed = {} if offsets is None else {name: part.flatten(0, 1)[None] for name, part in parts.projections.items()}
    y, final = _mix(
        self, parts, weight, **packed, initial_state=state, output_final_state=cache is not None, cu_seqlens=offsets
    )
    if final is not None:
        if offsets is not None:  # The cache continues each row's last sample.
            row_ends = tokens * torch.arange(1, batch + 1, device=x.device)
            last = (torch.searchsorted(offsets, row_ends) - 1).clamp(0, offsets.shape[0] - 2)
            final = final[0][last], final[1][last]
        _update_cache(cache, self.layer_idx, final, parts.projections)
    return out_proj(y.view(batch, tokens, -1))


def forward_for(module: nn.Module) -> Callable[..., Tensor] | None:
    if type(module).__name__ not in _FAMILIES or getattr(module, "activation", None) not in ("silu", "swish"):
        return None
    # An argument that `forward` does not know would vanish among its keywords.
    arguments = inspect.signature(type(module).forward).parameters
    if unknown := set(arguments) - {"self", "hidden_states", "cache", "cache_params", "attention_mask", "kwargs"}:
        raise NotImplementedError(f"{type(module).__name__} takes {', '.join(sorted(unknown))}, which Verglas does not")
    return forward
