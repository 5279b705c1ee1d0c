"""Runs the experts of a server's layer from the tensors that the server's loader has filled."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from verglas.integrations._servers import first_of
from verglas.torch import QuantizedTensor, from_checkpoint, moe

# The code of some other models reads the experts' weights itself, in the layouts of the server's kernels.
_MODELS = ("granitemoehybrid", "kimi_linear", "lfm2_moe", "nemotron_h", "qwen3_5_moe_text", "qwen3_next")
# The other loaders copy weights that are in such layouts already.
_LOAD_FORMATS = ("auto", "dummy", "fastsafetensors", "hf", "instanttensor", "pt", "runai_streamer", "safetensors")
_ACTIVATIONS = {"silu": "swiglu", "gelu": "geglu_erf", "gelu_tanh": "geglu", "relu2_no_mul": "srelu"}
_BLOCK_SIDES = (32, 64, 128)
# A server makes room for these whether or not the checkpoint has them, or does not shard them.
_UNRELIABLE = ("weight_shape", "g_idx", "weight_g_idx")


def why_experts_are_left(model_type: str, count: int, load_format: str) -> str | None:
    obstacles = {
        f"it does not know how a {model_type} model uses them": model_type not in _MODELS,
        f"a rank has {count} of them, more than 1024": count > 1024,
        f"the load format {load_format} may hold repacked weights": load_format not in _LOAD_FORMATS,
    }
    return first_of(obstacles)


def activation_options(name: str, gate_cap: float | None, value_cap: float | None) -> dict[str, Any] | None:
    """`moe`'s options for an activation under vLLM's name, if there are any. The caps are those of "situ"."""
    if name == "situ" and gate_cap is not None and value_cap is not None:
        return {"activation": "situglu", "cap": gate_cap, "value_cap": value_cap}
    return {"activation": _ACTIVATIONS[name]} if name in _ACTIVATIONS and gate_cap is value_cap is None else None


def why_blocks_are_left(block: Sequence[int] | None, inner_size: int) -> str | None:
    """FP8 with a scale for each `block`, as rows and columns, or else for each row or tensor."""
    if block is None:
        return None
    rows, columns = block
    is_known = rows in (1, *_BLOCK_SIDES) and columns in _BLOCK_SIDES
    return first_of(
        {
            f"their blocks are {rows} x {columns}": not is_known,
            f"a rank's {inner_size} gates are not whole blocks of {rows}": inner_size % rows,
        }
    )


def why_integers_are_left(bits: int, group_size: int | None, *, reorders: bool = False) -> str | None:
    return first_of(
        {
            f"they have {bits} bits": bits != 4,
            f"their groups are {group_size} long": group_size not in (None, -1, *_BLOCK_SIDES),
            "their inputs are reordered (desc_act)": reorders,
        }
    )


def why_gptq_is_left(config: Any) -> str | None:
    if not config.is_sym:
        return "their GPTQ weights are not symmetric"
    return why_integers_are_left(config.weight_bits, config.group_size, reorders=getattr(config, "desc_act", False))


def _parts(q: QuantizedTensor) -> list[Tensor]:
    return [x for x in (q.data, q.scales, q.norm, q.zeros) if x is not None]


def _address(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


class Experts:
    """The projections "w13" and "w2" of a layer, each a family of parameters such as `w13_weight_scale`.

    Args:
        activation: from `activation_options`.
        transposed: the server has loaded integers from compressed-tensors as `[E,K,N]`.
    """

    def __init__(self, activation: dict[str, Any], *, transposed: bool = False) -> None:
        self._activation, self._transposed = activation, transposed
        self._quantized: dict[str, QuantizedTensor] = {}

    def load(self, layer: nn.Module) -> None:
        """Call this whenever the server has loaded weights."""
        for prefix in ("w13_", "w2_"):
            named = layer.named_parameters(recurse=False)
            parameters = {name.removeprefix(prefix): x for name, x in named if name.startswith(prefix)}
            if not any("scale" in name for name in parameters):
                continue
            fresh = self._read({name: x.data for name, x in parameters.items() if name not in _UNRELIABLE})
            # Captured graphs hold the first tensors' addresses.
            held = self._quantized.setdefault(prefix, fresh)
            for old, new in zip(_parts(held), _parts(fresh), strict=True):
                if _address(old) != _address(new):
                    old.copy_(new)
            codes = parameters[next(name for name in ("qweight", "weight_packed", "weight") if name in parameters)]
            if _address(codes) != _address(fresh.data):  # They were converted, and there is no room for both.
                codes.data = codes.new_empty(0)

    def _read(self, stored: dict[str, Tensor]) -> QuantizedTensor:
        if self._transposed:
            stored = {name: x.mT.contiguous() for name, x in stored.items() if x.dim() == 3}
        if "qweight" in stored and stored["qweight"].shape[-1] == stored["scales"].shape[-1]:
            del stored["qzeros"]  # GPTQ's, which are symmetric, and which SGLang stores as floats.
        return from_checkpoint(stored)

    def __call__(self, layer: Any, x: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        gate_up, down = self._quantized.values() or (layer.w13_weight, layer.w2_weight)
        return moe(x, indices, weights, gate_up, down, **self._activation)
