"""Keeps the samples of a packed batch apart in all the layers of a hybrid model.

Verglas's layers read the offsets, which are found from `position_ids` if the caller gives none. Unless it is a flash
kernel, Transformers' attention does not read them: it finds the samples from `position_ids`, and only when there is
neither a cache nor a mask. Otherwise they would see each other.
"""

from typing import Any

from torch import Tensor, nn

_HOOK = "_verglas_packing_hook"
# Its names before Transformers 5.27, and since.
_CACHE = ("past_key_values", "cache")


def offsets_at(restarts: Tensor) -> Tensor:
    """The samples' offsets in the rows laid end to end. `restarts` is [B,T-1]: whether the next token starts one."""
    starts = nn.functional.pad(restarts, (1, 0), value=True)
    return nn.functional.pad(starts.flatten(), (0, 1), value=True).nonzero()[:, 0]


def _tokens(keywords: dict[str, Any], arguments: tuple[Any, ...]) -> Tensor | None:
    given = (*arguments[:1], *(keywords.get(name) for name in ("input_ids", "inputs_embeds", "position_ids")))
    return next((x for x in given if x is not None), None)


def _offsets_from_positions(keywords: dict[str, Any], arguments: tuple[Any, ...]) -> Tensor | None:
    """A sample starts where the position does not rise. Padding does not count, nor does generation from a cache."""
    positions, mask = keywords.get("position_ids"), keywords.get("attention_mask")
    if positions is None or any(keywords.get(x) is not None for x in ("cu_seq_lens_q", "seq_idx", *_CACHE)):
        return None
    # Of four axes the first counts the text. The three of a vision model also fall within an image.
    if positions.dim() == 3 and len(positions) == 4:
        positions = positions[0]
    tokens = _tokens(keywords, arguments)
    if tokens is None or positions.dim() != 2 or positions.shape[1] < 2:
        return None
    restarts = (positions.diff() <= 0).expand(len(tokens), -1)
    if isinstance(mask, Tensor) and mask.dim() == 2:
        restarts = restarts & mask[:, 1:].bool() & mask[:, :-1].bool()
    offsets = offsets_at(restarts)
    return offsets if len(offsets) - 1 > len(tokens) else None


def _is_packed(keywords: dict[str, Any], arguments: tuple[Any, ...]) -> bool:
    offsets, tokens = keywords.get("cu_seq_lens_q"), _tokens(keywords, arguments)
    if offsets is None:
        return keywords.get("seq_idx") is not None
    return bool(offsets.shape[0] - 1 > (1 if tokens is None else tokens.shape[0]))


def _keep_apart(model: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    if (offsets := _offsets_from_positions(keywords, arguments)) is not None:
        keywords = keywords | {"cu_seq_lens_q": offsets}
    config = model.config
    has_attention = any(kind != "linear_attention" for kind in config.layer_types)
    if not has_attention or "flash" in config._attn_implementation or not _is_packed(keywords, arguments):
        return arguments, keywords
    positions = keywords.get("position_ids")
    causes = {
        "position_ids are missing": positions is None,
        "position_ids have no axis for the text": positions is not None and positions.shape[:-2] == (3,),
        "attention_mask is given": keywords.get("attention_mask") is not None,
        "a cache is given": any(keywords.get(name) is not None for name in _CACHE),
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
