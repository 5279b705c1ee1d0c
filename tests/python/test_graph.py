import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import verglas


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
    expected = [("hopper", False, True), ("cuda", False, True), ("cpu", True, False), ("reference", True, False)]
    assert python("-c", script).strip() == str(expected)


def test_info_says_what_is_unavailable():
    lines = python("-m", "verglas", "info").splitlines()
    assert lines[0] == f"verglas {verglas.__version__}"
    assert any(line.split()[:2] == ["hopper", "unavailable:"] for line in lines)
