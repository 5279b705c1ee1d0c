"""A beta or a decay for each channel of the values, which FLA's recurrent functions take.

The columns of a state do not interact, so each can be a head of its own, with V = 1 and gates of its own.
"""

import torch
from torch import Tensor

from verglas.compat.fla._arguments import Arguments, Function, attend
from verglas.torch._delta_rule import Result

# The workspace grows with tokens times heads, so a call takes only as many columns as keep that product below this.
_MOST_ROWS = 1 << 18


def _attend_columns(function: Function, arguments: Arguments, gv: Tensor | None, columns: slice) -> Result:
    """o and the final state, K first, of some of the columns."""
    v, g, beta = arguments["v"][..., columns], arguments["g"], arguments["beta"]
    heads, count = v.shape[2:]
    changes = {
        "v": v.flatten(2)[..., None],
        "g": g.repeat_interleave(count, 2),
        "beta": beta[..., columns].flatten(2) if beta.dim() == 4 else beta.repeat_interleave(count, 2),
    }
    if gv is not None:
        decays = gv[..., columns].flatten(2).float()
        changes["g"] = changes["g"] + (decays if g.dim() == 3 else decays[..., None])
    for name in ("A_log", "dt_bias"):
        if arguments.get(name) is not None:
            changes[name] = arguments[name].reshape(heads, -1).repeat_interleave(count, 0).flatten()
    if (state := arguments.get("initial_state")) is not None:
        state = state if arguments.get("state_v_first") else state.mT
        changes["initial_state"] = state[:, :, columns].flatten(1, 2)[:, :, None]
    o, state = attend(function, {**arguments, **changes, "state_v_first": True})
    return o.view(v.shape), None if state is None else state[:, :, 0].unflatten(1, (heads, count)).mT


def _check_shapes(arguments: Arguments, gv: Tensor | None) -> None:
    """Slicing the columns would hide an operand that has too many."""
    v, beta, state = arguments["v"], arguments["beta"], arguments.get("initial_state")
    for name, x in (("beta", beta if beta.dim() == 4 else None), ("gv", gv)):
        if x is not None and x.shape != v.shape:
            raise ValueError(f"{name} has shape {list(x.shape)}, but it must have v's, {list(v.shape)}")
    if state is not None and (
        state.dim() != 4 or state.shape[2 if arguments.get("state_v_first") else 3] != v.shape[3]
    ):
        raise ValueError(f"initial_state has shape {list(state.shape)}, but V is {v.shape[3]}")


def attend_by_column(function: Function, arguments: Arguments, gv: Tensor | None) -> Result:
    """beta may be [B,T,HV,V]. gv, of that shape, is added to g, which must then be activated already."""
    _check_shapes(arguments, gv)
    shape = arguments["v"].shape
    count = max(_MOST_ROWS // max(shape[:3].numel(), 1), 1)
    parts = [_attend_columns(function, arguments, gv, slice(i, i + count)) for i in range(0, shape[3], count)]
    o, states = torch.cat([o for o, _ in parts], 3), [state for _, state in parts if state is not None]
    if not states:
        return o, None
    state = torch.cat(states, 3)
    return o, (state.mT if arguments.get("state_v_first") else state).contiguous()
