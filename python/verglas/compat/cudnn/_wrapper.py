"""What describes a grouped GEMM wrapper: its signature, its computation, and which of the results it returns."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ParamSpec

import torch
from torch import Tensor

from verglas.compat.cudnn._arguments import Arguments, declared, look_up, unsupported

_P = ParamSpec("_P")
Computed = Mapping[str, Tensor | None]

# The arguments that would change the result, each with the values that do not.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "acc_dtype": (torch.float32, None),
    "cd_major": ("n",),
    "device_layout": (False,),
    "epilogue_op": (None, "none", "identity"),
    "streaming_output_notify": (None,),
    "streaming_signal": (None,),
    "streaming_signal_capacity": (None,),
}

# What an argument is for a wrapper that does not take it.
_ABSENT: dict[str, object] = {
    **dict.fromkeys(("b_tensor", "b_ptrs", "sfa_tensor", "sfb_tensor", "sfb_ptrs", "sf_fp8_dtype_override")),
    **dict.fromkeys(("bias_tensor", "row_scale_tensor", "beta_tensor", "linear_offset", "tanh_clamp_scale")),
    **dict.fromkeys(("c_dtype", "d_dtype", "c_tensor", "d_tensor", "dprob_tensor", "activation_tensor")),
    **dict.fromkeys(("generate_c", "generate_dbias", "generate_h", "round_dgrad_to_input_dtype"), False),
    **dict.fromkeys(("compact_sfa_sf_warp", "use_single_group_runtime_offsets"), False),
    **dict.fromkeys(("generate_amax", "generate_d_col"), True),
    "b_major": "k",
    "glu_layout": "interleaved_32",
    "geglu_alpha": 1.702,
    "glu_clamp_max": 7.0,
    "glu_clamp_min": -7.0,
}


class Results(dict[str, Any]):
    """Outputs by name or by position. Unpacking gives the values."""

    def __iter__(self) -> Iterator[Any]:
        return iter(self.values())

    def __getitem__(self, key: str | int) -> Any:
        return list(self.values())[key] if isinstance(key, int) else super().__getitem__(key)


def _refuse_unsupported(given: Arguments) -> None:
    for name, harmless in _UNSUPPORTED.items():
        value = given.get(name, harmless[0])
        if isinstance(value, Tensor) or value not in harmless:
            raise unsupported(f"{name}, which must be {harmless[0]!r}")


def _on_callers_stream(given: Arguments) -> AbstractContextManager[Any]:
    stream, device = given["current_stream"], given["a_tensor"].device
    if stream is None or device.type != "cuda":
        return nullcontext()
    return torch.cuda.stream(torch.cuda.get_stream_from_external(int(stream), device))


def wrapper(
    compute: Callable[[Arguments], Computed], results: str, *, activations: Sequence[str] = ()
) -> Callable[[Callable[_P, Results]], Callable[_P, Results]]:
    """Make a wrapper of a declaration.

    Args:
        compute: takes every argument of any wrapper, and gives results by name, without "_tensor".
        results: the names of those to return, in order. One that was not computed is None, or with a "?" is left out.
        activations: the values of `act_func`. The first is that of a wrapper that has no such argument.
    """

    def run(arguments: Arguments) -> Results:
        given = {**_ABSENT, **arguments}
        _refuse_unsupported(given)
        if activations:
            look_up("act_func", given.setdefault("act_func", activations[0]), dict.fromkeys(activations))
        given |= {name: given[name] or torch.bfloat16 for name in ("c_dtype", "d_dtype")}
        with torch.no_grad(), _on_callers_stream(given):
            computed = compute(given)
        names = [x.rstrip("?") for x in results.split() if not x.endswith("?") or x.rstrip("?") in computed]
        return Results({f"{name}_tensor": computed.get(name) for name in names})

    return declared(run)
