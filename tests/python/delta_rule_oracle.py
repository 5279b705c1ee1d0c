"""The delta rule as a float64 PyTorch expression, and inputs for it."""

from itertools import pairwise

import torch
from torch.nn.functional import softplus

VARIANTS = ["gated_delta_net", "kimi_delta_attention", "gated_delta_net_v2", "gated_delta_product"]


def recurrence(
    q, k, v, g, beta=None, b=None, w=None, initial_state=None, cu_seqlens=None, num_householder=1, **options
):
    q, k, v, g = (x.double() for x in (q, k, v, g))
    heads, out_heads = v.shape[2], max(q.shape[2], v.shape[2])
    if options.get("use_qk_l2norm_in_kernel"):
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    q = q.repeat_interleave(out_heads // q.shape[2], 2) * options.get("scale", q.shape[3] ** -0.5)
    k = k.repeat_interleave(heads // k.shape[2], 2)
    g = g.reshape(*g.shape[:3], -1)
    if options.get("use_gate_in_kernel"):
        g, rate = g + options["dt_bias"].double().view(heads, -1), options["A_log"].double().exp()[:, None]
        g = options["lower_bound"] * (rate * g).sigmoid() if "lower_bound" in options else -rate * softplus(g)
    b, w = (b.double(), w.double()) if beta is None else [beta.double()[..., None]] * 2
    if options.get("use_beta_sigmoid_in_kernel"):
        most = 2 if options.get("allow_neg_eigval") else 1
        b, w = most * b.sigmoid(), (1 if beta is None else most) * w.sigmoid()

    layout = (lambda x: x.mT) if options.get("state_v_first") else (lambda x: x)
    spans = [(i, 0, q.shape[1]) for i in range(len(q))]
    if cu_seqlens is not None:
        spans = [(0, *span) for span in pairwise(cu_seqlens.tolist())]
    o, finals = q.new_zeros(*q.shape[:3], v.shape[3]), []
    for n, (i, begin, end) in enumerate(spans):
        state = layout(initial_state[n].double())
        for t in range(begin, end):
            state = g[i, t].exp()[..., None] * state
            for r in range(t * num_householder, (t + 1) * num_householder):
                u = w[i, r] * v[i, r] - torch.einsum("hk,hkv->hv", b[i, r] * k[i, r], state)
                state = state + torch.einsum("hk,hv->hkv", k[i, r], u)
            o[i, t] = torch.einsum("hk,hkv->hv", q[i, t], state.repeat_interleave(out_heads // heads, 0))
        finals.append(layout(state))
    return o, torch.stack(finals)


def make_inputs(variant, device="cpu", batch=2, tokens=21, offsets=None, q_heads=2, raw=False, v_first=False):
    """Keywords for the variant's function, in float32, with 2 key heads of size 10 and 4 value heads of size 6."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(shape, generator=generator).to(device)

    def strength(*shape):
        return normal(*shape) if raw else normal(*shape).sigmoid()

    rows = 2 * tokens if variant == "gated_delta_product" else tokens
    channels = [10] if variant in ("kimi_delta_attention", "gated_delta_net_v2") else []
    g = normal(batch, tokens, 4, *channels)
    x = {"q": normal(batch, tokens, q_heads, 10), "k": normal(batch, rows, 2, 10), "v": normal(batch, rows, 4, 6)}
    x["g"] = g if raw else -0.1 * softplus(g)
    if variant == "gated_delta_net_v2":
        x |= {"b": strength(batch, rows, 4, 10), "w": strength(batch, rows, 4, 6)}
    else:
        x["beta"] = strength(batch, rows, 4)
    if variant == "gated_delta_product":
        x["num_householder"] = 2
    if offsets:
        x["cu_seqlens"] = torch.tensor(offsets, device=device)
    if raw:
        x |= {"A_log": normal(4) / 2, "dt_bias": normal(4, *channels) - 2}
    x["initial_state"] = normal(len(offsets) - 1 if offsets else batch, 4, *((6, 10) if v_first else (10, 6)))
    return {**x, "output_final_state": True, "use_qk_l2norm_in_kernel": True}


def gradients(function, inputs, **options):
    """Both outputs, and the gradient of each float input under fixed weights on the outputs."""
    leaves = {n: x.detach().requires_grad_() for n, x in inputs.items() if torch.is_tensor(x) and x.is_floating_point()}
    outputs = function(**{**inputs, **leaves}, **options)
    weights = [torch.arange(y.numel(), device=y.device).cos().view(y.shape).to(y.dtype) for y in outputs]
    results = torch.autograd.grad(outputs, list(leaves.values()), weights)
    return {"o": outputs[0].detach(), "state": outputs[1].detach(), **dict(zip(leaves, results, strict=True))}


def error(actual, expected):
    assert actual.shape == expected.shape
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()
