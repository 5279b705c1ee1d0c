import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

from delta_rule_oracle import VARIANTS  # noqa: E402
from torch._subclasses import FakeTensorMode  # noqa: E402

import verglas  # noqa: E402
import verglas.torch as vt  # noqa: E402
from verglas.torch import _delta_operators as operators  # noqa: E402

needs_hopper = pytest.mark.skipif(
    not any(engine.name == "hopper" and engine.available for engine in verglas.engines()), reason="no Hopper GPU"
)


def inputs_of(variant, keys=128, values=128, tokens=256, batch=2, dtype=torch.bfloat16):
    def normal(rows, *shape):
        return torch.randn(batch, rows, *shape, device="cuda", dtype=dtype)

    updates = 2 * tokens if variant == "gated_delta_product" else tokens
    by_channel = (keys,) if variant in ("kimi_delta_attention", "gated_delta_net_v2") else ()
    x = {"q": normal(tokens, 2, keys), "k": normal(updates, 2, keys), "v": normal(updates, 4, values)}
    x["g"] = -normal(tokens, 4, *by_channel).abs() / 20
    if variant == "gated_delta_net_v2":
        return x | {"b": normal(tokens, 4, keys).sigmoid(), "w": normal(tokens, 4, values).sigmoid()}
    return x | {"beta": normal(updates, 4).sigmoid()}


def options_of(variant):
    return {"use_qk_l2norm_in_kernel": True, **({"num_householder": 2} if variant == "gated_delta_product" else {})}


def kept_bytes_and_gradients(function, leaves):
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        y = function()
    return sum(x.numel() for x in kept if x.dtype == torch.uint8), torch.autograd.grad(y.float().square().sum(), leaves)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(("keys", "values"), [(128, 128), (40, 72), (256, 512)])
@pytest.mark.parametrize(
    ("tokens", "sequences", "dtype"),
    [(100, None, "bfloat16"), (4096, None, "float16"), (8192, 2, "bfloat16"), (8192, 300, "float16")],
)
def test_the_fake_has_the_size_that_cpp_infers(variant, keys, values, tokens, sequences, dtype):
    with FakeTensorMode():
        x = inputs_of(variant, keys, values, tokens, batch=1 if sequences else 2, dtype=getattr(torch, dtype))
        if sequences:
            x["cu_seqlens"] = torch.empty(sequences + 1, dtype=torch.int32, device="cuda")
        options = {**options_of(variant), "variant": variant, "output_saved_states": True}
        fake = operators.forward.fake(**operators.forward.defaults | x | options)["saved_states"]
    graph = verglas.Graph()
    dtypes = dict.fromkeys(x, dtype) | {"cu_seqlens": "int32"}
    given = {name: graph.input(name, verglas.TensorSpec(dtypes[name], x[name].shape, device="cuda:0")) for name in x}
    assert tuple(graph.spec(graph.add("delta_rule", **given, **options)["saved_states"]).shape) == fake.shape


@needs_hopper
@pytest.mark.parametrize("variant", VARIANTS)
def test_recompute_keeps_only_the_inputs_and_gives_the_same_bits(variant):
    x = {name: a.requires_grad_() for name, a in inputs_of(variant).items()}

    def train(**options):
        return kept_bytes_and_gradients(
            lambda: getattr(vt, variant)(**x, **options_of(variant), **options)[0], list(x.values())
        )

    kept, gradients = train()
    assert kept == x["v"].numel() // 128 * (1400 if x["g"].dim() == 4 else 800)
    assert train(engine="cuda")[0] == 0
    kept, recomputed = train(recompute=True)
    assert kept == 0
    assert all(map(torch.equal, gradients, recomputed))
    # The other checks compare outputs, and some bytes of `saved_states` are never written.
    call = operators.forward.pack(**x, **options_of(variant), variant=variant, output_saved_states=True)
    torch.library.opcheck(*call, test_utils=("test_autograd_registration", "test_faketensor"))


@needs_hopper
@pytest.mark.parametrize(
    "layer", [lambda **x: vt.GatedDeltaNet(64, 1, 2, **x), lambda **x: vt.KimiDeltaAttention(64, 2, **x)]
)
def test_layers_save_states_also_when_compiled(layer):
    saving, recomputing = (layer(recompute=flag, device="cuda", dtype=torch.bfloat16) for flag in (False, True))
    recomputing.load_state_dict(saving.state_dict())
    x = torch.randn(1, 256, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    kept, (expected,) = kept_bytes_and_gradients(lambda: recomputing(x)[0], [x])
    assert kept == 0
    for module in (saving, torch.compile(saving, backend="aot_eager", fullgraph=True)):
        kept, (actual,) = kept_bytes_and_gradients(lambda module=module: module(x)[0], [x])
        assert kept > 0
        torch.testing.assert_close(actual, expected)
