import pytest

import verglas

np = pytest.importorskip("numpy", reason="NumPy is not installed")


def two_norms(x, **options):
    graph = verglas.Graph()
    first = graph.add("rms_norm", x=graph.input("x", x), **options)["y"]
    graph.output("y", graph.add("rms_norm", x=first)["y"])
    return graph


def engine_of(configure, chain=("rms_norm",), **options):
    return verglas.Engine("mine", [verglas.Kernel("kernel", chain, configure)], **options)


def test_a_fused_kernel_sees_options_layouts_and_memory():
    def run(call):
        assert [list(arrays) for arrays in call.inputs + call.outputs] == [["x"], [], [], ["y"]]
        assert np.from_dlpack(call.workspace).shape == (24,)
        np.from_dlpack(call.outputs[1]["y"])[...] = 2 * np.from_dlpack(call.inputs[0]["x"])

    def configure(nodes, device):
        first, second = nodes
        defaults = {"zero_centered": False, "group_size": None, "norm_before_gate": True}
        assert first.op.options == {"eps": 0.5, "gate_activation": "sigmoid", **defaults}
        assert (first.inputs["x"].strides, device.device) == ((-3, 1), "cpu")
        assert first.outputs["y"].same_value(second.inputs["x"])
        assert not second.inputs["x"].stored
        return verglas.Launch(run, workspace_bytes=24, detail="doubled")

    x, y = np.arange(6, dtype=np.float32).reshape(2, 3)[::-1], np.empty((2, 3), np.float32)
    graph = two_norms(x, eps=0.5, gate_activation="sigmoid")
    plan = graph.plan(engines=[engine_of(configure, ["rms_norm"] * 2), "cpu"])
    plan.run({"x": x, "y": y}, np.empty(plan.workspace_bytes, np.uint8))
    assert "mine/kernel (doubled)" in plan.explain()
    np.testing.assert_array_equal(y, 2 * x)


def test_a_refusal_is_explained_and_the_next_engine_runs():
    plan = two_norms(np.ones((2, 3), np.float32)).plan(engines=[engine_of(lambda *_: "it is tired"), "cpu"])
    assert [(step.engine, step.declined) for step in plan.steps] == [("cpu", ["mine/kernel: it is tired"])] * 2


def test_an_engine_serves_its_own_type_of_device():
    graph = two_norms(verglas.TensorSpec("float32", [2, 3], device="cuda"))
    gpu = verglas.DeviceInfo("cuda", compute_capability=90)
    for device_type, serves in (("cpu", False), ("cuda", True)):
        engine = engine_of(lambda *_: verglas.Launch(print), device_type=device_type)
        assert (graph.why_unsupported(engines=[engine], device=gpu) == "") == serves


def test_errors_reach_the_caller():
    x = np.ones((2, 3), np.float32)
    plan = two_norms(x).plan(engines=[engine_of(lambda *_: verglas.Launch(lambda call: 1 / 0))])
    with pytest.raises(ZeroDivisionError):
        plan.run({"x": x, "y": x.copy()}, np.empty(plan.workspace_bytes, np.uint8))
    with pytest.raises(ValueError, match="there is no op norm"):
        engine_of(print, ["norm"])
    with pytest.raises(ValueError, match='"fast", which is not a built-in engine'):
        two_norms(x).plan(engines=["fast"])


def test_a_list_of_engines_is_tried_in_order():
    x = np.ones((4, 8), np.float32)
    graph = verglas.Graph()
    graph.output("y", graph.add("rms_norm", x=graph.input("x", x))["y"])
    assert graph.plan(engine=["hopper", "reference", "cpu"]).steps[0].engine == "reference"
    assert graph.plan(engine=("cuda", "cpu")).steps[0].engine == "cpu"
    with pytest.raises(ValueError, match="empty list"):
        graph.plan(engine=[])
