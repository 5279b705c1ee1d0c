"""Loads a quantised checkpoint so that its experts stay quantised. Transformers would dequantise most of them."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from verglas.integrations.transformers import _experts
from verglas.integrations.transformers._quantized import StoredWeights
from verglas.integrations.transformers._stored import Checkpoint, check_method
from verglas.torch import QuantizedTensor, dequantize, stack_experts

_METHOD = "verglas"
_EXPERT_NUMBER = re.compile(r"\.experts\.(\d+)\.")

Sources = list[list[str]]
"""The checkpoint's matrices that make up one parameter: for each projection in it, those of each expert."""


@register_quantization_config(_METHOD)
class _Config(QuantizationConfigMixin):
    def __init__(self, parameters: Iterable[str] = (), **_: Any) -> None:
        self.quant_method: Any = _METHOD
        self.parameters = list(parameters)


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):
    """Takes the experts' float weights out of the model before they would be allocated."""

    quantization_config: _Config

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        for parameter in self.quantization_config.parameters:
            owner, _dot, name = parameter.rpartition(".")
            module = model.get_submodule(owner)
            delattr(module, name)
            setattr(module, name, torch.empty(0, device="cpu"))  # The model's `_init_weights` fills it.

    def is_serializable(self) -> bool:
        return False

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True


def _expert_number(key: str) -> int:
    found = _EXPERT_NUMBER.search(key)
    return int(found[1]) if found else 0


def _sources_by_parameter(model: Any, keys: Iterable[str]) -> dict[str, Sources]:
    """Where Transformers would load these matrices. Those that the model has no place for are left out."""
    transforms, state = get_model_conversion_mapping(model), model.state_dict()
    renamings = [x for x in transforms if isinstance(x, WeightRenaming)]
    converters = [x for x in transforms if isinstance(x, WeightConverter)]
    places = {pattern: i for x in converters for i, pattern in enumerate(x.source_patterns)}
    found: dict[str, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
    for key in sorted(keys, key=_expert_number):
        parameter, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if parameter in state:
            found[parameter][places.get(pattern or "", 0)].append(key)
    return {parameter: [x[place] for place in sorted(x)] for parameter, x in found.items()}


def _is_of_experts(model: Any, parameter: str) -> bool:
    module = model.get_submodule(parameter.rpartition(".")[0])
    return _experts.is_candidate(module) and _experts.why_left(module) is None


def _take_experts(checkpoint: Checkpoint, sources: Sources, device: torch.device) -> QuantizedTensor:
    projections = [[checkpoint.take(key, device) for key in keys] for keys in sources]
    return projections[0][0] if projections[0][0].data.dim() == 3 else stack_experts(*projections)


def _attach(model: Any, parameter: str, shape: torch.Size, checkpoint: Checkpoint, sources: Sources) -> None:
    owner, _, name = parameter.rpartition(".")
    module, block = model.get_submodule(owner), model.get_submodule(owner.rpartition(".")[0])
    weights = _take_experts(checkpoint, sources, next(block.parameters()).device)
    expected = (shape[0], shape[2], shape[1]) if module.is_transposed else tuple(shape)
    if weights.shape != expected:
        raise ValueError(f"the checkpoint's quantised {parameter} is {list(weights.shape)}, not {list(expected)}")
    setattr(module, name, StoredWeights(weights))


def load(folder: Path, auto_class: Any, dtype: torch.dtype | None, **keywords: Any) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder, local_files_only=True)
    methods = [vars(x).pop("quantization_config", None) for x in (config, config.get_text_config())]
    check_method(methods[0] or methods[1])
    dtype = dtype or config.dtype or torch.bfloat16
    with torch.device("meta"):
        skeleton = (auto_class or transformers.AutoModelForCausalLM).from_config(config)

    checkpoint = Checkpoint(folder)
    sources = _sources_by_parameter(skeleton, checkpoint.quantized)
    experts = {name: x for name, x in sources.items() if _is_of_experts(skeleton, name)}
    others = [key for name, x in sources.items() if name not in experts for keys in x for key in keys]
    state = checkpoint.plain | {key: dequantize(checkpoint.take(key), dtype) for key in others}
    model = type(skeleton).from_pretrained(
        None, config=skeleton.config, state_dict=state, dtype=dtype, quantization_config=_Config(experts), **keywords
    )
    for name, x in experts.items():
        _attach(model, name, skeleton.get_parameter(name).shape, checkpoint, x)
    if (folder / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder, local_files_only=True)
    return model
