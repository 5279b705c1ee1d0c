"""The families' linear-attention layers. Their projections are called as modules, so adapters on them still apply."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from verglas.torch._mixer import Parameters, advance, mix
from verglas.torch._mixer_layout import Config


class _Parts(NamedTuple):
    """A layer in Verglas's terms. The projections' channels are z, q, k, v, beta and g."""

    projections: list[Tensor]
    config: Config
    A_log: Tensor
    dt_bias: Tensor
    norm: Any
    out_proj: nn.Module


def _gdn(layer: Any, projections: list[Tensor], norm: Any, out_proj: nn.Module, doubled: bool = False) -> _Parts:
    sizes = (layer.num_k_heads, layer.num_v_heads, layer.head_k_dim, layer.head_v_dim)
    config = Config("gated_delta_net", *sizes, norm.variance_epsilon, norm.activation, doubled)
    return _Parts(projections, config, layer.A_log, layer.dt_bias, norm, out_proj)


def _qwen3_5(layer: Any, x: Tensor) -> _Parts:
    projections = [layer.in_proj_z(x), layer.in_proj_qkv(x), layer.in_proj_b(x), layer.in_proj_a(x)]
    return _gdn(layer, projections, layer.norm, layer.out_proj)


def _qwen3_next(layer: Any, x: Tensor) -> _Parts:
    # Each key head's q, k, v and z lie together, so they are gathered: one pass over the projection.
    q, k, v, z, b, a = layer.fix_query_key_value_ordering(layer.in_proj_qkvz(x), layer.in_proj_ba(x))
    return _gdn(layer, [part.flatten(2) for part in (z, q, k, v, b, a)], layer.norm, layer.out_proj)


def _olmo_hybrid(layer: Any, x: Tensor) -> _Parts:
    linears = (layer.g_proj, layer.q_proj, layer.k_proj, layer.v_proj, layer.b_proj, layer.a_proj)
    return _gdn(layer, [linear(x) for linear in linears], layer.o_norm, layer.o_proj, layer.allow_neg_eigval)


def _kimi_linear(layer: Any, x: Tensor) -> _Parts:
    decay, norm = layer.forget_gate, layer.o_norm
    z, g = layer.g_b_proj(layer.g_a_proj(x)), decay.f_b_proj(decay.f_a_proj(x))
    projections = [z, layer.q_proj(x), layer.k_proj(x), layer.v_proj(x), layer.b_proj(x), g]
    sizes = (layer.num_heads, layer.num_heads, layer.head_dim, layer.head_dim)
    config = Config("kimi_delta_attention", *sizes, norm.variance_epsilon, norm.activation)
    return _Parts(projections, config, decay.A_log.flatten(), decay.dt_bias, norm, layer.o_proj)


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
    starts = nn.functional.pad(seq_idx[:, 1:] != seq_idx[:, :-1], (1, 0), value=True)
    return nn.functional.pad(starts.flatten(), (0, 1), value=True).nonzero()[:, 0]


def _cached_state(cache: Any, index: int, width: int) -> tuple[Tensor, Tensor] | None:
    if not cache.has_previous_state(index, state_idx=0):
        return None
    entry = cache.layers[index]
    conv, recurrent = entry.conv_states[0], entry.recurrent_states[0]
    if conv.shape[2] != width:  # A cache that records its past holds all the inputs, however many.
        conv = nn.functional.pad(conv, (width - conv.shape[2], 0))
    # The cache is overwritten before a backward pass would read it.
    return (conv.clone(), recurrent.clone()) if torch.is_grad_enabled() else (conv, recurrent)


def _update_cache(cache: Any, index: int, state: tuple[Tensor, Tensor], qkv: list[Tensor]) -> None:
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


def _advance_cache(entry: Any, parts: _Parts, parameters: Parameters, state: tuple[Tensor, Tensor]) -> Tensor:
    """One generated token, with the cache's states updated where they lie."""
    y = advance(parts.projections, parameters, parts.config, state)
    if hasattr(entry, "cumulative_length_linear"):
        entry.cumulative_length_linear.add_(1)
    return y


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
    parameters = Parameters(weight, self.conv1d.bias, parts.A_log, parts.dt_bias, parts.norm.weight)
    out_proj: Callable[[Tensor], Tensor] = parts.out_proj
    if state is not None and tokens == 1 and not (torch.is_grad_enabled() or cache.layers[self.layer_idx].record_past):
        return out_proj(_advance_cache(cache.layers[self.layer_idx], parts, parameters, state).flatten(2))
    y, final = mix(
        parts.projections if offsets is None else [part.flatten(0, 1)[None] for part in parts.projections],
        parameters,
        parts.config,
        initial_state=state,
        output_final_state=cache is not None,
        cu_seqlens=offsets,
    )
    if final is not None:
        if offsets is not None:  # The cache continues each row's last sample.
            row_ends = tokens * torch.arange(1, batch + 1, device=x.device)
            last = (torch.searchsorted(offsets, row_ends) - 1).clamp(0, offsets.shape[0] - 2)
            final = final[0][last], final[1][last]
        _update_cache(cache, self.layer_idx, final, parts.projections[1:-2])
    return out_proj(y.view(batch, tokens, -1))


def forward_for(module: nn.Module) -> Callable[..., Tensor] | None:
    if type(module).__name__ not in _FAMILIES or getattr(module, "activation", None) not in ("silu", "swish"):
        return None
    # An argument that `forward` does not know would vanish among its keywords.
    arguments = inspect.signature(type(module).forward).parameters
    if unknown := set(arguments) - {"self", "hidden_states", "cache", "cache_params", "attention_mask", "kwargs"}:
        raise NotImplementedError(f"{type(module).__name__} takes {', '.join(sorted(unknown))}, which Verglas does not")
    return forward
