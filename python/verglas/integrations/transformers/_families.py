"""The families of models, by the names of their classes in Transformers. A new one needs lines here and nowhere else.

A family's projections are called as modules, so adapters and hooks on them apply.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from verglas.integrations.transformers import _delta_rule, _mamba2, _short_conv
from verglas.integrations.transformers._delta_rule import Parts
from verglas.integrations.transformers._modules import can_be_fused


class Mixer(NamedTuple):
    """A layer that mixes tokens by a recurrence or a convolution."""

    op: str | None
    """What `report` says that it runs. Without one it keeps its own code, and is only kept from mixing samples."""
    run: Callable[..., Tensor] | None = None
    """`run(layer, x, cache, offsets, mask)`. Padding in x is zero. A packed batch has offsets, one row and no cache."""
    why_left: Callable[[Any], str | None] | None = None
    """Why `run` cannot take a layer, such as one whose sizes are past the op's limits."""


def _separate(*projections: Tensor) -> dict[str, Tensor]:
    return dict(zip(("z", "q", "k", "v", "beta", "g"), projections, strict=True))


def _gdn_options(layer: Any) -> dict[str, Any]:
    return {"A_log": layer.A_log, "dt_bias": layer.dt_bias, "k_heads": layer.num_k_heads, "key_size": layer.head_k_dim}


def _qwen3_5(layer: Any, x: Tensor) -> Parts:
    linears = {"z": layer.in_proj_z, "projection": layer.in_proj_qkv, "beta": layer.in_proj_b, "g": layer.in_proj_a}
    return Parts({name: linear(x) for name, linear in linears.items()}, _gdn_options(layer), layer.norm, layer.out_proj)


def _qwen3_next(layer: Any, x: Tensor) -> Parts:
    # Each key head's q, k, v and z lie together, so they are gathered: one pass over the projection.
    q, k, v, z, b, a = layer.fix_query_key_value_ordering(layer.in_proj_qkvz(x), layer.in_proj_ba(x))
    projections = _separate(*[part.flatten(2) for part in (z, q, k, v, b, a)])
    return Parts(projections, _gdn_options(layer), layer.norm, layer.out_proj)


def _olmo_hybrid(layer: Any, x: Tensor) -> Parts:
    linears = (layer.g_proj, layer.q_proj, layer.k_proj, layer.v_proj, layer.b_proj, layer.a_proj)
    options = _gdn_options(layer) | {"allow_neg_eigval": layer.allow_neg_eigval}
    return Parts(_separate(*[linear(x) for linear in linears]), options, layer.o_norm, layer.o_proj)


def _kda(layer: Any, x: Tensor, z: Tensor, decay: Callable[[Any], tuple[Tensor, float | None]]) -> Parts:
    """`decay(layer.forget_gate)` gives that gate before its activation, and its lower bound."""
    options = {"variant": "kimi_delta_attention", "k_heads": layer.num_heads, "key_size": layer.head_dim}
    gate = layer.forget_gate
    if can_be_fused(gate):
        g, lower_bound = decay(gate)
        options |= {"A_log": gate.A_log.flatten(), "dt_bias": gate.dt_bias, "lower_bound": lower_bound}
    else:
        g = gate(x).flatten(2)
    projections = _separate(z, layer.q_proj(x), layer.k_proj(x), layer.v_proj(x), layer.b_proj(x), g)
    return Parts(projections, options, layer.o_norm, layer.o_proj)


def _kimi_linear(layer: Any, x: Tensor) -> Parts:
    z = layer.g_b_proj(layer.g_a_proj(x))
    return _kda(layer, x, z, lambda gate: (gate.f_b_proj(gate.f_a_proj(x)), None))


def _glm5_next(layer: Any, x: Tensor) -> Parts:
    z = layer.g_b_proj(layer.g_a_proj(x))
    return _kda(layer, x, z, lambda gate: (gate.f_b_proj(gate.f_a_proj(x)), gate.safe_gate_lower_bound))


def _bailing_hybrid(layer: Any, x: Tensor) -> Parts:
    return _kda(layer, x, layer.g_proj(x), lambda gate: (gate.f_proj(x), gate.lower_bound if gate.safe_gate else None))


def _delta_mixer(describe: Callable[[Any, Tensor], Parts]) -> Mixer:
    return Mixer("delta_mixer", partial(_delta_rule.run, describe))


_MAMBA2 = Mixer("mamba2_mixer", _mamba2.run, _mamba2.why_left)
_SHORT_CONV = Mixer("causal_conv1d", _short_conv.run)

MIXERS = {
    "BailingHybridDeltaAttention": _delta_mixer(_bailing_hybrid),
    "BambaMixer": _MAMBA2,
    "FalconH1Mixer": _MAMBA2,
    "Glm5NextTextLinearAttention": _delta_mixer(_glm5_next),
    "GraniteMoeHybridMambaLayer": _MAMBA2,
    "KimiLinearDeltaAttention": _delta_mixer(_kimi_linear),
    "LaraMiniGatedDeltaNet": _delta_mixer(_qwen3_5),
    "Lfm2MoeShortConv": _SHORT_CONV,
    "Lfm2ShortConv": _SHORT_CONV,
    "Lfm3ShortConv": _SHORT_CONV,
    "Mamba2Mixer": _MAMBA2,
    "NemotronHMamba2Mixer": _MAMBA2,
    "OlmoHybridGatedDeltaNet": _delta_mixer(_olmo_hybrid),
    "Qwen3NextGatedDeltaNet": _delta_mixer(_qwen3_next),
    "Qwen3_5GatedDeltaNet": _delta_mixer(_qwen3_5),
    "Qwen3_5MoeGatedDeltaNet": _delta_mixer(_qwen3_5),
    "Qwen4ExpTextGatedDeltaNet": _delta_mixer(_qwen3_5),
    "Qwen4ExpTextPLELayer": Mixer(None),
    "Qwen4MoeTextGatedDeltaNet": _delta_mixer(_qwen3_5),
    "Qwen4MoeTextPLELayer": Mixer(None),
    "Qwen4TextGatedDeltaNet": _delta_mixer(_qwen3_5),
    "Zamba2MambaMixer": _MAMBA2,
}

HEADS_THAT_DROP_KEYWORDS = {"Mamba2ForCausalLM": "backbone"}
"""As in Transformers 5.17. Each has the name of its decoder."""

NORMS = {
    "BailingHybridRMSNorm": "plain",
    "BambaRMSNorm": "plain",
    "FalconH1RMSNorm": "plain",
    "Glm5NextTextRMSNorm": "plain",
    "GraniteMoeHybridRMSNorm": "plain",
    "KimiLinearRMSNorm": "plain",
    "LaraMiniRMSNorm": "plain",
    "Lfm2MoeRMSNorm": "plain",
    "Lfm2RMSNorm": "plain",
    "Lfm3RMSNorm": "plain",
    "Mamba2RMSNorm": "plain",
    "NemotronHRMSNorm": "plain",
    "OlmoHybridRMSNorm": "plain",
    "Qwen3NextRMSNorm": "zero_centered",
    "Qwen3_5MoeRMSNorm": "zero_centered",
    "Qwen3_5RMSNorm": "zero_centered",
    "Qwen4ExpTextRMSNorm": "zero_centered",
    "Qwen4MoeTextRMSNorm": "zero_centered",
    "Qwen4TextRMSNorm": "zero_centered",
    "Zamba2RMSNorm": "plain",
}
