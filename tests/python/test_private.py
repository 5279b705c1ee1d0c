"""PyTorch's private names are in one module, and each does what Verglas expects of it."""

import ast
import contextlib
import weakref
from pathlib import Path

import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

import verglas  # noqa: E402
from verglas.torch import _private  # noqa: E402

# Those that are reached through a tensor, an operator or a node, and not through a module.
MEMBERS = {"_version", "_schema", "_base", "_forward_hooks", "maybe_clear_saved_tensors"}


def private_names(path):
    tree, modules = ast.parse(path.read_text()), {"torch"}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                name = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
                if name.startswith("torch."):
                    modules.add(alias.asname or alias.name)
                    yield from [name] if "._" in name else []
        elif isinstance(node, ast.Attribute):
            is_private = node.attr.startswith("_") and not node.attr.endswith("__")
            if node.attr in MEMBERS or (is_private and ast.unparse(node).split(".")[0] in modules):
                yield ast.unparse(node)


def test_no_other_module_uses_one():
    package = Path(verglas.__file__).parent
    files = [path for path in package.rglob("*.py") if "_benchmarks" not in path.parts]
    users = {str(path.relative_to(package)): names for path in files if (names := set(private_names(path)))}
    assert {"torch._assert_async", "forward_ad._current_level", "x._version"} <= users.pop("torch/_private.py")
    assert users == {}


OBSERVERS = {
    "a function mode": lambda: torch.device("cpu"),
    "a dispatch mode": lambda: FlopCounterMode(display=False),
    "forward mode": torch.autograd.forward_ad.dual_level,
    "the profiler": torch.autograd.profiler.profile,
}


@pytest.mark.parametrize("name", OBSERVERS)
def test_an_observer_is_noticed(name):
    with OBSERVERS[name]():
        assert _private.is_observed()
        assert _private.in_forward_mode() == (name == "forward mode")
    assert not _private.is_observed()


@pytest.mark.parametrize("transform", [torch.func.vmap, lambda f: torch.compile(f, backend="eager", fullgraph=True)])
def test_a_transform_is_noticed(transform):
    assert transform(lambda x: x + _private.is_observed())(torch.zeros(1)).item() == 1


@pytest.mark.parametrize("enabled", [False, True])
def test_autocast_is_noticed(device, enabled):
    with torch.autocast(device) if enabled else contextlib.nullcontext():
        assert _private.is_autocasting() == enabled


def test_versions_dlpack_and_assertions():
    x = torch.ones(3, requires_grad=True)
    _private.increment_versions([x])
    assert _private.version_of(x) == 1
    assert torch.from_dlpack(_private.to_dlpack(x)).data_ptr() == x.data_ptr()
    with pytest.raises(RuntimeError, match="the message"):
        _private.assert_async(torch.tensor(False), "the message")


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_a_hook_is_noticed(kind):
    module = torch.nn.Identity()
    with getattr(module, f"register_{kind}_hook")(print):
        assert _private.has_hooks(module)
    assert not _private.has_hooks(module)


def test_flash_attention_takes_offsets():
    q, offsets = torch.empty(9, 2, 8, device="meta", requires_grad=True), torch.empty(3, device="meta").int()
    o = _private.varlen_attention(q, q, q, offsets, 5, 0.0, None)
    assert torch.autograd.grad(o, q, o)[0].shape == q.shape


def test_the_raw_stream_is_the_current_one(gpu):
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert _private.current_raw_stream(stream.device.index) == stream.cuda_stream


def test_a_node_adopts_its_outputs_and_releases_what_it_saved():
    class Adopt(torch.autograd.Function):
        @staticmethod
        def forward(ctx, outputs, x):
            ctx.save_for_backward(saved := x + 1)
            ctx.saved = weakref.ref(saved)
            return outputs

        @staticmethod
        def backward(ctx, gradient):
            _private.release_saved_tensors(ctx)
            assert ctx.saved() is None
            return None, 2 * gradient

    x, y = torch.ones(1, requires_grad=True), torch.ones(1)
    assert _private.raw_apply(Adopt)((y,), x)[0] is y
    assert torch.autograd.grad(y, x)[0].item() == 2
