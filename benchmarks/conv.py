"""The convolution workloads: bfloat16, 8192 channels, width 4, bias and SiLU, unless the name says otherwise."""

import importlib
import inspect
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from verglas.torch import b2b_causal_conv1d, causal_conv1d

from ._gradients import with_gradients
from .harness import Call, Case, Inputs, relative_error

_CHANNELS = 8192
_RAGGED = (0, 37, 548, 1848, 3896, 3992, 7163, 7164, 8192)
_CHECKED = 4
"""Channels are independent, so `reference` checks the last few."""


def _normal(device: torch.device, *shape: int) -> Tensor:
    return torch.randn(shape, device=device, dtype=torch.bfloat16)


def _conv_inputs(device: torch.device, name: str, batch: int, tokens: int, width: int, backward: bool) -> Inputs:
    def activations() -> Tensor:
        ncw = "ncw" in name
        x = _normal(device, batch, _CHANNELS, tokens).mT if ncw else _normal(device, batch, tokens, _CHANNELS)
        return x.float() if "fp32" in name else x

    inputs = {"x": activations(), "weight": _normal(device, _CHANNELS, width), "bias": _normal(device, _CHANNELS)}
    if "ragged" in name:
        inputs["cu_seqlens"] = torch.tensor(_RAGGED, device=device)
    if "states" in name:
        inputs["initial_state"] = _normal(device, len(_RAGGED) - 1, _CHANNELS, width - 1)
    if "decode" in name:
        inputs["state_pool"] = _normal(device, batch, _CHANNELS, width - 1)
    return inputs | {"d_y": activations()} if backward else inputs


def _b2b_inputs(device: torch.device, mixer_width: int, backward: bool) -> Inputs:
    channels, tokens = 4096, 8192
    inputs = {
        "x": _normal(device, 1, 3 * channels, tokens),
        "weights_proj": _normal(device, 3 * channels, 3),
        "weights_mixer": _normal(device, channels, mixer_width),
        "skip_bias": _normal(device, channels),
    }
    return inputs | {"d_y": _normal(device, 1, channels, tokens)} if backward else inputs


def _conv(engine: str | None) -> Call:
    return partial(with_gradients, lambda **x: causal_conv1d(**x, activation="silu", engine=engine)[0])


def _b2b(engine: str | None) -> Call:
    return partial(with_gradients, partial(b2b_causal_conv1d, engine=engine))


def _error(op: Callable[[str], Call], inputs: Inputs, results: dict[str, Tensor]) -> float:
    def last_channels(name: str, x: Tensor) -> Tensor:
        if name == "cu_seqlens":
            return x.cpu()
        axis = 0 if x.dim() < 3 else 1 if op is _b2b or "state" in name else 2
        count = 3 * _CHECKED if op is _b2b and name in ("x", "weights_proj") else _CHECKED
        return x.detach().narrow(axis, -count, count).float().cpu()

    expected = op("reference")({name: last_channels(name, x) for name, x in inputs.items()})
    return max(relative_error(last_channels(name, results[name]), x) for name, x in expected.items())


def _peer(module: str) -> Call:
    function = inspect.unwrap(importlib.import_module(module).causal_conv1d_fn)
    return partial(with_gradients, lambda x, weight, bias: function(x.mT, weight, bias, activation="silu").mT)


def cases(device: torch.device, engine: str | None) -> Iterator[Case]:
    on_gpu = device.type == "cuda"
    shapes = {"2k": (1, 2048, 4), "2k-ncw": (1, 2048, 4)}
    peers = {"Transformers": partial(_peer, "transformers.models.qwen3_5.modeling_qwen3_5")}
    if on_gpu:
        shapes = {"1x8k": (1, 8192, 4), "4x8k": (4, 8192, 4), "4x8k-ncw": (4, 8192, 4), "ragged": (1, 8192, 4)}
        shapes |= {"odd": (1, 8191, 4), "odd-ncw": (1, 8191, 4), "w7-ncw": (1, 8192, 7), "w128-ncw": (1, 8192, 128)}
        kinds = ("", "-ncw", "-ragged", "-ragged-states", "-fp32", "-fp32-ncw")
        shapes |= {f"w{width}{kind}": (1, 8192, width) for kind in kinds for width in (4, 5, 8)}
        peers = {"causal-conv1d": partial(_peer, "causal_conv1d")}

    case = partial(Case, call=_conv(engine), error=partial(_error, _conv), tolerance=0.004)
    for pass_name, backward in (("fwd", False), ("fwd+bwd", True)):
        for name, shape in shapes.items():
            make_inputs = partial(_conv_inputs, device, name, *shape, backward)
            has_peers = name != "ragged" and not name.startswith("w")
            yield case(f"conv-{name}", pass_name, make_inputs, peers=peers if has_peers else {})
        for width in (7, 128) if on_gpu else ():
            make_inputs = partial(_b2b_inputs, device, width, backward)
            yield case(f"b2b-w{width}", pass_name, make_inputs, call=_b2b(engine), error=partial(_error, _b2b))
    for batch in (1, 32, 256):
        yield case(f"conv-decode-{batch}", "step", partial(_conv_inputs, device, "decode", batch, 1, 4, False))
        for width in (5, 8) if on_gpu else ():
            make_inputs = partial(_conv_inputs, device, "decode", batch, 1, width, False)
            yield case(f"conv-w{width}-decode-{batch}", "step", make_inputs)
