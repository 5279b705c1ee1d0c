"""Finds the experts of a model among a checkpoint's quantised matrices, and reads them as they are stored."""

import re
from collections import defaultdict
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from verglas.integrations.transformers import _experts
from verglas.integrations.transformers._stored import Checkpoint
from verglas.torch import QuantizedTensor, stack_experts

_EXPERT_NUMBER = re.compile(r"\.experts\.(\d+)\.")
# What `stack_experts` does too.
_STACKING = {"MergeModulelist", "Concatenate"}


def _expert_number(key: str) -> int:
    found = _EXPERT_NUMBER.search(key)
    return int(found[1]) if found else 0


def _why_misread(weights: QuantizedTensor, module: Any, name: str, parts: set[str]) -> str | None:
    """For the experts of a layer in one tensor."""
    if module.is_transposed and "blocks" not in parts:
        return "the model keeps it transposed, so its blocks would lie along the wrong axis"
    rows, blocks = weights.shape[1], weights.scales.shape[1]
    if (
        name == "gate_up_proj"
        and blocks not in (1, rows)
        and not any(rows == blocks * x and blocks % 2 == 0 for x in (32, 64, 128))
    ):
        return "its gates end inside a block of scales, and nothing tells where the blocks of its values start"
    return None


class StoredExperts:
    """Where Transformers would load each quantised matrix. `skeleton` is the float model, on any device."""

    def __init__(self, skeleton: Any, checkpoint: Checkpoint) -> None:
        self._skeleton, self._checkpoint = skeleton, checkpoint
        transforms, state = get_model_conversion_mapping(skeleton), skeleton.state_dict()
        renamings = [x for x in transforms if isinstance(x, WeightRenaming)]
        converters = [x for x in transforms if isinstance(x, WeightConverter)]
        places = {pattern: (i, x) for x in converters for i, pattern in enumerate(x.source_patterns)}
        # For each parameter, and each projection in it, the matrices of its experts.
        self._keys: dict[str, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
        self.others: list[str] = []
        """The model's other quantised matrices."""
        for key in sorted(checkpoint.quantized, key=_expert_number):
            parameter, pattern = rename_source_key(key, renamings, converters, skeleton.base_model_prefix, state)
            if parameter in state and self._is_of_experts(parameter):
                place, converter = places.get(pattern or "", (0, None))
                if steps := {type(x).__name__ for x in getattr(converter, "operations", ())} - _STACKING:
                    raise ValueError(
                        f"{key} is quantised, but Transformers loads it through {', '.join(sorted(steps))}"
                    )
                self._keys[parameter][place].append(key)
            elif parameter in state:
                self.others.append(key)
        self.parameters = list(self._keys)

    def _is_of_experts(self, parameter: str) -> bool:
        module = self._skeleton.get_submodule(parameter.rpartition(".")[0])
        return _experts.is_candidate(module) and _experts.why_left(module) is None

    def take(self, parameter: str, device: torch.device) -> QuantizedTensor:
        """Its weights, as `[E,N,K]`."""
        owner, _, name = parameter.rpartition(".")
        module, sources = self._skeleton.get_submodule(owner), [x for _, x in sorted(self._keys[parameter].items())]
        parts = set(self._checkpoint.quantized[sources[0][0]])
        projections = [[self._checkpoint.take(key, device) for key in keys] for keys in sources]
        weights = projections[0][0]
        if weights.data.dim() != 3:
            weights = stack_experts(*projections)
        elif reason := _why_misread(weights, module, name, parts):
            raise ValueError(f"the checkpoint's quantised {parameter} cannot be read: {reason}")
        float_weights = getattr(module, name)
        expected = (float_weights.mT if module.is_transposed else float_weights).shape
        if weights.shape != expected:
            raise ValueError(f"the checkpoint's quantised {parameter} is {list(weights.shape)}, not {list(expected)}")
        return weights
