"""Mamba-2 and its mixer in PyTorch, and under the signatures of mamba_ssm and cuDNN Frontend."""

import math
from functools import partial
from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

import mamba2_oracle as oracle  # noqa: E402
from mamba2_oracle import CHANNELS, G, H, N, P, W, by_position, mixer_inputs, scan_inputs  # noqa: E402
from torch_checks import assert_same_with_gradients, leaves, normal, opcheck  # noqa: E402

import verglas  # noqa: E402
import verglas.torch as vt  # noqa: E402
from verglas.compat import cudnn, mamba_ssm  # noqa: E402
from verglas.torch import _mamba2_mixer, _mamba2_operators  # noqa: E402

OFFSETS = [0, 1, 1, 6, 75]
scan = partial(vt.mamba2, dt_softplus=True)
mixer = partial(vt.mamba2_mixer, head_size=P, groups=G)
assert_close = partial(torch.testing.assert_close, atol=2e-3, rtol=1e-3)


def check(function, expression, inputs):
    functions = (by_position(x, inputs) for x in (function, expression))
    assert_same_with_gradients(*functions, *inputs.values(), tolerance=3e-4)


@pytest.mark.parametrize("recompute", [False, True])
def test_the_scan_is_the_recurrence(device, engine, recompute):
    options = {"output_final_state": True, "recompute": recompute, "engine": engine}
    ids, limits = torch.arange(140, device=device).view(2, 70) // 33, (0.1, 2)
    ours = partial(scan, **options, dt_min=0.1, dt_max=2, seq_idx=ids)
    check(ours, partial(oracle.recurrence, limits=limits, seq_idx=ids), scan_inputs(device, 2, 70))
    ours = partial(scan, **options, cu_seqlens=torch.tensor(OFFSETS, device=device))
    check(ours, partial(oracle.packed_recurrence, OFFSETS), scan_inputs(device, 1, 75, 4))


def test_repeated_calls_and_new_shapes_take_the_fast_path_rightly(device):
    for tokens in (20, 20, 20, 20, 140, 3):
        check(partial(scan, output_final_state=True), oracle.recurrence, scan_inputs(device, 1, tokens))


@pytest.mark.parametrize(("has_norm", "norm_before_gate"), [(True, False), (True, True), (False, False)])
def test_the_mixer_is_its_three_ops(device, engine, has_norm, norm_before_gate):
    inputs = {name: x for name, x in mixer_inputs(device, 2, 70).items() if has_norm or name != "norm_weight"}
    options = {"norm_before_gate": norm_before_gate}
    check(lambda **x: mixer(**x, **options, engine=engine)[0], lambda **x: oracle.mixer(**x, **options)[0], inputs)


def test_the_mixer_keeps_packed_sequences_apart_and_passes_states_on(device):
    inputs, offsets = mixer_inputs(device, 1, 40), torch.tensor([0, 2, 40], device=device)

    def expected(projection, **x):
        return torch.cat([oracle.mixer(part, **x)[0] for part in projection.split([2, 38], 1)], 1)

    def in_two_calls(projection, **x):
        first, state = mixer(projection[:, :2], **x, output_final_state=True, recompute=True)
        return torch.cat([first, mixer(projection[:, 2:], **x, initial_state=state)[0]], 1)

    check(lambda **x: mixer(**x, cu_seqlens=offsets)[0], expected, inputs)
    check(lambda **x: mixer(**x, seq_idx=(torch.arange(40, device=device) >= 2).int()[None])[0], expected, inputs)
    check(in_two_calls, lambda **x: oracle.mixer(**x)[0], inputs)


def test_the_mixer_serves_a_prompt_and_then_drafts_from_pools(device):
    inputs = mixer_inputs(device, 2, 26)
    expected, projection = oracle.mixer(**inputs)[0], inputs.pop("projection")
    pools = torch.zeros(7, CHANNELS, W + 1, device=device), torch.zeros(7, H, P, N, device=device)
    slots = torch.tensor([[5, 1, 3], [2, 6, 4]], device=device)
    prompt, _ = mixer(projection[:, :20], **inputs, state_pool=(pools[0][..., :3], pools[1]), state_indices=slots[:, 0])
    assert_close(prompt, expected[:, :20])
    for start, accepted in ((20, 1), (22, 2)):
        counts = {"num_accepted_tokens": slots.new_full((2,), accepted), "state_indices": slots}
        y, _ = mixer(projection[:, start : start + 3], **inputs, state_pool=pools, **counts)
        assert_close(y, expected[:, start : start + 3])


def test_the_operators_pass_pytorchs_checks(device):
    for operator, inputs, options in (
        (_mamba2_operators.forward, scan_inputs(device, 2, 9), {"dt_softplus": True}),
        (_mamba2_mixer.forward, mixer_inputs(device, 2, 9), {"head_size": P, "groups": G}),
    ):
        tensors = dict(zip(inputs, leaves(inputs.values()), strict=True))
        opcheck(operator, **tensors, **options, output_saved=True, output_final_state=True)


@pytest.mark.parametrize(("batch", "tokens", "sequences"), [(2, 129, None), (3, 0, None), (1, 300, 3), (1, 300, 0)])
def test_the_fake_of_the_saved_states_is_what_a_gpu_saves(batch, tokens, sequences):
    graph, rows = verglas.Graph(), (batch, tokens)
    shapes = {"x": (*rows, 2, 80), "dt": (*rows, 2), "A": (2,), "B": (*rows, 1, 130), "C": (*rows, 1, 130)}
    specs = {name: ("float16", shape) for name, shape in shapes.items()}
    specs |= {} if sequences is None else {"cu_seqlens": ("int32", (sequences + 1,))}
    values = {name: graph.input(name, verglas.TensorSpec(*spec, device="cuda")) for name, spec in specs.items()}
    saved = graph.spec(graph.add("mamba2", **values, output_saved=True)["saved_states"])
    x = SimpleNamespace(is_cuda=True, shape=shapes["x"], dtype=torch.float16, new_empty=torch.empty)
    fake = _mamba2_operators.empty_saved_states(
        x, None if sequences is None else torch.empty(sequences + 1), 2, 80, 130
    )
    assert (fake.shape, str(fake.dtype)) == (tuple(saved.shape), f"torch.{saved.dtype}")


def test_compiles_once_for_any_packing(device, compile_once):
    def layer(inputs, offsets):
        return vt.mamba2_mixer(**inputs, head_size=P, groups=G, cu_seqlens=offsets)[0]

    compiled = compile_once(layer)
    for offsets in ([0, 5, 21], [0, 1, 1, 140], [0, 2, 3, 9, 20, 21, 30, 300]):
        inputs = mixer_inputs(device, 1, offsets[-1])
        inputs = dict(zip(inputs, leaves(inputs.values()), strict=True))
        results = [function(inputs, torch.tensor(offsets, device=device)) for function in (compiled, layer)]
        torch.testing.assert_close(*([y, *torch.autograd.grad(y.sum(), list(inputs.values()))] for y in results))


def test_autocast_casts_the_activations_alone(device):
    inputs = scan_inputs(device, 1, 20)
    with torch.autocast(device, torch.bfloat16):
        y, state = scan(**inputs, output_final_state=True)
    cast = {name: x.bfloat16() if name in ("x", "B", "C", "z") else x for name, x in inputs.items()}
    torch.testing.assert_close((y, state), scan(**cast, output_final_state=True), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"A": torch.zeros(H, N)}, "Mamba-1, which Verglas does not have"),
        ({"groups": 3}, "groups is 3, but it must divide A's 4 heads"),
        ({"head_size": 64}, r"conv_weight has 64 rows, but it must have H P \+ 2 G N"),
        ({"projection": torch.zeros(1, 5, 99)}, r"projection has shape \[1, 5, 99\]"),
        ({"norm_weight": torch.ones(P)}, r"norm_weight has shape \[8\]"),
    ],
)
def test_the_mixer_names_what_is_wrong(changes, message):
    with pytest.raises(ValueError, match=message):
        mixer(**mixer_inputs("cpu", 1, 5) | changes)


def test_mamba_ssm_scans_chunks(device):
    ids = (torch.arange(70, device=device) >= 30).int()[None]
    options = {"chunk_size": 256, "dt_softplus": True, "seq_idx": ids, "return_final_states": True}

    def ours(initial_state, **x):
        return mamba_ssm.mamba_chunk_scan_combined(**x, initial_states=initial_state, dt_limit=(0.1, 2), **options)

    inputs = scan_inputs(device, 1, 70)
    check(ours, partial(oracle.recurrence, limits=(0.1, 2), seq_idx=ids), inputs)
    *_, states = ours(**inputs, cu_seqlens=torch.tensor([0, 30, 70], device=device), return_varlen_states=True)
    initial = torch.cat([inputs["initial_state"], torch.zeros_like(inputs["initial_state"])])
    assert_close(
        states, oracle.packed_recurrence([0, 30, 70], **inputs | {"initial_state": initial}, limits=(0.1, 2))[1]
    )
    assert ours(**inputs | {"initial_state": inputs["initial_state"].bfloat16()})[1].dtype == torch.float32


def test_mamba_ssm_takes_a_step(device):
    inputs = scan_inputs(device, 3, 1)
    y, final = oracle.recurrence(**inputs)
    pool = inputs.pop("initial_state").flip(0)
    step = {name: x[:, 0] if name in ("x", "dt", "B", "C", "z") else x for name, x in inputs.items()}
    step |= {"dt": step["dt"][..., None].expand(3, H, P), "dt_bias": step["dt_bias"][:, None].expand(H, P)}
    step["A"] = step["A"][:, None, None].expand(H, P, N)

    one_head = {name: x[0] if name in ("A", "D", "dt_bias") else x[:, 0] for name, x in step.items()}
    assert_close(mamba_ssm.selective_state_update(pool.flip(0)[:, 0], **one_head, dt_softplus=True), y[:, 0, 0])
    y[1], final[1], slots = 0, pool[1], torch.tensor([2, -1, 0], device=device)
    assert_close(mamba_ssm.selective_state_update(pool, **step, dt_softplus=True, state_batch_indices=slots), y[:, 0])
    assert_close(pool.flip(0), final)
    for name in ("A", "dt", "dt_bias"):
        with pytest.raises(NotImplementedError, match=f"{name} is not expanded .* Mamba-1"):
            mamba_ssm.selective_state_update(pool, **step | {name: step[name].contiguous()})


@pytest.mark.parametrize("function", [mamba_ssm.selective_scan_fn, mamba_ssm.mamba_inner_fn])
def test_mamba_1_is_refused_by_name(function):
    with pytest.raises(NotImplementedError, match="is Mamba-1, which Verglas does not have"):
        function(torch.zeros(1))


def test_mamba_ssm_runs_the_layer(device):
    inputs = mixer_inputs(device, 2, 20)
    inputs["weight"], inputs["initial_state"] = normal(device, (5, H * P), (2, H, P, N), seed=3)

    def ours(projection, conv_weight, conv_bias, dt_bias, A, D, norm_weight, weight, initial_state):
        tensors = projection, conv_weight, conv_bias, dt_bias, A, D, 128, initial_state
        keywords = {"rmsnorm_weight": norm_weight, "outproj_weight": weight, "headdim": P, "ngroups": G}
        return mamba_ssm.mamba_split_conv1d_scan_combined(*tensors, **keywords, return_final_states=True)

    def expected(weight, **x):
        y, state = oracle.mixer(**x, norm_before_gate=True)
        return y @ weight.T, state

    check(ours, expected, inputs)
    with pytest.raises(NotImplementedError, match="6 columns for an MLP"):
        ours(**inputs | {"projection": torch.nn.functional.pad(inputs["projection"], (6, 0))})


@pytest.mark.parametrize("norm_before_gate", [False, True])
@pytest.mark.parametrize("has_bias", [False, True])
def test_mamba_ssm_normalises_groups(device, norm_before_gate, has_bias):
    inputs = dict(zip(("x", "z", "weight", "bias"), normal(device, (5, 48), (5, 48), (48,), (48,)), strict=True))
    options = {"group_size": 16, "norm_before_gate": norm_before_gate}
    inputs = {name: x for name, x in inputs.items() if has_bias or name != "bias"}
    check(partial(mamba_ssm.rmsnorm_fn, bias=None, **options), partial(oracle.gated_norm, **options), inputs)


def without_batch(inputs):
    return {name: x[0] if name in ("x", "dt", "B", "C", "z") else x for name, x in inputs.items()}


def test_cudnn_scans_packed_sequences(device):
    inputs, offsets = scan_inputs(device, 1, 75, 4), torch.tensor(OFFSETS, device=device)

    def ours(**x):
        y, state = cudnn.mamba2(**without_batch(x), cu_seqlens=offsets, output_final_state=True)
        return y[None], state

    check(ours, partial(oracle.packed_recurrence, OFFSETS), inputs)
    y, final = oracle.packed_recurrence(OFFSETS, **inputs)
    after_a_block = oracle.packed_recurrence([0, 1, 1, 6, 70], **inputs)[1][3:]
    options = {"overwrite_initial_state": True, "checkpoint_every_n_tokens": 64, "checkpoint_after_block": True}
    results = cudnn.mamba2(**without_batch(inputs), cu_seqlens=offsets, **options)
    assert_close(results, (y[0], final, after_a_block))
    assert results[1] is inputs["initial_state"]


def test_cudnn_continues_preceding_ranks_with_checkpoints(device):
    inputs = scan_inputs(device, 1, 75, 1)
    y, final = oracle.packed_recurrence([0, 75], **inputs)
    wanted = torch.cat([oracle.packed_recurrence([0, end], **inputs)[1] for end in (6, 70)])
    x, dt, A, B, *_ = (given := without_batch(inputs)).values()
    h, m = cudnn.mamba2_summary(x, dt, A, B, torch.tensor([0, 2, 6], device=device), dt_bias=given["dt_bias"])
    given |= {name: given[name][6:].requires_grad_() for name in ("x", "dt", "B", "C", "z")}
    options = {"preceding_state_update": h, "preceding_transition": m, "checkpoint_every_n_tokens": 64}
    results = cudnn.mamba2(**given, cu_seqlens=torch.tensor([0, 69], device=device), output_final_state=True, **options)
    assert_close(results, (y[0, 6:], final, wanted, wanted[:1]))
    assert results[0].requires_grad


def test_cudnn_summarises(device):
    inputs, offsets = scan_inputs(device, 1, 75, 4), torch.tensor(OFFSETS, device=device)
    initial, d_y = inputs["initial_state"].requires_grad_(), inputs.pop("z")
    y, final = oracle.packed_recurrence(OFFSETS, **inputs)
    (d_initial,) = torch.autograd.grad([y, final], initial, [d_y, initial.detach()])
    x, dt, A, B, C, _, dt_bias, _ = without_batch(inputs).values()
    logs = (A * torch.nn.functional.softplus(dt + dt_bias)).tensor_split(OFFSETS[1:-1])
    transition = torch.stack([part.sum(0) for part in logs]) / math.log(2)

    assert_close(
        cudnn.mamba2_summary(x, dt, A, B, offsets, initial_state=initial, dt_bias=dt_bias), (final, transition)
    )
    options = {"d_final_state": initial, "dt_bias": dt_bias, "output_transition": True}
    assert_close(cudnn.mamba2_summary_bwd(d_y[0], dt, A, C, offsets, **options), (d_initial, transition))
    with pytest.raises(ValueError, match="initial_state has shape"):
        cudnn.mamba2_summary(x, dt, A, B, offsets, initial_state=initial[:1])
    with pytest.raises(ValueError, match="d_final_state has shape"):
        cudnn.mamba2_summary_bwd(d_y[0], dt, A, C, offsets, d_final_state=initial[:1])
