"""The whole layers against the same ops called one by one."""

import re
from functools import partial

import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

from torch_checks import normal  # noqa: E402

import verglas.torch as vt  # noqa: E402
from verglas.torch._runtime import run_op  # noqa: E402

RAW = dict.fromkeys(("use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel"), True)


@pytest.fixture(params=["gdn", "kda"])
def layer(request, device):
    torch.manual_seed(0)
    made = vt.GatedDeltaNet(24, 2, 4, 8, 16) if request.param == "gdn" else vt.KimiDeltaAttention(24, 4, 8)
    return made.to(device)


def op_by_op(layer, x, state, cu_seqlens):
    if isinstance(layer, vt.GatedDeltaNet):
        z, qkv, beta, g = layer.in_proj(x).split([64, 96, 4, 4], 2)
        function, sizes, activation = vt.gated_delta_net, [16, 16, 64], "silu"
    else:
        (qkv, beta), z, g = (
            layer.in_proj(x).split([96, 4], 2),
            layer.gate_proj(x),
            layer.decay_proj(x).unflatten(2, (4, 8)),
        )
        function, sizes, activation = vt.kimi_delta_attention, [32, 32, 32], "sigmoid"
    packing = {"cu_seqlens": cu_seqlens, "output_final_state": True}
    qkv, conv_state = vt.causal_conv1d(qkv, layer.conv_weight, activation="silu", initial_state=state[0], **packing)
    q, k, v = qkv.split(sizes, 2)
    q, k, v = q.unflatten(2, (-1, 8)), k.unflatten(2, (-1, 8)), v.unflatten(2, (4, -1))
    o, final = function(
        q, k, v, g, beta, A_log=layer.A_log, dt_bias=layer.dt_bias, initial_state=state[1], **RAW, **packing
    )
    y = vt.rms_norm(o, layer.norm_weight, gate=z.view_as(o), gate_activation=activation)
    return layer.out_proj(y.flatten(2)), (conv_state, final)


def with_gradients(layer, function, sequences, batch, device):
    shapes = (batch, 10 * sequences // batch, 24), (sequences, 96, 4), (sequences, 4, 8, len(layer.norm_weight))
    x, *state = leaves = [t.requires_grad_() for t in normal(device, *shapes)]
    y, final = function(x, tuple(state))
    outputs = (y, *final)
    return *outputs, *torch.autograd.grad(
        outputs, [*leaves, *layer.parameters()], normal(device, *(t.shape for t in outputs), seed=1)
    )


@pytest.mark.parametrize("offsets", [None, [0, 1, 1, 28]])
def test_matches_its_ops(layer, device, offsets):
    cu_seqlens, batch = (None, 3) if offsets is None else (torch.tensor(offsets, device=device), 1)
    actual = with_gradients(
        layer, lambda x, s: layer(x, initial_state=s, output_final_state=True, cu_seqlens=cu_seqlens), 3, batch, device
    )
    expected = with_gradients(layer, lambda x, s: op_by_op(layer, x, s, cu_seqlens), 3, batch, device)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_prefill_then_decode_equals_one_prefill(layer, device):
    (x,) = normal(device, (2, 20, 24))
    pieces, state = [], None
    for part in x.split([2, 16, 1, 1], 1):
        y, state = layer(part, initial_state=state, output_final_state=True)
        pieces.append(y)
    torch.testing.assert_close(torch.cat(pieces, 1), layer(x)[0], atol=2e-3, rtol=2e-3)


def test_copies_nothing_between_the_projections(layer, device):
    x = normal(device, (2, 20, 24))[0].requires_grad_()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch.autograd.grad(layer(x)[0], [x, *layer.parameters()], x.detach())
    names = {event.key for event in profile.key_averages()}
    assert "verglas::delta_mixer_backward" in names
    assert not names & {"aten::copy_", "aten::cat", "aten::clone", "aten::zero_", "aten::fill_"}


def test_compiles_to_one_graph(layer, device, compile_once):
    compiled = compile_once(layer)
    for sequences in (5, 2, 3, 7):
        offsets = 10 * torch.arange(sequences + 1, device=device)
        results = [
            with_gradients(
                layer,
                lambda x, s, f=f, c=offsets: f(x, initial_state=s, output_final_state=True, cu_seqlens=c),
                sequences,
                1,
                device,
            )
            for f in (compiled, layer)
        ]
        torch.testing.assert_close(*results)


def test_trains_under_autocast(layer, device):
    (x,) = normal(device, (2, 70, 24))
    with torch.autocast(device, torch.bfloat16):
        y, _ = layer(x)
    assert y.dtype == torch.bfloat16
    assert (y - layer(x)[0]).norm() < 0.03 * y.norm()
    y.sum().backward()
    assert all(p.grad.dtype == torch.float32 and p.grad.isfinite().all() for p in layer.parameters())


@pytest.mark.parametrize("is_packed", [False, True])
def test_padding_is_as_if_it_were_not_there(layer, device, is_packed):
    mask = torch.tensor([[0, 0, 0] + [1] * 7, [1, 1, 0, 0, 1, 1, 1, 0, 0, 0], [0] * 10], device=device)
    real = mask.flatten().nonzero()[:, 0]

    def padded(x, state):
        x = x.masked_fill(mask.view(*x.shape[:2], 1) == 0, torch.nan)
        offsets = torch.arange(0, 31, 10, device=device) if is_packed else None
        keywords = {"initial_state": state, "output_final_state": True, "cu_seqlens": offsets}
        return layer(x, attention_mask=mask.view(x.shape[:2]), **keywords)

    def without(x, state):
        offsets, rows = torch.tensor([0, 7, 12, 12], device=device), x.flatten(0, 1)
        y, final = layer(rows[None, real], initial_state=state, output_final_state=True, cu_seqlens=offsets)
        return torch.zeros_like(rows).index_copy(0, real, y[0]).view_as(x), final

    results = [with_gradients(layer, f, 3, 1 if is_packed else 3, device) for f in (padded, without)]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("make", [partial(vt.GatedDeltaNet, 24, 2, 4, 8, 16), partial(vt.KimiDeltaAttention, 24, 4, 8)])
def test_is_made_on_a_device_in_a_dtype(make, device):
    assert all(p.is_meta for p in make(device="meta").parameters())
    layer = make(device=device, dtype=torch.bfloat16)
    assert {(p.device.type, p.dtype) for p in layer.parameters()} == {(device, torch.bfloat16)}
    assert layer(normal(device, (2, 5, 24))[0].bfloat16())[0].isfinite().all()


@pytest.mark.parametrize(
    ("sizes", "keywords", "message"),
    [
        ({"num_k_heads": 3}, {}, "num_v_heads is 4, but it must be a multiple of num_k_heads, 3"),
        ({"num_k_heads": 0}, {}, "num_k_heads is 0, but it must be at least 1"),
        ({"head_k_dim": 257}, {}, "head_k_dim is 257, but it must be from 1 to 256"),
        ({"head_v_dim": 513}, {}, "head_v_dim is 513, but it must be from 1 to 512"),
        ({"conv_size": 1}, {}, "conv_size is 1, but it must be from 2 to 256"),
        ({"hidden_size": 20}, {}, "x has shape [1, 5, 24], but it must be [B,T,hidden_size = 20]"),
        ({}, {"attention_mask": torch.ones(5)}, "attention_mask has shape [5], but x's [B,T] is [1, 5]"),
        ({}, {"attention_mask": torch.ones(1, 5), "cu_seqlens": torch.tensor([0, 7])}, "cu_seqlens[1] is 7"),
        ({}, {"initial_state": (torch.zeros(1, 9, 4), torch.zeros(1, 4, 8, 16))}, "initial_state[0] has shape [1, 9,"),
        ({}, {"initial_state": (torch.zeros(1, 96, 4), torch.zeros(1, 4, 8, 8))}, "initial_state[1] has shape [1, 4,"),
    ],
)
def test_misuse_is_named(sizes, keywords, message):
    usual = {"hidden_size": 24, "num_k_heads": 2, "num_v_heads": 4, "head_k_dim": 8, "head_v_dim": 16}
    with pytest.raises(ValueError, match=re.escape(f"GatedDeltaNet: {message}")):
        vt.GatedDeltaNet(**usual | sizes)(torch.zeros(1, 5, 24), **keywords)


def reversed_in_memory(tensors):
    """The same values, with the first axis contiguous."""
    axes = {name: list(reversed(range(x.dim()))) for name, x in tensors.items()}
    return {name: x.permute(axes[name]).contiguous().permute(axes[name]) for name, x in tensors.items()}


def as_graph_operands(layer):
    """The layer's parameters for the `delta_layer` op, and its options."""
    operands = {name.removesuffix(".weight"): x for name, x in layer.named_parameters() if name.count(".") < 2}
    if isinstance(layer, vt.GatedDeltaNet):
        return operands, {"k_heads": 2, "key_size": 8}
    (z_down, z_up), (g_down, g_up) = (x.parameters() for x in (layer.gate_proj, layer.decay_proj))
    operands |= {"in_proj": torch.cat([z_down, operands["in_proj"], g_down]), "z_proj": z_up, "g_proj": g_up}
    return operands, {"variant": "kimi_delta_attention", "k_heads": 4, "key_size": 8, "gate_activation": "sigmoid"}


@pytest.mark.parametrize("offsets", [[0, 1, 1, 28], [0, 0, 1, 1], [0, 0, 0, 0]])
def test_the_layer_as_one_op_matches_the_module(layer, device, offsets):
    tokens, size = offsets[-1], len(layer.norm_weight)
    shapes = (tokens, 24), (3, 96, 4), (3, 4, 8, size)
    x, conv_state, state = (t.requires_grad_() for t in normal(device, *shapes))
    weights, options = as_graph_operands(layer)
    cu_seqlens = torch.tensor(offsets, device=device)
    inputs = {"x": x, **weights, "conv_state": conv_state, "initial_state": state}
    y, final = layer(x[None], initial_state=(conv_state, state), output_final_state=True, cu_seqlens=cu_seqlens)
    expected = {"y": y[0], "final_conv_state": final[0], "final_state": final[1]}
    upstream = dict(zip((f"d_{name}" for name in expected), normal(device, *shapes, seed=1), strict=True))

    given = reversed_in_memory(inputs) | {"cu_seqlens": cu_seqlens}
    saved = run_op("delta_layer", given, options | {"output_final_state": True, "output_saved": True}, None)
    torch.testing.assert_close({name: saved.pop(name) for name in expected}, expected, atol=1e-4, rtol=1e-4)
    dense = {"projection": saved["projection"]}
    gradients = run_op("delta_layer_backward", given | reversed_in_memory(saved | upstream) | dense, options, None)
    leaves = [x, conv_state, state, *layer.parameters()]
    torch.testing.assert_close(
        torch.autograd.grad(list(inputs.values()), leaves, [gradients[f"d_{name}"] for name in inputs]),
        torch.autograd.grad(list(expected.values()), leaves, list(upstream.values())),
        atol=1e-4,
        rtol=1e-4,
    )


def test_the_op_names_a_projection_of_the_wrong_size():
    weights, options = as_graph_operands(vt.GatedDeltaNet(24, 2, 4, 8, 16))
    with pytest.raises(ValueError, match=r"delta_layer: in_proj has shape \[168, 24\].*\[200, 24\]"):
        run_op("delta_layer", {"x": torch.zeros(5, 24), **weights}, options | {"k_heads": 4}, None)
