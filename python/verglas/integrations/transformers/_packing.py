"""Keeps the samples of a packed batch apart in all the layers of a hybrid model.

The decoder finds the samples, and hands them to its layers with its other keywords. Verglas's layers and flash
attention read the offsets, and PyTorch's other attention gets a block-diagonal mask. Any other module that mixes tokens
is called with one sample in each row.
"""

import gc
import sys
import warnings
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from verglas.integrations.transformers import _mixers, _rows
from verglas.integrations.transformers._cache import cache_in
from verglas.integrations.transformers._families import HEADS_THAT_DROP_KEYWORDS
from verglas.integrations.transformers._modules import (
    by_name,
    call_replaced,
    is_overridden,
    is_replaced,
    look_up,
    note_call,
    parameters_of,
    replace_forward,
    stock_class,
    was_bypassed,
    why_customised,
)
from verglas.integrations.transformers._samples import (
    AWAITED,
    DESCRIPTIONS,
    KEYWORD,
    Samples,
    find_samples,
    handed_to,
    padding_of,
    refuse_packing,
    without_descriptions,
    without_holes,
)
from verglas.integrations.transformers._sdpa import SampleMask

_READS_A_MASK = ("eager", "sdpa", "flex_attention")
_DENSE = ("full_attention", "sliding_attention")
_RECURRENT = ("linear_attention", "conv")
_HELD, _GUARD = "_verglas_descriptions", "_verglas_guard"
_ONE_PROMPT = "PEFT puts one learned prompt before each row; pad the batch instead"


class _Decoder(NamedTuple):
    parameters: tuple[str, ...]
    mixers: tuple[nn.Module, ...]
    attention: tuple[nn.Module, ...]
    unknown: tuple[str, ...]
    """The classes of its mixers that have no description."""
    skips_padding: bool
    """Whether Verglas runs all its mixers, and its attention is dense."""


def _reads_samples(config: Any) -> bool:
    """Whether the implementation of attention is known to keep samples apart, given a mask or offsets."""
    return config._attn_implementation in _READS_A_MASK or "flash" in config._attn_implementation


def _block_diagonal_mask(config: Any, kind: str, samples: Samples, dtype: torch.dtype) -> Any:
    # Older releases of torch.compile cannot import from `transformers` itself, which is a lazy module.
    from transformers.masking_utils import (
        ALL_MASK_ATTENTION_FUNCTIONS,
        and_masks,
        causal_mask_function,
        packed_sequence_mask_function,
        sliding_window_causal_mask_function,
    )

    is_sliding, (rows, tokens) = kind == "sliding_attention", samples.ids.shape
    causal = sliding_window_causal_mask_function(config.sliding_window) if is_sliding else causal_mask_function
    ids = samples.ids if samples.is_real is None else torch.where(samples.is_real, samples.ids, -1)
    return ALL_MASK_ATTENTION_FUNCTIONS[config._attn_implementation](
        batch_size=rows,
        q_length=tokens,
        kv_length=tokens,
        mask_function=and_masks(causal, packed_sequence_mask_function(ids)),
        allow_is_causal_skip=False,
        dtype=dtype,
        device=samples.ids.device,
    )


def _mask_of_rows(config: Any, kind: str, samples: Samples, dtype: torch.dtype) -> Any:
    """The mask that the stock model makes for one sample in each row."""
    from transformers.masking_utils import LAYER_PATTERN_TO_MASK_FUNCTION_MAPPING

    rows = samples.ids.new_empty(len(samples.offsets) - 1, samples.longest, 0, dtype=dtype)
    if kind == "deepseek_sparse_attention":  # GLM-5-Next in Transformers 5.17, whose indexer takes a padding mask.
        return rows.new_ones(rows.shape[:2], dtype=torch.bool)
    return LAYER_PATTERN_TO_MASK_FUNCTION_MAPPING[kind](config, rows, None, None)


def _mask(config: Any, kind: str, samples: Samples, dtype: torch.dtype) -> Any:
    if kind in _RECURRENT:
        return samples.is_real
    if not kind.endswith("attention"):
        return None
    if kind not in _DENSE or not _reads_samples(config):
        return _mask_of_rows(config, kind, samples, dtype)
    return _block_diagonal_mask(config, kind, samples, dtype) if config._attn_implementation in _READS_A_MASK else None


def _kinds(config: Any) -> list[str]:
    """The keys of a decoder's masks."""
    kinds = list(getattr(config, "layer_types", None) or getattr(config, "layers_block_type", ["hybrid"]))
    return list(dict.fromkeys([*_RECURRENT, *["full_attention" if kind == "hybrid" else kind for kind in kinds]]))


def _for_flash(samples: Samples) -> dict[str, Any]:
    offsets = {"cu_seq_lens_q": samples.offsets, "cu_seq_lens_k": samples.offsets}
    return offsets | {"max_length_q": samples.longest, "max_length_k": samples.longest}


def _with_padding(facts: _Decoder, config: Any, mask: Any, padding: Tensor) -> Any:
    """The decoder's mask for a batch that is not packed. Mixers cannot read a 4-D one."""
    if mask is None or len(mask.shape) != 4 or not facts.attention:
        return padding
    return {kind: padding if kind in _RECURRENT else mask if "attention" in kind else None for kind in _kinds(config)}


def _masks(facts: _Decoder, decoder: Any, samples: Samples) -> dict[str, Any]:
    """The decoder's masks, which keep its attention within each sample."""
    config = decoder.config
    dtype = decoder.get_input_embeddings().weight.dtype
    masks: dict[str, Any] = {}
    # Code that is not stock may need a tensor.
    is_eager_sdpa = config._attn_implementation == "sdpa" and not torch.compiler.is_compiling()
    if is_eager_sdpa and not any(map(why_customised, facts.attention)):
        masks["full_attention"] = SampleMask(samples)
    masks |= {kind: _mask(config, kind, samples, dtype) for kind in _kinds(config) if kind not in masks}
    return masks


def _tokens_in(given: dict[str, Any], arguments: tuple[Any, ...]) -> Tensor | None:
    x = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
    is_renamed = x is None and len(arguments) > 0 and isinstance(arguments[0], Tensor)
    return arguments[0] if is_renamed else x


def _refuse_if_bypassed(
    parameters: tuple[str, ...], inner: tuple[nn.Module, ...], module: nn.Module, arguments: Any, keywords: Any, _: Any
) -> None:
    """A forward hook, which unlike a replaced `forward` outlasts an assignment to that."""
    bypassed = [x for x in (module, *inner) if was_bypassed(x)]
    # Other attention gets its mask or its offsets from the decoder, whoever wrote its forward.
    if names := [type(x).__name__ for x in bypassed if not hasattr(x, "is_causal") or _needs_rows(x)]:
        given = by_name(parameters, module, arguments, getattr(module, _HELD, {}) | keywords)
        if (x := _tokens_in(given, arguments)) is not None:
            reason = f"the forward of {names[0]} was assigned after enable; assign it before, or pad the batch"
            refuse_packing(x, given, cache_in(given), reason)


def _guard(module: nn.Module, *inner: nn.Module) -> None:
    """Make a packed call of the module raise, unless it runs the replaced `forward` of the module and of `inner`."""
    if _GUARD not in vars(module):
        hook = partial(_refuse_if_bypassed, parameters_of(module), inner)
        # Bypassed attention may fail on its mask. PyTorch then gives the hook's error as a warning.
        vars(module)[_GUARD] = module.register_forward_hook(hook, with_kwargs=True, always_call=True)


def _head_forward(decoder: nn.Module, head: nn.Module, /, *arguments: Any, **keywords: Any) -> Any:
    """For a model that may not hand its keywords to its decoder, which holds the descriptions while it runs."""
    note_call(head)
    setattr(decoder, _HELD, {name: x for name, x in keywords.items() if name in (*DESCRIPTIONS, "position_ids")})
    try:
        return call_replaced(head, *arguments, **keywords)
    finally:
        setattr(decoder, _HELD, {})


def _prompted_forward(parameters: tuple[str, ...], model: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """For PEFT's prompt learning, which drops `position_ids` before the decoder can see them."""
    note_call(model)
    given = by_name(parameters, model, arguments, keywords)
    if (x := _tokens_in(given, arguments)) is not None:
        refuse_packing(x, given, None, _ONE_PROMPT)
    return call_replaced(model, *arguments, **keywords)


def _decoder_forward(facts: _Decoder, decoder: Any, /, *arguments: Any, **keywords: Any) -> Any:
    note_call(decoder)
    keywords = getattr(decoder, _HELD, {}) | keywords
    given = by_name(facts.parameters, decoder, arguments, keywords)
    x, use_cache = _tokens_in(given, arguments), given.get("use_cache")
    by_default = getattr(decoder.config, "use_cache", False) and not decoder.training
    makes_cache = by_default if use_cache is None else use_cache
    samples = None if x is None else find_samples(x, given, cache_in(given), makes_cache)
    if samples is None:
        padding = None if x is None or facts.unknown else padding_of(x, given, cache_in(given))
        if padding is not None:
            mask = _with_padding(facts, decoder.config, given.get("attention_mask"), padding)
            names = list(given)[: len(arguments)]
            arguments = tuple(mask if name == "attention_mask" else given[name] for name in names)
            keywords = keywords if "attention_mask" in names else keywords | {"attention_mask": mask}
        if cache_in(given) is None:  # Sparse attention takes any offsets to mean one packed row.
            keywords = without_descriptions(keywords)
        return call_replaced(decoder, *arguments, **keywords, **({} if facts.unknown else {KEYWORD: None}))
    if facts.unknown:
        problem = f"the batch is packed, but Verglas cannot keep its samples apart in {', '.join(facts.unknown)}"
        raise ValueError(f"{problem}; pad the batch instead, or call disable(model)")
    if use_cache and not torch.compiler.is_compiling():
        warnings.warn("use_cache is true, but a packed batch gives no cache", stacklevel=2)
    if not facts.skips_padding or (facts.attention and decoder.config._attn_implementation not in _READS_A_MASK):
        samples = without_holes(samples)
    given = without_descriptions(given)
    given |= {KEYWORD: samples, "position_ids": samples.positions, "use_cache": False}
    given["attention_mask"] = _masks(facts, decoder, samples) if facts.attention else samples.is_real
    if facts.attention and "flash" in decoder.config._attn_implementation:
        given |= _for_flash(samples)
    return _call_holding(AWAITED, (*facts.mixers, *facts.attention), decoder, (), given)


def _call_holding(
    held: Samples | str,
    holders: tuple[nn.Module, ...],
    module: nn.Module,
    arguments: tuple[Any, ...],
    keywords: dict[str, Any],
) -> Any:
    before = [getattr(x, KEYWORD, None) for x in holders]
    for x in holders:
        setattr(x, KEYWORD, held)
    try:
        return call_replaced(module, *arguments, **keywords)
    finally:
        for x, value in zip(holders, before, strict=True):
            setattr(x, KEYWORD, value)


def _needs_rows(attention: Any) -> bool:
    # Sparse attention makes its own mask, from groups of tokens that an indexer picks.
    return hasattr(attention, "indexer") or not _reads_samples(attention.config)


def _attention_forward(parameters: tuple[str, ...], module: Any, /, *arguments: Any, **keywords: Any) -> Any:
    reads_a_mask = module.config._attn_implementation in _READS_A_MASK and not _needs_rows(module)
    samples = None if reads_a_mask else handed_to(module, keywords)
    keywords.pop(KEYWORD, None)
    if samples is None:
        return call_replaced(module, *arguments, **keywords)
    if _needs_rows(module):
        return _rows.call_by_rows(module, by_name(parameters, module, arguments, keywords), samples)
    return call_replaced(module, *arguments, **keywords | _for_flash(samples))


def _relaying_forward(
    mixers: dict[str, nn.Module], hands_on: bool, layer: nn.Module, /, *arguments: Any, **keywords: Any
) -> Any:
    """If a decoder layer may not hand its keywords on, its mixers and its attention hold the samples while it runs.

    A wrapper gets them as a keyword, since it may call a copy of the mixer, or call it again in the backward pass.
    """
    if (samples := keywords.get(KEYWORD)) is None or (hands_on and not is_overridden(layer)):
        return call_replaced(layer, *arguments, **keywords)
    wrappers = [getattr(layer, name) for name, mixer in mixers.items() if getattr(layer, name) is not mixer]
    hooks = [x.register_forward_pre_hook(partial(_add_samples, samples), with_kwargs=True) for x in wrappers]
    try:
        return _call_holding(samples, tuple(mixers.values()), layer, arguments, keywords)
    finally:
        for hook in hooks:
            hook.remove()


def _add_samples(samples: Samples, _: nn.Module, arguments: Any, keywords: dict[str, Any]) -> tuple[Any, Any]:
    return arguments, keywords | {KEYWORD: samples}


def _mixer_in(module: nn.Module) -> nn.Module | None:
    """The described mixer or the attention that the module is, or wraps."""
    if stock_class(module) is not None or isinstance(module, nn.ModuleList):
        return module if _mixers.is_described(module) or _is_attention(module) else None
    return next(filter(None, map(_mixer_in, module.children())), None)


def _is_attention(module: nn.Module) -> bool:
    return stock_class(module) is not None and hasattr(module, "is_causal") and hasattr(module, "config")


def _relay(layer: nn.Module) -> None:
    if own := {name: mixer for name, child in layer.named_children() if (mixer := _mixer_in(child))}:
        hands_on = why_customised(layer) is None and all("kwargs" in parameters_of(x) for x in own.values())
        replace_forward(layer, _relaying_forward, own, hands_on)


def _watch_prompts(model: nn.Module) -> None:
    """For a model of PEFT's prompt learning."""
    if any(_mixers.is_candidate(x) for x in model.modules()) and any(map(is_replaced, model.modules())):
        replace_forward(model, _prompted_forward, parameters_of(model))
        _guard(model)


def _on_new_child(parent: nn.Module, name: str, _: nn.Module | None) -> None:
    if name == "prompt_encoder":
        _watch_prompts(parent)


# PEFT may wrap a model after `enable`, and neither changes nor tells it.
register_module_module_registration_hook(_on_new_child)


def watch_prompts_around(model: nn.Module) -> None:
    """Likewise if PEFT has wrapped the model already. Modules do not know their parents, but PEFT freezes them."""
    is_frozen = "peft" in sys.modules and not all(x.requires_grad for x in model.parameters())
    for x in gc.get_objects() if is_frozen else model.modules():
        if issubclass(type(x), nn.Module) and "prompt_encoder" in vars(x).get("_modules", ()):
            _watch_prompts(x)


def enable(module: nn.Module) -> None:
    """Do the module's part, if it has one. The mixers that Verglas runs have been taken by now."""
    if _mixers.is_described(module):
        replace_forward(module, _rows.mixer_forward, parameters_of(module))
    if decoder := look_up(HEADS_THAT_DROP_KEYWORDS, module):
        replace_forward(module, _head_forward, getattr(module, decoder))
        _guard(module)

    layers = dict(module.named_children()).get("layers")
    if layers is None or stock_class(module) is None or not hasattr(module, "get_input_embeddings"):
        return
    if mixers := tuple(filter(_mixers.is_candidate, layers.modules())):
        attention = tuple(filter(_is_attention, layers.modules()))
        unknown = tuple(dict.fromkeys(type(x).__name__ for x in mixers if not _mixers.is_described(x)))
        skips_padding = not any(map(_mixers.why_left, mixers)) and not any(hasattr(x, "indexer") for x in attention)
        facts = _Decoder(parameters_of(module), mixers, attention, unknown, skips_padding)
        replace_forward(module, _decoder_forward, facts)
        _guard(module, *mixers, *attention)
        for x in () if unknown else attention:
            replace_forward(x, _attention_forward, parameters_of(x))
        for x in () if unknown else layers.modules():
            _relay(x)
        for x in (*mixers, *attention):  # Otherwise torch.compile would compile again once it is there.
            setattr(x, KEYWORD, None)


def disable(module: nn.Module) -> None:
    if _GUARD in vars(module):
        vars(module)[_GUARD].remove()
    for name in (KEYWORD, _HELD, _GUARD):
        vars(module).pop(name, None)
