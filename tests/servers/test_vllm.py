"""The plug-in in vLLM's own engine, against Transformers."""

import importlib
import sys
from unittest import mock

import pytest
import served_models as models
import stored_experts as stored
import torch
from vllm import SamplingParams
from vllm.config import LoadConfig, set_current_vllm_config
from vllm.platforms import current_platform
from vllm_on_a_cpu import engine

# Drafts are accepted at random, whatever the model thinks of them.
DRAFTS = {
    "method": "ngram",
    "num_speculative_tokens": 3,
    "prompt_lookup_min": 1,
    "prompt_lookup_max": 1,
    "rejection_sample_method": "synthetic",
    "synthetic_acceptance_rates": [0.9, 0.7, 0.4],
}
_COMPRESSED = "vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe"
FAMILIES = {"qwen3_5_moe": "qwen3_5_moe_text", "kimi_k3": "kimi_linear"}


def layers_of(llm):
    return llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()


def generate(llm, model, prompts, count, **bound):
    sampling = SamplingParams(temperature=0, max_tokens=count, logprobs=0, detokenize=False)
    results = llm.generate([{"prompt_token_ids": x} for x in prompts], sampling, use_tqdm=False)
    errors = []
    for prompt, result in zip(prompts, results, strict=True):
        tokens, entries = list(result.outputs[0].token_ids), result.outputs[0].logprobs
        found = [entry[token].logprob for entry, token in zip(entries, tokens, strict=True)]
        expected = models.log_probabilities(model, prompt, tokens)[range(count), tokens]
        errors.append((torch.tensor(found) - expected).abs().max())
    models.assert_agree(errors, **bound)
    return results


@pytest.mark.parametrize("drafts", [None, DRAFTS], ids=["plain", "drafts"])
@pytest.mark.parametrize("name", ["qwen3_5_moe", "kimi_linear", "kimi_k3", "nemotron_h"])
def test_mixed_batches_and_prefix_hits(name, drafts, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_MLA_DISABLE", "1")
    model, calls = models.save(FAMILIES.get(name, name), tmp_path), models.record_calls(monkeypatch.setattr)
    if name == "kimi_k3":
        models.widen_gates(tmp_path)
    options = {"block_size": 64, "max_num_batched_tokens": 176, "speculative_config": drafts and dict(drafts)}
    with engine(tmp_path, **options) as llm:
        first, second = models.waves()
        generate(llm, model, first, 12)
        assert [x.num_cached_tokens > 0 for x in generate(llm, model, second, 12)] == [True, True, False]

        generate(llm, model, prompts := models.prompts(20, seed=1), 1)
        conv_pool, pool = next(x for x in layers_of(llm) if hasattr(x, "conv1d")).kv_cache
        models.assert_pools_hold(model, prompts[0], conv_pool.mT, pool, transposed=name != "nemotron_h")
        assert all(x.routed_experts.quant_method.verglas_experts for x in layers_of(llm) if hasattr(x, "router"))
    kind = "drafts" if drafts else "decode"
    models.assert_called_with(calls, kind, *([] if name == "nemotron_h" else ["prompt"]))
    models.assert_called_with(calls, "checkpoint")


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_next", {}),
        ("olmo_hybrid", {"layer_types": models.LINEAR_FIRST}),
        ("granitemoehybrid", {"layer_types": ["mamba", "mamba", "attention"], "mamba_proj_bias": False}),
    ],
)
def test_other_families(family, changes, tmp_path, monkeypatch):
    # vLLM refuses OLMo's beta, which reaches 2, on a CPU.
    platform = mock.Mock(wraps=current_platform, is_cpu=lambda: family != "olmo_hybrid")
    monkeypatch.setattr("vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn.current_platform", platform)
    model = models.save(family, tmp_path, **changes)
    with engine(tmp_path) as llm:
        generate(llm, model, models.prompts(9, 3), 3)


def test_in_bfloat16_the_norm_is_fused_too(tmp_path, monkeypatch):
    from verglas.integrations._servers import mixers

    model, calls, mix = models.save("qwen3_5_moe_text", tmp_path), [], mixers.delta_mixer
    monkeypatch.setattr(mixers, "delta_mixer", lambda *x, **keywords: calls.append(keywords) or mix(*x, **keywords))
    with engine(tmp_path, dtype="bfloat16") as llm:
        generate(llm, model, models.prompts(9, 3), 3, bound=0.1)
    assert {call["z"] is not None for call in calls} == {True}


@pytest.fixture(scope="module")
def with_wide_heads(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    models.save("qwen3_5_moe_text", folder, linear_key_head_dim=272)
    with engine(folder) as llm:
        yield llm


def test_a_layer_that_is_left_has_vllms_own_class(with_wide_heads):
    kinds = {type(x).__module__ for x in layers_of(with_wide_heads) if hasattr(x, "conv1d")}
    assert kinds == {"vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn"}


@pytest.fixture
def make_experts(with_wide_heads, monkeypatch):
    """vLLM chooses a kernel before the plug-in sees the layer, and has none for these formats on a CPU."""
    from vllm.model_executor.layers.fused_moe import FusedMoEFactory
    from vllm.model_executor.layers.quantization import get_quantization_config

    engine_config, prefix = with_wide_heads.llm_engine.vllm_config, "model.layers.100.mlp.experts"
    get_quantization_config("fp8")
    for name in ("wna16", "w4a4_nvfp4", "w4a4_mxfp4", "w8a8_fp8", "w8a8_mxfp8"):
        importlib.import_module(f"{_COMPRESSED}.compressed_tensors_moe_{name}")
    modules = [x for name, x in sys.modules.items() if name.startswith("vllm.model_executor.layers.quantization.")]
    for module in modules:
        for name in [name for name in vars(module) if name.startswith("select_") and name.endswith("_moe_backend")]:
            monkeypatch.setattr(module, name, lambda *_, **__: (None, None))

    def make(settings, split="whole", rank=0):
        monkeypatch.setattr(engine_config.parallel_config, "enable_expert_parallel", split == "expert")
        monkeypatch.setattr("vllm.model_executor.layers.fused_moe.config.get_tensor_model_parallel_rank", lambda: rank)
        method = settings and {"NVFP4": "modelopt_fp4"}.get(settings.get("quant_algo"), settings["quant_method"])
        config = settings and get_quantization_config(method).from_config(settings)
        sizes = {"num_experts": stored.EXPERTS, "hidden_size": stored.HIDDEN, "intermediate_size": stored.INNER}
        sizes |= {"top_k": 2, "tp_size": stored.SPLITS[split]}
        with set_current_vllm_config(engine_config):
            runner = FusedMoEFactory(**sizes, params_dtype=torch.bfloat16, quant_config=config, prefix=prefix)
        engine_config.compilation_config.static_forward_context.pop(prefix)
        return runner.routed_experts

    return make


@pytest.mark.parametrize("split", stored.SPLITS)
@pytest.mark.parametrize("layout", stored.NAMES)
def test_stored_experts_through_vllms_loader(layout, split, make_experts):
    layers = [make_experts(stored.config_of(layout), split, rank) for rank in range(stored.SPLITS[split])]
    experts = stored.Stored(layout)
    tensors = [(f"{e}.{name}.{part}", x) for (e, name, part), x in experts.tensors.items() if part != "g_idx"]
    for layer in layers:
        assert list(layer.load_weights(tensors))
        layer.quant_method.process_weights_after_loading(layer)
    experts.assert_computed_by(
        lambda x, ids, weights: sum(layer.forward_modular(x, weights, ids) for layer in layers),
        bound=stored.bound_of(layout),
    )


def is_left(layer):
    return type(layer.quant_method).__module__.startswith("vllm.")


def test_integers_of_eight_bits_are_left(make_experts):
    assert is_left(make_experts(stored.config_of("gptq") | {"bits": 8}))


@pytest.mark.parametrize(
    ("checkpoint", "load_format", "are_left"),
    [(None, "auto", False), (None, "sharded_state", True), ("another/model", "auto", True)],
)
def test_a_draft_models_experts_are_judged_apart(
    checkpoint, load_format, are_left, make_experts, with_wide_heads, monkeypatch
):
    from vllm.compilation.backends import set_model_tag

    config = with_wide_heads.llm_engine.vllm_config
    drafts = mock.Mock(draft_load_config=LoadConfig(load_format=load_format))
    drafts.draft_model_config.model = checkpoint or config.model_config.model
    monkeypatch.setattr(config, "speculative_config", drafts)
    assert not is_left(make_experts(None))
    with set_model_tag("eagle_head"):
        assert is_left(make_experts(None)) == are_left
