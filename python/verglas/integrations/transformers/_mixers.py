"""What the recurrent and convolutional layers of all families share: how they are found, and how they are called."""

import re
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from verglas.integrations.transformers import _modules, _rows
from verglas.integrations.transformers._cache import CACHE_NAMES, cache_in
from verglas.integrations.transformers._families import MIXERS
from verglas.integrations.transformers._samples import KEYWORD, padding_of, samples_for

_USUAL_NAMES = re.compile("(Mixer|DeltaNet|(Delta|Linear|Lightning)Attention)$")
_KNOWN_PARAMETERS = {"hidden_states", "attention_mask", "seq_idx", "kwargs", *CACHE_NAMES}


def _run(
    run: Callable[..., Tensor],
    layer: nn.Module,
    hidden_states: Tensor,
    cache: Any = None,
    attention_mask: Tensor | None = None,
    **keywords: Any,
) -> Tensor:
    cache = cache_in(keywords) if cache is None else cache
    samples = samples_for(layer, hidden_states, keywords, attention_mask, cache)
    if samples is None and KEYWORD not in keywords and keywords.get("seq_idx") is not None:
        padding = padding_of(hidden_states, keywords | {"attention_mask": attention_mask}, None)
        attention_mask = attention_mask if padding is None else padding
    x = hidden_states if attention_mask is None else (hidden_states * attention_mask[..., None]).to(hidden_states.dtype)
    if samples is None:
        return run(layer, x, cache, None, attention_mask)
    mask = None if attention_mask is None else attention_mask.reshape(1, -1)
    return run(layer, x.flatten(0, 1)[None], None, samples.offsets.to(x.device), mask).view(*x.shape[:2], -1)


def _forward(
    run: Callable[..., Tensor], parameters: tuple[str, ...], layer: nn.Module, /, *arguments: Any, **keywords: Any
) -> Any:
    if _modules.is_overridden(layer):
        return _rows.mixer_forward(parameters, layer, *arguments, **keywords)
    return _run(run, layer, *arguments, **keywords)


def is_described(module: nn.Module) -> bool:
    return _modules.look_up(MIXERS, module) is not None


def is_candidate(module: nn.Module) -> bool:
    """Whether the module is described, or looks like those that are: a stateful layer that is not softmax attention."""
    if is_described(module):
        return True
    convolves = any(isinstance(x, nn.Conv1d) and x.groups > 1 for x in module.children())
    is_named_so = _USUAL_NAMES.search(type(module).__name__) and not hasattr(module, "num_key_value_groups")
    return bool(convolves or is_named_so) and not set(CACHE_NAMES).isdisjoint(_modules.parameters_of(module))


def _is_mamba_1(module: nn.Module) -> bool:
    """It has a decay for each element of the state."""
    rates = getattr(module, "A_log", None)
    return hasattr(module, "ssm_state_size") and isinstance(rates, Tensor) and rates.dim() > 1


def why_left(module: nn.Module) -> str | None:
    mixer = _modules.look_up(MIXERS, module)
    if mixer is None and _is_mamba_1(module):
        return "it is Mamba-1, which Verglas does not have"
    if mixer is None:
        return "Verglas does not know this class"
    if mixer.run is None:
        return "Verglas has no op for it"
    if mixer.why_left and (reason := mixer.why_left(module)):
        return reason
    # An argument that `_run` does not know would vanish among its keywords.
    unknown = sorted(set(_modules.parameters_of(module)) - _KNOWN_PARAMETERS)
    return _modules.why_customised(module) or (f"it takes {', '.join(unknown)}" if unknown else None)


def enable(module: nn.Module) -> None:
    mixer = _modules.look_up(MIXERS, module)
    assert mixer is not None
    _modules.replace_forward(module, _forward, mixer.run, _modules.parameters_of(module))


def op_of(module: nn.Module) -> str | None:
    mixer = _modules.look_up(MIXERS, module)
    return mixer.op if mixer and _modules.is_replaced(module) and why_left(module) is None else None
