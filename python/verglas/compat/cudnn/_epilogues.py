"""What the grouped wrappers compute from their GEMM: itself, its activation, or an activation's gradient."""

from collections.abc import Hashable

import torch
from torch import Tensor

from verglas.compat.cudnn import _layouts as layouts
from verglas.compat.cudnn._arguments import Arguments, look_up, unsupported
from verglas.compat.cudnn._formats import FLOATS, FP8_FORMATS, UNSCALED, converted
from verglas.compat.cudnn._gemm import Gemm
from verglas.compat.cudnn._wrapper import Computed

_GLU_LAYOUTS = {"interleaved_32": "interleaved32", "gate_then_up": "halves"}


def glu_options(given: Arguments) -> dict[str, Hashable]:
    """The options of the `glu` op or its gradient. What cuDNN Frontend calls geglu is a clamped SwiGLU."""
    name = given["act_func"].removeprefix("d")
    options = {"activation": name, "glu_layout": look_up("glu_layout", given["glu_layout"], _GLU_LAYOUTS)}
    if name == "srelu":
        return options | {"cap": given["tanh_clamp_scale"]}
    if given["tanh_clamp_scale"] is not None:
        raise ValueError(f"tanh_clamp_scale is for srelu, but act_func is {given['act_func']}")
    if name == "situglu":
        return options | {"cap": given["situ_beta1"], "value_cap": given["situ_beta2"]}
    if name == "geglu":
        options |= {"limit": given["glu_clamp_max"], "lower_limit": given["glu_clamp_min"]}
        return options | {
            "activation": "clamped_swiglu",
            "slope": given["geglu_alpha"],
            "offset": given["linear_offset"],
        }
    return options


def stored_c(gemm: Gemm, c: Tensor) -> Tensor:
    look_up("c_dtype", gemm.given["c_dtype"], UNSCALED)
    return gemm.like_a(converted(c, gemm.given["c_dtype"]))


def _in_buffers(given: Arguments, results: Computed, **arguments: str) -> Computed:
    """The results, of which each that is named is moved to the buffer in that argument, if the caller gave one."""
    moves = {
        name: (given[x], y)
        for name, x in arguments.items()
        if given[x] is not None and (y := results.get(name)) is not None
    }
    for name, (buffer, x) in moves.items():
        if (buffer.shape, buffer.dtype) != (x.shape, x.dtype):
            raise ValueError(f"{arguments[name]} must have shape {list(x.shape)} and dtype {x.dtype}")
    return {**results, **{name: buffer.copy_(x) for name, (buffer, x) in moves.items()}}


def multiply(given: Arguments) -> Computed:
    """prob multiplies the bias if there is one, and otherwise the product. C is D before that product's prob."""
    gemm = Gemm(given)
    prob, has_bias = gemm.inputs["prob"], given["bias_tensor"] is not None
    factors = {"row_scale": given["row_scale_tensor"], "bias_scale" if has_bias else "prob": prob}
    results = {}
    if given["generate_c"]:
        look_up("d_dtype", given["d_dtype"], dict.fromkeys(FLOATS))
        y = gemm.product(torch.float32, **factors | {"prob": None})
        results["c"] = stored_c(gemm, y)
        y = y.to(given["d_dtype"], copy=True) if has_bias or prob is None else y * prob[:, None]
    else:
        y = gemm.product(given["d_dtype"] if given["d_dtype"] in FLOATS else torch.float32, **factors)
    amax = gemm.amax(y) if gemm.has_amax else None
    return _in_buffers(given, {**results, **gemm.d_results(y), "amax": amax}, c="c_tensor", d="d_tensor")


def _refuse_scaled_floats(given: Arguments) -> None:
    """Here cuDNN Frontend's GLU multiplies even a 16-bit D by the norm, and divides it by block scales."""
    has_norm = given["norm_const_tensor"] is not None and given["act_func"] != "srelu"
    if has_norm and given["a_tensor"].dtype in FP8_FORMATS and given["d_dtype"] in FLOATS:
        raise unsupported(f"a {given['d_dtype']} D with block scales; leave out norm_const_tensor for one without")


def activate(given: Arguments) -> Computed:
    """The activation reads the product before it is rounded to C."""
    _refuse_scaled_floats(given)
    gemm = Gemm(given)
    out = gemm.glu(glu_options(given), keeps_c=given["generate_c"] or gemm.is_scaled or given["act_func"] == "srelu")
    return gemm.d_results(out["y"]) | {
        "c": stored_c(gemm, out["c"]) if "c" in out else None,
        "amax": gemm.amax(out["y"]) if gemm.has_amax else None,
    }


def _activation_input(gemm: Gemm) -> Tensor:
    """beta C in float32. As in cuDNN Frontend, "dgeglu" with block-scaled operands takes C as it is."""
    c: Tensor | None = gemm.given["c_tensor"]
    beta: Tensor | None = gemm.given["beta_tensor"]
    if c is None:
        raise ValueError("c_tensor is missing")
    look_up("c_tensor.dtype", c.dtype, UNSCALED)
    if beta is not None and beta.numel() != gemm.offsets.numel():
        raise ValueError(f"beta_tensor has shape {list(beta.shape)}, but it needs one element for each expert")
    c = layouts.matrix(c)
    if beta is None or (gemm.given["act_func"] == "dgeglu" and gemm.is_scaled):
        return c.float()
    rows = torch.arange(c.shape[0], device=c.device, dtype=gemm.offsets.dtype)
    expert = torch.searchsorted(gemm.offsets[:-1], rows, right=True)
    return (c if c.dtype in FLOATS else c.float()) * beta.flatten()[expert, None].float()


def _gradients(gemm: Gemm, c: Tensor, output_y: bool, output_d_prob: bool) -> dict[str, Tensor]:
    """The results of `glu_backward`, in float32."""
    given = gemm.given
    glu = glu_options(given) | {"output_d_bias": given["generate_dbias"], "output_y": output_y}
    if given["prob_tensor"] is None and output_d_prob:
        gemm.inputs["prob"] = c.new_ones(c.shape[0])
    if not given["round_dgrad_to_input_dtype"]:
        return gemm.glu_backward(glu, c)
    if gemm.is_scaled:
        raise ValueError("round_dgrad_to_input_dtype must be false with block-scaled operands")
    return gemm.apart("glu_backward", glu, d_y=gemm.product(given["a_tensor"].dtype).float(), c=c)


def _check_rows(name: str, buffer: Tensor | None, c: Tensor) -> None:
    if buffer is not None and (buffer.numel() != c.shape[0] or not buffer.is_floating_point()):
        raise ValueError(f"{name} must have one float for each of the {c.shape[0]} rows")


def _gradient_results(gemm: Gemm, out: dict[str, Tensor]) -> dict[str, Tensor | None]:
    d_bias = out["d_bias"].bfloat16()[..., None] if "d_bias" in out else None
    return gemm.d_results(out["d_c"], "d_row") | {"dbias": d_bias}


def _dprob(gemm: Gemm, d_prob: Tensor, total: Tensor | None) -> Tensor:
    """Added to the caller's total, if there is one."""
    if total is not None:
        return total.add_(d_prob.view_as(total))
    return d_prob.view(-1, 1, 1) if gemm.is_legacy else d_prob


def _amax_of_halves(gemm: Gemm, d_c: Tensor) -> Tensor:
    """[E,2,1]: of the gates' gradients, then of the values'."""
    halves = d_c.unflatten(1, (-1, 2, 32) if gemm.given["glu_layout"] == "interleaved_32" else (1, 2, -1)).unbind(2)
    return torch.stack([gemm.amax(half.flatten(1)) for half in halves], dim=1)


def differentiate_glu(given: Arguments) -> Computed:
    """The upstream gradient is alpha^2 A B'. A wrapper that has no `dprob_tensor` has buffers for dprob and amax."""
    gemm = Gemm(given)
    gemm.inputs["alpha"] = given["alpha_tensor"].flatten().float().square()
    c, activation, has_buffers = _activation_input(gemm), given["activation_tensor"], "dprob_tensor_buf" in given
    dprob_name = "dprob_tensor_buf" if has_buffers else "dprob_tensor"
    dprob, shape = given[dprob_name], [c.shape[0], c.shape[1] // 2]
    _check_rows(dprob_name, dprob, c)
    if activation is not None and (list(layouts.matrix(activation).shape) != shape or activation.dtype not in FLOATS):
        raise ValueError(f"activation_tensor must have shape {shape} and a float dtype")
    if given["generate_h"] and given["d_dtype"] not in FP8_FORMATS:
        raise ValueError("generate_h needs an FP8 d_dtype")

    out = _gradients(gemm, c, activation is not None or given["generate_h"], has_buffers or dprob is not None)
    results = _gradient_results(gemm, out) | {"amax": _amax_of_halves(gemm, out["d_c"]) if gemm.has_amax else None}
    if given["generate_h"]:
        results["h"], scales = gemm.stored(gemm.normed(out["y"]), "tokens", by_expert=True)
        assert scales is not None
        results["sfh_col"] = layouts.flat_scales(scales)
    if activation is not None:
        layouts.matrix(activation).copy_(out["y"])
        results["activation"] = activation
    if has_buffers:
        results = dict(_in_buffers(given, results, amax="amax_tensor_buf"))
        dprob = None if dprob is None else dprob.zero_()
    return results | {"dprob": _dprob(gemm, out["d_prob"], dprob) if has_buffers or dprob is not None else None}


def differentiate_srelu(given: Arguments) -> Computed:
    """The upstream gradient is alpha A B'. The activation is rebuilt too, in the form that a weight gradient reads."""
    gemm = Gemm(given)
    c = _activation_input(gemm)
    _check_rows("dprob_tensor", given["dprob_tensor"], c)
    out = _gradients(gemm, c, output_y=True, output_d_prob=True)
    results = _gradient_results(gemm, out) | {"amax": gemm.amax(out["d_c"]) if gemm.has_amax else None}
    results["d_srelu"], results["sfd_col_d_srelu"] = gemm.stored(
        gemm.normed(out["y"]), "tokens", given["discrete_col_sfd"]
    )
    return results | {"dprob": _dprob(gemm, out["d_prob"], given["dprob_tensor"])}
