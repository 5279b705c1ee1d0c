"""`verglas.jax` against `verglas.torch`. Both run the same plans, so their results have the same bits."""

import inspect
import os
import subprocess
import sys

import pytest

jax = pytest.importorskip("jax", reason="JAX is not installed")
torch = pytest.importorskip("torch", reason="PyTorch is not installed")

import jax.numpy as jnp  # noqa: E402
import numpy as np  # noqa: E402
from torch_checks import normal  # noqa: E402

import verglas  # noqa: E402
import verglas.jax as vj  # noqa: E402
import verglas.torch as vt  # noqa: E402

RAW = dict.fromkeys(("use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel"), True)
HEADS = {"q": (1, 70, 1, 64), "k": (1, 70, 1, 64), "v": (1, 70, 2, 64)}
GDN = HEADS | {"g": (1, 70, 2), "beta": (1, 70, 2)}
PACKED = {"cu_seqlens": torch.tensor([0, 3, 3, 70], dtype=torch.int32), "output_final_state": True}
SITU = {"activation": "situglu", "cap": 2, "value_cap": 3.5}
ROUTING = {"topk_indices": torch.arange(18, dtype=torch.int32).view(9, 2) % 4 - 1}
MOE = {"x": (9, 64), "topk_weights": (9, 2), "gate_up": (3, 128, 64), "down": (3, 64, 64)}
# The function, the shapes of its float arguments, and the others.
CASES = {
    "gdn": ("gated_delta_net", GDN | {"initial_state": (3, 2, 64, 64), "A_log": (2,), "dt_bias": (2,)}, RAW | PACKED),
    "kda": ("kimi_delta_attention", GDN | {"g": (1, 70, 2, 64)}, RAW | {"lower_bound": -5, "scale": 0.3}),
    "gdn2": ("gated_delta_net_v2", HEADS | dict.fromkeys("gbw", (1, 70, 2, 64)), RAW | {"state_v_first": True}),
    "gdp": ("gated_delta_product", GDN | {"q": (1, 35, 1, 64), "g": (1, 35, 2)}, RAW | {"num_householder": 2}),
    "mamba2": (
        "mamba2",
        {"x": (1, 70, 2, 64), "dt": (1, 70, 2), "z": (1, 70, 2, 64), "initial_state": (3, 2, 64, 64)}
        | dict.fromkeys("BC", (1, 70, 1, 64))
        | dict.fromkeys(("A", "D", "dt_bias"), (2,)),
        PACKED | {"dt_softplus": True, "A_is_log": True},
    ),
    "conv": (
        "causal_conv1d",
        {"x": (1, 70, 16), "weight": (16, 4), "bias": (16,), "initial_state": (3, 16, 3)},
        PACKED | {"activation": "swish"},
    ),
    "moe": ("moe", MOE | {"gate_up_bias": (3, 128), "down_bias": (3, 64)}, ROUTING | SITU),
    "moe in fp8": ("moe", MOE, ROUTING | {"compute_format": "fp8_block"}),
}


@pytest.fixture
def to_jax(device):
    try:
        where = jax.devices(device)[0]
    except RuntimeError:
        pytest.skip("this JAX has no plug-in for CUDA")

    def convert(x):
        if not torch.is_tensor(x):
            return x
        values = x.detach().cpu().to(torch.float32 if x.is_floating_point() else x.dtype).numpy()
        return jax.device_put(values.astype(jnp.dtype(str(x.dtype).removeprefix("torch."))), where)

    return convert


def make(case, device, dtype=torch.float32):
    name, shapes, others = CASES[case]
    floats = {key: (x / 2).to(dtype) for key, x in zip(shapes, normal(device, *shapes.values()), strict=True)}
    return name, floats, {key: x.to(device) if torch.is_tensor(x) else x for key, x in others.items()}


def present(results):
    return [x for x in (results if isinstance(results, tuple) else [results]) if x is not None]


def assert_equal(arrays, tensors):
    for array, tensor in zip(arrays, tensors, strict=True):
        assert f"torch.{array.dtype}" == str(tensor.dtype)
        np.testing.assert_array_equal(np.asarray(array, np.float32), tensor.detach().float().cpu().numpy())
        assert tensor.isfinite().all()


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_values_and_gradients_are_pytorchs(case, dtype, device, to_jax):
    name, floats, others = make(case, device, dtype)

    def function(trained, frozen):
        return present(getattr(vj, name)(**trained, **frozen, **{key: to_jax(x) for key, x in others.items()}))

    arrays = {key: to_jax(x) for key, x in floats.items()}
    assert_equal(function(arrays, {}), present(getattr(vt, name)(**floats, **others)))
    for keys in (sorted(floats), [*floats][:1], [*floats][1:2]):
        leaves = {key: x.detach().requires_grad_(key in keys) for key, x in floats.items()}
        outputs = present(getattr(vt, name)(**leaves, **others))
        cotangents = [y.detach().cos() for y in outputs]

        @jax.jit
        def step(arrays, cotangents, keys=keys):
            frozen = {key: x for key, x in arrays.items() if key not in keys}
            values, pull_back = jax.vjp(lambda x: function(x, frozen), {key: arrays[key] for key in keys})
            return *values, *map(pull_back(cotangents)[0].get, keys)

        expected = torch.autograd.grad(outputs, [leaves[key] for key in keys], cotangents)
        assert_equal(step(arrays, list(map(to_jax, cotangents))), [*outputs, *expected])


@pytest.mark.parametrize("used", [0, 1])
def test_grad_of_one_output_under_scan_and_remat(used, device, to_jax):
    _, floats, others = make("gdn", device)
    arrays = {key: to_jax(x) for key, x in (floats | others).items()}

    def loss(k):
        body = jax.checkpoint(lambda total, _: (total + vj.gated_delta_net(**arrays | {"k": k})[used].sum(), None))
        return jax.lax.scan(body, 0.0, length=2)[0]

    (2 * vt.gated_delta_net(**floats | others | {"k": floats["k"].requires_grad_()})[used].sum()).backward()
    np.testing.assert_allclose(jax.grad(loss)(arrays["k"]), floats["k"].grad.cpu(), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("case", ["gdn", "conv"])
def test_a_pool_is_returned_and_its_old_value_stays(case, device, to_jax):
    name, floats, others = make(case, device)
    written = {"state_pool": floats.pop("initial_state")}
    others |= {"output_final_state": False, "state_indices": torch.tensor([2, -1, 0], dtype=torch.int32, device=device)}
    if case == "gdn":
        written["checkpoints"] = torch.zeros(1, 2, 64, 64, device=device)
        others["checkpoint_every_n_tokens"] = 64
    else:
        written["draft_states"] = written["state_pool"].new_zeros(1, 128, *written["state_pool"].shape[1:])
        others["draft_indices"] = torch.tensor([0, -1, -1], dtype=torch.int32, device=device)
    before = {key: x.clone() for key, x in written.items()}
    arrays = {key: to_jax(x) for key, x in (floats | others | before).items()}
    results = getattr(vj, name)(**arrays)
    assert_equal(results, [getattr(vt, name)(**floats, **others, **written)[0], *written.values()])
    assert_equal([arrays[key] for key in before], before.values())
    with pytest.raises(ValueError, match="state_pool is forward only"):
        jax.grad(lambda x: getattr(vj, name)(**arrays | {"state_pool": x})[0].sum())(arrays["state_pool"])


@pytest.mark.parametrize("case", ["gdn", "mamba2"])
def test_a_call_that_is_traced_for_a_gpu_runs_on_the_cpu(case, monkeypatch):
    name, floats, others = make(case, "cpu")
    monkeypatch.setattr(vj._delta_rule, "runs_on_hopper", lambda *_: True)
    with jax.default_device(jax.devices("cpu")[0]):
        arrays = {key: jnp.asarray(x, jnp.bfloat16) for key, x in floats.items()}
        others = {key: jnp.asarray(x) if torch.is_tensor(x) else x for key, x in others.items()}
        gradients = []
        for backend in ("cpu", "gpu"):
            monkeypatch.setattr(jax, "default_backend", lambda backend=backend: backend)
            gradients.append(jax.grad(lambda x: getattr(vj, name)(**x, **others)[0].sum())(arrays))
    jax.tree.map(np.testing.assert_array_equal, *gradients)


def test_vmap_of_grad(to_jax):
    x, weight = (to_jax(x) for x in normal("cpu", (2, 3, 9, 8), (8, 4)))
    gradient = jax.grad(lambda x, weight: vj.causal_conv1d(x, weight, activation="silu")[0].sum(), 1)
    expected = jnp.stack([gradient(x[:, i], weight) for i in range(3)])
    np.testing.assert_array_equal(jax.vmap(gradient, (1, None))(x, weight), expected)


def test_no_tokens(to_jax):
    x, state = to_jax(torch.zeros(2, 0, 8)), to_jax(torch.rand(2, 8, 3))
    y, final = vj.causal_conv1d(x, to_jax(torch.ones(8, 4)), initial_state=state, output_final_state=True)
    assert y.shape == x.shape
    np.testing.assert_array_equal(final, state)


def test_errors_name_their_cause():
    with jax.default_device(jax.devices("cpu")[0]):
        x, weight = jnp.ones((1, 5, 8)), jnp.ones((8, 4))
        with pytest.raises(ValueError, match=r"causal_conv1d: weight has shape \[7, 4\]"):
            jax.jit(vj.causal_conv1d)(x, weight[1:])
        with pytest.raises(TypeError, match="causal_conv1d: x has dtype int32"):
            vj.causal_conv1d(x.astype(int), weight)
        with pytest.raises(TypeError, match=r"state_length is a .*Tracer, but it must be .* not traced"):
            jax.jit(vj.causal_conv1d)(x, weight, state_length=3)
        with pytest.raises(verglas.NotSupported, match="it runs on a GPU, and the tensors are on cpu"):
            vj.causal_conv1d(x, weight, engine=["cuda"])
        with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=r"cu_seqlens\[1\] is 9, but it must be"):
            jax.block_until_ready(vj.causal_conv1d(x, weight, cu_seqlens=jnp.array([0, 9])))


@pytest.mark.parametrize("name", vj.__all__)
def test_has_the_parameters_of_the_pytorch_function(name):
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(getattr(x, name)).parameters.values()] for x in (vj, vt)
    )
    assert ours == [p for p in theirs if p[0] != "out"]  # JAX's arrays are immutable


def test_needs_no_pytorch_and_runs_on_each_shard():
    code = (
        "import sys; sys.modules['torch'] = None\n"
        "import jax, verglas.jax\n"
        "jax.config.update('jax_platforms', 'cpu'); jax.config.update('jax_num_cpu_devices', 2)\n"
        "x, weight = jax.numpy.arange(4.0).reshape(2, 2, 1), jax.numpy.ones((1, 2))\n"
        "def loss(x, weight): return verglas.jax.causal_conv1d(x, weight)[0].sum((1, 2))\n"
        "mesh, rows = jax.sharding.Mesh(jax.devices(), 'rows'), jax.P('rows')\n"
        "sharded = jax.shard_map(loss, mesh=mesh, in_specs=(rows, jax.P()), out_specs=rows)\n"
        "for f in (loss, sharded):\n"
        "    total, gradient = jax.jit(jax.value_and_grad(lambda w: f(x, w).sum()))(weight)\n"
        "    assert (total, gradient.tolist()) == (8, [[2, 6]]), (total, gradient)"
    )
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}, check=True)
