"""An upstream gradient of any strides gives the gradients of its contiguous copy."""

import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

from torch_checks import leaves, normal  # noqa: E402

import verglas.torch as vt  # noqa: E402

LAYOUTS = {
    "of a sum": lambda dy: dy.flatten()[0].expand_as(dy),
    "of a sum over the last axis": lambda dy: dy[..., :1].expand_as(dy),
    "of a sum over tokens": lambda dy: dy.narrow(dy.dim() // 3, 0, 1).expand_as(dy),
    "transposed": lambda dy: dy.mT.contiguous().mT,
    "in reverse order": lambda dy: dy.permute(*range(dy.dim())[::-1]).contiguous().permute(*range(dy.dim())[::-1]),
    "every other": lambda dy: dy.repeat_interleave(2, -1)[..., ::2],
    "misaligned": lambda dy: torch.nn.functional.pad(dy, (1, 0))[..., 1:],
}


def offsets(x):
    return torch.tensor([70, 70, 290], device=x.device)


def delta_rule(function):
    def call(q, k, v, g, beta, engine):
        return function(q, k, v, -g.sigmoid(), beta.sigmoid(), use_qk_l2norm_in_kernel=True, engine=engine)[0]

    return call


def mixture(x, weights, gate_up, down, down_bias, engine):
    indices = torch.arange(600, device=x.device).view(300, 2) % 3
    return vt.moe(x, indices, weights, gate_up / 16, down / 8, down_bias=down_bias, engine=engine)


HEADS = [(2, 130, 2, 128)] * 3
ON_HOPPER = {
    "gated_delta_net": (delta_rule(vt.gated_delta_net), *HEADS, (2, 130, 2), (2, 130, 2)),
    "kimi_delta_attention": (delta_rule(vt.kimi_delta_attention), *HEADS, HEADS[0], (2, 130, 2)),
    "grouped_matmul": (
        lambda x, w, engine: vt.grouped_matmul(x, w, offsets(x), engine=engine),
        (300, 64),
        (3, 256, 64),
    ),
    "grouped_matmul with prob": (
        lambda x, w, prob, engine: vt.grouped_matmul(x, w, offsets(x), prob=prob, engine=engine),
        *((300, 64), (3, 256, 64), (300,)),
    ),
    "grouped_matmul_glu": (
        lambda x, w, engine: vt.grouped_matmul_glu(x, w, offsets(x), hadamard=16, engine=engine),
        *((300, 64), (3, 512, 64)),
    ),
    "grouped_matmul_wgrad": (
        lambda dy, x, engine: vt.grouped_matmul_wgrad(dy, x, offsets(x), engine=engine),
        *((300, 128), (300, 256)),
    ),
    "moe": (mixture, (300, 256), (300, 2), (3, 128, 256), (3, 256, 64), (3, 256)),
}
OPS = ON_HOPPER | {
    "conv": (lambda x, w, engine: vt.causal_conv1d(x, w, activation="silu")[0], (2, 136, 256), (256, 4)),
    "conv along time": (lambda x, w, engine: vt.causal_conv1d(x.mT, w)[0], (2, 256, 136), (256, 4)),
    "b2b conv": (vt.b2b_causal_conv1d, (2, 192, 520), (192, 3), (64, 7), (64,)),
    "rms_norm": (lambda x, w, z, engine: vt.rms_norm(x, w, gate=z), HEADS[0], (128,), HEADS[0]),
    "add_rms_norm": (lambda x, r, w, engine: vt.add_rms_norm(x, r, w)[1], (9, 12288), (9, 12288), (12288,)),
}


def gradient_pairs(function, shapes, layout, device, engine=None):
    inputs = leaves(x.bfloat16() for x in normal(device, *shapes))
    y = function(*inputs, engine=engine)
    dy = LAYOUTS[layout](normal(device, y.shape, seed=1)[0].to(y.dtype))
    return zip(*(torch.autograd.grad(y, inputs, x, retain_graph=True) for x in (dy, dy.contiguous())), strict=True)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("op", OPS)
def test_a_view_gives_the_bits_of_its_copy(device, op, layout):
    function, *shapes = OPS[op]
    for actual, expected in gradient_pairs(function, shapes, layout, device):
        assert torch.equal(actual, expected)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("op", ON_HOPPER)
def test_hopper_takes_any_gradient(gpu, op, layout):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("`hopper` needs sm_90")
    function, *shapes = ON_HOPPER[op]
    for actual, expected in gradient_pairs(function, shapes, layout, gpu, "hopper"):
        assert torch.equal(actual, expected)
