"""The operands and options of cuDNN Frontend's linear attention, as keywords of Verglas's."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from verglas.compat.cudnn._arguments import Arguments, look_up

_EPS, _LOWER_BOUND = 1e-6, -5.0
_SAME_NAMES = (
    "scale",
    "cu_seqlens",
    "num_householder",
    "use_qk_l2norm_in_kernel",
    "batch_invariant",
    "use_beta_sigmoid_in_kernel",
    "allow_neg_eigval",
)
GATE_OPTIONS = ("use_gate_in_kernel", "A_log", "dt_bias", "lower_bound")


def _packed(name: str, x: Tensor, given: Arguments, axes: int = 3) -> Tensor:
    """GDP's operands may have the updates as a second axis."""
    if "num_householder" in given and name in ("k", "v", "beta") and x.dim() == axes + 1:
        x = x.flatten(0, 1)
    if name != "beta" and x.dim() != axes:
        raise ValueError(f"{name} has shape {list(x.shape)}, but it must be [tokens, heads, size]")
    return x


def _repeated(x: Tensor, heads: int) -> Tensor:
    return x.repeat_interleave(heads // x.shape[1], dim=1) if heads > x.shape[1] else x


def _normalised(x: Tensor, eps: float = _EPS) -> Tensor:
    x = x.float()
    return x * (x.square().sum(-1, keepdim=True) + eps).rsqrt()


def _log_domain(given: Arguments, dtype: torch.dtype) -> Tensor:
    g: Tensor = given["g"]
    if look_up("gate_domain", given["gate_domain"], {"log": False, "linear": True}):
        if given["safe_gate"]:
            raise ValueError('safe_gate must be false with gate_domain="linear"')
        return g.float().clamp(min=1e-10).log()
    return g.float() if {g.dtype, dtype} == {torch.bfloat16, torch.float16} else g


def log_decay(keywords: Arguments) -> Tensor:
    """g in float32, after the activation that the op would apply."""
    g: Tensor = keywords["g"].float()
    if not keywords["use_gate_in_kernel"]:
        return g
    heads, bias, a_log = g.shape[2], keywords["dt_bias"], keywords["A_log"]
    raw = g.reshape(*g.shape[:3], math.prod(g.shape[3:])) + (0 if bias is None else bias.float().reshape(heads, -1))
    rate = 1 if a_log is None else a_log.float().exp()[:, None]
    bound = keywords.get("lower_bound")
    return (-rate * softplus(raw) if bound is None else bound * (rate * raw).sigmoid()).view_as(g)


def _guarded(b: Tensor, k: Tensor, g: Tensor) -> Tensor:
    """b in k's dtype, narrowed towards its mean under k^2 wherever the decayed step could expand the state."""
    dtype, squares = k.dtype, _normalised(k).square().repeat_interleave(b.shape[2] // k.shape[2], dim=2)
    n = squares.sum(-1, keepdim=True)

    def moments(b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        a, second = (b * squares).sum(-1, keepdim=True), n * (b * b * squares).sum(-1, keepdim=True)
        c = (-2 * g.amax(-1, keepdim=True)).exp()
        return a, (second - a * a).clamp(min=0), ((c - 1) * (1 - (1 - a).square() / c)).clamp(min=0)

    a, spread, limit = moments(b)
    narrows, mean = (spread > limit) & (n > 1e-20), a / n
    narrowed = (mean + (31 / 32 * limit / spread).sqrt().clamp(max=1) * (b - mean)).to(dtype).float()
    # Rounding may widen it again, and then only its own mean is left.
    a, spread, limit = moments(narrowed)
    fails = spread > limit + 4 * torch.finfo(dtype).eps * (spread + 2 * a * a)
    return torch.where(narrows, torch.where(fails, a / n, narrowed), b).to(dtype)


def _erase_gate(given: Arguments, keywords: Arguments) -> Tensor:
    """GDN-2's b. Verglas's own sigmoid would take w too. The guard passes the gradient straight through."""
    b: Tensor = given["beta"][None]
    if given["use_beta_sigmoid_in_kernel"]:
        b = b.float().sigmoid() * (2 if given["allow_neg_eigval"] else 1)
    if not given["beta_guard"]:
        return b.to(given["beta"].dtype)
    if not given["use_qk_l2norm_in_kernel"]:
        raise ValueError("beta_guard needs use_qk_l2norm_in_kernel")
    if b.shape != keywords["g"].shape:
        raise ValueError(f"beta has shape {list(b.shape[1:])}, but it must have g's, {list(given['g'].shape)}")
    with torch.no_grad():
        guarded = _guarded(b.float(), keywords["k"], log_decay(keywords))
    return guarded + (b - b.detach()).to(guarded.dtype) if b.requires_grad else guarded


def _with_own_norm(keywords: Arguments, eps: float) -> dict[str, Any]:
    if not keywords["use_qk_l2norm_in_kernel"]:
        raise ValueError("qk_l2norm_eps needs use_qk_l2norm_in_kernel")
    if not torch.finfo(torch.float32).tiny <= eps <= torch.finfo(torch.float32).max:
        raise ValueError(f"qk_l2norm_eps is {eps}, but it must be a positive, normal float32")
    unit = {name: _normalised(keywords[name], eps).to(keywords[name].dtype) for name in ("q", "k")}
    return {**keywords, **unit, "use_qk_l2norm_in_kernel": False}


def keywords_of(given: Arguments) -> dict[str, Any]:
    """The tensors are a batch of one. A summary lacks q or v, and gets a stand-in that does not reach its result."""
    k, g = _packed("k", given["k"], given), given["g"]
    is_vector = "gate_lower_bound" in given or "beta_guard" in given
    if g.dim() != (3 if is_vector else 2):
        raise ValueError(f"g has shape {list(g.shape)}, but it must be [tokens, heads{', size' * is_vector}]")
    q = _packed("q", given["q"], given) if "q" in given else k[:: given.get("num_householder", 1)]
    v = _packed("v", given["v"], given) if "v" in given else k.new_zeros(k.shape[0], *given["dO"].shape[1:])
    # Here each query head has a state and gates of its own, and keys may have more heads than queries.
    tensors = {"q": _repeated(q, k.shape[1]), "k": k, "v": _repeated(v, g.shape[1]), "g": _log_domain(given, k.dtype)}
    keywords = {name: x[None] for name, x in tensors.items()} | {x: given[x] for x in _SAME_NAMES if x in given}
    keywords |= {"use_gate_in_kernel": given["safe_gate"], "A_log": given["a_log"], "dt_bias": given["dt_bias"]}
    if given["safe_gate"] and is_vector:
        bound = given.get("gate_lower_bound")
        keywords["lower_bound"] = _LOWER_BOUND if bound is None else bound
    if "beta_guard" in given:
        keywords |= {"b": _erase_gate(given, keywords), "w": given.get("w", v)[None]}
        if given["use_beta_sigmoid_in_kernel"]:
            keywords |= {"use_beta_sigmoid_in_kernel": False, "allow_neg_eigval": False}
    else:
        keywords["beta"] = _packed("beta", given["beta"], given, 2)[None]
    eps = given.get("qk_l2norm_eps")
    return (keywords if eps is None or eps == _EPS else _with_own_norm(keywords, eps)) | {"state_v_first": True}
