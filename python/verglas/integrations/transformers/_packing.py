"""Keeps the samples of a packed batch apart in a hybrid model's layers of full attention.

Verglas's layers read the offsets. Unless it is a flash kernel, Transformers' attention does not: it finds the samples
from `position_ids`, and only when there is neither a cache nor a mask. Otherwise they would see each other.
"""

from typing import Any

from torch import nn

_HOOK = "_verglas_packing_hook"


def _is_packed(keywords: dict[str, Any]) -> bool:
    offsets, positions = keywords.get("cu_seq_lens_q"), keywords.get("position_ids")
    if offsets is None:
        return keywords.get("seq_idx") is not None
    rows = next((x for name in ("input_ids", "inputs_embeds") if (x := keywords.get(name)) is not None), positions)
    return bool(offsets.shape[0] - 1 > (1 if rows is None else rows.shape[0]))


def _keep_apart(model: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    config = model.config
    has_attention = any(kind != "linear_attention" for kind in config.layer_types)
    if not has_attention or "flash" in config._attn_implementation or not _is_packed(keywords):
        return None
    causes = {
        "position_ids are missing": keywords.get("position_ids") is None,
        "attention_mask is given": keywords.get("attention_mask") is not None,
        "past_key_values is given": keywords.get("past_key_values") is not None,
        "use_cache is true": keywords.get("use_cache"),
    }
    for cause, holds in causes.items():
        if holds:
            raise ValueError(f"{cause}, so {config._attn_implementation} attention would mix the packed samples")
    return arguments, keywords | {"use_cache": False}


def enable(model: nn.Module) -> None:
    """`model` is the module whose `layers` are the decoder's."""
    disable(model)
    vars(model)[_HOOK] = model.register_forward_pre_hook(_keep_apart, with_kwargs=True)


def disable(module: nn.Module) -> None:
    if _HOOK in vars(module):
        vars(module).pop(_HOOK).remove()
