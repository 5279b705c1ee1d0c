"""The Mamba-2 layers of all families, which name their parts alike."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn.functional import silu

from verglas.integrations.transformers import _cache
from verglas.integrations.transformers._modules import can_be_fused, conv_parameters
from verglas.integrations.transformers._steps import SILU, convolve, through_drafts
from verglas.torch import mamba2, mamba2_mixer, rms_norm

_MOST_HEAD_SIZE, _MOST_STATE_SIZE = 512, 256


def why_left(layer: Any) -> str | None:
    if layer.head_dim > _MOST_HEAD_SIZE:
        return f"its heads have {layer.head_dim} channels, and Verglas takes up to {_MOST_HEAD_SIZE}"
    if layer.ssm_state_size > _MOST_STATE_SIZE:
        return f"its state size is {layer.ssm_state_size}, and Verglas takes up to {_MOST_STATE_SIZE}"
    return None


def _project(layer: Any, x: Tensor) -> Tensor:
    if not hasattr(layer, "mup_vector"):
        projection: Tensor = layer.in_proj(x)
        return projection
    projection = layer.in_proj(x * layer.ssm_in_multiplier)  # Falcon-H1
    scaled: Tensor = projection * layer.mup_vector
    return scaled.to(projection.dtype)


def _norm_of(layer: Any) -> Any:
    return layer.norm if getattr(layer, "mamba_rms_norm", True) else None


def _norm_options(norm: Any) -> dict[str, Any]:
    """Some norms of Transformers 5.17 span all groups."""
    group_size = getattr(norm, "group_size", None) or norm.weight.shape[0] // getattr(norm, "n_groups", 1)
    gates_last = getattr(norm, "norm_before_gate", False)
    return {"eps": norm.variance_epsilon, "group_size": group_size, "norm_before_gate": gates_last}


def _gated_norm(norm: Any, o: Tensor, z: Tensor) -> Tensor:
    if norm is None:
        return o * silu(z)
    return rms_norm(o, norm.weight, gate=z, **_norm_options(norm)) if can_be_fused(norm) else norm(o, z)


def _parameters(layer: Any) -> dict[str, Any]:
    return {"A": layer.A_log, "A_is_log": True, "D": layer.D, "dt_bias": layer.dt_bias}


def _scan(layer: Any, x: Tensor, dt: Tensor, B: Tensor, C: Tensor, **keywords: Any) -> tuple[Tensor, Tensor | None]:
    return mamba2(x, dt, B=B, C=C, dt_softplus=True, **_parameters(layer), **keywords)


def _mix(layer: Any, projection: Tensor, weight: Tensor, bias: Tensor | None, **keywords: Any) -> tuple[Tensor, Any]:
    if (norm := _norm_of(layer)) is not None:
        keywords |= {"norm_weight": norm.weight, **_norm_options(norm)}
    sizes = {"head_size": layer.head_dim, "groups": layer.n_groups}
    return mamba2_mixer(projection, weight, conv_bias=bias, **sizes, **_parameters(layer), **keywords)


def run(layer: Any, x: Tensor, cache: Any, offsets: Tensor | None, mask: Tensor | None) -> Tensor:
    """One op, unless there is padding, or the norm has to be called as a module, or the cache keeps drafts."""
    projection, (weight, bias), index = _project(layer, x), conv_parameters(layer.conv1d), layer.layer_idx
    conv, norm, tokens = _cache.conv_state(cache, index, weight.shape[1]), _norm_of(layer), x.shape[1]
    recurrent: Any = None if conv is None else _cache.recurrent_state(cache, index)
    drafts, values = _cache.states_to_keep(cache, index, tokens), layer.intermediate_size
    # The stock layer clamps the steps of a prompt, but not those that it takes one by one.
    least, most = map(float, layer.time_step_limit)
    limits: dict[str, Any] = {} if conv is not None and tokens == 1 else {"dt_min": least, "dt_max": most}
    keywords: dict[str, Any] = {"cu_seqlens": offsets, "output_final_state": cache is not None}
    out_proj: Callable[[Tensor], Tensor] = layer.out_proj

    if drafts == 0 and mask is None and layer.activation in SILU and (norm is None or can_be_fused(norm)):
        state = None if conv is None else (conv, recurrent)
        if state is not None and _cache.can_step_in_place(cache, index, tokens):
            y, _ = _mix(layer, projection, weight, bias, state_pool=state)
            _cache.count_token(cache, index)
            return out_proj(y)
        y, final = _mix(layer, projection, weight, bias, initial_state=state, **limits, **keywords)
        conv, recurrent = final or (None, None)
    else:
        z, inputs, dt = projection.split([values, len(weight), layer.num_heads], 2)
        convolved, conv = convolve(layer.activation, inputs, weight, bias, initial_state=conv, **keywords)
        if mask is not None:
            convolved = convolved * mask[..., None].to(convolved.dtype)
        B, C = convolved[..., values:].unflatten(2, (2, layer.n_groups, -1)).unbind(2)
        x, step = convolved[..., :values].unflatten(2, (layer.num_heads, -1)), partial(_scan, layer)
        if drafts > 0:
            shape = layer.num_heads, layer.head_dim, layer.ssm_state_size
            o, recurrent = through_drafts(partial(step, **limits), step, [x, dt, B, C], recurrent, shape, drafts)
        else:
            o, recurrent = step(x, dt, B, C, initial_state=recurrent, **limits, **keywords)
        y = _gated_norm(norm, o.flatten(2), z)

    if conv is not None:
        _cache.store_conv_state(cache, index, conv, [projection.narrow(2, values, len(weight))])
        cache.update_recurrent_state(recurrent, index)
    return out_proj(y)
