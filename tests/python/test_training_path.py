"""An eager call that needs gradients skips the dispatcher, and autograd cannot tell."""

import contextlib
import itertools
import weakref
from functools import partial

import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts  # noqa: E402
from torch_checks import leaves, normal  # noqa: E402

import verglas.torch as vt  # noqa: E402
from verglas import _core  # noqa: E402
from verglas.torch._runtime import runtime  # noqa: E402

RAW = dict.fromkeys(("use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel"), True)


def moe(x, weights, gate_up, down, **options):
    return (vt.moe(x, torch.arange(2, device=x.device).repeat(len(x), 1), weights, gate_up, down, **options),)


CALLS = {
    "norm": (vt.add_rms_norm, (3, 8), (3, 8), (8,)),
    "convolution": (partial(vt.causal_conv1d, activation="silu", output_final_state=True), (2, 5, 8), (8, 4), (8,)),
    "delta rule": (partial(vt.gated_delta_net, **RAW, output_final_state=True), *[(1, 5, 2, 8)] * 3, *[(1, 5, 2)] * 2),
    "mixer": (lambda *x: vt.delta_mixer(*x, k_heads=1, key_size=8)[:1], (1, 5, 34), (24, 4), (1,), (1,), (8,)),
    "moe": (moe, (5, 16), (5, 2), (2, 32, 16), (2, 16, 16)),
}


@pytest.fixture(params=CALLS)
def case(request, device):
    """A function that the fast path already knows, and new tensors for it."""
    function, *shapes = CALLS[request.param]
    for _ in range(2):
        step(function, leaves(normal(device, *shapes)))
    return function, leaves(normal(device, *shapes, seed=1))


def step(function, tensors, used=slice(None)):
    outputs = function(*tensors)[used]
    wanted = [x for x in tensors if x.requires_grad]
    return outputs, torch.autograd.grad(outputs, wanted, [y.detach().cos() for y in outputs], materialize_grads=True)


def dispatched(function):
    def call(*tensors):
        with torch.device("cpu"):  # A mode.
            outputs = function(*tensors)
        assert "GeneratedBackwardFor_verglas" in outputs[0].grad_fn.name()
        return outputs

    return call


assert_equal = partial(torch.testing.assert_close, atol=0, rtol=0)


def test_a_repeated_call_skips_python_and_gives_the_same_bits(case):
    function, tensors = case
    before = runtime.lookups
    results = step(function, tensors)
    assert runtime.lookups == before
    assert_equal(results, step(dispatched(function), tensors))


def test_a_new_shape_skips_python_and_gives_the_same_bits(case):
    function, tensors = case
    axis = 0 if tensors[0].dim() == 2 else 1
    for copies, used in itertools.product((2, 3), (slice(None), slice(-1, None))):
        is_by_token = [x.shape[: axis + 1] == tensors[0].shape[: axis + 1] for x in tensors]
        longer = leaves(
            [
                torch.cat([x.detach()] * copies, axis) if flag else x.detach()
                for x, flag in zip(tensors, is_by_token, strict=True)
            ]
        )
        before = runtime.lookups
        results = step(function, longer, used)
        assert runtime.lookups == before or used != slice(None)
        assert_equal(results, step(dispatched(function), longer, used))
    with pytest.raises(ValueError, match=r"has shape|size|channels"):
        function(tensors[0][..., 1:], *tensors[1:])


def test_each_layout_of_the_gradient_has_its_own_plan(case):
    function, tensors = case
    y = function(*tensors)[0].detach()
    for d_y in [y.cos(), y.sin(), y.mT.contiguous().mT, y.new_ones(1).expand_as(y)] * 2:
        expected = torch.autograd.grad(dispatched(function)(*tensors)[0], tensors, d_y)
        assert_equal(torch.autograd.grad(function(*tensors)[0], tensors, d_y), expected)


def test_a_mode_sees_the_backward_operator(case):
    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            seen.append(str(function))
            return function(*arguments, **keywords or {})

    function, tensors = case
    outputs, seen = function(*tensors), []
    with Watcher():
        torch.autograd.grad(outputs, tensors, [y.detach().cos() for y in outputs])
    assert any(name.startswith("verglas.") and "backward" in name for name in seen)


def test_any_inputs_may_be_frozen_and_any_output_unused(case):
    function, tensors = case
    for used in (slice(1), slice(-1, None)):
        _, expected = step(dispatched(function), tensors, used)
        for trained in list(itertools.product([False, True], repeat=len(tensors)))[1:] * 3:
            some = [x.detach().requires_grad_(flag) for x, flag in zip(tensors, trained, strict=True)]
            torch.testing.assert_close(step(function, some, used)[1], tuple(itertools.compress(expected, trained)))


def test_an_input_that_changes_before_backward_is_caught(case):
    function, tensors = case
    y = function(*tensors)[0]
    with torch.no_grad():
        tensors[-1].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_graph_serves_twice_only_if_it_is_retained(case):
    function, tensors = case
    loss = function(*tensors)[0].sum()
    assert_equal(torch.autograd.grad(loss, tensors, retain_graph=True), torch.autograd.grad(loss, tensors))
    with pytest.raises(RuntimeError, match="through the graph a second time"):
        loss.backward()


def test_saved_tensor_hooks_get_all_that_is_kept(case):
    function, tensors = case
    expected = step(function, tensors)
    copies = [x.clone() for x in tensors]
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x):
        outputs = function(*copies)
    with torch.no_grad():
        for x in copies:
            x.fill_(torch.nan)
    assert_equal(torch.autograd.grad(outputs, tensors, [y.detach().cos() for y in outputs]), expected[1])


@pytest.mark.parametrize("kind", ["reentrant", "plain", "selective"])
def test_activation_checkpointing(case, kind):
    function, tensors = case
    expected = torch.autograd.grad(function(*tensors)[0].square().sum(), tensors)
    contexts = {"context_fn": partial(create_selective_checkpoint_contexts, [])} if kind == "selective" else {}
    checkpoint(function, *tensors, use_reentrant=kind == "reentrant", **contexts)[0].square().sum().backward()
    assert_equal(tuple(x.grad for x in tensors), expected)


def test_a_checkpoint_may_be_recomputed_on_the_other_path(case):
    function, tensors = case
    expected = torch.autograd.grad(function(*tensors)[0].sum(), tensors)
    contexts = contextlib.nullcontext(), torch.device("cpu")
    y = checkpoint(function, *tensors, use_reentrant=False, context_fn=lambda: contexts)[0]
    assert_equal(torch.autograd.grad(y.sum(), tensors), expected)


def test_a_second_derivative_is_refused(case):
    function, tensors = case
    (gradient,) = torch.autograd.grad(function(*tensors)[0].sum(), tensors[0], create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        gradient.sum().backward()


def test_no_tensor_outlives_its_graph(case):
    function, tensors = case
    for _ in range(2):  # A new kind of call, and then a known one.
        copies = [x.clone() for x in tensors[:-1]] + [tensors[-1].detach()]
        references = [weakref.ref(x) for x in (*copies, *function(*copies))]
        del copies
        assert [x() for x in references] == [None] * len(references)


def test_moe_frees_its_pre_activation_between_its_backward_plans(device):
    def watch(x):
        if x.shape == (14, 32):
            weakref.finalize(x.untyped_storage(), lambda: freed_after.append(runtime.lookups - before))
        return x

    freed_after, unusual = [], {"activation": "clamped_swiglu", "limit": 6.125}
    for _ in range(2):  # No other call has this limit, so the first backward pass is new, and the second is recorded.
        with torch.autograd.graph.saved_tensors_hooks(watch, lambda x: x):
            (y,) = moe(*leaves(normal(device, (7, 16), (7, 2), (2, 32, 16), (2, 16, 16))), **unusual)
        before = runtime.lookups
        y.sum().backward()
    assert freed_after == [1, 1]


def test_a_repeated_backward_pass_frees_each_tensor_after_its_last_use():
    def empty(*shape, **keywords):
        if shape == (3, 8):
            alive.append(first() is not None)
        return torch.empty(*shape, **keywords)

    def norm_twice(_, tensors):
        y = own.call("rms_norm", {"x": tensors.pop()}, {}, None)["y"]
        return own.call("rms_norm", {"x": y}, {}, None)["y"]

    own = _core._Runtime(
        tensor_types=[torch.Tensor],
        dtype_type=torch.dtype,
        placement=lambda dtype, _: ({"dtype": getattr(torch, dtype)}, None),
        empty=empty,
        empty_strided=torch.empty_strided,
        current_stream=None,
        threads=lambda: 1,
        mark_written=list,
        to_dlpack=torch.utils.dlpack.to_dlpack,
    )
    cached, alive = _core._FastPath(own, norm_twice, False), []
    for _ in range(2):
        tensors = [torch.full((3, 8), 2.0)]
        first = weakref.ref(tensors[0])
        torch.testing.assert_close(cached.consume((), (), tensors), torch.ones(3, 8))
    assert (own.lookups, alive) == (2, [True, False] * 2)


def test_a_subclass_sees_the_operator(device):
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, arguments=(), keywords=None):
            seen.append(str(function))
            return super().__torch_function__(function, types, arguments, keywords)

    x, weight = leaves(normal(device, (3, 8), (8,)))
    vt.rms_norm(x, weight)
    assert type(vt.rms_norm(x.as_subclass(Watched), weight)) is Watched
    assert "verglas.rms_norm.default" in seen


def test_each_autocast_dtype_is_a_call_of_its_own(device):
    x, weight = leaves(normal(device, (2, 5, 8), (8, 4)))
    for dtype in (torch.bfloat16, torch.float16, None) * 2:
        with torch.autocast(device, dtype, enabled=dtype is not None):
            y, _ = vt.causal_conv1d(x.bfloat16(), weight)
        assert y.dtype == (dtype or torch.bfloat16)
        assert torch.autograd.grad(y.sum(), x)[0].dtype == torch.float32


def test_an_option_that_the_dispatcher_converts_is_not_remembered(device):
    x, weight = leaves(normal(device, (3, 8), (8,)))
    for eps in (1.0, 2.0):
        expected = step(lambda *a, eps=eps: [vt.rms_norm(*a, eps=eps, zero_centered=True)], (x, weight))
        assert_equal(step(lambda *a, eps=eps: [vt.rms_norm(*a, eps=eps, zero_centered=1)], (x, weight)), expected)
        assert_equal(step(lambda *a, eps=eps: [vt.rms_norm(*a, eps=eps, zero_centered=1)], (x, weight)), expected)
        with torch.no_grad():
            assert_equal(vt.rms_norm(x, weight, eps=torch.tensor(eps), zero_centered=True), expected[0][0])


def test_a_training_step_can_be_captured(gpu):
    function, *shapes = CALLS["delta rule"]
    tensors = leaves(normal(gpu, *shapes))
    with torch.cuda.stream(torch.cuda.Stream()):
        step(function, leaves(tensors))
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step(function, tensors)
    with torch.no_grad():
        tensors[2].neg_()
    graph.replay()
    assert_equal(captured, step(function, leaves(tensors)))
