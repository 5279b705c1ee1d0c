"""Speeds up a Hugging Face Transformers model in place: `enable(model)`.

It takes the delta-rule and Mamba-2 layers, short convolutions and RMS norms of the families that `_families.py`
describes, and the experts of any mixture-of-experts model. It also keeps the samples of a packed batch apart in every
layer. The model's classes, parameters, `state_dict` and caches stay as they are.
"""

import warnings
from collections import Counter
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from verglas.integrations.transformers import _compressed_tensors, _experts, _mixers, _modules, _norms, _packing

__all__ = ["Placement", "Report", "disable", "enable", "from_pretrained", "report"]

_Model = TypeVar("_Model", bound=nn.Module)
_KINDS = {"mixer": _mixers, "experts": _experts, "norm": _norms}
"""Each has `is_candidate`, `why_left`, `enable` and `op_of`, which take a module."""


class Placement(NamedTuple):
    """Where one module runs."""

    name: str
    """As in `named_modules`."""
    class_name: str
    kind: str
    """"mixer", "experts" or "norm"."""
    op: str | None
    """The op of Verglas that runs it, or None if its own code does."""
    reason: str | None
    """Why it has no op."""


class Report(list[Placement]):
    """It prints as one line for each class and outcome."""

    def __str__(self) -> str:
        counts = Counter((x.class_name, f"verglas {x.op}" if x.op else f"its own code: {x.reason}") for x in self)
        return "\n".join(f"{count:4} x {name}: {where}" for (name, where), count in counts.items())


def _candidates(model: nn.Module) -> list[tuple[str, nn.Module, str]]:
    modules = list(model.named_modules())
    return [(name, x, kind) for name, x in modules for kind, rules in _KINDS.items() if rules.is_candidate(x)]


def report(model: nn.Module) -> Report:
    """Where each recurrent or convolutional mixer, each set of experts and each RMS norm of the model runs."""
    placements = Report()
    for name, module, kind in _candidates(model):
        op = _KINDS[kind].op_of(module)
        reason = None if op else _KINDS[kind].why_left(module) or "it is not enabled"
        placements.append(Placement(name, type(module).__name__, kind, op, reason))
    return placements


def _existing(folder: str | PathLike[str]) -> Path:
    if not Path(folder).is_dir():
        raise ValueError(f"{folder} is not a folder; huggingface_hub.snapshot_download gives that of a model")
    return Path(folder)


def enable(model: _Model, *, checkpoint: str | PathLike[str] | None = None) -> _Model:
    """Run the model's mixers, experts and RMS norms on Verglas, and return it.

    It warns about the mixers and experts that it leaves, and if the model has nothing that it can take.

    Args:
        checkpoint: The folder of the quantised checkpoint from which Transformers has loaded the model. Its experts,
            as they are stored, then replace those that Transformers has dequantised or repacked.
    """
    _compressed_tensors.prepare(model)
    if checkpoint is not None:
        from verglas.integrations.transformers._loading import restore_experts

        restore_experts(model, _existing(checkpoint))
    for _, module, kind in _candidates(model):
        if _KINDS[kind].why_left(module) is None:
            _KINDS[kind].enable(module)
    for module in model.modules():
        _packing.enable(module)
    _packing.watch_prompts_around(model)

    placements = report(model)
    if left := Report(x for x in placements if x.op is None and x.kind != "norm"):
        warnings.warn(f"Verglas does not speed up these modules of {type(model).__name__}:\n{left}", stacklevel=2)
    elif not any(x.op for x in placements):
        warnings.warn(f"{type(model).__name__} has no layer that Verglas can speed up, and is unchanged", stacklevel=2)
    return model


def from_pretrained(
    folder: str | PathLike[str], *, auto_class: Any = None, dtype: torch.dtype | None = None, **keywords: Any
) -> Any:
    """Load a quantised checkpoint and `enable` it. Its experts stay quantised, and its other layers are dequantised.

    Args:
        folder: It has config.json and the safetensors files.
        auto_class: By default `AutoModelForCausalLM`.
        dtype: Of the activations and the other layers. By default the checkpoint's.
        keywords: For Transformers' `from_pretrained`, such as `device_map`. Experts go to their router's device.
    """
    from verglas.integrations.transformers._loading import load

    return enable(load(_existing(folder), auto_class, dtype, **keywords))


def disable(model: _Model) -> _Model:
    """Undo `enable`, and return the model. Experts that Verglas has read from a checkpoint stay on Verglas."""
    for module in model.modules():
        _experts.disable(module)
        _packing.disable(module)
        _modules.restore_forward(module)
    return model
