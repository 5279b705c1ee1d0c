import os
import subprocess
import sys
from pathlib import Path

import pytest

import verglas

np = pytest.importorskip("numpy", reason="NumPy is not installed")


def gdn_arrays():
    random = np.random.default_rng(0)
    arrays = {name: random.standard_normal((1, 70, 2, 16), dtype=np.float32) for name in "qkv"}
    return arrays | {"g": -random.random((1, 70, 2), dtype=np.float32), "beta": np.full((1, 70, 2), 0.5, np.float32)}


def gdn_graph(inputs, **options):
    graph = verglas.Graph()
    values = {name: graph.input(name, x) for name, x in inputs.items()}
    graph.output("o", graph.add("delta_rule", **values, use_qk_l2norm_in_kernel=True, **options)["o"])
    return graph


def run(arrays, engine=None):
    plan = gdn_graph(arrays).plan(engine=engine)
    o = np.full(arrays["v"].shape, np.nan, np.float32)
    plan.run({**arrays, "o": o}, np.empty(plan.workspace_bytes, np.uint8))
    return o


def python(*arguments):
    environment = os.environ | {"PYTHONPATH": str(Path(verglas.__file__).parent.parent), "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True, check=True
    ).stdout


def test_numpy_arrays_match_the_reference():
    np.testing.assert_allclose(run(gdn_arrays()), run(gdn_arrays(), "reference"), atol=1e-5)


def test_reversed_broadcast_and_read_only_inputs_give_the_same_result():
    arrays = gdn_arrays()
    views = arrays | {"q": arrays["q"][:, ::-1].copy()[:, ::-1], "beta": np.broadcast_to(np.float32(0.5), (1, 70, 2))}
    np.testing.assert_array_equal(run(views), run(arrays))


def test_a_plan_describes_itself():
    graph = gdn_graph(gdn_arrays())
    plan = graph.plan()
    assert [(step.engine, step.ops) for step in plan.steps] == [("cpu", ["gated_delta_net"])]
    assert [(port.name, port.spec.shape) for port in plan.ports if port.is_output] == [("o", (1, 70, 2, 16))]
    assert graph.candidates()[0].explain() == plan.explain()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"v": np.zeros((1, 70, 3, 16), np.float32)}, ValueError, "v has 3 heads, which is not a multiple of k's 2"),
        ({"q": np.zeros((1, 70, 2, 16))}, TypeError, "gated_delta_net: q has dtype float64, but it must be"),
        ({"q": np.zeros((1, 70, 2, 16), np.complex64)}, TypeError, "q has a dtype that is not supported"),
        ({"q": [1.0]}, TypeError, "q has type list, and cannot be read as a DLPack array"),
        (
            {"g": verglas.TensorSpec("float32", (1, 70, 2), device="cuda")},
            ValueError,
            "g is on cuda:0, but q is on cpu",
        ),
        ({"gate": np.zeros(1, np.float32)}, ValueError, "there is no input gate"),
    ],
)
def test_a_wrong_operand_is_named(change, error, message):
    with pytest.raises(error, match=message):
        gdn_graph(gdn_arrays() | change)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale": float("nan")}, "scale is nan, but it must be finite"),
        ({"state_v_first": "yes"}, 'state_v_first is "yes", but it must be true or false'),
        ({"chunk": 64}, "there is no option chunk"),
        ({"initial_state": np.zeros(1)}, "initial_state has type .*ndarray, but it must be a Value"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        gdn_graph(gdn_arrays(), **options)


def test_a_refused_run_writes_nothing():
    arrays = gdn_arrays()
    plan = gdn_graph(arrays).plan()
    o = np.zeros_like(arrays["v"])
    with pytest.raises(ValueError, match="the workspace has 0 bytes"):
        plan.run({**arrays, "o": o})
    o.flags.writeable = False
    with pytest.raises(ValueError, match="o is read-only"):
        plan.run({**arrays, "o": o}, np.empty(plan.workspace_bytes, np.uint8))
    assert not o.any()


def test_a_gpu_that_is_too_old_is_refused_with_the_reason():
    specs = {name: verglas.TensorSpec("float32", x.shape, device="cuda") for name, x in gdn_arrays().items()}
    with pytest.raises(verglas.NotSupported, match=r"the GPU is sm_75|built without CUDA"):
        gdn_graph(specs).plan(device=verglas.DeviceInfo("cuda", compute_capability=75))


def test_import_needs_neither_pytorch_nor_a_gpu():
    script = """
import sys
sys.modules["torch"] = sys.modules["numpy"] = None
import verglas
print([(engine.name, engine.available, bool(engine.reason)) for engine in verglas.engines()])
"""
    expected = [(name, False, True) for name in ("blackwell", "hopper", "cuda")]
    expected += [("cpu", True, False), ("reference", True, False)]
    assert python("-c", script).strip() == str(expected)


def test_info_says_what_is_unavailable():
    lines = python("-m", "verglas", "info").splitlines()
    assert lines[0] == f"verglas {verglas.__version__}"
    assert any(line.split()[:2] == ["hopper", "unavailable:"] for line in lines)


def test_a_stored_choice_gives_the_same_kernels():
    graph = gdn_graph(gdn_arrays())
    choice = graph.plan(engine="reference").choice
    assert graph.plan(choice=choice).steps[0].engine == "reference"
    assert "the choice is cpu/gone" in graph.why_unsupported(choice="cpu/gone")


def test_a_workspace_ceiling_is_kept_or_explained():
    graph = gdn_graph(gdn_arrays())
    needed = graph.plan().workspace_bytes
    assert graph.why_unsupported(max_workspace_bytes=needed) == ""
    with pytest.raises(verglas.NotSupported, match=f"workspace to {needed} bytes, and the ceiling is {needed - 1}"):
        graph.plan(max_workspace_bytes=needed - 1)


def test_autotune_times_each_candidate_and_leaves_the_state(device):
    torch = pytest.importorskip("torch")
    tensors = {name: torch.from_numpy(x).to(device) for name, x in gdn_arrays().items()}
    tensors = {name: x[:, :1] for name, x in tensors.items()} | {"state_pool": torch.ones(1, 2, 16, 16, device=device)}
    graph, engines = gdn_graph(tensors), ["reference", "cpu", "cuda"]
    workspace = torch.empty(1 << 24, dtype=torch.uint8, device=device)
    timings = graph.autotune(tensors | {"o": torch.empty_like(tensors["v"])}, workspace, engines=engines)
    assert sorted(x.plan.choice for x in timings) == sorted(x.choice for x in graph.candidates(engines=engines))
    assert 0 < timings[0].microseconds <= timings[-1].microseconds
    assert (tensors["state_pool"] == 1).all()


def test_the_log_has_each_choice_and_refusal(monkeypatch, capfd):
    graph = gdn_graph(gdn_arrays())
    graph.plan()
    assert capfd.readouterr().err == ""
    monkeypatch.setenv("VERGLAS_LOG", "1")
    graph.plan()
    graph.why_unsupported(engine="hopper")
    log = capfd.readouterr().err
    assert "gated_delta_net: cpu/delta_rule" in log
    assert "it runs on a GPU, and the tensors are on cpu" in log


@pytest.mark.parametrize("op", verglas.ops(), ids=lambda op: op.name)
def test_every_op_takes_its_own_defaults_and_names_a_missing_input(op):
    with pytest.raises(ValueError, match=r"is missing|format is none|experts is 0"):
        verglas.Graph().add(op.name, **op.options)
