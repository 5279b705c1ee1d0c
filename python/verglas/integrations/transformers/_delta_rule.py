"""The delta-rule layers of all families, between their projections."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from verglas.integrations.transformers import _cache
from verglas.integrations.transformers._modules import can_be_fused, conv_parameters
from verglas.integrations.transformers._steps import SILU, convolve, through_drafts
from verglas.torch import delta_mixer, gated_delta_net, kimi_delta_attention, rms_norm
from verglas.torch._delta_rule import Result
from verglas.torch._mixer import State


class Parts(NamedTuple):
    """A layer as keywords of `delta_mixer`, but for its convolution and its norm."""

    projections: dict[str, Tensor]
    """z, beta and g, with q, k and v or else the one `projection` that holds those three."""
    options: dict[str, Any]
    """Without `A_log`, g has been through its activation."""
    norm: Any
    out_proj: Callable[[Tensor], Tensor]

    def conv_inputs(self) -> list[Tensor]:
        return [self.projections[name] for name in ("projection", "q", "k", "v") if name in self.projections]


def _can_fuse_norm(norm: Any) -> bool:
    return can_be_fused(norm) and norm.activation in ("silu", "sigmoid")


def _mix(parts: Parts, weight: Tensor, bias: Tensor | None, **keywords: Any) -> tuple[Tensor, State | None]:
    arguments: dict[str, Any] = {"projection": None, **parts.projections, **parts.options, **keywords}
    return delta_mixer(
        conv_weight=weight,
        conv_bias=bias,
        norm_weight=parts.norm.weight,
        eps=parts.norm.variance_epsilon,
        gate_activation=parts.norm.activation,
        **arguments,
    )


def _delta_rule_of(parts: Parts, qkv: Tensor) -> tuple[Callable[..., Result], list[Tensor]]:
    """The function, with its options, and its q, k, v, g and beta."""
    options, beta, g = dict(parts.options), parts.projections["beta"], parts.projections["g"]
    is_kda = options.pop("variant", None) == "kimi_delta_attention"
    k_heads, key_size, v_heads = options.pop("k_heads"), options.pop("key_size"), beta.shape[2]
    q, k, v = qkv.tensor_split([k_heads * key_size, 2 * k_heads * key_size], 2)
    heads = [x.unflatten(2, (count, -1)) for x, count in ((q, k_heads), (k, k_heads), (v, v_heads))]
    function = partial(
        kimi_delta_attention if is_kda else gated_delta_net,
        use_qk_l2norm_in_kernel=True,
        use_beta_sigmoid_in_kernel=True,
        use_gate_in_kernel="A_log" in options,
        **options,
    )
    return function, [*heads, g.unflatten(2, (v_heads, -1)) if is_kda else g, beta]


def _gated_norm(parts: Parts, o: Tensor) -> Tensor:
    norm, z = parts.norm, parts.projections["z"]
    if _can_fuse_norm(norm):
        y = rms_norm(o, norm.weight, eps=norm.variance_epsilon, gate=z.view_as(o), gate_activation=norm.activation)
        return y.flatten(2)
    # Its hooks see the shapes that they would in the stock layer.
    shape = o.shape if "variant" in parts.options else (-1, o.shape[3])
    called: Tensor = norm(o.reshape(shape), z.reshape(shape))
    return called.reshape(z.shape)


def run(
    describe: Callable[[Any, Tensor], Parts],
    layer: Any,
    x: Tensor,
    cache: Any,
    offsets: Tensor | None,
    mask: Tensor | None,
) -> Tensor:
    """One op, unless a part of the layer has to be called as a module, or the cache keeps each draft's state."""
    parts, (weight, bias), index = describe(layer, x), conv_parameters(layer.conv1d), layer.layer_idx
    conv = _cache.conv_state(cache, index, weight.shape[1])
    state = None if conv is None else (conv, _cache.recurrent_state(cache, index))
    drafts = _cache.states_to_keep(cache, index, x.shape[1])
    keywords: dict[str, Any] = {"cu_seqlens": offsets, "output_final_state": cache is not None}
    recurrent: Tensor | list[Tensor] | None

    if drafts == 0 and layer.activation in SILU and "A_log" in parts.options and _can_fuse_norm(parts.norm):
        if state is not None and _cache.can_step_in_place(cache, index, x.shape[1]):
            y, _ = _mix(parts, weight, bias, state_pool=state)
            _cache.count_token(cache, index)
            return parts.out_proj(y)
        y, final = _mix(parts, weight, bias, initial_state=state, **keywords)
        conv, recurrent = final or (None, None)
    else:
        inputs, recurrent = parts.conv_inputs(), None if state is None else state[1]
        qkv = inputs[0] if len(inputs) == 1 else torch.cat(inputs, 2)
        qkv, conv = convolve(layer.activation, qkv, weight, bias, initial_state=conv, **keywords)
        function, tensors = _delta_rule_of(parts, qkv)
        if drafts > 0:
            shape = tensors[2].shape[2], tensors[0].shape[3], tensors[2].shape[3]
            o, recurrent = through_drafts(function, function, tensors, recurrent, shape, drafts)
        else:
            o, recurrent = function(*tensors, initial_state=recurrent, **keywords)
        y = _gated_norm(parts, o)

    if conv is not None:
        _cache.store_conv_state(cache, index, conv, parts.conv_inputs())
        cache.update_recurrent_state(recurrent, index)
    return parts.out_proj(y)
