"""Forward and backward with upstream gradients of several layouts, and with a gradient for `prob`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import verglas.torch as vt

from ._experts import MIXTURES, normal
from ._gradients import with_gradients
from .harness import Case, Inputs, relative_error

_MIXTURE = MIXTURES["moe-qwen"]
_LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "dense": lambda dy: dy,
    "of a sum": lambda dy: dy.flatten()[0].expand_as(dy),
    "of a sum over tokens": lambda dy: dy.narrow(dy.dim() // 3, 0, 1).expand_as(dy),
    "transposed": lambda dy: dy.mT.contiguous().mT,
    "misaligned": lambda dy: torch.nn.functional.pad(dy, (1, 0))[..., 1:],
}


def _gdn_inputs(device: torch.device) -> Inputs:
    heads = {"q": 16, "k": 16, "v": 32, "d_y": 32}
    gate, beta = normal(2, 1, 8192, 32, device=device)
    inputs = {name: normal(1, 8192, count, 128, device=device) for name, count in heads.items()}
    return inputs | {"g": -0.05 * torch.nn.functional.softplus(gate.float()), "beta": beta.sigmoid()}


def _normal_inputs(device: torch.device, **shapes: tuple[int, ...]) -> Inputs:
    return {name: normal(*shape, device=device) for name, shape in shapes.items()}


def _gemm_inputs(device: torch.device, result_columns: int = 1024, with_prob: bool = False) -> Inputs:
    weights, indices = _MIXTURE.route(device)
    rows, hidden = indices.numel(), _MIXTURE.hidden
    inputs = _normal_inputs(device, x=(rows, hidden), d_y=(rows, result_columns))
    inputs |= {"w": normal(_MIXTURE.experts, 1024, hidden, device=device, deviation=hidden**-0.5)}
    return inputs | {"offsets": _MIXTURE.offsets_of(indices)} | ({"prob": weights.flatten()} if with_prob else {})


def _in_float16(inputs: Inputs) -> Inputs:
    return {name: x.half() if x.dtype == torch.bfloat16 else x for name, x in inputs.items()}


def _moe_inputs(device: torch.device) -> Inputs:
    experts, _, hidden, width, tokens = _MIXTURE
    weights, indices = _MIXTURE.route(device)
    return _normal_inputs(device, x=(tokens, hidden), d_y=(tokens, hidden)) | {
        "topk_indices": indices,
        "topk_weights": weights,
        "gate_up": normal(experts, 2 * width, hidden, device=device, deviation=hidden**-0.5),
        "down": normal(experts, hidden, width, device=device, deviation=width**-0.5),
    }


def _case(
    name: str,
    pass_name: str,
    make_inputs: Callable[[], Inputs],
    timed: Callable[..., Any],
    twin: Callable[..., Any],
) -> Case:
    """The result is checked against that of `twin` on a contiguous gradient."""

    def error(inputs: Inputs, results: dict[str, Tensor]) -> float:
        expected = with_gradients(twin, inputs | {"d_y": inputs["d_y"].contiguous()})
        return max(relative_error(results[key], x) for key, x in expected.items())

    return Case(f"grad-{name}", pass_name, make_inputs, partial(with_gradients, timed), error, 0.02)


def _in_layout(make_inputs: Callable[[], Inputs], layout: str) -> Inputs:
    inputs = make_inputs()
    return inputs | {"d_y": _LAYOUTS[layout](inputs["d_y"])}


def cases(device: torch.device, engine: str | None) -> Iterator[Case]:
    if device.type != "cuda":
        return
    square, line = (1, 8192, 8192), (1, 4096, 8192)
    filters = {"weights_proj": (3 * 4096, 3), "weights_mixer": (4096, 7), "skip_bias": (4096,)}
    gemm: Callable[..., Any] = partial(vt.grouped_matmul, engine=engine)
    ops: dict[str, tuple[Callable[[], Inputs], Callable[..., Any]]] = {
        "gdn": (
            partial(_gdn_inputs, device),
            lambda **x: vt.gated_delta_net(**x, use_qk_l2norm_in_kernel=True, engine=engine)[0],
        ),
        "conv": (
            partial(_normal_inputs, device, x=square, weight=(8192, 4), bias=(8192,), d_y=square),
            lambda **x: vt.causal_conv1d(**x, activation="silu", engine=engine)[0],
        ),
        "b2b": (
            partial(_normal_inputs, device, x=(1, 3 * 4096, 8192), **filters, d_y=line),
            partial(vt.b2b_causal_conv1d, engine=engine),
        ),
        "norm": (
            partial(_normal_inputs, device, x=(16384, 2048), weight=(2048,), d_y=(16384, 2048)),
            partial(vt.rms_norm, engine=engine),
        ),
        "matmul": (partial(_gemm_inputs, device), gemm),
        "glu": (partial(_gemm_inputs, device, 512), partial(vt.grouped_matmul_glu, engine=engine)),
        "moe": (partial(_moe_inputs, device), partial(vt.moe, engine=engine)),
    }
    for name, (make_inputs, function) in ops.items():
        for layout in _LAYOUTS:
            yield _case(name, f"d_y {layout}", partial(_in_layout, make_inputs, layout), function, function)

    def scaled_afterwards(prob: Tensor, **operands: Any) -> Any:
        return gemm(**operands).mul(prob[:, None]).to(operands["x"].dtype)

    yield _case("matmul", "with prob", partial(_gemm_inputs, device, with_prob=True), gemm, scaled_afterwards)
    yield _case("matmul", "float16", lambda: _in_float16(_gemm_inputs(device)), gemm, gemm)
    yield _case(
        "matmul",
        "float16 with prob",
        lambda: _in_float16(_gemm_inputs(device, with_prob=True)),
        gemm,
        scaled_afterwards,
    )
