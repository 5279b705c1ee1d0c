"""The plug-in in SGLang's own engine, against Transformers. The functions that take a runner run in its scheduler."""

import collections
from unittest import mock

import pytest
import served_models as models
import stored_experts as stored
import torch
from sglang_on_a_cpu import call_in_scheduler, engine, quantization_config

FAMILIES = ["qwen3_5_moe_text", "kimi_linear", "nemotron_h"]
_RENAMED = {("MXFP4", "weight_packed"): "weight", ("mxfp8", "weight_scale"): "weight_scale_inv"}
_NOT_IN_SGLANG = ("MXFP8", "W4A16_ASYM")


@pytest.fixture(scope="module", params=FAMILIES)
def served(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    model = models.save(request.param, folder)
    options = {"chunked_prefill_size": 192, "enable_mixed_chunk": True, "mamba_track_interval": 64}
    with engine(folder, mamba_radix_cache_strategy="extra_buffer", **options) as server:
        yield server, model


def start_recording(runner):
    """SGLang does not mix prompts with decodes if requests ask for log-probabilities, so they are noted here."""
    runner.calls, runner.sampled, sample = models.record_calls(setattr), collections.defaultdict(list), runner.sample

    def note(output, batch, *arguments, **keywords):
        for length, logits in zip(batch.seq_lens.tolist(), output.next_token_logits, strict=True):
            runner.sampled[length].append(logits.log_softmax(0))
        return sample(output, batch, *arguments, **keywords)

    runner.sample = note


def save_what_happened(runner, path):
    cache = runner.attn_backend.linear_attn_backend.state_pool.mamba_cache
    experts = [is_taken(x) for x in runner.model.modules() if hasattr(x, "w13_weight")]
    torch.save((runner.calls, runner.sampled, cache.conv[0][0], cache.temporal[0], experts), path)


def test_mixed_batches_and_prefix_hits(served, tmp_path):
    (server, model), (first, second), finished = served, models.waves(), []
    family = model.config.model_type

    def generate(prompts, count):
        """Gives the cached tokens of the first prompt."""
        results = server.generate(input_ids=prompts, sampling_params={"temperature": 0, "max_new_tokens": count})
        finished.extend((prompt, result["output_ids"]) for prompt, result in zip(prompts, results, strict=True))
        return results[0]["meta_info"]["cached_tokens"]

    call_in_scheduler(server, start_recording)
    assert generate(first, 12) == 0
    assert generate(second, 12) == 128
    generate(models.prompts(60, seed=2), 8)
    assert generate([finished[-1][0] + finished[-1][1]], 2) == 64  # This prefix ends among generated tokens.
    generate(prompts := models.prompts(20, seed=1), 1)

    call_in_scheduler(server, save_what_happened, str(tmp_path / "saved"))
    calls, sampled, conv_pool, pool, experts = torch.load(tmp_path / "saved", weights_only=False)
    errors = [
        (torch.stack(sampled[length]) - expected).abs().amax(1).min()
        for prompt, generated in finished
        for length, expected in enumerate(models.log_probabilities(model, prompt, generated), len(prompt))
    ]
    models.assert_agree(errors)
    conv_pool = conv_pool.mT if family == "kimi_linear" else conv_pool
    models.assert_pools_hold(model, prompts[0], conv_pool, pool, transposed=family != "nemotron_h")
    models.assert_called_with(calls, "prompt", "decode")
    models.assert_called_with(calls, "checkpoint")
    assert set(experts) == {True}


def check_drafts(runner, is_tree):
    """SGLang has no draft worker for a CPU, so this calls the backend, with a pool that SGLang lays out as on a GPU."""
    from sglang.kernels.ops.attention.linear.fused_sigmoid_gating_recurrent import (
        fused_sigmoid_gating_delta_rule_update,
    )
    from sglang.kernels.ops.mamba.causal_conv1d_triton import causal_conv1d_update
    from sglang.srt.layers.attention.mamba.mamba2_metadata import ForwardMetadata
    from sglang.srt.mem_cache import memory_pool
    from sglang.srt.model_executor.forward_batch_info import ForwardMode

    torch.manual_seed(0)
    backend, layer = (
        runner.attn_backend.linear_attn_backend,
        next(x for x in runner.model.modules() if hasattr(x, "q_dim")),
    )
    shapes = runner.model_config.hf_text_config.mamba2_cache_params
    options = {"speculative_num_draft_tokens": 5, "speculative_eagle_topk": 1 + is_tree, "mamba_layer_ids": [0]}
    pools = [
        memory_pool.MambaPool(size=4, spec_state_size=2, cache_params=shapes, device="cpu", **options) for _ in "ab"
    ]
    ours, theirs = (pool.mamba2_layer_cache(0) for pool in pools)
    for mine, other in ((ours.conv[0], theirs.conv[0]), (ours.temporal, theirs.temporal)):
        other.copy_(mine.normal_())

    is_kda, rows, slots = shapes.is_kda, torch.tensor([0, 1]).int(), torch.tensor([3, 1]).int()
    x, b = torch.randn(10, len(layer.conv_weights)), torch.randn(1, 10, layer.num_v_heads)
    a, offsets, tree = torch.randn(10, len(layer.dt_bias)), torch.tensor([0, 5, 10]).int(), {}
    if is_tree:
        tree["retrieve_next_token"] = torch.tensor([[1, 4, -1, -1, -1], [1, 2, 3, -1, -1]])
        tree["retrieve_next_sibling"] = torch.tensor([[-1, 2, 3, -1, -1], [-1, -1, -1, 4, -1]])
        tree["retrieve_parent_token"] = torch.zeros(2, 5, dtype=torch.int64)
    mode = ForwardMode.TARGET_VERIFY
    batch = mock.Mock(forward_mode=mode, logical_forward_mode=mode, spec_info=mock.Mock(draft_token_num=5))
    backend.forward_metadata = ForwardMetadata(query_start_loc=offsets, mamba_cache_indices=slots, **tree)
    with mock.patch.object(backend, "state_layer_cache", return_value=ours), torch.no_grad():
        y = backend.forward_extend(layer=layer, forward_batch=batch, mixed_qkv=x, a=a, b=b if is_kda else b[0])

    conv_pool, windows = (x.mT if is_kda else x for x in (theirs.conv[0], theirs.intermediate_conv_window[0]))
    drafts = {"conv_state_indices": slots, "intermediate_conv_window": windows, "intermediate_state_indices": rows}
    x = causal_conv1d_update(x.view(2, 5, -1).mT, conv_pool, layer.conv_weights.data, None, "silu", **drafts, **tree)
    parts = x.mT.reshape(1, 10, -1).split([layer.q_dim, layer.k_dim, layer.v_dim], 2)
    q, k, v = (part.unflatten(2, (-1, layer.head_k_dim)).contiguous() for part in parts)
    arguments = {"A_log": layer.A_log.data, "dt_bias": layer.dt_bias.data, "q": q, "k": k, "v": v, "a": a, "b": b[0]}
    arguments |= {"initial_state_source": theirs.temporal, "initial_state_indices": slots, "cu_seqlens": offsets}
    arguments |= {"intermediate_states_buffer": theirs.intermediate_ssm, "intermediate_state_indices": rows}
    arguments |= {"softplus_beta": 1.0, "softplus_threshold": 20.0, "use_qk_l2norm_in_kernel": True, "is_kda": is_kda}
    arguments |= {
        "cache_steps": 5,
        "disable_state_update": True,
        "retrieve_parent_token": tree.get("retrieve_parent_token"),
    }
    expected = fused_sigmoid_gating_delta_rule_update(**arguments)
    torch.testing.assert_close(y, expected, rtol=1e-4, atol=1e-5)
    for name in ("intermediate_ssm", "intermediate_conv_window", "temporal"):
        torch.testing.assert_close(getattr(ours, name), getattr(theirs, name), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("is_tree", [False, True], ids=["chain", "tree"])
def test_drafts_equal_those_of_sglangs_kernels(served, is_tree):
    server, model = served
    if model.config.model_type == "nemotron_h":
        pytest.skip("these are the delta rule's kernels")
    call_in_scheduler(server, check_drafts, is_tree)


def make_experts(layout, split="whole", rank=0):
    from sglang.srt import runtime_context
    from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE

    sizes, kind = (stored.EXPERTS, stored.HIDDEN, stored.INNER), "moe_ep" if split == "expert" else "moe_tp"
    with (
        mock.patch.object(runtime_context, "_validate_parallel"),
        runtime_context.get_parallel().override(**{f"{kind}_size": stored.SPLITS[split], f"{kind}_rank": rank}),
        mock.patch("sglang.srt.layers.moe.token_dispatcher.standard.get_device", return_value="cpu"),
        quantization_config(stored.config_of(layout)) as config,
    ):
        options = {"params_dtype": torch.bfloat16, "quant_config": config, "routed_scaling_factor": 2.0}
        layer = FusedMoE(*sizes, layer_id=0, top_k=2, prefix="model.layers.0.mlp.experts", **options)
        layer.dispatcher.prebuild()
    return layer


def is_taken(layer):
    return hasattr(layer.quant_method, "verglas_experts")


def load_experts(layer, layout, experts):
    shards = {"gate_proj": ("w13", "w1"), "up_proj": ("w13", "w3"), "down_proj": ("w2", "w2")}
    layer.uses_expert_location = False  # The engine's table of locations is for one rank.
    for (e, projection, part), x in experts.tensors.items():
        prefix, shard = shards[projection]
        part = _RENAMED.get((layout, part), part)
        parameter = getattr(layer, f"{prefix}_{part}")
        parameter.weight_loader(parameter, x, f"experts.{prefix}_{part}", shard_id=shard, expert_id=e)
    layer.quant_method.process_weights_after_loading(layer)


def check_stored_experts(runner, layout, split):
    from sglang.srt.layers.moe.topk import StandardTopKOutput

    layers, experts = [make_experts(layout, split, rank) for rank in range(stored.SPLITS[split])], stored.Stored(layout)
    for layer in layers:
        assert is_taken(layer)
        load_experts(layer, layout, experts)
    experts.assert_computed_by(
        lambda x, ids, weights: sum(layer(x, StandardTopKOutput(weights, ids, None)) for layer in layers),
        scale=1.0 if layers[0].should_fuse_routed_scaling_factor_in_topk else 2.0,
        bound=stored.bound_of(layout),
    )


@pytest.mark.parametrize("served", FAMILIES[:1], indirect=True)
@pytest.mark.parametrize("split", stored.SPLITS)
@pytest.mark.parametrize("layout", [name for name in stored.NAMES if name not in _NOT_IN_SGLANG])
def test_stored_experts_through_sglangs_loader(served, layout, split):
    call_in_scheduler(served[0], check_stored_experts, layout, split)


def check_what_is_left(runner):
    from sglang.srt.environ import envs

    from verglas.integrations.sglang import _hooks

    with envs.SGLANG_OPT_SM120_NVFP4_PHASE_LAYOUT.override(True):
        assert not is_taken(make_experts("float"))

    own = runner.server_args.model_path
    for path, load_format, expected in ((own, None, True), ("other", None, False), (own, "sharded_state", False)):
        drafts = mock.Mock(speculative_draft_model_path=path, speculative_draft_load_format=load_format)
        with mock.patch.object(_hooks.context, "get_spec", return_value=drafts):
            assert is_taken(make_experts("float"))
            with mock.patch("sglang.srt.layers.moe.fused_moe_triton.layer.is_draft_moe_model", return_value=True):
                assert is_taken(make_experts("float")) == expected

    backend = runner.attn_backend.linear_attn_backend
    for has_drafts_in_pool in (False, True):
        with mock.patch.object(backend.state_pool, "verify_scratch_by_request_unit", has_drafts_in_pool):
            assert (type(backend)(runner).verglas_mixers is None) == has_drafts_in_pool


@pytest.mark.parametrize("served", FAMILIES[:1], indirect=True)
def test_what_would_be_misread_is_left(served):
    call_in_scheduler(served[0], check_what_is_left)
