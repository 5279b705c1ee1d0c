"""Turns the arguments of FLA's delta-rule functions into those of `verglas.torch`.

FLA's kernels convert each operand as they load it and index parameters as flat arrays, so they take any mix of
dtypes and any unit axes. Their states are float32 whatever the initial one was.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from verglas.compat._autocast import autocast_dtype, without_autocast
from verglas.compat.fla._keywords import check_keywords
from verglas.torch._delta_rule import Result

Arguments = Mapping[str, Any]
Function = Callable[..., Result]

GATES = ("g", "beta", "b", "w")
# Every function reads these, even if it has no parameter of that name. GDN-2 has no beta.
_READ = ("use_gate_in_kernel", "A_log", "dt_bias", "transpose_state_layout")
_READ_WITH_BETA = (*_READ, "use_beta_sigmoid_in_kernel", "allow_neg_eigval")
_SAME_NAMES = (
    "num_householder",
    "scale",
    "output_final_state",
    "state_v_first",
    "cu_seqlens",
    "use_qk_l2norm_in_kernel",
    "use_beta_sigmoid_in_kernel",
    "allow_neg_eigval",
)


def _compute_dtype(function: str, q: Tensor, k: Tensor, v: Tensor) -> torch.dtype:
    """The dtype that holds q, k and v.

    Autocast leaves normalised q and k in float32 beside a 16-bit v. There the chunked functions multiply in v's dtype,
    as autocast's own matmuls do: FLA keeps its corrected values in that dtype too, and float32 is several times slower.
    """
    if function.startswith("chunk") and v.dtype == autocast_dtype(v):
        return v.dtype
    return torch.promote_types(torch.promote_types(q.dtype, k.dtype), v.dtype)


def _parameter(x: Tensor | None, most_axes: int) -> Tensor | None:
    if x is None:
        return None
    x = x.float() if x.dtype == torch.float64 else x
    return x if 0 < x.dim() <= most_axes and 1 not in x.shape else x.flatten()


def _gate_activation(given: Arguments) -> dict[str, Any]:
    """FLA reads the gate's parameters only with `use_gate_in_kernel`, and its layers pass them in any case."""
    if not given.get("use_gate_in_kernel"):
        return {}
    return {
        "use_gate_in_kernel": True,
        "A_log": _parameter(given.get("A_log"), most_axes=1),
        "dt_bias": _parameter(given.get("dt_bias"), most_axes=2),
        "lower_bound": given.get("lower_bound"),
    }


def translate(function: str, named: Arguments) -> dict[str, Any]:
    """Verglas's arguments for a call of FLA's `function`. `named` has its parameters, and its `kwargs` as a dict."""
    kwargs = named.get("kwargs", {})
    others = {**kwargs, "cp_context": named.get("cp_context", kwargs.get("cp_context"))}
    check_keywords(function, others, _READ if "b" in named else _READ_WITH_BETA, named.get("cu_seqlens") is not None)
    given = {**kwargs, **named}
    arguments = {name: given[name] for name in _SAME_NAMES if given.get(name) is not None} | _gate_activation(given)
    if given.get("transpose_state_layout"):
        arguments["state_v_first"] = True

    dtype = _compute_dtype(function, given["q"], given["k"], given["v"])
    for name in ("q", "k", "v"):
        arguments[name] = given[name].to(dtype)
    for name in GATES:
        if (gate := given.get(name)) is not None:
            arguments[name] = gate if gate.dtype == dtype else gate.float()
    if given.get("initial_state") is not None:
        arguments["initial_state"] = given["initial_state"].float()
    return arguments


def attend(function: Function, arguments: Arguments) -> Result:
    with without_autocast(arguments["q"]):
        return function(**arguments)
