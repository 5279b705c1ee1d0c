"""Seeded checkpoints, and what Transformers computes from them."""

import json
from unittest import mock

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers_models import build

LINEAR_FIRST = ["linear_attention", "linear_attention", "full_attention"]
_LINEAR_FIRST = {"layer_types": LINEAR_FIRST}
_SIZES = {"max_position_embeddings": 1024, "tie_word_embeddings": False}
CHANGES = {
    # K = V, so that only the values show a transposed state.
    "qwen3_5_moe_text": _LINEAR_FIRST | {"full_attention_interval": 3, "linear_key_head_dim": 16},
    # Neither server runs its MLA on a CPU.
    "kimi_linear": {"layer_types": ["linear_attention"] * 3, "mlp_layer_types": ["sparse"] * 3},
    "nemotron_h": {
        "use_bias": False,
        "mamba_head_dim": 16,
        "chunk_size": 64,
        "routed_scaling_factor": 2.5,
    },
}


def save(family, folder, **changes):
    with mock.patch.dict(transformers.CONFIG_MAPPING._extra_content, clear=True):  # The servers register their own.
        model = build(family, **_SIZES | CHANGES.get(family, {}) | changes)
    model.save_pretrained(folder, save_original_format=family != "olmo_hybrid")
    # The servers read some settings under the names that the models' makers gave them.
    config = json.loads((folder / "config.json").read_text())
    if family == "kimi_linear":
        sizes = {"head_dim": 16, "num_heads": 2, "short_conv_kernel_size": 4}
        config["linear_attn_config"] = sizes | {"kda_layers": [1, 2, 3], "full_attn_layers": []}
        config |= {"first_k_dense_replace": 0, "mla_use_nope": True}
    elif family == "nemotron_h":
        config["mamba_n_groups"] = config["n_groups"]
    (folder / "config.json").write_text(json.dumps(config))
    return model


def widen_gates(folder):
    """Rewrites a Kimi-Linear checkpoint with Kimi-K3's gate, whose one matrix is the product of the two."""
    tensors, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    for name in [name for name in tensors if "g_a_proj" in name]:
        tensors[name.replace("g_a_", "g_")] = tensors.pop(name.replace("g_a_", "g_b_")) @ tensors.pop(name)
    config["linear_attn_config"]["use_full_rank_gate"] = True
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


def waves():
    """Prompts of which some take several steps, and then prompts that begin as those do."""
    first = prompts(7, 150, 1, 186)  # The last one crosses a block as it generates.
    return first, [first[1][:140] + first[0], first[3] + first[0], first[0]]


def prompts(*lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(1, 64, (length,), generator=generator).tolist() for length in lengths]


def record_calls(patch):
    """A set that receives the features of each of the plug-in's calls."""
    from verglas.integrations._servers.mixers import Rows

    seen, on = set(), Rows.on

    def spy(rows, *arguments):
        keywords = rows.keywords
        lengths = keywords["cu_seqlens"].diff() if "cu_seqlens" in keywords else torch.ones(1)
        accepted = keywords.get("num_accepted_tokens", torch.full_like(lengths, -1))
        features = {
            "decode": (lengths == 1) & (accepted < 0) & keywords.get("has_initial_state", True),
            "prompt": (lengths > 1) & (accepted < 0),
            "drafts": accepted > 1,
            "checkpoint": keywords.get("checkpoint_offsets", torch.zeros(1)) > 0,
        }
        seen.add(frozenset(name for name, rows in features.items() if rows.any()))
        return on(rows, *arguments)

    patch(Rows, "on", spy)
    return seen


def assert_called_with(seen, *features):
    assert any(call >= set(features) for call in seen), seen


@torch.no_grad()
def log_probabilities(model, prompt, generated):
    """Of the whole vocabulary, in the place of each generated token."""
    return model(torch.tensor([prompt + generated]), use_cache=False).logits[0, len(prompt) - 1 : -1].log_softmax(1)


def assert_agree(errors, bound=1e-5):
    """`errors` are those of log-probabilities, as a list of tensors with one element."""
    assert torch.stack(errors).max() < bound


@torch.no_grad()
def assert_pools_hold(model, tokens, conv_pool, pool, *, transposed=True):
    """Some slot of the first layer's pools has both of its states after `tokens`."""
    masks = {"full_attention": None, "linear_attention": None} if model.config.model_type == "kimi_linear" else None
    cache = model(torch.tensor([tokens]), attention_mask=masks, use_cache=True).past_key_values.layers[0]
    conv_state, state = cache.conv_states[0][0], cache.recurrent_states[0][0]
    state = state.mT if transposed else state
    slot = (pool - state).flatten(1).abs().amax(1).nan_to_num(torch.inf).argmin()
    torch.testing.assert_close(pool[slot], state, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(conv_pool[slot, :, :3], conv_state[:, -3:], rtol=1e-4, atol=1e-5)
