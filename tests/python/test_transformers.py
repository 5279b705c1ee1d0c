"""`enable` against the stock models of Transformers, on small seeded configurations."""

import copy
import inspect
import pickle
import runpy
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
from packaging.version import Version

torch = pytest.importorskip("torch", reason="PyTorch is not installed")
transformers = pytest.importorskip("transformers", reason="Transformers is not installed")

from transformers_models import (  # noqa: E402
    FAMILIES,
    assert_close,
    assert_same_training,
    build,
    enabled_copy,
    logits_and_gradients,
    tokens,
    verglas_calls,
)

from verglas.integrations.transformers import disable, enable, report  # noqa: E402

pytestmark = pytest.mark.filterwarnings(
    "ignore:`(past_key_values|cache_params)` is deprecated"
)  # Older releases need it.


@pytest.fixture(params=FAMILIES)
def models(request, device):
    """An enabled model, and its stock twin."""
    stock = build(request.param, device)
    return enabled_copy(stock), stock


def test_logits_and_gradients_match_on_a_padded_batch(models):
    ids = tokens(models[0], 3, 70)
    mask = torch.ones_like(ids)
    mask[1, :9] = mask[2, 50:] = 0
    assert_same_training(*(logits_and_gradients(model, ids, attention_mask=mask) for model in models))


@pytest.mark.filterwarnings("ignore:Verglas does not speed up")
def test_runs_on_verglas_until_it_is_disabled(models):
    model, stock = models
    ids = tokens(model, 1, 9)

    calls = verglas_calls(lambda: model(ids))
    assert calls == {x.op for x in report(model)} - {None}
    assert "rms_norm" in calls
    assert calls & {"delta_mixer", "mamba2_mixer", "causal_conv1d"}
    assert all(x.op for x in report(model) if x.kind != "norm" and "PLE" not in x.class_name)
    assert any(x.kind == "experts" for x in report(model)) == any(".experts" in name for name in model.state_dict())
    torch.testing.assert_close(enable(model).state_dict(), stock.state_dict(), atol=0, rtol=0)
    disable(model)
    assert not verglas_calls(lambda: model(ids))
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
    name, lengths = "cache_params" if model.config.model_type == "mamba2" else "past_key_values", [2, 7, 3, 1, 5, 2]
    positions = torch.arange(20, device=ids.device).expand(2, 20)  # Bamba does not count the cache's tokens itself.
    runners = model, model, stock, model, model, stock
    turns = zip(runners, ids.split(lengths, 1), positions.split(lengths, 1), strict=True)
    logits = [runner(part, position_ids=places, **{name: cache}).logits for runner, part, places in turns]
    whole = stock(ids)
    assert_close(torch.cat(logits, 1), whole.logits)
    counts = [getattr(x.layers[0], "cumulative_length_linear", None) for x in (cache, getattr(whole, name))]
    assert counts[0] == counts[1]


@pytest.mark.parametrize("drafter", ["prompt", "assistant"])
def test_assisted_generation_gives_the_same_tokens(models, drafter):
    model, stock = models
    ids = tokens(model, 1, 5).repeat(1, 3)
    keywords = {"max_new_tokens": 12, "do_sample": False}
    assistant = enabled_copy(stock)
    assistant.get_output_embeddings().weight.data[::3] *= 0.5  # So that it is right only at times.
    drafts = {"prompt_lookup_num_tokens": 3} if drafter == "prompt" else {"assistant_model": assistant}
    try:
        expected = stock.generate(ids, **keywords, **drafts)
    except (ValueError, RuntimeError) as error:
        pytest.skip(f"the stock model cannot: {error}")
    assert torch.equal(model.generate(ids, **keywords, **drafts), expected)


@pytest.mark.parametrize("family", ["qwen3_5_text", "olmo_hybrid", "kimi_linear", "lfm2", "granitemoehybrid"])
@pytest.mark.parametrize("with_gradients", [False, True])
def test_drafts_can_be_taken_back(family, with_gradients, device):
    stock = build(family, device)
    model, ids, cache = enabled_copy(stock), tokens(stock, 2, 20), transformers.DynamicCache(config=stock.config)
    if not hasattr(cache, "get_recurrent_states_to_keep"):
        pytest.skip("this release of Transformers keeps no state for each draft")
    cache.activate_past_recording(recurrent_states_to_keep=3)
    expected, start = stock(ids).logits, 0
    for length, rejected in [(3, 1), (7, 3), (3, 3), (2, 1), (1, 0), (4, 2), (2, 0)]:
        with torch.set_grad_enabled(with_gradients):
            logits = model(ids[:, start : start + length], past_key_values=cache).logits
            cache.crop(-rejected)
        assert_close(logits, expected[:, start : start + length])
        start += length - rejected


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("falcon_h1", {"mamba_rms_norm": True, "mamba_norm_before_gate": True}),
        ("falcon_h1", {"mamba_rms_norm": True, "mamba_norm_before_gate": False}),
        ("bamba", {"time_step_limit": (0.8, 1.5)}),
        ("bamba", {"hidden_act": "gelu", "mamba_conv_bias": False}),
    ],
)
def test_follows_the_options_of_mamba2_layers(family, changes, device):
    stock = build(family, device, **changes)
    models, ids = (enabled_copy(stock), stock), tokens(stock, 2, 20)
    assert_same_training(*(logits_and_gradients(model, ids) for model in models))
    keywords = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    # In Transformers 5.17, the step of Falcon-H1's norm is wrong for more than one row.
    assert_close(*(torch.stack(model.generate(ids[:1], **keywords).logits) for model in models))


def test_leaves_a_mamba2_layer_whose_heads_are_too_wide():
    with pytest.warns(UserWarning, match="Mamba2Mixer: its own code: its heads have 640 channels"):
        enable(build("mamba2", hidden_size=320, num_heads=1, n_groups=1, head_dim=640))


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
        ("mixtral", {"hidden_act": "gelu"}, "verglas::moe"),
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


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("bailing_hybrid", "BailingHybrid"),
        ("beam", "Beam"),
        ("deepseek_v4", "DeepseekV4"),
        ("glm5_next", "Glm5NextText"),
        ("hy_v4", "HYV4"),
        ("hy_v4_vl", "HYV4VL"),
        ("inkling2", "Inkling2"),
        ("inkling2_loop", "Inkling2Loop"),
        ("minimax_m3_vl", "MiniMaxM3VL"),
        ("openai_privacy_filter", "OpenAIPrivacyFilter"),
        ("step3p7", "Step3p7"),
    ],
)
def test_fuses_the_gates_that_families_define(family, name, device):
    code = pytest.importorskip(f"transformers.models.{family}.modeling_{family}")
    config = transformers.AutoConfig.for_model(family).get_text_config()
    sizes = dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 3)
    sizes |= dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size"), 16)
    config.update(sizes | {"swiglu_limit": 1.5, "mlp_gate_softcap": 1.5, "mlp_up_softcap": 2.5})
    config._experts_implementation = "eager"
    stock_class = getattr(code, f"{name}Experts")
    layer = {"layer_idx": 0} if "layer_idx" in inspect.signature(stock_class).parameters else {}
    stock = stock_class(config, **layer).to(device)
    torch.manual_seed(0)
    for parameter in stock.parameters():
        parameter.data.normal_(std=0.5)
    is_left = family == "step3p7" and not hasattr(stock, "has_gate")
    assert not is_left or Version(transformers.__version__) < Version("5.27")
    with pytest.warns(UserWarning, match="does not use Transformers' interface") if is_left else nullcontext():
        experts = enable(copy.deepcopy(stock))
    given = [x.to(device) for x in (torch.randn(20, 16), torch.rand(20, 3).topk(2).indices, torch.rand(20, 2))]
    assert [x.op for x in report(experts)] == [None if is_left else "moe"]
    assert_close(experts(*given), stock(*given))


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


@pytest.fixture
def checkpoint(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(64)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    build("qwen3_5_text").save_pretrained(tmp_path)
    return tmp_path


def run_example(monkeypatch, name, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / name), run_name="__main__")


@pytest.mark.parametrize("options", [[], ["--lora", 4, "--checkpointing"]], ids=["whole", "lora"])
def test_the_example_fine_tunes(checkpoint, options, monkeypatch):
    pytest.importorskip("accelerate", reason="Accelerate is not installed")
    if options:
        pytest.importorskip("peft", reason="PEFT is not installed")
    samples, output = checkpoint / "samples.txt", checkpoint / "output"
    samples.write_text("\n".join(" ".join(f"w{n + t}" for t in range(3 + n)) for n in range(1, 9)))
    settings = ["--output", output, "--batch", 4, "--epochs", 8, "--rate", 0.01]
    run_example(monkeypatch, "finetune.py", checkpoint, samples, *settings, *options)
    ids, load = torch.arange(5, 13)[None], transformers.AutoModelForCausalLM.from_pretrained
    assert load(output)(ids, labels=ids).loss < 0.7 * load(checkpoint)(ids, labels=ids).loss


def test_the_example_generates_the_same_text_twice(checkpoint, monkeypatch, capsys):
    run_example(monkeypatch, "generate.py", checkpoint, "--prompt", "w3 w9", "--tokens", 6)
    stock_rate, stock_text, our_rate, our_text = capsys.readouterr().out.splitlines()
    assert (stock_rate.split(":")[0], our_rate.split(":")[0]) == ("stock", "Verglas")
    assert stock_text == our_text
    assert len(our_text.split()) == 8


def test_says_so_when_there_is_nothing_to_speed_up():
    with pytest.warns(UserWarning, match="Linear has no layer that Verglas can speed up"):
        enable(torch.nn.Linear(2, 2))
