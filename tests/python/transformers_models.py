"""Small seeded models of each family, and comparisons of them."""

import copy
import re
import warnings

import pytest
import torch
import transformers

from verglas.integrations.transformers import enable

COMMON = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
    "initializer_range": 0.15,
}
GDN = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 16}
QWEN = {**GDN, "head_dim": 32}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
QWEN_MOE = {**QWEN, **EXPERTS, "shared_expert_intermediate_size": 16}
LATENT = {"kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
KIMI = {**LATENT, "linear_num_heads": 2, "linear_head_dim": 16}
# The indexers keep 8 tokens. They have many heads, so that no two groups of tokens tie with a score of 0.
INDEXER = {"n_heads": 24, "kv_heads": 1, "head_dim": 32, "budget": 8, "compress_ratio": 2}
QWEN4 = {
    "hc_count": 2,
    "hc_lowrank": 8,
    "output_gate_type": "sigmoid",
    **{f"indexer_{k}": x for k, x in INDEXER.items()},
}
NGRAMS = {
    "ple_layer_ids": [3],
    "ple_embed_dim": 16,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 50,
    "eos_token_id": 0,
}
GLM = {"qk_rope_head_dim": 0, "q_lora_rank": 16, "index_topk": 8, "index_kpool": 2, "index_n_heads": 24, "hc_mult": 2}
GLM_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
BAILING = {"head_dim": 16, "num_local_experts": 4, "n_group": 1, "topk_group": 1, "num_mtp_layers": 0}
SLIDING = {"head_dim": 16, "num_hidden_layers": 4, "sliding_window": 4}
LFM = {"layer_types": ["conv", "full_attention", "conv"], "conv_bias": True}
MAMBA = {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_n_groups": 2, "mamba_chunk_size": 16, "mamba_proj_bias": True}
SCAN = {"n_groups": 2, "chunk_size": 16, "use_bias": True}
NEMOTRON = {"mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 8, "head_dim": 16, "n_routed_experts": 4}
NEMOTRON |= {"moe_intermediate_size": 16, "moe_shared_expert_intermediate_size": 16, "num_hidden_layers": 4}
FALCON = {"mamba_d_ssm": 32, "head_dim": 16, "ssm_in_multiplier": 0.7, "ssm_multipliers": [0.5, 1.5, 0.8, 1.2, 0.9]}
ZAMBA = {"n_mamba_heads": 4, "mamba_d_state": 8, "mamba_ngroups": 2, "chunk_size": 16, "use_mem_rope": True}
MAMBA2_FAMILIES = {
    "nemotron_h": SCAN | NEMOTRON | {"layer_types": None, "layers_block_type": ["mamba", "attention", "moe", "mamba"]},
    "granitemoehybrid": MAMBA | {"num_local_experts": 4},
    "falcon_h1": MAMBA | FALCON | {"layer_types": None, "num_hidden_layers": 2},
    "bamba": MAMBA | {"layer_types": None, "attn_layer_indices": [1]},
    "zamba2": ZAMBA | {"layer_types": None, "layers_block_type": ["mamba", "hybrid", "mamba"]},
    "mamba2": SCAN | {"layer_types": None, "num_heads": 4, "head_dim": 16, "state_size": 8, "num_hidden_layers": 2},
}
FAMILIES = {
    "qwen3_5_text": QWEN,
    "qwen3_5_moe_text": QWEN_MOE,
    "qwen3_next": QWEN_MOE,
    "qwen4_text": QWEN | QWEN4,
    "qwen4_exp_text": QWEN_MOE | QWEN4 | NGRAMS,
    "qwen4_moe_text": QWEN_MOE | QWEN4 | NGRAMS,
    "lara_mini": QWEN_MOE | SLIDING | {"layer_types": [*COMMON["layer_types"], "sliding_attention"]},
    "olmo_hybrid": GDN,
    "kimi_linear": KIMI | EXPERTS,
    "glm5_next_text": KIMI | GLM | GLM_EXPERTS | {"mlp_layer_types": ["dense", "sparse", "sparse"]},
    "bailing_hybrid": LATENT | BAILING | {"num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "lfm2": LFM,
    "lfm2_moe": LFM | EXPERTS,
    "lfm3": LFM | SLIDING | {"layer_types": [*LFM["layer_types"], "sliding_attention"]},
    **MAMBA2_FAMILIES,
}
VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 32,
    "patch_size": 2,
}


def build(family, device="cpu", attention=None, **changes):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"Transformers {transformers.__version__} has no {family}")
    torch.manual_seed(0)
    sizes, loader = COMMON | FAMILIES.get(family, {}) | changes, transformers.AutoModelForCausalLM
    sizes = {name: x for name, x in sizes.items() if name != "layer_types" or x is not None}
    if family == "glm5_next_text":  # It has no head of its own.
        family, loader = "glm5_next", transformers.AutoModelForImageTextToText
        sizes = {"text_config": sizes, "vision_config": VISION}
    model = loader.from_config(transformers.AutoConfig.for_model(family, **sizes), attn_implementation=attention).eval()
    # As initialised, norms are all alike and states decay within a token or two, which would hide mistakes.
    for name, parameter in model.named_parameters():
        if (
            "norm" in name
            or "A_log" in name
            or "ple.conv1d" in name
            or re.search(r"conv(1d)?\.bias|(mixer|mamba)\.in_proj\.bias", name)
        ):
            parameter.data += 0.2 * torch.randn_like(parameter) - (4 if "A_log" in name else 0)
        # Rounding decides these gradients in any code: one is of a square root near 0, and the other all but cancels.
        parameter.requires_grad_(not re.search(r"ple\.(key_proj|norm_key|norm_query)|_hc\.scale", name))
    return model.to(device)


def enabled_copy(stock):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Verglas does not speed up.*\n.*PLELayer[^\n]*$")
        return enable(copy.deepcopy(stock))


def tokens(model, *shape):
    return torch.randint(1, 64, shape, generator=torch.Generator().manual_seed(1)).to(model.device)


def assert_close(actual, expected, name=""):
    assert (actual - expected).norm() <= (3e-3 if actual.is_cuda else 2e-4) * expected.norm(), name


def with_gradients(model, logits, loss):
    """An indexer and a vision tower get none."""
    names, parameters = zip(*[(name, x) for name, x in model.named_parameters() if x.requires_grad], strict=True)
    gradients = zip(names, torch.autograd.grad(loss, parameters, allow_unused=True), strict=True)
    return {"logits": logits, **{name: x for name, x in gradients if x is not None}}


def logits_and_gradients(model, ids, **keywords):
    output = model(ids, labels=ids, **keywords)
    return with_gradients(model, output.logits, output.loss)


def assert_same_training(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_close(actual[name], expected[name], name)


def verglas_calls(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    return {event.name.removeprefix("verglas::") for event in profile.events() if event.name.startswith("verglas::")}
