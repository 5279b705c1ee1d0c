"""What every function does with its arguments, which it passes around by name."""

from collections.abc import Mapping
from typing import Any, TypeVar

from torch import Tensor

Arguments = Mapping[str, Any]
_T = TypeVar("_T")

# The arguments that would change the result, each with the values that do not.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "beta_guard": (False,),
    "cd_major": ("n",),
    "device_layout": (False,),
    "epilogue_op": (None, "none", "identity"),
    "generate_h": (False,),
    "preceding_state_update": (None,),
    "preceding_transition": (None,),
    "qk_l2norm_eps": (None, 1e-6),
    "streaming_output_notify": (None,),
    "streaming_signal": (None,),
    "streaming_signal_capacity": (None,),
    "tanh_clamp_scale": (None,),
    "wgrad_ptrs": (None,),
}


def unsupported(what: str) -> NotImplementedError:
    return NotImplementedError(f"verglas.compat.cudnn does not support {what}")


def refuse_unsupported(given: Arguments) -> None:
    for name, harmless in _UNSUPPORTED.items():
        value = given.get(name, harmless[0])
        if isinstance(value, Tensor) or value not in harmless:
            raise unsupported(f"{name}, which must be {harmless[0]!r}")


def look_up(name: str, value: object, table: Mapping[Any, _T]) -> _T:
    if value not in table:
        raise unsupported(f"{name}={value!r}; it takes {', '.join(map(repr, table))}")
    return table[value]
