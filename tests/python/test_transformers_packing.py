"""Packed batches in enabled models, against the stock model on each sample alone."""

import copy
import warnings

import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed")
transformers = pytest.importorskip("transformers", reason="Transformers is not installed")

from transformers_models import (  # noqa: E402
    COMMON,
    FAMILIES,
    QWEN,
    VISION,
    assert_close,
    assert_same_training,
    build,
    enabled_copy,
    tokens,
    with_gradients,
)

from verglas.integrations.transformers import enable  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")  # The older releases need it.

ROWS = ([5, 1, 6], [12])
# One of each kind of layer: dense, sliding and sparse attention, n-gram embeddings and short convolutions.
KINDS = ["qwen3_5_text", "lara_mini", "qwen4_exp_text", "glm5_next_text", "lfm2"]
COLLATORS = [
    {},
    {"return_flash_attn_kwargs": True, "return_seq_idx": True},
    {"return_position_ids": False, "return_flash_attn_kwargs": True},
    {"return_position_ids": False, "return_seq_idx": True},
]


def pair(family="qwen3_5_text", device="cpu", **changes):
    stock = build(family, device, **changes)
    return enabled_copy(stock), stock


def alone(stock, ids, rows):
    parts = [part for row, lengths in zip(ids, rows, strict=True) for part in row.split(lengths)]
    return torch.cat([stock(part[None]).logits[0] for part in parts]).view(*ids.shape, -1)


def descriptions(rows, device="cpu"):
    lengths = torch.tensor([n for row in rows for n in row], device=device)
    seq_idx = torch.repeat_interleave(lengths).view(len(rows), -1)
    return {
        "position_ids": torch.cat([torch.arange(n, device=device) for n in lengths]).view_as(seq_idx),
        "cu_seq_lens_q": torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int(),
        "seq_idx": seq_idx.int(),
        "attention_mask": (seq_idx[:, None, :, None] == seq_idx[:, None, None]).tril(),
    }


def training(model, logits):
    return with_gradients(model, logits, logits.logsumexp(2).sum())


@pytest.mark.parametrize("family", FAMILIES)
def test_each_collator_gives_the_logits_and_gradients_of_the_samples_alone(family, device):
    model, stock = pair(family, device)
    lengths = [1, 2, 5, 67, 13]
    ids = tokens(model, 1, sum(lengths))
    expected = training(stock, alone(stock, ids, [lengths]))
    samples = [{"input_ids": x.tolist()} for x in ids[0].split(lengths)]
    for settings in COLLATORS:
        batch = transformers.DataCollatorWithFlattening(**settings)(samples)
        batch = {name: x.to(device) if torch.is_tensor(x) else x for name, x in batch.items()}
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "use_cache")
            assert_same_training(training(model, model(**batch).logits), expected)
    model.train().gradient_checkpointing_enable()
    first, _ = model(**batch).logits, model(ids, **descriptions([[40, 48]], device))
    assert_same_training(training(model, first), expected)


@pytest.mark.parametrize("family", KINDS)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@torch.no_grad()
def test_any_description_packs_each_row(family, attention, device):
    model, stock = pair(family, device, attention=attention)
    ids, given = tokens(model, 2, 12), descriptions(ROWS, device)
    expected = alone(stock, ids, ROWS)
    additive = {"attention_mask": torch.where(given["attention_mask"], 0.0, -torch.inf), "seq_idx": given["seq_idx"]}
    ones = {"attention_mask": torch.ones_like(ids), "position_ids": given["position_ids"]}
    rising = {"position_ids": torch.arange(12, device=device)[None], "cu_seq_lens_q": given["cu_seq_lens_q"].cpu()}
    others = (
        *({"attention_mask": given["seq_idx"] + one} for one in (1, 1.0)),
        {"cu_seq_lens_k": given["cu_seq_lens_q"]},
    )
    for keywords in [*({name: x} for name, x in given.items()), given, additive, ones, rising, *others]:
        assert_close(model(ids, **keywords).logits, expected, list(keywords))
    assert_close(model(ids[[0, 0]], position_ids=given["position_ids"][:1]).logits, expected[[0, 0]])
    assert_close(model(ids, cu_seq_lens_q=torch.tensor([0, 12, 24])).logits[1], expected[1])


def _offsets_attention(module, query, key, value, attention_mask, scaling, cu_seq_lens_q=None, **others):
    """Reads its arguments as flash attention does."""
    assert attention_mask is None
    assert others["cu_seq_lens_k"] is cu_seq_lens_q
    assert others["max_length_q"] == others["max_length_k"] == cu_seq_lens_q.diff().max()
    samples = [x.transpose(0, 1).flatten(1, 2).split(cu_seq_lens_q.diff().tolist(), 1) for x in (query, key, value)]
    attend = torch.nn.functional.scaled_dot_product_attention
    output = torch.cat([attend(*x, is_causal=True, scale=scaling) for x in zip(*samples, strict=True)], 1)
    return output.transpose(0, 1).unflatten(0, (len(query), -1)), None


def _causal_attention(module, query, key, value, attention_mask, scaling, **_):
    output = torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True, scale=scaling)
    return output.transpose(1, 2), None


@pytest.mark.parametrize(("name", "function"), [("flash_of_test", _offsets_attention), ("own", _causal_attention)])
@torch.no_grad()
def test_other_implementations_of_attention(name, function, monkeypatch):
    model, stock = pair()
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, name, function)
    model.config._attn_implementation = name
    ids = tokens(model, 2, 12)
    assert_close(model(ids, position_ids=descriptions(ROWS)["position_ids"]).logits, alone(stock, ids, ROWS))

    layer = next(x for x in model.model.layers if hasattr(x, "self_attn"))

    class DropsKeywords(type(layer)):
        def forward(self, hidden_states, position_embeddings, attention_mask, **_):
            return super().forward(hidden_states, position_embeddings, attention_mask)

    layer.__class__ = DropsKeywords
    assert_close(model(ids, position_ids=descriptions(ROWS)["position_ids"]).logits, alone(stock, ids, ROWS))


@torch.no_grad()
def test_flex_attention_and_its_block_masks(device):
    from torch.nn.attention.flex_attention import create_block_mask

    model, stock = pair(device=device)
    ids, seq_idx = tokens(model, 2, 12), descriptions(ROWS, device)["seq_idx"]
    mask = create_block_mask(lambda b, h, q, k: (q >= k) & (seq_idx[b, q] == seq_idx[b, k]), 2, 1, 12, 12, device)
    model.config._attn_implementation = "flex_attention"
    with torch.compiler.set_stance("force_eager"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "flex_attention called without torch.compile")
        assert_close(model(ids, attention_mask=mask).logits, alone(stock, ids, ROWS))


@pytest.mark.parametrize("family", KINDS)
@torch.no_grad()
def test_padding_is_no_packing_but_may_go_with_it(family, device):
    model, stock = pair(family, device)
    ids = tokens(model, 2, 12)
    mask = torch.tensor([[0] * 3 + [1] * 9, [1] * 4 + [0, 1, 1, 1] + [0] * 4], device=device)
    keywords = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).masked_fill(mask == 0, 1)}
    output = model(ids, **keywords)
    assert output.past_key_values is not None
    assert_close(output.logits[mask == 1], stock(ids, **keywords).logits[mask == 1])

    rows = [3, 4, 5], [4, 1, 3, 4]
    positions = descriptions(rows, device)["position_ids"] * mask
    assert_close(model(ids, mask, positions).logits[mask == 1], alone(stock, ids, rows)[mask == 1])


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2", "nemotron_h", "falcon_h1", "mamba2"])
@torch.no_grad()
def test_any_description_of_padding_holds_in_a_batch_that_is_not_packed(family):
    model, stock = pair(family)
    ids, is_real = tokens(model, 2, 12), torch.arange(12) >= torch.tensor([[3], [0]])
    expected = stock(ids, attention_mask=is_real.long()).logits[is_real]
    square = (is_real[:, None, None] & is_real[:, None, :, None]).tril()
    masks = ({"attention_mask": mask} for mask in (square, 2 * is_real, 2.0 * is_real))
    for keywords in ({"seq_idx": is_real.int() - 1}, *masks):
        assert_close(model(ids, **keywords).logits[is_real], expected, list(keywords))


@torch.no_grad()
def test_offsets_may_leave_out_the_padding_at_the_end():
    model, stock = pair()
    ids, mask = tokens(model, 1, 12), torch.arange(12)[None] < 9
    logits = model(ids, attention_mask=mask, cu_seq_lens_q=torch.tensor([0, 4, 4, 9])).logits
    assert_close(logits[mask], alone(stock, ids, [[4, 5, 3]])[mask])


@torch.no_grad()
def test_the_positions_of_an_image_are_no_packing_but_may_go_with_it():
    torch.manual_seed(0)
    special = {"image_token_id": 63, "video_token_id": 64, "vision_start_token_id": 65}
    config = transformers.AutoConfig.for_model("qwen3_5", text_config=COMMON | QWEN, vision_config=VISION, **special)
    stock = transformers.AutoModelForImageTextToText.from_config(config).eval()
    model, ids = enabled_copy(stock), torch.tensor([[5, 9, *[63] * 6, 7, 3]])
    image = {"pixel_values": torch.randn(24, 24), "image_grid_thw": torch.tensor([[1, 4, 6]])}
    image["mm_token_type_ids"] = (ids == 63).int()
    expected = stock(ids, **image).logits
    assert_close(model(ids, **image).logits, expected)
    assert torch.equal(*(x.generate(ids, **image, max_new_tokens=3) for x in (model, stock)))

    axes = stock.model.get_rope_index(ids, **image)[0].repeat(1, 1, 2)
    four = torch.cat([torch.arange(10).repeat(1, 1, 2), axes])
    twice = {name: torch.cat([x, x], int(name == "mm_token_type_ids")) for name, x in image.items()}
    offsets = {"cu_seq_lens_q": torch.tensor([0, 10, 20])}
    for keywords in ({"position_ids": axes}, {"position_ids": four}, offsets, offsets | {"position_ids": axes}):
        assert_close(model(ids.repeat(1, 2), **twice, **keywords).logits, expected.repeat(1, 2, 1), list(keywords))


@torch.no_grad()
def test_a_packed_batch_takes_and_gives_no_cache():
    model, stock = pair()
    ids, positions = tokens(model, 2, 12), descriptions(ROWS)["position_ids"]
    with pytest.warns(UserWarning, match="a packed batch gives no cache"):
        output = model(ids, position_ids=positions, use_cache=True)
    assert output.past_key_values is None
    assert_close(output.logits, alone(stock, ids, ROWS))
    for cache in (transformers.DynamicCache(config=model.config), model(ids).past_key_values):
        with pytest.raises(ValueError, match="the batch is packed, but a cache holds one sequence for each row"):
            model(ids, position_ids=positions, past_key_values=cache)


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2"])
def test_a_static_cache_with_padding_is_no_packing(family):
    model, stock = pair(family)
    ids = tokens(model, 2, 6)
    keywords = {"attention_mask": torch.tensor([[1] * 6, [0, 0, 0, 1, 1, 1]]), "cache_implementation": "static"}
    assert torch.equal(*(x.generate(ids, **keywords, max_new_tokens=4, prefill_chunk_size=4) for x in (model, stock)))


LEAKY = descriptions(ROWS)["attention_mask"].clone()
LEAKY[0, 0, 8, 2] = True
HOLE = torch.ones(2, 12).index_fill(1, torch.tensor(8), 0)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"cu_seq_lens_q": [0, 5, 12, 18]}, "must run from 0 to the number of tokens in all rows"),
        ({"cu_seq_lens_q": [0, 5, 12]}, "must run from 0"),
        ({"cu_seq_lens_q": [2, 12, 24]}, "must run from 0"),
        ({"cu_seq_lens_q": [0, 12, 30]}, "must run from 0"),
        ({"cu_seq_lens_q": [0, 12, 5, 24]}, "must not fall"),
        ({"cu_seq_lens_q": [0, 5, 24]}, "must start a sample at the start of each row"),
        ({"cu_seq_lens_q": [[0, 12, 24]]}, r"must be N\+1 integers"),
        ({"seq_idx": [[0] * 9] * 2}, r"seq_idx has shape \[2, 9\], but the batch has 2 rows of 12"),
        (
            {"cu_seq_lens_q": [0, 5, 12, 24], "position_ids": descriptions(ROWS)["position_ids"]},
            "by position_ids a sample starts at token 6 of row 0, but by cu_seq_lens_q none does",
        ),
        (
            {"seq_idx": descriptions(ROWS)["seq_idx"], "attention_mask": descriptions([[12], [12]])["attention_mask"]},
            "by seq_idx a sample starts at token 5 of row 0, but by attention_mask none does",
        ),
        (
            {"cu_seq_lens_q": [0, 5, 12, 24], "cu_seq_lens_k": [0, 12, 24]},
            "by cu_seq_lens_q a sample starts at token 5 of row 0, but by cu_seq_lens_k none does",
        ),
        ({"attention_mask": torch.arange(250, 274).view(2, 12).bfloat16()}, "ids that are too large for its dtype"),
        ({"attention_mask": LEAKY}, "must be causal and block-diagonal"),
        ({"attention_mask": HOLE, "seq_idx": descriptions(ROWS)["seq_idx"]}, "padding lies within a packed sample"),
    ],
)
def test_a_batch_that_is_badly_described_is_refused(keywords, message):
    model, _ = pair()
    with pytest.raises(ValueError, match=message):
        model(tokens(model, 2, 12), **{name: torch.as_tensor(x) for name, x in keywords.items()})


@torch.no_grad()
def test_a_layer_that_is_called_by_itself_finds_the_samples():
    model, stock = pair()
    layer, x = model.model.layers[0].linear_attn, torch.randn(1, 12, 32)
    expected = torch.cat([stock.model.layers[0].linear_attn(part) for part in x.split([5, 7], 1)], 1)
    for name in ("cu_seq_lens_q", "seq_idx"):
        assert_close(layer(x, **{name: descriptions([[5, 7]])[name]}), expected)
    assert_close(layer(x, seq_idx=torch.tensor([[-1] * 5 + [0] * 7]))[:, 5:], expected[:, 5:])
    with pytest.raises(ValueError, match="cu_seq_lens_q must run from 0"):
        layer(x.view(2, 6, 32), cu_seq_lens_q=torch.tensor([0, 2, 6]))


@torch.no_grad()
def test_a_mixer_that_is_left_keeps_samples_apart_or_refuses_them():
    stock, ids, positions = build("qwen3_5_text"), torch.arange(24).view(2, 12), descriptions(ROWS)["position_ids"]
    layer = stock.model.layers[0].linear_attn

    class Doubled(type(layer)):
        def forward(self, hidden_states, *arguments, **keywords):
            return 2 * super().forward(hidden_states, *arguments, **keywords)

    layer.__class__ = Doubled
    with pytest.warns(UserWarning, match="1 x Doubled: its own code: its class overrides forward"):
        model = enable(copy.deepcopy(stock))
    assert_close(model(ids, position_ids=positions).logits, alone(stock, ids, ROWS))

    with pytest.warns(UserWarning, match="JambaMambaMixer: its own code: it is Mamba-1, which Verglas does not have"):
        model = enable(build("jamba", attn_layer_period=3, attn_layer_offset=1, num_experts=2, layer_types=None))
    with pytest.raises(ValueError, match="cannot keep its samples apart in JambaMambaMixer; pad the batch"):
        model(ids, position_ids=positions)


@pytest.mark.parametrize("name", ["cu_seq_lens_q", "position_ids"])
def test_compiles_as_a_whole(name, device):
    model, stock = pair(device=device)
    ids = tokens(model, 2, 12)
    torch.compiler.reset()
    compiled = torch.compile(model.train().forward, fullgraph=True, backend="aot_eager")
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):  # Older releases need to be told.
        for rows in (ROWS, ([6, 6], [3, 9])):
            logits = compiled(ids, **{name: descriptions(rows, device)[name]}).logits
            assert_same_training(training(model, logits), training(stock, alone(stock, ids, rows)))


@torch.no_grad()
def test_compiled_offsets_may_have_empty_samples():
    model, stock = pair("qwen4_exp_text")
    ids = tokens(model, 1, 12)
    torch.compiler.reset()
    logits = torch.compile(model, backend="eager")(ids, cu_seq_lens_q=torch.tensor([0, 5, 5, 8, 12])).logits
    assert_close(logits, alone(stock, ids, [[5, 3, 4]]))


@torch.no_grad()
def test_a_compiled_batch_that_is_not_packed_may_have_padding_anywhere():
    model, stock = pair()
    ids, mask = tokens(model, 2, 12), torch.tensor([[1] * 4 + [0] * 2 + [1] * 6, [0] * 3 + [1] * 8 + [0]])
    keywords = {"attention_mask": mask, "position_ids": mask.cumsum(1) - 1, "use_cache": False}
    torch.compiler.reset()
    compiled = torch.compile(model.forward, fullgraph=True, backend="eager")
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_close(compiled(ids, **keywords).logits[mask == 1], stock(ids, **keywords).logits[mask == 1])
        keywords["position_ids"][0, 9:] -= 7
        with pytest.raises(RuntimeError, match="padding lies within a packed sample"):
            compiled(ids, **keywords)


def test_layers_that_are_compiled_one_by_one(device):
    model, stock = pair(device=device)
    ids = tokens(model, 2, 12)
    torch.compiler.reset()
    for layer in model.model.layers:
        layer.compile(backend="aot_eager")
    logits = model(ids, position_ids=descriptions(ROWS, device)["position_ids"]).logits
    assert_same_training(training(model, logits), training(stock, alone(stock, ids, ROWS)))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_5_text", {"num_key_value_heads": 1, "head_dim": 256}),
        ("lfm2", {}),
        ("kimi_linear", {"v_head_dim": 8, "num_experts_per_tok": 4}),  # With all experts, rounding changes no routing.
    ],
)
def test_sixteen_bit_attention_runs_on_the_flash_kernel_for_variable_lengths(family, changes, gpu):
    model, stock = pair(family, gpu, **changes)
    rows = [70, 1, 129], [200]
    ids = tokens(model, 2, 200)
    exact = training(stock, alone(stock, ids, rows))
    with (
        torch.autocast(gpu, torch.float16),
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile,
    ):
        ours = training(model, model(ids, position_ids=descriptions(rows, gpu)["position_ids"]).logits)
    with torch.autocast(gpu, torch.float16):
        theirs = training(stock, alone(stock, ids, rows))
    assert "aten::_flash_attention_forward" in {event.name for event in profile.events()}
    errors = [torch.stack([(x[name] - y).norm() / y.norm() for name, y in exact.items()]) for x in (ours, theirs)]
    assert errors[0].max() < 2 * errors[1].max()


def test_synchronises_once_and_not_in_a_decode_step(gpu):
    model, _ = pair("qwen3_5_moe_text", gpu)
    ids, given = tokens(model, 2, 12), descriptions(ROWS, gpu)
    cache, next_positions = model(ids).past_key_values, torch.full((2, 1), 12, device=gpu)

    def synchronisations(*arguments, **keywords):
        with warnings.catch_warnings(record=True) as caught, torch.no_grad():
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                model(*arguments, **keywords)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return [(x.filename, x.lineno) for x in caught if "called a synchronizing" in str(x.message)]

    for keywords in (given, *({name: x} for name, x in given.items())):
        assert len(synchronisations(ids, **keywords)) == 1
    assert synchronisations(ids[:, :1], position_ids=next_positions, past_key_values=cache) == []


@pytest.mark.parametrize("family", FAMILIES)
def test_a_packed_trainer_run_follows_the_padded_one(family, device, tmp_path):
    pytest.importorskip("accelerate", reason="Accelerate is not installed")
    samples = [{"input_ids": [(n + 3 * t) % 63 + 1 for t in range(3 + 5 * n % 11)]} for n in range(16)]

    def pad(batch):
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(x["input_ids"]) for x in batch], batch_first=True)
        return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids == 0, -100)}

    def losses(model, collator):
        steps = {"max_steps": 6, "per_device_train_batch_size": 4, "optim": "sgd", "learning_rate": 0.2}
        quiet = {"logging_steps": 1, "save_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": False}
        settings = transformers.TrainingArguments(tmp_path, use_cpu=device == "cpu", **steps, **quiet)
        trainer = transformers.Trainer(model, settings, collator, samples)
        trainer.train()
        return torch.tensor([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])

    model, stock = pair(family, device)
    assert_close(losses(model, transformers.DataCollatorWithFlattening()).to(device), losses(stock, pad).to(device))
