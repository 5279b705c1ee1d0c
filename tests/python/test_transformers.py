"""`enable` against the stock models of Transformers, on small seeded configurations."""

import copy
import pickle
import runpy
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed")
transformers = pytest.importorskip("transformers", reason="Transformers is not installed")

from verglas.integrations.transformers import disable, enable  # noqa: E402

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
KIMI = {"linear_num_heads": 2, "linear_head_dim": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
FAMILIES = {
    "qwen3_5_text": QWEN,
    "qwen3_5_moe_text": QWEN_MOE,
    "qwen3_next": QWEN_MOE,
    "kimi_linear": {**KIMI, **EXPERTS, "v_head_dim": 16},
    "olmo_hybrid": GDN,
}


def build(family, device="cpu", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **COMMON | FAMILIES.get(family, {}) | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    # As initialised, norms are all alike and states decay within a token or two, which would hide mistakes.
    for name, parameter in model.named_parameters():
        if "norm" in name or "A_log" in name:
            parameter.data += 0.2 * torch.randn_like(parameter) - (4 if "A_log" in name else 0)
    return model.to(device)


@pytest.fixture(params=FAMILIES)
def models(request, device):
    """An enabled model, and its stock twin."""
    stock = build(request.param, device)
    return enable(copy.deepcopy(stock)), stock


def tokens(model, *shape):
    return torch.randint(1, 64, shape, generator=torch.Generator().manual_seed(1)).to(model.device)


def assert_close(actual, expected, name=""):
    assert (actual - expected).norm() <= (3e-3 if actual.is_cuda else 2e-4) * expected.norm(), name


def logits_and_gradients(model, ids, **keywords):
    output = model(ids, labels=ids, **keywords)
    names, parameters = zip(*model.named_parameters(), strict=True)
    return {"logits": output.logits, **dict(zip(names, torch.autograd.grad(output.loss, parameters), strict=True))}


def assert_same_training(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_close(actual[name], expected[name], name)


def test_logits_and_gradients_match_on_a_padded_batch(models):
    ids = tokens(models[0], 3, 70)
    mask = torch.ones_like(ids)
    mask[1, :9] = mask[2, 50:] = 0
    assert_same_training(*(logits_and_gradients(model, ids, attention_mask=mask) for model in models))


def test_runs_on_verglas_until_it_is_disabled(models):
    model, stock = models
    ids = tokens(model, 1, 9)

    def verglas_calls():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile, torch.no_grad():
            model(ids)
        return {event.key for event in profile.key_averages() if event.key.startswith("verglas::")}

    assert verglas_calls() >= {"verglas::delta_mixer", "verglas::rms_norm"}
    assert ("verglas::moe" in verglas_calls()) == any("experts" in name for name in model.state_dict())
    torch.testing.assert_close(enable(model).state_dict(), stock.state_dict(), atol=0, rtol=0)
    disable(model)
    assert not verglas_calls()
    assert torch.equal(model(ids).logits, stock(ids).logits)


@pytest.mark.parametrize("beams", [1, 2])
def test_generates_the_same_tokens(models, beams):
    ids = tokens(models[0], 2, 6)
    mask = torch.ones_like(ids)
    mask[1, :4] = 0
    keywords = {"attention_mask": mask, "max_new_tokens": 10, "do_sample": False, "num_beams": beams}
    assert torch.equal(*(model.generate(ids, **keywords) for model in models))


@pytest.mark.parametrize("record_past", [False, True])
@torch.no_grad()
def test_shares_a_cache_with_the_stock_model(models, record_past):
    model, stock = models
    ids = tokens(model, 2, 20)
    cache = transformers.DynamicCache(config=model.config)
    if record_past:
        cache.activate_past_recording()
    turns = zip((model, model, stock, model, model, stock), ids.split([2, 7, 3, 1, 5, 2], 1), strict=True)
    logits = [runner(part, past_key_values=cache).logits for runner, part in turns]
    whole = stock(ids)
    assert_close(torch.cat(logits, 1), whole.logits)
    counts = [getattr(x.layers[0], "cumulative_length_linear", None) for x in (cache, whole.past_key_values)]
    assert counts[0] == counts[1]


@pytest.mark.parametrize("keyword", ["cu_seq_lens_q", "seq_idx"])
@torch.no_grad()
def test_packed_samples_equal_the_same_samples_alone(models, keyword):
    model, stock = models
    lengths = [1, 2, 5, 64]
    ids = tokens(model, 1, sum(lengths))
    counts = torch.tensor([0, *lengths], device=model.device)
    packing = {"cu_seq_lens_q": counts.cumsum(0).int(), "seq_idx": torch.repeat_interleave(counts[1:])[None].int()}
    positions = torch.cat([torch.arange(n, device=model.device) for n in lengths])[None]
    packed = model(ids, position_ids=positions, **{keyword: packing[keyword]})
    assert_close(packed.logits, torch.cat([stock(part).logits for part in ids.split(lengths, 1)], 1))

    for cause, value in {"use_cache": True, "attention_mask": torch.ones_like(ids), "position_ids": None}.items():
        with pytest.raises(ValueError, match=f"{cause} .* would mix the packed samples"):
            model(ids, **{"position_ids": positions, cause: value, keyword: packing[keyword]})


@torch.no_grad()
def test_positions_alone_pack_each_row(models):
    model, stock = models
    ids, rows = tokens(model, 2, 12), ([5, 1, 6], [12])
    positions = torch.stack([torch.cat([torch.arange(n, device=model.device) for n in row]) for row in rows])
    alone = [torch.cat([stock(x[None]).logits[0] for x in ids[n].split(row)]) for n, row in enumerate(rows)]
    assert_close(model(ids, position_ids=positions).logits, torch.stack(alone))
    assert_close(model(ids[[0, 0]], position_ids=positions[:1]).logits, torch.stack([alone[0]] * 2))
    with pytest.raises(ValueError, match=r"attention_mask is given, .* would mix the packed samples"):
        model(ids, position_ids=positions, attention_mask=torch.ones_like(ids))
    cache, offsets = transformers.DynamicCache(config=model.config), torch.tensor([0, 5, 6, 12, 24], device=ids.device)
    with pytest.raises(ValueError, match="a cache is given"):
        model(ids, position_ids=positions, cu_seq_lens_q=offsets, past_key_values=cache)
    with pytest.raises(ValueError, match="position_ids have no axis for the text"):
        model(ids, position_ids=positions.expand(3, 2, 12), cu_seq_lens_q=offsets)


@torch.no_grad()
def test_four_axes_of_positions_pack_tokens_that_are_passed_by_position():
    decoder = enable(build("qwen3_5_text")).model
    ids, positions = torch.arange(12)[None], torch.tensor([[*range(5), *range(7)]]).expand(4, 1, 12)
    alone = torch.cat([decoder(part).last_hidden_state for part in ids.split([5, 7], 1)], 1)
    assert_close(decoder(ids, position_ids=positions).last_hidden_state, alone)


@torch.no_grad()
def test_the_positions_of_padding_are_no_packing(models):
    model, stock = models
    ids = tokens(model, 2, 12)
    mask = torch.tensor([[0] * 3 + [1] * 9, [1] * 8 + [0] * 4], device=model.device)
    keywords = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).masked_fill(mask == 0, 1)}
    assert_close(model(ids, **keywords).logits[mask == 1], stock(ids, **keywords).logits[mask == 1])


@torch.no_grad()
@pytest.mark.parametrize("with_offsets", [False, True])
def test_a_flattening_collator_keeps_samples_apart(models, with_offsets):
    model, stock = models
    samples = tokens(model, 12).split([5, 7])
    collate = transformers.DataCollatorWithFlattening(
        return_flash_attn_kwargs=with_offsets, return_seq_idx=with_offsets
    )
    batch = collate([{"input_ids": x.tolist()} for x in samples])
    logits = model(**{name: x.to(model.device) if torch.is_tensor(x) else x for name, x in batch.items()}).logits
    assert_close(logits, torch.cat([stock(x[None]).logits for x in samples], 1))


@torch.no_grad()
def test_a_layer_caches_the_last_packed_sample_and_checks_the_offsets():
    model = enable(build("qwen3_5_text"))
    layer, x = model.model.layers[0].linear_attn, torch.randn(1, 12, 32)
    packed, alone = (transformers.DynamicCache(config=model.config) for _ in range(2))
    layer(x, packed, cu_seq_lens_q=torch.tensor([0, 5, 12]))
    layer(x[:, 5:], alone)
    assert_close(*(cache.layers[0].recurrent_states[0] for cache in (packed, alone)))
    with pytest.raises(ValueError, match="cu_seq_lens_q ends at 6, but it must span all 2 rows"):
        layer(x.view(2, 6, 32), cu_seq_lens_q=torch.tensor([0, 2, 6]))


def test_a_pickled_model_stays_enabled(models):
    model, stock = models
    ids = tokens(model, 1, 9)
    twin = pickle.loads(pickle.dumps(model))
    assert torch.equal(twin(ids).logits, model(ids).logits)
    assert torch.equal(disable(twin)(ids).logits, stock(ids).logits)


def test_gradient_checkpointing_changes_nothing(models):
    model, _ = models
    ids = tokens(model.train(), 2, 20)
    expected = logits_and_gradients(model, ids, use_cache=False)
    model.gradient_checkpointing_enable()
    assert_same_training(logits_and_gradients(model, ids, use_cache=False), expected)


@pytest.mark.parametrize(
    ("family", "changes", "operator"),
    [
        ("gpt_oss", {"head_dim": 16, "swiglu_limit": 1.0}, "verglas::moe"),
        ("mixtral", {"hidden_act": "gelu_pytorch_tanh"}, "verglas::moe"),
        ("mixtral", {"hidden_act": "tanh"}, "verglas::grouped_matmul"),
    ],
)
def test_takes_the_experts_of_other_models(family, changes, operator, device):
    sizes = {"layer_types": ["full_attention"] * 3, "num_local_experts": 4, "num_experts_per_tok": 2}
    stock = build(family, device, **sizes, **changes)
    for name, parameter in stock.named_parameters():
        if name.endswith("proj_bias"):
            parameter.data.normal_()
    model = copy.deepcopy(stock, {id(stock.config): stock.config})
    ids = tokens(enable(model), 2, 20)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert_same_training(*(logits_and_gradients(m, ids) for m in (model, stock)))
    assert operator in {event.key for event in profile.key_averages()}
    assert stock.config._experts_implementation != "verglas"
    assert torch.equal(disable(model)(ids).logits, stock(ids).logits)


def test_compiles_as_a_whole(device):
    model = enable(build("qwen3_5_moe_text", device))
    ids = tokens(model, 2, 20)
    expected = logits_and_gradients(model, ids, use_cache=False)
    model.forward = torch.compile(model.forward, fullgraph=True, backend="aot_eager")
    assert_same_training(logits_and_gradients(model, ids, use_cache=False), expected)


def test_runs_in_bfloat16(models):
    model, stock = models
    ids = tokens(model, 1, 40)
    exact = stock(ids).logits
    ours, theirs = ((m.bfloat16()(ids).logits - exact).norm(dim=2).median() for m in (model, stock))
    assert ours < 1.5 * theirs


def test_follows_the_stock_loss_curve_for_200_steps():
    def curve(model):
        # At higher rates training is chaotic: the stock model then parts from a copy that differs by a rounding.
        optimizer = torch.optim.AdamW(model.train().parameters(), 5e-4)
        losses = []
        for step in range(200):
            ids = (step + torch.arange(16) * torch.tensor([[3], [5]])) % 63 + 1
            losses.append(model(ids, labels=ids, use_cache=False).loss)
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        return torch.stack(losses).detach()

    ours, theirs = curve(enable(build("qwen3_5_text"))), curve(build("qwen3_5_text"))
    assert ours[-10:].mean() < 0.5 * ours[0]
    torch.testing.assert_close(ours, theirs, atol=0.01, rtol=0)


def test_works_under_the_hooks_of_accelerate():
    hooks = pytest.importorskip("accelerate.hooks", reason="Accelerate is not installed")
    model = build("qwen3_5_text")
    layer = hooks.add_hook_to_module(model.model.layers[0].linear_attn, hooks.AlignDevicesHook("cpu"))
    wrapper, inner = layer.forward, layer._old_forward
    enable(model)
    assert layer.forward is wrapper
    assert layer._old_forward.func.__module__.startswith("verglas")
    disable(model)
    assert layer._old_forward is inner


def test_the_example_generates_the_same_text_twice(tmp_path, monkeypatch, capsys):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(64)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    build("qwen3_5_text").save_pretrained(tmp_path)
    monkeypatch.setattr(sys, "argv", ["generate.py", str(tmp_path), "--prompt", "w3 w9", "--tokens", "6"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "generate.py"), run_name="__main__")
    stock_rate, stock_text, our_rate, our_text = capsys.readouterr().out.splitlines()
    assert (stock_rate.split(":")[0], our_rate.split(":")[0]) == ("stock", "Verglas")
    assert stock_text == our_text
    assert len(our_text.split()) == 8


def test_says_so_when_there_is_nothing_to_speed_up():
    with pytest.warns(UserWarning, match="Linear has no layer that Verglas can speed up"):
        enable(torch.nn.Linear(2, 2))
