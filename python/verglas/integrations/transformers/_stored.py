"""Reads a quantised checkpoint's files, and finds the tensors of each quantised matrix among them."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from verglas.torch import QuantizedTensor, from_checkpoint

_METHODS = ("fp8", "mxfp4", "compressed-tensors", "modelopt", "gptq", "awq")
_SIZES = ("group_size", "weight_block_size", "block_structure")
_SCALES = {"weight_scale", "weight_scale_inv", "scales"}
_OF_WEIGHTS = _SCALES | {"weight", "qweight", "qzeros", "g_idx", "blocks"}
_OF_WEIGHTS |= {f"weight_{x}" for x in ("packed", "shape", "zero_point", "g_idx", "global_scale", "scale_2")}
# Activations and caches are not quantised with the checkpoint's constants.
_UNUSED = {"input_scale", "input_global_scale", "input_zero_point", "activation_scale", "k_scale", "v_scale"}
# The experts of a layer in one tensor, as in "experts.down_proj_blocks".
_STACKED = re.compile(r"(.*\.experts\.\w+?_proj)(?:_(\w+))?")
_STACKED_PARTS = {None: "weight", "scale_inv": "weight_scale_inv"}


def _settings(config: Any) -> Iterator[tuple[str, Any]]:
    """The entries of nested dictionaries, but for those about activations and caches."""
    for name, value in config.items() if isinstance(config, dict) else ():
        if not name.endswith(("_activations", "kv_cache_scheme")):
            yield name, value
            yield from _settings(value)


def check_method(config: dict[str, Any] | None) -> None:
    """Refuse what the tensors' names and shapes would not show."""
    if config is None:
        raise ValueError("the checkpoint's config.json has no quantization_config; load it with Transformers")
    if config.get("quant_method") not in _METHODS:
        raise ValueError(f"quant_method is {config.get('quant_method')!r}, but it must be one of {', '.join(_METHODS)}")
    for name, value in _settings(config):
        sides = value if isinstance(value, list) else [value]
        if name in _SIZES and not set(sides) <= {None, -1, 1, 16, 32, 64, 128}:
            raise ValueError(f"{name} is {value}, but a block's side must be 32, 64 or 128, or a whole row")
        if name in ("transform_config", "rotation") and value:
            raise ValueError(f"the checkpoint has a {name}, but Verglas does not transform a layer's inputs")


def _read(folder: Path) -> dict[str, Tensor]:
    index = folder / "model.safetensors.index.json"
    files = set(json.loads(index.read_text())["weight_map"].values()) if index.exists() else {"model.safetensors"}
    return {name: x for file in sorted(files) for name, x in load_file(folder / file).items()}


def _split(name: str) -> tuple[str, str]:
    """The name that the weights would have in a float checkpoint, and which part of them this would be."""
    if stacked := _STACKED.fullmatch(name):
        return stacked[1], _STACKED_PARTS.get(stacked[2], stacked[2])
    layer, _, part = name.rpartition(".")
    return f"{layer}.weight", part


class Checkpoint:
    """The files are mapped, so a tensor takes no memory until it is used."""

    def __init__(self, folder: Path) -> None:
        tensors = {name: x for name, x in _read(folder).items() if _split(name)[1] not in _UNUSED}
        self.quantized: dict[str, dict[str, Tensor]] = {
            key: {} for key, part in map(_split, tensors) if part in _SCALES
        }
        """The parts of each quantised matrix, by its name in a float checkpoint."""
        self.plain: dict[str, Tensor] = {}
        for name, x in tensors.items():
            key, part = _split(name)
            if key in self.quantized and part in _OF_WEIGHTS:
                self.quantized[key][part] = x
            elif (key in self.quantized and part != "bias") or (x.itemsize == 1 and x.dtype != torch.bool):
                raise ValueError(f"the checkpoint has {name} ({x.dtype}), which is in no layout that Verglas reads")
            else:
                self.plain[name] = x
        if not self.quantized:
            raise ValueError("the checkpoint has no weights with scales in a layout that Verglas reads")

    def take(self, key: str, device: torch.device | str = "cpu") -> QuantizedTensor:
        try:
            return from_checkpoint({part: x.to(device) for part, x in self.quantized.pop(key).items()})
        except ValueError as error:
            raise ValueError(f"{key}: {error}") from None
