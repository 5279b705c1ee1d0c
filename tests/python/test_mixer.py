"""`delta_mixer` against the convolution, the delta rule and the norm, called one by one."""

import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed")

from torch_checks import leaves, normal, opcheck  # noqa: E402

import verglas.torch as vt  # noqa: E402
from verglas.torch._mixer import mixer  # noqa: E402

H, K, HV, V, W = 2, 8, 4, 12, 4
C = 2 * H * K + HV * V
RAW = dict.fromkeys(("use_qk_l2norm_in_kernel", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel"), True)
PROJECTIONS = ("z", "q", "k", "v", "beta", "g")
VARIANTS = pytest.mark.parametrize("variant", ["gated_delta_net", "kimi_delta_attention"])
LAYOUTS = pytest.mark.parametrize("separate", ["", "z g", "z beta g", "q k v", "z q k v beta g"])


def operands(device, batch, tokens, variant="gated_delta_net"):
    gates = HV if variant == "gated_delta_net" else HV * K
    widths = (HV * V, H * K, H * K, HV * V, HV, gates)
    shapes = {name: (batch, tokens, width) for name, width in zip(PROJECTIONS, widths, strict=True)}
    shapes |= {"conv_weight": (C, W), "conv_bias": (C,), "A_log": (HV,), "dt_bias": (gates,), "norm_weight": (V,)}
    return dict(zip(shapes, normal(device, *shapes.values()), strict=True))


def states(device, count, length=W - 1):
    return tuple(normal(device, (count, C, length), (count, HV, K, V), seed=2))


def as_one_op(x, separate="", **keywords):
    packed = [name for name in PROJECTIONS if name not in separate.split()]
    projection = torch.cat([x[name] for name in packed], 2) if packed else None
    others = {name: tensor for name, tensor in x.items() if name not in packed}
    return vt.delta_mixer(projection, **others, k_heads=H, key_size=K, **keywords)


def op_by_op(x, variant="gated_delta_net", eps=1e-6, gate_activation="silu", **keywords):
    shared = ("cu_seqlens", "output_final_state", "null_slot", "has_initial_state", "num_accepted_tokens")
    of_conv = {name: keywords[name] for name in shared if name in keywords}
    for name in {"initial_state", "state_pool"} & keywords.keys():
        of_conv[name], keywords[name] = keywords[name]
    if (slots := keywords.get("state_indices")) is not None:
        of_conv["state_indices"] = slots if slots.dim() == 1 else slots[:, 0]
    qkv = torch.cat([x["q"], x["k"], x["v"]], 2)
    qkv, conv_state = vt.causal_conv1d(qkv, x["conv_weight"], x["conv_bias"], activation="silu", **of_conv)
    q, k, v = (t.unflatten(2, (n, -1)) for t, n in zip(qkv.split([H * K, H * K, HV * V], 2), (H, H, HV), strict=True))
    g = x["g"].unflatten(2, (HV, -1)).squeeze(3)
    o, state = getattr(vt, variant)(q, k, v, g, x["beta"], A_log=x["A_log"], dt_bias=x["dt_bias"], **RAW, **keywords)
    y = vt.rms_norm(o, x["norm_weight"], gate=x["z"].view_as(o), eps=eps, gate_activation=gate_activation)
    return y.flatten(2), None if state is None else (conv_state, state)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def with_gradients(function, x, state, **keywords):
    x, state = dict(zip(x, leaves(x.values()), strict=True)), tuple(leaves(state))
    y, final = function(x, initial_state=state, output_final_state=True, **keywords)
    upstream = normal(y.device, *(t.shape for t in (y, *final)), seed=1)
    return y, *final, *torch.autograd.grad((y, *final), (*x.values(), *state), upstream)


@VARIANTS
@LAYOUTS
def test_results_and_gradients_match_its_ops(variant, separate, device):
    x, state = operands(device, 2, 70, variant), states(device, 2)
    actual = with_gradients(as_one_op, x, state, separate=separate, variant=variant)
    assert_close(actual, with_gradients(op_by_op, x, state, variant=variant))


def test_options_reach_its_ops(device):
    x, (conv_state, state) = operands(device, 1, 30), states(device, 3, W + 1)
    keywords = {"eps": 0.1, "gate_activation": "sigmoid", "scale": 2.0, "lower_bound": -1.0, "allow_neg_eigval": True}
    keywords |= {"state_v_first": True, "cu_seqlens": torch.tensor([0, 4, 4, 29], device=device)}
    assert_close(*(with_gradients(f, x, (conv_state, state.mT), **keywords) for f in (as_one_op, op_by_op)))


SERVING = {
    "no indices": (2, 1, W, {}),
    "decode": (
        4,
        1,
        W - 1,
        {"state_indices": [5, 0, -1, 2], "null_slot": 0, "has_initial_state": [True] * 3 + [False]},
    ),
    "prefill": (1, 80, W - 1, {"cu_seqlens": [0, 1, 70, 80], "state_indices": [3, 1, 9]}),
    "drafts": (2, 3, W + 1, {"state_indices": [[4, 0, 2], [1, 5, 3]], "num_accepted_tokens": [2, 3]}),
}


@VARIANTS
@pytest.mark.parametrize("separate", ["", "z q k v beta g"])
@pytest.mark.parametrize("case", SERVING)
def test_serves_as_its_ops_do(case, separate, variant, device):
    batch, tokens, length, serving = SERVING[case]
    keywords = {name: torch.tensor(x, device=device) if isinstance(x, list) else x for name, x in serving.items()}
    x, pools, expected_pools = operands(device, batch, tokens, variant), *(states(device, 6, length) for _ in range(2))
    for _ in range(2):  # The second call takes the fast path.
        actual = as_one_op(x, separate, variant=variant, state_pool=pools, **keywords)
        assert_close(actual, op_by_op(x, variant, state_pool=expected_pools, **keywords))
        assert_close(pools, expected_pools)
    assert all(pool._version == 2 for pool in pools)


@VARIANTS
def test_without_a_norm_it_gives_the_delta_rules_result(variant, device):
    x, state = operands(device, 2, 20, variant), states(device, 2)

    def norm_apart(x, **keywords):
        packed = torch.cat([x[name] for name in PROJECTIONS[1:]], 2)
        parameters = {name: x[name] for name in ("conv_weight", "conv_bias", "A_log", "dt_bias")}
        o, final = vt.delta_mixer(packed, **parameters, k_heads=H, key_size=K, **keywords)
        o, z = (t.unflatten(2, (HV, V)) for t in (o, x["z"]))
        return vt.rms_norm(o, x["norm_weight"], gate=z).flatten(2), final

    assert_close(*(with_gradients(f, x, state, variant=variant) for f in (norm_apart, as_one_op)))
    with pytest.raises(ValueError, match="z must not be given without norm_weight"):
        as_one_op(x | {"norm_weight": None}, "z", variant=variant)


@pytest.mark.parametrize("layout", ["dense", "strided", "misaligned", "compiled"])
def test_out_receives_the_result(layout, device, compile_once):
    x, pools, expected_pools = operands(device, 3, 1), states(device, 3), states(device, 3)
    memory = torch.zeros(3 * 2 * HV * V, device=device)
    out = memory.as_strided((3, 1, HV * V), (HV * V * (1 + (layout == "strided")), 1, 1), int(layout == "misaligned"))
    function = compile_once(as_one_op) if layout == "compiled" else as_one_op
    for _ in range(3):
        assert function(x, state_pool=pools, out=out)[0] is out
        assert_close(out, as_one_op(x, state_pool=expected_pools)[0])
        assert_close(pools, expected_pools)


def test_a_bad_out_is_named_and_writes_nothing():
    x, pools = operands("cpu", 2, 1), states("cpu", 2)
    for out in (torch.empty(2, 1, HV * V + 1), torch.empty(2, 1, 2 * HV * V + 2)[..., ::2]):
        with pytest.raises(ValueError, match=r"\[2, 1, 49\].*\[2, 1, 48\]"):
            as_one_op(x, state_pool=pools, out=out)
    with pytest.raises(ValueError, match="its elements overlap"):
        as_one_op(x, state_pool=pools, out=torch.empty(HV * V).expand(2, 1, -1))
    with pytest.raises(ValueError, match="a call with out has none"):
        as_one_op(x | {"z": x["z"].clone().requires_grad_()}, out=torch.empty(2, 1, HV * V))
    torch.testing.assert_close(pools, states("cpu", 2), atol=0, rtol=0)


def test_a_tree_of_drafts_and_a_prompt_with_a_checkpoint(device):
    x, pools, before = operands(device, 1, 73), states(device, 3), states(device, 3)
    drafts = tuple(pool.new_zeros(1, 3, *pool.shape[1:]) for pool in pools)
    batch = {"cu_seqlens": [0, 3, 73], "draft_indices": [0, -1], "draft_parents": [[-1, 0, 0]] * 2}
    batch |= {"checkpoint_offsets": [0, 64], "checkpoint_indices": [-1, 2]}
    batch = {name: torch.tensor(values, device=device) for name, values in batch.items()}
    y, _ = as_one_op(x, state_pool=pools, draft_states=drafts, **batch)

    def alone(tokens, slot):
        path = x | {name: x[name][:, tokens] for name in PROJECTIONS}
        return as_one_op(path, initial_state=tuple(pool[slot, None] for pool in before), output_final_state=True)

    assert_close((y[:, [0, 2]], tuple(states[:, 2] for states in drafts)), alone([0, 2], 0))
    assert_close((y[:, 3:67], tuple(pool[2:] for pool in pools)), alone(slice(3, 67), 1))
    assert all(torch.equal(pool[0], old[0]) for pool, old in zip(pools, before, strict=True))


def test_stores_checkpoints(device):
    x, (actual, expected) = operands(device, 1, 130), torch.zeros(2, 2, HV, K, V, device=device)
    as_one_op(x, checkpoints=actual, checkpoint_every_n_tokens=64)
    op_by_op(x, checkpoints=expected, checkpoint_every_n_tokens=64)
    assert expected.all()
    assert_close(actual, expected)


@pytest.mark.parametrize("separate", ["z g", "z q k v beta g"])
def test_training_compiles_to_one_graph(separate, device, compile_once):
    compiled = compile_once(as_one_op)
    for batch, tokens in ((5, 7), (6, 19)):
        x, state = operands(device, batch, tokens), states(device, batch)
        assert_close(*(with_gradients(f, x, state, separate=separate) for f in (compiled, as_one_op)))


def test_serving_compiles_to_one_graph(device, compile_once):
    compiled = compile_once(as_one_op)
    pools, expected_pools = states(device, 7), states(device, 7)
    for slots in ([1, 4, 0, 3, 6], [4, 2, 6]):
        x, indices = operands(device, len(slots), 1), torch.tensor(slots, device=device)
        actual = compiled(x, state_pool=pools, state_indices=indices)
        assert_close(actual, as_one_op(x, state_pool=expected_pools, state_indices=indices))
        assert_close(pools, expected_pools)


@pytest.mark.parametrize("has_states", [False, True])
def test_the_operator_passes_pytorchs_checks(has_states):
    x = operands("cpu", 2, 5)
    if has_states:
        conv_state, state = states("cpu", 2)
        x |= {"conv_state": conv_state, "initial_state": state.mT.bfloat16()}
    x = dict(zip(x, leaves(x.values()), strict=True))
    opcheck(mixer, **x, k_heads=H, key_size=K, state_v_first=True, output_final_state=True, output_saved=True)


def test_autocast_casts_the_projections_but_not_separate_gates(device):
    x = operands(device, 2, 9)
    with torch.autocast(device, torch.bfloat16):
        y, _ = as_one_op(x, "z beta g")
    assert torch.equal(y, as_one_op(x | {name: x[name].bfloat16() for name in "zqkv"}, "z beta g")[0])


def test_a_decode_step_is_one_kernel(gpu):
    x, pools = operands(gpu, 2, 1), states(gpu, 2)
    projection = torch.cat([x.pop(name) for name in PROJECTIONS], 2)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        vt.delta_mixer(projection, **x, k_heads=H, key_size=K, state_pool=pools)
        torch.cuda.synchronize()
    kernels = [event.name for event in profile.events() if event.device_type.name == "CUDA" and "verglas" in event.name]
    # Grouped heads need the clusters of sm_90.
    assert len(kernels) == (1 if torch.cuda.get_device_capability() >= (9, 0) else 2), kernels


def test_misuse_is_named_and_writes_nothing():
    x, pools = operands("cpu", 2, 1), states("cpu", 4)
    with pytest.raises(ValueError, match=r"delta_mixer: projection has shape \[2, 1, 136\].* = \[2, 1, 164\]"):
        as_one_op(x, variant="kimi_delta_attention")
    with pytest.raises(TypeError, match="state_pool must be a pair"):
        as_one_op(x, state_pool=pools[1][:2])
    with pytest.raises(ValueError, match="state_indices must not be given without state_pool"):
        as_one_op(x, state_indices=torch.tensor([0, 1]))
    with pytest.raises(ValueError, match="state_indices gives slot 3 to sequences 0 and 1"):
        as_one_op(x, state_pool=pools, state_indices=torch.tensor([3, 3]))
    with pytest.raises(ValueError, match="requires a gradient"):
        as_one_op(x | {"z": x["z"].clone().requires_grad_()}, state_pool=pools)
    torch.testing.assert_close(pools, states("cpu", 4), atol=0, rtol=0)
