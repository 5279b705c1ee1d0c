"""`enable` before and after the things that users do to models."""

import copy
import os
import subprocess
import sys
import types
import warnings
from functools import partial, wraps

import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed")
transformers = pytest.importorskip("transformers", reason="Transformers is not installed")

from ranks import needs_distributed, on_two_and_three_ranks  # noqa: E402
from transformers_models import (  # noqa: E402
    assert_close,
    assert_same_training,
    build,
    enabled_copy,
    tokens,
    verglas_calls,
    with_gradients,
)

from verglas.integrations.transformers import disable, enable, report  # noqa: E402
from verglas.torch._private import has_hooks  # noqa: E402

LENGTHS = [5, 1, 6]
POSITIONS = torch.cat([torch.arange(n) for n in LENGTHS])[None]
in_either_order = pytest.mark.parametrize("enables_first", [True, False])


def changed_pair(family, change, enables_first, device="cpu", **sizes):
    """An enabled model and its stock twin, each after `change`."""
    models = []
    for is_enabled in (True, False):
        model = build(family, device, **sizes)
        model = change(enable(model) if is_enabled and enables_first else model) or model
        models.append(enable(model) if is_enabled and not enables_first else model)
    return models


def alone(stock, ids):
    return torch.cat([stock(input_ids=part).logits for part in ids.split(LENGTHS, 1)], 1)


def assert_trains_and_generates_alike(model, stock):
    ids = tokens(model, 1, 12)
    packed, expected = model(input_ids=ids, position_ids=POSITIONS.to(ids.device)).logits, alone(stock, ids)
    assert_same_training(*(with_gradients(m, x, x.logsumexp(2).sum()) for m, x in ((model, packed), (stock, expected))))
    assert torch.equal(*(x.generate(input_ids=ids, max_new_tokens=4) for x in (model, stock)))


@in_either_order
@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("qwen3_5_text", "linear_attn.norm"),
        ("olmo_hybrid", "linear_attn.o_norm"),
        ("kimi_linear", "self_attn.o_norm"),
        ("kimi_linear", "self_attn.forget_gate"),
    ],
)
def test_a_hook_on_a_fused_module_runs(family, name, enables_first, device):
    shapes = []

    def halve(module, inputs, output):
        shapes.append(output.shape)
        return output / 2

    def add_hook(model):
        model.model.layers[0].get_submodule(name).register_forward_hook(halve)

    model, stock = changed_pair(family, add_hook, enables_first, device)
    ids = tokens(model, 2, 7)
    assert verglas_calls(lambda: (model(ids), stock(ids))) >= {"causal_conv1d", "delta_rule", "delta_mixer"}
    assert shapes == [shapes[0]] * 2
    assert_trains_and_generates_alike(model, stock)


@in_either_order
@pytest.mark.parametrize(
    "change",
    [
        lambda experts: experts.act_fn.register_forward_hook(lambda module, inputs, output: 9 * output),
        lambda experts: setattr(experts.act_fn, "forward", torch.cos),
        lambda experts: setattr(experts, "act_fn", torch.nn.Sigmoid()),
    ],
    ids=["hook", "forward", "module"],
)
def test_a_changed_activation_of_the_experts_is_called(change, enables_first):
    def apply(model):
        change(model.model.layers[0].mlp.experts)

    model, stock = changed_pair("qwen3_5_moe_text", apply, enables_first)
    assert [x.op for x in report(model) if x.kind == "experts"] == ["grouped_matmul", "moe", "moe"]
    assert_trains_and_generates_alike(model, stock)


def test_takes_a_convolution_with_another_activation(device):
    stock = build("qwen3_5_text", device, hidden_act="gelu")
    model = enabled_copy(stock)
    assert "delta_rule" in verglas_calls(lambda: model(tokens(model, 1, 5)))
    assert_trains_and_generates_alike(model, stock)


@in_either_order
def test_takes_subclasses(enables_first):
    def subclass(model):
        for module in (x for x in model.modules() if list(x.parameters())):
            module.__class__ = type("Mine", (type(module),), {})

    model, stock = changed_pair("qwen3_5_moe_text", subclass, enables_first)
    assert {x.op for x in report(model)} == {"delta_mixer", "moe", "rms_norm"}
    assert_trains_and_generates_alike(model, stock)


@pytest.mark.filterwarnings("ignore:Verglas does not speed up")
@in_either_order
@pytest.mark.parametrize("name", ["linear_attn", "input_layernorm", "mlp.experts"])
def test_the_forward_of_a_subclass_runs_and_is_reported(name, enables_first):
    def subclass(model):
        module = model.model.layers[0].get_submodule(name)

        class Doubled(type(module)):
            def forward(self, *arguments, **keywords):
                return 2 * super().forward(*arguments, **keywords)

        module.__class__ = Doubled

    model, stock = changed_pair("qwen3_5_moe_text", subclass, enables_first)
    left = [(x.name, x.reason) for x in report(model) if x.op is None]
    assert left == [(f"model.layers.0.{name}", "its class overrides forward")]
    assert_trains_and_generates_alike(model, stock)


@in_either_order
@torch.no_grad()
def test_a_subclass_of_the_decoder_may_have_any_signature(enables_first):
    class Variadic(transformers.Qwen3_5TextModel):
        def forward(self, *arguments, **keywords):
            return super().forward(*arguments, **keywords)

    class Renamed(transformers.Qwen3_5TextModel):
        def forward(self, ids, position_ids=None, **keywords):
            return super().forward(ids, position_ids=position_ids, **keywords)

    stock = build("qwen3_5_text")
    ids = tokens(stock, 1, 12)
    for subclass, between in ((Variadic, [None]), (Renamed, [])):
        model = enabled_copy(stock) if enables_first else copy.deepcopy(stock)
        model.model.__class__ = subclass
        decoder = (model if enables_first else enable(model)).model
        for output in (decoder(ids, position_ids=POSITIONS), decoder(ids, *between, POSITIONS)):
            assert_close(model.lm_head(output.last_hidden_state), alone(stock, ids))


def _drops_keywords(self, hidden_states, cache=None, past_key_values=None, **_):
    return hidden_states + self.linear_attn(hidden_states, past_key_values if cache is None else cache)


def _patch_layer(model):
    model.model.layers[0].forward = partial(_drops_keywords, model.model.layers[0])


def _subclass_layer(model):
    model.model.layers[0].__class__ = type("Layer", (type(model.model.layers[0]),), {"forward": _drops_keywords})


@pytest.mark.parametrize(
    ("change", "enables_first"), [(_subclass_layer, False), (_subclass_layer, True), (_patch_layer, False)]
)
def test_a_decoder_layer_need_not_hand_on_its_keywords(change, enables_first):
    assert_trains_and_generates_alike(*changed_pair("qwen3_5_text", change, enables_first))


@torch.no_grad()
def test_samples_that_cannot_reach_a_mixer_are_refused():
    model, stock = changed_pair("qwen3_5_text", _patch_layer, enables_first=True)
    ids = tokens(model, 1, 12)
    with pytest.raises(ValueError, match="its samples do not reach Qwen3_5GatedDeltaNet; hand on"):
        model(ids, position_ids=POSITIONS)
    assert_close(model(ids).logits, stock(ids).logits)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("qwen3_5_text", "model.layers.0.linear_attn"),
        ("qwen3_5_text", "model"),
        ("qwen4_exp_text", "model.layers.1.self_attn"),
        ("mamba2", ""),
    ],
)
@torch.no_grad()
def test_a_forward_that_is_assigned_after_enable_must_call_the_one_before_it(family, name, recwarn):
    stock = build(family)
    model, ids = enabled_copy(stock), tokens(stock, 1, 12)
    module = model.get_submodule(name)
    earlier = module.forward
    module.forward = lambda *arguments, **keywords: earlier(*arguments, **keywords)
    assert_close(model(ids, position_ids=POSITIONS).logits, alone(stock, ids))

    module.forward = partial(type(module).forward, module)
    assert_close(model(ids, position_ids=torch.arange(12)[None]).logits, stock(ids).logits)
    with pytest.raises((ValueError, RuntimeError, IndexError)) as error:
        model(ids, position_ids=POSITIONS)
    said = " ".join(map(str, [error.value, *(x.message for x in recwarn)]))
    assert f"the forward of {type(module).__name__} was assigned after enable; assign it before" in said


@torch.no_grad()
def test_a_forward_that_is_assigned_after_enable_is_reported_and_seen_by_the_compiler():
    stock = build("lfm2")
    model, ids = enabled_copy(stock), tokens(stock, 1, 12)
    attention, conv = model.model.layers[1].self_attn, model.model.layers[2].conv
    attention.forward = lambda *arguments, **keywords: type(attention).forward(attention, *arguments, **keywords)
    torch.compiler.reset()
    compiled, offsets = torch.compile(model, fullgraph=True, backend="eager"), torch.tensor([0, 5, 6, 12])
    for call in (model, compiled):
        assert_close(call(ids, cu_seq_lens_q=offsets).logits, alone(stock, ids))

    conv.forward = lambda hidden_states, **_: hidden_states.cumsum(1)
    assert [x.reason for x in report(model) if x.op is None] == ["something else has replaced its forward"]
    with pytest.raises(RuntimeError, match="the forward of Lfm2ShortConv was assigned after enable"):
        compiled(ids, cu_seq_lens_q=offsets)


@pytest.mark.filterwarnings("ignore:Verglas does not speed up.*\n.*PLELayer")
@in_either_order
@pytest.mark.parametrize("family", ["lfm2", "qwen4_exp_text"])
def test_each_module_of_a_layer_may_be_checkpointed(family, enables_first):
    """In Transformers 5.17 these families' layers do not hand their keywords on."""
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    def wrap(model):
        for layer in model.model.layers:
            for name, child in list(layer.named_children()):
                setattr(layer, name, checkpoint_wrapper(child))

    model, stock = changed_pair(family, wrap, enables_first)[0], build(family)
    ids = tokens(model, 1, 12)
    pairs = (model, model(ids, position_ids=POSITIONS).logits), (stock, alone(stock, ids))
    ours, theirs = (with_gradients(m, x, x.logsumexp(2).sum()) for m, x in pairs)
    assert_same_training({name.replace("_checkpoint_wrapped_module.", ""): x for name, x in ours.items()}, theirs)


@in_either_order
@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "kimi_linear", "lfm2"])
@torch.no_grad()
def test_weights_may_be_offloaded(family, enables_first, device):
    accelerate = pytest.importorskip("accelerate", reason="Accelerate is not installed")
    model, _ = changed_pair(family, lambda x: accelerate.cpu_offload(x, torch.device(device)), enables_first)
    stock = build(family, device)
    ids = tokens(stock, 1, 12)
    assert all(x.op for x in report(model))
    assert_close(model(ids, position_ids=POSITIONS.to(device)).logits, alone(stock, ids))


@in_either_order
@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "kimi_linear"])
def test_works_with_peft(family, enables_first):
    peft = pytest.importorskip("peft", reason="PEFT is not installed")

    def adapt(model):
        torch.manual_seed(1)
        settings = {"target_modules": "all-linear", "modules_to_save": ["linear_attn.norm", "o_norm"], "r": 2}
        experts = ["experts.gate_up_proj", "experts.down_proj"]
        adapted = peft.get_peft_model(model, peft.LoraConfig(**settings, target_parameters=experts))
        for parameter in adapted.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
        return adapted

    model, stock = changed_pair(family, adapt, enables_first)
    assert verglas_calls(lambda: model(tokens(model, 1, 5))) >= {"delta_rule", "moe"}
    assert_trains_and_generates_alike(model, stock)


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
@pytest.mark.parametrize("enabled", ["the whole", "the base, before", "the base, after", "the whole, compiled"])
@torch.no_grad()
def test_prompt_tuning_refuses_a_packed_batch(enabled):
    peft = pytest.importorskip("peft", reason="PEFT is not installed")

    def adapt(base):
        return peft.get_peft_model(base, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))

    stock, model = adapt(build("lfm2")), adapt(enable(build("lfm2")) if "before" in enabled else build("lfm2"))
    if "before" not in enabled:
        enable(model if "whole" in enabled else model.base_model)
    if "compiled" in enabled:
        torch.compiler.reset()
        model = torch.compile(model, backend="eager")
    ids = tokens(stock, 1, 12)
    assert_close(model(ids, position_ids=torch.arange(12)[None]).logits, stock(ids).logits)
    with pytest.raises((ValueError, RuntimeError), match="PEFT puts one learned prompt before each row; pad the batch"):
        model(ids, position_ids=POSITIONS)


def _check_fsdp(group):
    from torch.distributed.fsdp import fully_shard

    if group.size() != 2:
        return
    mesh = torch.distributed.DeviceMesh.from_group(group, "cpu")
    stock = build("qwen3_5_moe_text")
    ids = tokens(stock, 2, 12)
    expected = with_gradients(stock, logits := alone(stock, ids), logits.logsumexp(2).mean())
    for innermost in (["linear_attn", "mlp.experts"], ["linear_attn.norm", "linear_attn.conv1d", "input_layernorm"]):
        for enables_first in (True, False):
            model = enabled_copy(stock) if enables_first else copy.deepcopy(stock)
            inner = [model.model.layers[0].get_submodule(name) for name in innermost]
            for module in (*inner, *model.model.layers, model.model, model):
                fully_shard(module, mesh=mesh)
            model = model if enables_first else enable(model)
            assert {x.op for x in report(model)} == {"delta_mixer", "moe", "rms_norm"}
            logits = model(ids[group.rank()][None], position_ids=POSITIONS).logits
            logits.logsumexp(2).mean().backward()
            assert_close(logits[0], expected["logits"][group.rank()])
            for name, parameter in model.named_parameters():
                assert_close(parameter.grad.full_tensor(), expected[name], name)


@needs_distributed
def test_works_with_fsdp_at_any_module(tmp_path):
    on_two_and_three_ranks(_check_fsdp, tmp_path)


def reloaded(model, folder):
    """Newer versions of Transformers choose Hub kernels for such a model, and again in each `train()` and `eval()`."""
    model.save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def with_hub_kernel(mixer):
    """Has the `kernels` package give the mixer a kernel, from a repository that is only in memory."""
    kernels = pytest.importorskip("kernels", "0.19", reason="kernels is not installed")
    if not hasattr(mixer, "kernel_layer_name"):
        pytest.skip("this version of Transformers takes no Hub kernel for a whole mixer")

    class Layer(torch.nn.Module):
        @wraps(type(mixer).forward)
        def forward(*_, **__):
            pytest.fail("the Hub's kernel ran")

    class Repository:
        def load(self):
            return Layer

    with kernels.use_kernel_mapping({mixer.kernel_layer_name: {"cpu": Repository()}}, inherit_mapping=False):
        kernels.kernelize(mixer, mode=kernels.Mode.TRAINING)
    assert mixer.forward.__func__ is Layer.forward
    return mixer


def test_a_forward_that_is_bound_over_a_hub_kernel_stays():
    mixer = with_hub_kernel(copy.deepcopy(build("qwen3_5_moe_text").model.layers[0].linear_attn))
    mixer.forward = types.MethodType(lambda _, hidden_states, **__: -hidden_states, mixer)
    with pytest.warns(UserWarning, match="something else has replaced its forward"):
        enable(mixer)
    x = torch.randn(1, 3, mixer.hidden_size)
    assert torch.equal(mixer(x), -x)


def test_outlasts_the_choice_of_hub_kernels(tmp_path):
    stock = build("qwen3_5_moe_text")
    ids, model = tokens(stock, 1, 12), reloaded(stock, tmp_path)
    with_hub_kernel(model.model.layers[0].linear_attn)
    placements = report(enable(model))
    assert all(x.op for x in placements)
    for training in (True, False):
        assert report(model.train(training)) == placements
        assert_close(model(ids, position_ids=POSITIONS).logits, alone(stock, ids))


def test_a_saved_model_runs_in_another_process(tmp_path):
    stock = build("qwen3_5_moe_text")
    ids = tokens(stock, 1, 12)
    torch.save((enable(reloaded(stock, tmp_path)), ids, POSITIONS, alone(stock, ids).detach()), tmp_path / "saved")
    code = (
        "import sys, torch\n"
        "model, ids, positions, expected = torch.load(sys.argv[1], weights_only=False)\n"
        "model.train().eval()\n"
        "torch.testing.assert_close(model(ids, position_ids=positions).logits, expected, atol=1e-4, rtol=0)"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", code, tmp_path / "saved"], env=environment, check=True)


def test_is_reached_from_the_package_alone():
    code = "import verglas; verglas.integrations.transformers.enable; assert not hasattr(verglas.integrations, 'x')"
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}, check=True)


def test_says_what_it_leaves_and_why():
    stock = build("qwen3_5_moe_text")
    model = copy.deepcopy(stock)
    first, _, last = model.model.layers
    first.linear_attn.forward = own = lambda *x, **named: type(first.linear_attn).forward(
        first.linear_attn, *x, **named
    )
    assert {x.reason for x in report(stock)} == {"it is not enabled"}
    last.mlp.experts.has_post_expert_norm = True
    with pytest.warns(UserWarning, match="(?s)GatedDeltaNet: .*replaced its forward.*Experts: .*it ends in a norm"):
        enable(model)
    left = ["model.layers.0.linear_attn", "model.layers.2.mlp.experts"]
    assert [x.name for x in report(model) if x.op is None] == left
    assert "   2 x Qwen3_5MoeExperts: verglas moe" in str(report(model)).splitlines()
    assert disable(model).model.layers[0].linear_attn.forward is own


def test_a_whole_family_gives_no_warning_and_disable_leaves_nothing():
    stock = build("lfm2_moe")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model = disable(enable(copy.deepcopy(stock)))
    assert [set(vars(x)) for x in model.modules()] == [set(vars(x)) for x in stock.modules()]
    assert not any(map(has_hooks, model.modules()))
