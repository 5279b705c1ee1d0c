"""Gives a model a checkpoint's experts as they are stored. Transformers would dequantise or repack most of them."""

import copy
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from verglas.integrations.transformers._quantized import StoredWeights
from verglas.integrations.transformers._stored import Checkpoint, check_method
from verglas.integrations.transformers._stored_experts import StoredExperts
from verglas.torch import QuantizedTensor, dequantize

_METHOD = "verglas"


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


def _take_method(config: Any) -> Any:
    """Remove the configuration's settings for quantisation, and give them."""
    methods = [vars(x).pop("quantization_config", None) for x in (config, config.get_text_config())]
    return methods[0] or methods[1]


def _checked_config(folder: Path) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder, local_files_only=True)
    check_method(_take_method(config))
    return config


def _block_name(parameter: str) -> str:
    """Of the module that has the router and the experts."""
    return parameter.rsplit(".", 2)[0]


def _device_of(block: nn.Module) -> torch.device:
    return next(block.parameters()).device


def _attach(model: nn.Module, parameter: str, weights: QuantizedTensor) -> None:
    owner, _, name = parameter.rpartition(".")
    delattr(model.get_submodule(owner), name)
    setattr(model.get_submodule(owner), name, StoredWeights(weights))


def load(folder: Path, auto_class: Any, dtype: torch.dtype | None, **keywords: Any) -> Any:
    config = _checked_config(folder)
    dtype = dtype or config.dtype or torch.bfloat16
    with torch.device("meta"):
        skeleton = (auto_class or transformers.AutoModelForCausalLM).from_config(config)

    checkpoint = Checkpoint(folder)
    experts = StoredExperts(skeleton, checkpoint)
    state = checkpoint.plain | {key: dequantize(checkpoint.take(key), dtype) for key in experts.others}
    keywords |= {"quantization_config": _Config(experts.parameters), "output_loading_info": True}
    model, loaded = type(skeleton).from_pretrained(
        None, config=skeleton.config, state_dict=state, dtype=dtype, **keywords
    )
    if missing := sorted(name for name in loaded["missing_keys"] if ".experts." in name):
        raise ValueError(f"the checkpoint has no {missing[0]} in a layout that Verglas reads")
    for name in experts.parameters:
        _attach(model, name, experts.take(name, _device_of(model.get_submodule(_block_name(name)))))
    if (folder / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder, local_files_only=True)
    return model


def _check_values(experts: Any, parameter: str, weights: QuantizedTensor) -> None:
    """Float weights must be the checkpoint's, to rounding. Otherwise replacing them would undo their training."""
    present = getattr(experts, parameter.rpartition(".")[2], None)
    if not isinstance(present, Tensor) or present.itemsize == 1:
        return
    stored = dequantize(weights, present.dtype)
    stored = stored.mT if experts.is_transposed else stored
    is_same = present.shape == stored.shape and all(
        torch.allclose(x, y, rtol=2**-6, atol=1e-7) for x, y in zip(present.detach(), stored, strict=True)
    )
    if not is_same:
        raise ValueError(f"{parameter} does not have the checkpoint's values; from_pretrained would load those")


def _restock(stock: Any, block: nn.Module, experts_name: str) -> nn.Module:
    """The skeleton's block, with all that `block` has but the weights of its experts.

    A quantiser may have given the experts a class, and their block a forward, that only its own kernels can use.
    """
    stock_experts, experts = getattr(stock, experts_name), getattr(block, experts_name)
    if type(experts) is type(stock_experts):
        return block
    for name, _ in list(stock_experts.named_parameters()):
        if name.endswith("_bias"):
            setattr(stock_experts, name, getattr(experts, name))
    own = stock.named_children(), stock.named_parameters(recurse=False), stock.named_buffers(recurse=False)
    for name in [name for parts in own for name, _ in parts if name != experts_name]:
        setattr(stock, name, getattr(block, name))
    return stock.train(block.training)  # type: ignore[no-any-return]


def restore_experts(wrapper: nn.Module, folder: Path) -> None:
    """Put the stored experts in a model that Transformers has loaded from `folder`. An error leaves it unchanged."""
    model: Any = next((x for x in wrapper.modules() if isinstance(x, transformers.PreTrainedModel)), None)
    if model is None:
        raise ValueError(f"{type(wrapper).__name__} is no model of Transformers, so it has no checkpoint")
    _checked_config(folder)
    config = copy.deepcopy(model.config)
    _take_method(config)
    with torch.device("meta"):
        skeleton = type(model)(config)
    experts = StoredExperts(skeleton, Checkpoint(folder))
    if not experts.parameters:
        raise ValueError(f"the checkpoint has no quantised experts of {type(model).__name__}")

    weights, experts_names = {}, {}
    for name in experts.parameters:
        block, owner = model.get_submodule(_block_name(name)), name.split(".")[-2]
        if _device_of(block).type == "meta":
            raise ValueError(f"{name} is offloaded, but stored experts stay on their router's device")
        weights[name], experts_names[_block_name(name)] = experts.take(name, _device_of(block)), owner
        _check_values(getattr(block, owner), name, weights[name])
    blocks = {
        x: _restock(skeleton.get_submodule(x), model.get_submodule(x), owner) for x, owner in experts_names.items()
    }
    for name, block in blocks.items():
        model.set_submodule(name, block)
    for name, x in weights.items():
        _attach(model, name, x)
    model.hf_quantizer = _Quantizer(_Config())  # So that `save_pretrained` refuses.
