"""What `torch.utils.flop_counter.FlopCounterMode` counts for each operator.

As for PyTorch's own, that is two for each multiply-add of the GEMMs and convolutions in the op's definition, and
nothing for elementwise work or norms. It does not depend on the kernel, so chunking and recomputation do not count. It
follows from shapes alone, so padding does.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from verglas.torch import (
    _conv,
    _delta_operators,
    _mamba2_mixer,
    _mamba2_operators,
    _matmul_operators,
    _mixer,
    _moe_operators,
)
from verglas.torch._autograd import Arguments
from verglas.torch._format_operators import values_shape
from verglas.torch._operator import Operator

_Formula = Callable[[Arguments], Any]
"""It returns an int, or a SymInt for the compiler, which `int` or `len` would tie to one size."""


def _delta_rule(a: Arguments) -> Any:
    """An update reads the state at k and adds an outer product. A query reads it once."""
    (batch, tokens, q_heads, key_size), v = a["q"].shape, a["v"]
    return key_size * (4 * v.numel() + 2 * batch * tokens * max(q_heads, v.shape[2]) * v.shape[3])


def _summary(a: Arguments) -> Any:
    """The updates alone, of the K + V columns of M and N."""
    key_size, v = a["k"].shape[3], a["v"]
    return 4 * math.prod(v.shape[:3]) * key_size * (key_size + v.shape[3])


def _mamba2(a: Arguments) -> Any:
    """A token adds an outer product to the state, and reads it once."""
    return 4 * a["x"].numel() * a["B"].shape[3]


def _mamba2_mixer_flops(a: Arguments) -> Any:
    tokens = math.prod(a["projection"].shape[:2])
    return tokens * (2 * a["conv_weight"].numel() + 4 * math.prod(_mamba2_mixer.sizes_of(**a)))


def _conv1d(a: Arguments) -> Any:
    return 2 * a["x"].numel() * a["weight"].shape[1]


def _b2b_conv1d(a: Arguments) -> Any:
    batch, _, tokens = a["x"].shape
    return 2 * batch * tokens * (a["weights_proj"].numel() + a["weights_mixer"].numel())


def _delta_mixer(a: Arguments) -> Any:
    tokens = math.prod((a["projection"] if a["q"] is None else a["q"]).shape[:2])
    return tokens * (2 * a["conv_weight"].numel() + 6 * a["A_log"].numel() * a["key_size"] * _mixer.value_size_of(**a))


def _grouped_matmul(a: Arguments) -> Any:
    rows, depth = values_shape(a["x"], None if a["x_format"] == "none" else a["x_format"])
    return 2 * rows * depth * (a["w_list"] or [a["w"]])[0].shape[-2]


def _wgrad(a: Arguments) -> Any:
    rows, columns = values_shape(a["dy"], None if a["dy_format"] == "none" else a["dy_format"], "tokens")
    return 2 * rows * columns * a["x"].shape[1]


def _moe_up(a: Arguments) -> Any:
    return 2 * a["topk_indices"].numel() * a["x"].shape[1] * a["gate_up"].shape[1]


def _moe_down(a: Arguments, columns: int) -> Any:
    inner = columns if a["activation"] == "srelu" else columns // 2
    return 2 * a["topk_indices"].numel() * a["down"].shape[1] * inner


def _register(operator: Operator, formula: _Formula) -> None:
    for name, parameters in operator.signatures.items():

        def count(*flat: Any, out_val: Any = None, parameters: tuple[str, ...] = parameters, **named: Any) -> Any:
            return formula(operator.defaults | dict(zip(parameters, flat, strict=False)) | named)

        register_flop_formula(getattr(torch.ops.verglas, name), get_raw=True)(count)


# Each product of the forward pass has one in the backward pass for each factor that gets a gradient.
_FORMULAS: dict[Operator, _Formula] = {
    _delta_operators.forward: _delta_rule,
    _delta_operators.backward: lambda a: 2 * _delta_rule(a),
    _delta_operators.summary: _summary,
    _delta_operators.summary_backward: _delta_rule,
    _mamba2_operators.forward: _mamba2,
    _mamba2_operators.backward: lambda a: 2 * _mamba2(a),
    _mamba2_operators.summary: lambda a: _mamba2(a) // 2,
    _mamba2_operators.summary_backward: lambda a: 2 * a["d_y"].numel() * a["C"].shape[3],
    _mamba2_mixer.forward: _mamba2_mixer_flops,
    _mamba2_mixer.backward: lambda a: 2 * _mamba2_mixer_flops(a),
    _conv.conv: _conv1d,
    _conv.conv_backward: lambda a: (1 + a["output_d_weights"]) * _conv1d(a),
    _conv.b2b: _b2b_conv1d,
    _conv.b2b_backward: lambda a: (1 + a["output_d_weights"]) * _b2b_conv1d(a),
    _mixer.mixer: _delta_mixer,
    _mixer.mixer_backward: lambda a: 2 * _delta_mixer(a),
    _matmul_operators.chain: _grouped_matmul,
    _matmul_operators.backward: lambda a: (a["output_d_x"] + a["output_d_w"]) * _grouped_matmul(a),
    _matmul_operators.wgrad: _wgrad,
    _moe_operators.moe: lambda a: _moe_up(a) + _moe_down(a, a["gate_up"].shape[1]),
    _moe_operators.moe_down_backward: lambda a: (1 + a["output_d_down"]) * _moe_down(a, a["c"].shape[1]),
    _moe_operators.moe_up_backward: lambda a: (a["output_d_x"] + a["output_d_gate_up"]) * _moe_up(a),
}
for _operator, _formula in _FORMULAS.items():
    _register(_operator, _formula)
