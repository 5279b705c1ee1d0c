"""Keeps samples apart in a module that runs its own code.

It is called with one sample in each row, padded on the right, which no causal module can get wrong.
"""

from typing import Any

import torch
from torch import Tensor, nn

from verglas.integrations.transformers._cache import cache_in
from verglas.integrations.transformers._modules import by_name, call_replaced
from verglas.integrations.transformers._samples import (
    KEYWORD,
    Samples,
    samples_for,
    without_descriptions,
    without_holes,
)

_FOR_EACH_TOKEN = ("hidden_states", "input_ids", "position_ids", "position_embeddings")


def call_by_rows(module: nn.Module, given: dict[str, Any], samples: Samples) -> Any:
    """Calls the module with one sample in each row. A short sample repeats its last token."""
    device = given["hidden_states"].device
    offsets, ids = samples.offsets.to(device), samples.ids.to(device)
    tokens = torch.minimum(offsets[:-1, None] + torch.arange(samples.longest, device=device), offsets[1:, None] - 1)

    def by_rows(x: Any) -> Any:
        if isinstance(x, tuple):
            return tuple(map(by_rows, x))
        return None if x is None else x.expand(*ids.shape, *x.shape[2:]).flatten(0, 1)[tokens]

    kept = without_descriptions(given)
    result = call_replaced(module, **kept | {name: by_rows(given[name]) for name in _FOR_EACH_TOKEN if name in given})
    columns = torch.arange(ids.numel(), device=device).view_as(ids) - offsets[ids]
    return result[ids, columns] if isinstance(result, Tensor) else (result[0][ids, columns], *result[1:])


def mixer_forward(parameters: tuple[str, ...], module: nn.Module, /, *arguments: Any, **keywords: Any) -> Any:
    given = by_name(parameters, module, arguments, keywords)
    samples = samples_for(module, given["hidden_states"], given, given.get("attention_mask"), cache_in(given))
    keywords.pop(KEYWORD, None)
    if samples is None:
        return call_replaced(module, *arguments, **keywords)
    unmasked = {name: None if name == "attention_mask" else x for name, x in given.items()}
    return call_by_rows(module, unmasked, without_holes(samples))
