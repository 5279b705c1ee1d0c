"""The plug-ins on stand-ins that hold the servers' pools and metadata. tests/servers has the real servers."""

import importlib.metadata
import logging
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

from stored_formats import LAYOUTS  # noqa: E402

import verglas  # noqa: E402
import verglas.torch as vt  # noqa: E402
from verglas.integrations._servers import Server, experts  # noqa: E402
from verglas.integrations.sglang import _mixers as sglang_mixers  # noqa: E402
from verglas.integrations.vllm import _experts as vllm_experts  # noqa: E402
from verglas.integrations.vllm import _mixers as vllm_mixers  # noqa: E402

KINDS = ["gdn", "kda", "mamba2"]
HEADS, SIZE, DRAFTS, SLOTS = 2, 128, 4, 24
INNER = HEADS * SIZE
CHANNELS = {"gdn": 2 * SIZE + INNER, "kda": 3 * INNER, "mamba2": INNER + 2 * SIZE}
GATES = {"gdn": HEADS, "kda": INNER, "mamba2": 0}


def test_unless_asked_for_they_import_nothing():
    code = """if True:
        import pkgutil, re, sys
        points = re.findall(r'"(verglas.integrations.\\w+:\\w+)"', open("pyproject.toml").read())
        assert len(points) == 2
        for point in points:
            pkgutil.resolve_name(point)()
        assert not {"torch", "numpy", "vllm", "sglang"} & sys.modules.keys()
    """
    environment = os.environ | {"PYTHONPATH": str(Path(verglas.__file__).parents[1]), "VERGLAS_SGLANG": "0"}
    environment.pop("VERGLAS_VLLM", None)
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], env=environment, check=True)


@pytest.mark.parametrize(
    ("setting", "installed", "line"),
    [("1", "2.3.1+cu130", None), ("1", "2.30.0", "it knows version 2.3, not 2.30.0"), ("on", "2.3.0", "1 or 0")],
)
def test_an_unknown_version_or_setting_is_logged_once(setting, installed, line, monkeypatch, caplog):
    monkeypatch.setenv("VERGLAS_SOME", setting)
    monkeypatch.setattr(importlib.metadata, "version", lambda name: installed)
    with caplog.at_level(logging.WARNING):
        assert [Server("Some", "2.3").is_asked_for() for _ in range(2)] == [line is None] * 2
    assert [line in message for message in caplog.messages] == ([] if line is None else [True])


def test_a_server_without_a_package_is_left(monkeypatch, caplog):
    monkeypatch.setenv("VERGLAS_UNPACKAGED", "1")
    assert not Server("Unpackaged", "2.3").is_asked_for()
    assert caplog.messages == ["Verglas leaves every layer to Unpackaged: it knows version 2.3, not this one"]


def test_weights_that_would_be_misread_are_left():
    assert "96 long" in experts.why_integers_are_left(4, 96)
    assert "8 bits" in experts.why_integers_are_left(8, 128)
    assert "not whole blocks" in experts.why_blocks_are_left([128, 128], 96)
    assert "desc_act" in experts.why_gptq_is_left(
        SimpleNamespace(is_sym=True, weight_bits=4, group_size=32, desc_act=1)
    )
    assert "repacked" in experts.why_experts_are_left("qwen3_next", 8, "sharded_state")
    assert experts.activation_options("silu", 1.702, 7.0) is None


class Layer:
    """Has a server's names for the parameters and sizes of every kind of layer."""

    tp_size, beta_scale, gate_lower_bound, lower_bound, bias, layer_id = 1, 1.0, -5.0, -5.0, None, 0
    head_dim = head_k_dim = head_v_dim = ssm_state_size = SIZE
    num_v_heads = local_num_heads = HEADS
    v_dim = INNER

    def __init__(self, kind, device):
        torch.manual_seed(0)
        self.kind, self.device, self.conv_dim = kind, device, CHANNELS[kind]
        self.num_k_heads = 1 if kind == "gdn" else HEADS
        self.conv1d = SimpleNamespace(weight=self.normal(self.conv_dim, 1, 4) / 2, bias=None)
        self.conv_weights = self.conv1d.weight[:, 0]
        self.A_log, self.D = self.normal(2, HEADS).float()
        self.A, self.dt_bias = -self.A_log.exp(), self.normal(GATES[kind] or HEADS).float() - 4
        self.norm = self.o_norm = SimpleNamespace(weight=self.normal(SIZE), eps=1e-6, activation="silu")

    def normal(self, *shape):
        return torch.randn(shape).to(self.device, torch.bfloat16)

    def tokens(self, count):
        """Projections: the convolution's channels, z, beta or dt, and g."""
        return self.normal(count, self.conv_dim + INNER + HEADS + GATES[self.kind])

    def split(self, x):
        return x.split([self.conv_dim, INNER, HEADS, GATES[self.kind]], 1)

    def integers(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def offsets(self, lengths):
        return self.integers([0, *lengths]).cumsum(0, dtype=torch.int32)


def assert_near(actual, expected):
    assert (actual.float() - expected.float()).norm() < 0.02 * expected.float().norm()


def captured(step, device):
    """`step` takes no arguments and returns a tensor. On a GPU, the result replays a graph of it."""
    step()
    if device == "cpu":
        return step
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step()
    return lambda: graph.replay() or result


class VllmLayer(Layer):
    verglas_channels_first = verglas_batch_invariant = False

    def __init__(self, kind, device, pool_dtype):
        super().__init__(kind, device)
        conv_bytes, bytes_ = 2 * (2 + DRAFTS) * self.conv_dim, INNER * SIZE * pool_dtype.itemsize
        pages = torch.full((SLOTS, conv_bytes + bytes_ + 512), 255, dtype=torch.uint8, device=device)  # NaN.
        conv_pool, pool, _ = pages.split([conv_bytes, bytes_, 512], 1)
        self.kv_cache = (
            conv_pool.view(torch.bfloat16).unflatten(1, (2 + DRAFTS, -1)),
            pool.view(pool_dtype).unflatten(1, (HEADS, SIZE, SIZE)),
        )

    def split_ba(self, ba):
        return ba.chunk(2, 1)

    def run(self, x, metadata):
        self.verglas_metadata = lambda: metadata
        out, (qkv, z, b, g) = x.new_empty(len(x), HEADS, SIZE), self.split(x)
        if self.kind == "gdn":
            self._forward_core_fused_norm_packed(x[:, : -2 * HEADS], x[:, -2 * HEADS :], out)
        elif self.kind == "kda":
            self._forward(qkv, g.unflatten(1, (HEADS, SIZE))[None], z.unflatten(1, (HEADS, SIZE)), b[None], out[None])
        else:
            self.conv_ssm_forward(x[:, : self.conv_dim + HEADS], out.flatten(1))
        return out

    def metadata(self, drafts=(), prompts=(), drafts_first=True):
        """Drafts are (length, first of its slots, accepted), and prompts (length, slot, resumes, offset, its slot)."""
        m = SimpleNamespace(num_spec_decodes=len(drafts), num_prefills=len(prompts), num_decodes=0)
        lengths, firsts, accepted = zip(*drafts, strict=True) if drafts else ((), (), ())
        m.spec_query_start_loc = m.query_start_loc_d = self.offsets(lengths)
        m.spec_state_indices_tensor = self.integers([[x and x + t for t in range(DRAFTS)] for x in firsts])
        m.state_indices_tensor_d, m.num_accepted_tokens = m.spec_state_indices_tensor, self.integers(accepted)
        m.num_decode_tokens = sum(lengths)
        if prompts:
            lengths, slots, resumes, *checkpoint = map(self.integers, zip(*prompts, strict=True))
            m.non_spec_query_start_loc = m.query_start_loc_p = self.offsets(lengths.tolist())
            m.non_spec_state_indices_tensor = m.state_indices_tensor_p = slots[:, None].repeat(1, DRAFTS)[:, 0]
            m.has_initial_state = m.has_initial_states_p = resumes.bool()
            m.checkpoint = m.checkpoint_meta = SimpleNamespace(
                checkpoint_offsets=checkpoint[0], state_indices=checkpoint[1]
            )
            tokens = torch.arange(m.num_decode_tokens + int(lengths.sum()), device=self.device)
            tokens = tokens if drafts_first else tokens.roll(m.num_decode_tokens)
            m.spec_token_indx, m.non_spec_token_indx = tokens.tensor_split([m.num_decode_tokens])
        m.num_decodes = len(drafts) if self.kind == "mamba2" else 0
        return m


def vllm_layer(kind, device, pool_dtype=torch.float32):
    methods = {"gdn": vllm_mixers.GatedDeltaNet, "kda": vllm_mixers.KimiDeltaAttention, "mamba2": vllm_mixers.Mamba2}
    return type("Layer", (VllmLayer, methods[kind]), {})(kind, device, pool_dtype)


@pytest.mark.parametrize("pool_dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_vllm_prompts_checkpoints_and_drafts(kind, pool_dtype, device):
    layer = vllm_layer(kind, device, pool_dtype)
    a, b, rejected = layer.tokens(100), layer.tokens(20), layer.tokens(2)
    c = torch.cat([a[:64], layer.tokens(30)])
    whole_a, whole_b, whole_c = (layer.run(x, None) for x in (a, b, c))

    y = layer.run(torch.cat([b[:1], a[:90]]), layer.metadata(prompts=[(1, 5, False, 0, 0), (90, 1, False, 64, 9)]))
    assert_near(y, torch.cat([whole_b[:1], whole_a[:90]]))

    # c resumes from a's checkpoint. Only the delta rule's layers may have their drafts behind a prompt.
    parts, expected = [torch.cat([a[90:92], rejected, b[1:3]]), c[64:]], whole_c[64:]
    first = kind == "mamba2"
    metadata = layer.metadata([(4, 1, 1), (2, 5, 1)], [(30, 9, True, 0, 0)], drafts_first=first)
    y = layer.run(torch.cat(parts if first else parts[::-1]), metadata).roll(0 if first else 6, 0)
    assert_near(y[[0, 1, 4, 5]], torch.cat([whole_a[90:92], whole_b[1:3]]))
    assert_near(y[6:], expected)

    x, metadata = layer.tokens(12), layer.metadata([(4, 0, 1)] * 3)
    step = captured(lambda: layer.run(x, metadata), device)
    live = layer.metadata([(3, 5, 2), (4, 1, 2), (0, 0, 1)])
    for name in ("spec_query_start_loc", "spec_state_indices_tensor", "num_accepted_tokens"):
        getattr(metadata, name).copy_(getattr(live, name))
    x[:7] = torch.cat([b[3:6], a[92:96]])
    assert_near(step()[:7], torch.cat([whole_b[3:6], whole_a[92:96]]))


@pytest.mark.parametrize("kind", KINDS)
def test_vllm_replays_a_decode_step_with_other_requests(kind, device):
    layer = vllm_layer(kind, device)
    x, slots, requests = layer.tokens(3), layer.integers([0, 0, 0]), layer.tokens(20).view(2, 10, -1)
    metadata = SimpleNamespace(num_spec_decodes=0, num_prefills=0, num_decodes=3, num_accepted_tokens=None)
    vars(metadata).update(num_actual_tokens=3, num_decode_tokens=3)
    vars(metadata).update(non_spec_state_indices_tensor=slots, state_indices_tensor_d=slots[:, None])
    step = captured(lambda: layer.run(x, metadata), device)

    layer.run(requests[:, :8].flatten(0, 1), layer.metadata(prompts=[(8, 7, False, 0, 0), (8, 3, False, 0, 0)]))
    wholes = torch.stack([layer.run(request, None) for request in requests])
    for t, order in ((8, [0, 1]), (9, [1, 0])):
        x[:2], slots[:2] = requests[order, t], layer.integers([7, 3])[order]
        assert_near(step()[:2], wholes[order, t])


class SglangLayer(Layer):
    """It stands in for the backend too."""

    def __init__(self, kind, device, *, is_chain=False):
        super().__init__(kind, device)
        lay_out = (lambda x: x.mT.contiguous()) if kind == "kda" else (lambda x: x)
        windows = lay_out(self.normal(3, DRAFTS, self.conv_dim, 3))
        if is_chain and kind != "kda":  # A chain's windows overlap.
            windows = self.normal(3, self.conv_dim, DRAFTS + 2).unfold(2, 3, 1).transpose(1, 2)
        self.cache = SimpleNamespace(
            conv=[lay_out(self.normal(SLOTS, self.conv_dim, 3))],
            temporal=self.normal(SLOTS, HEADS, SIZE, SIZE).float(),
            intermediate_conv_window=[windows],
            intermediate_ssm=self.normal(3, DRAFTS, HEADS, SIZE, SIZE).float(),
        )
        self.draft_rows, self.tracked_decodes = self.integers([2, 0, 1]), 0
        self.mixers = sglang_mixers.Mixers(self, lambda batch, slots: self.draft_rows, batch_invariant=False)

    def state_layer_cache(self, layer_id):
        return self.cache

    def _track_mamba_state_decode(self, *arguments):
        self.tracked_decodes += 1

    def prepare(self, mode, lengths, slots, prefixes=(), tracks=None, tree=(None, None)):
        """A track is (offset, slot), or (-1, any slot) for none."""
        offsets, targets = map(self.integers, zip(*tracks, strict=True)) if tracks else (self.integers([]), None)
        self.forward_metadata = SimpleNamespace(
            query_start_loc=self.offsets(lengths), mamba_cache_indices=self.integers(slots)
        )
        vars(self.forward_metadata).update(has_mamba_track_mask=bool(tracks), mamba_track_indices=targets)
        vars(self.forward_metadata).update(retrieve_next_token=tree[0], retrieve_next_sibling=tree[1])
        mode = SimpleNamespace(
            is_decode_or_idle=lambda x=mode: x == "decode", is_target_verify=lambda x=mode: x == "verify"
        )
        self.batch = SimpleNamespace(
            forward_mode=mode, logical_forward_mode=mode, extend_prefix_lens=self.integers(prefixes)
        )
        vars(self.batch).update(mamba_track_mask=offsets > 0, mamba_track_aligned_lens=lambda: offsets)
        self.batch.spec_info = SimpleNamespace(draft_token_num=DRAFTS)

    def run(self, x):
        qkv, z, b, g = self.split(x)
        if self.kind == "mamba2":
            return self.mixers.mamba2(self, 0, self.batch, x[:, : self.conv_dim + HEADS])
        if self.kind == "gdn" and self.batch.forward_mode.is_decode_or_idle():
            y, gate = self.mixers.packed_gated_delta_net(self, self.batch, x[:, : -2 * HEADS], x[:, -2 * HEADS :])
            assert (gate.data_ptr(), gate.shape) == (z.data_ptr(), y.shape[1:])
            return y[0]
        b = b[None] if self.kind == "kda" else b
        return self.mixers.delta_rule(self, self.batch, qkv, g, b, None, is_kda=self.kind == "kda")[0]

    def alone(self, x, slot=SLOTS - 1):
        self.prepare("extend", [len(x)], [slot], [0])
        return self.run(x)


@pytest.mark.parametrize("kind", KINDS)
def test_sglang_prompts_tracked_prefixes_and_replayed_decodes(kind, device):
    layer = SglangLayer(kind, device)
    a, b, x = layer.tokens(100), layer.tokens(10), layer.tokens(3)
    whole_a, whole_b, untouched = layer.alone(a), layer.alone(b), layer.cache.temporal[6].clone()
    layer.prepare("decode", [1, 1, 1], [-1, -1, -1])
    state, step = (layer.forward_metadata, layer.batch), captured(lambda: layer.run(x), device)
    assert layer.tracked_decodes > 0

    layer.prepare("extend", [9, 90, 0], [2, 3, 0], [0, 0, 0], tracks=[(-1, 6), (64, 7), (-1, 0)])
    assert_near(layer.run(torch.cat([b[:9], a[:90]])), torch.cat([whole_b[:9], whole_a[:90]]))
    assert torch.equal(layer.cache.temporal[6], untouched)

    layer.forward_metadata, layer.batch = state
    layer.forward_metadata.mamba_cache_indices.copy_(layer.integers([7, 2, 3]))
    x.copy_(torch.stack([a[64], b[9], a[90]]))
    assert_near(step(), torch.stack([whole_a[64], whole_b[9], whole_a[90]]))


@pytest.mark.parametrize("is_chain", [True, False], ids=["chain", "tree"])
@pytest.mark.parametrize("kind", KINDS)
def test_sglang_replays_drafts_that_equal_each_path_alone(kind, is_chain, device):
    layer = SglangLayer(kind, device, is_chain=is_chain)
    prompt, x = layer.tokens(9), layer.tokens(2 * DRAFTS)
    tree = (None, None) if is_chain else layer.integers([[[0] * DRAFTS] * 2] * 2)
    layer.prepare("verify", [DRAFTS, DRAFTS], [-1, -1], tree=tree)
    state, step = (layer.forward_metadata, layer.batch), captured(lambda: layer.run(x), device)

    layer.alone(prompt, slot=4)
    before = layer.cache.temporal[4].clone(), layer.cache.conv[0][4].clone()
    layer.forward_metadata, layer.batch = state
    layer.forward_metadata.mamba_cache_indices[0] = 4
    if not is_chain:
        tree[:, 0] = layer.integers([[1, 3, -1, -1], [-1, 2, -1, -1]])
    y = step().clone()
    assert all(map(torch.equal, before, (layer.cache.temporal[4], layer.cache.conv[0][4])))
    for path in ([0], [0, 1], [0, 1, 2], [0, 1, 2, 3]) if is_chain else ([0], [0, 1], [0, 2], [0, 1, 3]):
        assert_near(y[path[-1]], layer.alone(torch.cat([prompt, x[path]]))[-1])
        assert_near(layer.cache.intermediate_ssm[2, path[-1]], layer.cache.temporal[-1])
        assert torch.equal(layer.cache.intermediate_conv_window[0][2, path[-1]], layer.cache.conv[0][-1])


@pytest.mark.parametrize("count", [1, 2, 5, 33])
def test_parents_from_first_children_and_next_siblings(count):
    torch.manual_seed(count)
    parents = [[-1] + [0 if is_flat else int(torch.randint(t, ())) for t in range(1, count)] for is_flat in (0, 0, 1)]

    def first_after(row, parent, start):
        return next((t for t in range(start + 1, count) if row[t] == parent), -1)

    children = [[first_after(row, t, t) for t in range(count)] for row in parents]
    siblings = [[first_after(row, row[t], t) for t in range(count)] for row in parents]
    assert sglang_mixers.parents_of(torch.tensor(children), torch.tensor(siblings)).tolist() == parents


@pytest.mark.parametrize("layout", ["fp8 small blocks", "modelopt", "gptq", "awq"])
def test_experts_replay_with_other_routing_and_reloaded_weights(layout, device):
    torch.manual_seed(0)
    layer, served = torch.nn.Module(), experts.Experts({"activation": "swiglu"})

    def load():
        values = []
        for prefix, shape in (("w13", (128, 128)), ("w2", (128, 64))):
            stored, matrices = zip(*(LAYOUTS[layout][1](torch.randn(shape) / 8) for _ in range(3)), strict=True)
            for name in stored[0]:
                stacked = torch.stack([tensors[name] for tensors in stored]).to(device)
                setattr(layer, f"{prefix}_{name}", torch.nn.Parameter(stacked, requires_grad=False))
            values.append(torch.stack(matrices).to(device, torch.bfloat16))
        served.load(layer)
        return values

    load()
    x, weights = torch.randn(5, 128).to(device, torch.bfloat16), torch.rand(5, 2).to(device)
    ids = torch.full((5, 2), -1, dtype=torch.int32, device=device)
    step, values = captured(lambda: served(layer, x, ids, weights), device), load()
    ids[:4] = torch.rand(4, 3).topk(2).indices
    assert_near(step(), vt.moe(x, ids, weights, *values))
    assert layout not in ("gptq", "awq") or layer.w13_qweight.numel() == 0


F = torch.nn.functional
ACTIVATIONS = {
    ("silu", None, None): lambda gate, value: F.silu(gate) * value,
    ("gelu", None, None): lambda gate, value: F.gelu(gate) * value,
    ("gelu_tanh", None, None): lambda gate, value: F.gelu(gate, approximate="tanh") * value,
    ("situ", 2.0, 3.0): lambda gate, value: 2 * (gate / 2).tanh() * gate.sigmoid() * 3 * (value / 3).tanh(),
}


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda x: x[0])
def test_a_rank_of_vllm_adds_only_its_own_experts(activation):
    torch.manual_seed(0)
    layer, method = torch.nn.Module(), vllm_experts.Method()
    layer.w13_weight, layer.w2_weight = torch.randn(1, 16, 8), torch.randn(1, 8, 8)
    layer.expert_map = torch.tensor([-1, 0], dtype=torch.int32)
    method.verglas_experts = experts.Experts(experts.activation_options(*activation))
    method.process_weights_after_loading(layer)
    x, ids = torch.randn(3, 8), torch.tensor([[1], [0], [-1]], dtype=torch.int32)
    y = method.apply(layer=layer, x=x, topk_weights=torch.ones(3, 1), topk_ids=ids, shared_experts=None)
    torch.testing.assert_close(
        y[0], layer.w2_weight[0] @ ACTIVATIONS[activation](*(layer.w13_weight[0] @ x[0]).chunk(2))
    )
    assert not y[1:].any()
