"""Seeded models that are saved in each quantised layout, against their dequantised twins."""

import copy
import json
import pickle
import re
from functools import partial

import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed")
transformers = pytest.importorskip("transformers", reason="Transformers is not installed")

from safetensors.torch import load_file, save_file  # noqa: E402
from stored_formats import LAYOUTS, fp8, gptq  # noqa: E402
from transformers_models import assert_close, build, tokens  # noqa: E402

import verglas.torch as vt  # noqa: E402
from verglas.integrations.transformers import disable, enable, from_pretrained, report  # noqa: E402

QWEN = {"family": "qwen3_5_moe_text", "hidden_size": 160, "moe_intermediate_size": 160, "initializer_range": 0.07}
MIXTRAL = {"family": "mixtral", "hidden_size": 64, "intermediate_size": 32, "num_local_experts": 12}
GPT_OSS = {"family": "gpt_oss", "intermediate_size": 96, "num_local_experts": 6, "head_dim": 16, "layer_types": None}
STACKED = r"experts\.\w+_proj"
QUANTIZED = r"(experts\.\d+\.\w+|o_proj)\.weight"


def save(model, folder, method, write, pattern=QUANTIZED, is_stacked=False, **settings):
    """Save the model in `folder`, with the matrices that match quantised, and give its dequantised twin."""
    model.save_pretrained(folder, save_original_format=not is_stacked)
    file, config = folder / "model.safetensors", json.loads((folder / "config.json").read_text())
    plain = {name: x.clone() for name, x in load_file(file).items()}
    stored = dict(plain)
    for name in [name for name in plain if re.search(f"{pattern}$", name)]:
        tensors, plain[name] = write(stored.pop(name))
        stored |= {name.removesuffix("weight") + part: x.contiguous() for part, x in tensors.items()}
    assert stored.keys() != plain.keys()
    save_file(stored, file)
    config["quantization_config"] = {"quant_method": method, **settings}
    (folder / "config.json").write_text(json.dumps(config))
    return type(model).from_pretrained(None, config=model.config, state_dict=plain)


def assert_is_twin(model, twin, bound=3e-3, share=0.7):
    assert {x.op for x in report(model) if x.kind == "experts"} == {"moe"}
    experts = [x for name, x in model.state_dict().items() if ".experts." in name and not name.endswith("bias")]
    assert max(experts, key=torch.numel).itemsize == 1
    ids = tokens(twin, 2, 9)
    with torch.no_grad():
        actual, expected = model(ids.to(model.device)).logits.cpu(), twin(ids).logits
    # A token whose routing is a near tie may choose another expert.
    assert ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).quantile(share) < bound


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_logits_of_its_twin(layout, device, tmp_path):
    # Each token takes all experts. There is then no tie, so every token must be right.
    twin = save(build(**QWEN, num_experts_per_tok=4), tmp_path, *LAYOUTS[layout])
    # DeepSeek-V3's blocks quantise the activations too, and compressed-tensors rounds 4-bit floats to bfloat16.
    bound = {"fp8 blocks": 0.08, "NVFP4": 0.02}.get(layout, 1e-2 if device == "cuda" else 1e-4)
    assert_is_twin(from_pretrained(tmp_path, device_map=device), twin, bound, share=1)


def test_renamed_experts_survive_disable_and_pickling_and_generate(tmp_path):
    twin = save(build(**MIXTRAL, layer_types=None), tmp_path, "gptq", gptq)
    model = pickle.loads(pickle.dumps(disable(from_pretrained(tmp_path))))
    assert_is_twin(model, twin)
    ids = tokens(twin, 1, 5)
    assert torch.equal(*(x.generate(ids, max_new_tokens=4, do_sample=False) for x in (model, twin)))


def mxfp4_blocks(w):
    q = vt.quantize(w.mT.contiguous(), "mxfp4")
    tensors = {"_blocks": q.data.view(torch.uint8).unflatten(-1, (-1, 16)), "_scales": q.scales.view(torch.uint8)}
    return tensors, vt.dequantize(q, torch.float32).mT.contiguous()


def test_gpt_oss(device, tmp_path, monkeypatch):
    from transformers.integrations.mxfp4 import replace_with_mxfp4_linear

    stock = build(**GPT_OSS)
    for name, x in stock.named_parameters():
        x.data += 0.1 * torch.randn_like(x) * name.endswith("proj_bias")
    twin, bound = save(stock, tmp_path, "mxfp4", mxfp4_blocks, STACKED), 1e-2 if device == "cuda" else 1e-4
    assert_is_twin(from_pretrained(tmp_path, device_map=device), twin, bound)

    # The modules that Transformers makes for its Triton kernels, which it would download.
    monkeypatch.setattr("transformers.integrations.hub_kernels.get_kernel", lambda *_, **__: None)
    model = replace_with_mxfp4_linear(copy.deepcopy(twin), quantization_config=transformers.Mxfp4Config())
    for name, x in twin.named_parameters():
        if name.endswith("_proj_bias"):
            setattr(model.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2], copy.deepcopy(x))
    assert "checkpoint" in next(x.reason for x in report(model) if x.kind == "experts")
    assert_is_twin(enable(model, checkpoint=tmp_path).to(device), twin, bound)


@pytest.mark.parametrize("preset", ["W4A16", "FP8_DYNAMIC"])
def test_enable_restores_the_experts_that_transformers_dequantises(preset, device, tmp_path):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import preset_name_to_scheme

    scheme = preset_name_to_scheme(preset, [r"re:.*(\.experts\..*|o_proj)"]).model_dump(mode="json")
    scheme["input_activations"] = None
    scheme["weights"]["group_size"] = 32 if preset == "W4A16" else None
    settings = {"config_groups": {"experts": scheme}, "quantization_status": "compressed"}
    settings["format"] = "pack-quantized" if preset == "W4A16" else "float-quantized"
    twin = save(build(**QWEN), tmp_path, *LAYOUTS[preset], **settings)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, device_map=device)

    trained = model.model.layers[-1].mlp.experts.down_proj.data[-1, -1]
    trained *= 2
    with pytest.raises(ValueError, match="down_proj does not have the checkpoint's values"):
        enable(model, checkpoint=tmp_path)
    assert all(x.is_floating_point() for name, x in model.state_dict().items() if ".experts." in name)
    trained /= 2
    assert_is_twin(enable(model, checkpoint=tmp_path), twin, 1e-2 if device == "cuda" else 1e-4)
    assert all(x.op for x in report(model))
    with pytest.raises(ValueError, match="not serializable"):
        model.save_pretrained(tmp_path / "again")


@pytest.mark.parametrize("block", [(32, 32), None])
def test_enable_takes_the_fp8_experts_that_transformers_loads(block, device, tmp_path, monkeypatch):
    def write(w):
        return fp8(w, *(block or (None, None)))

    # Without a GPU it would dequantise them.
    monkeypatch.setattr("transformers.quantizers.quantizer_finegrained_fp8.is_torch_xpu_available", lambda: True)
    stock = build(**QWEN)
    others = [name for name, x in stock.named_modules() if isinstance(x, torch.nn.Linear)]
    settings = {"weight_block_size": block, "modules_to_not_convert": others}
    twin = save(stock, tmp_path, "fp8", write, r"experts\.\d+\.\w+\.weight", **settings)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, device_map=device)
    assert_is_twin(enable(model), twin, 1e-2 if device == "cuda" else 1e-4)

    # The class has settings for other families' gates. A hook makes Verglas call the gate.
    experts, ids = model.model.layers[0].mlp.experts, tokens(model, 2, 9)
    # In 5.17, the gate with a slope has a limit of its own.
    sloped = {"swiglu_alpha": 1.3} | ({"swiglu_limit": 0.2} if hasattr(experts, "swiglu_limit") else {})
    gates = {"limit": 0.1}, sloped, {"gate_softcap": 0.2, "up_softcap": 0.3}
    for settings in (x for x in gates if x.keys() <= vars(experts).keys()):
        vars(experts).update(settings)
        assert {x.op for x in report(enable(model)) if x.kind == "experts"} == {"moe"}
        fused = model(ids).logits
        with experts.act_fn.register_forward_hook(lambda *_: None):
            assert "grouped_matmul" in {x.op for x in report(model)}
            assert_close(fused, model(ids).logits)


@pytest.mark.parametrize(
    ("settings", "extra", "message"),
    [
        ({"quant_method": "bitsandbytes"}, {}, "quant_method is 'bitsandbytes'"),
        ({"group_size": 96}, {}, "group_size is 96"),
        ({"transform_config": {"u": 1}}, {}, "has a transform_config"),
        ({}, {"pre_quant_scale": torch.ones(32)}, "pre_quant_scale .* in no layout"),
    ],
)
def test_what_would_load_wrongly_is_refused(settings, extra, message, tmp_path):
    def write(w):
        tensors, values = gptq(w)
        return tensors | {name: x.clone() for name, x in extra.items()}, values

    save(build(**MIXTRAL, layer_types=None), tmp_path, "gptq", write, **settings)
    with pytest.raises(ValueError, match=message):
        from_pretrained(tmp_path)


def test_an_unknown_packing_does_not_leave_random_weights(tmp_path):
    def write(w):
        tensors, values = gptq(w)
        return {"B": tensors["qweight"], "s": tensors["scales"]}, values

    save(build(**MIXTRAL, layer_types=None), tmp_path, "gptq", write, checkpoint_format="marlin")
    with pytest.raises(ValueError, match="no weights with scales"):
        from_pretrained(tmp_path)


def stacked_fp8(w, side=32, **extra):
    tensors, values = zip(*(fp8(x, side, side) for x in w), strict=True)
    data, factors = (torch.stack([x[name] for x in tensors]) for name in ("weight", "weight_scale_inv"))
    return {"": data, "_scale_inv": factors} | {name: x.clone() for name, x in extra.items()}, torch.stack(values)


def test_experts_in_one_tensor(tmp_path):
    twin = save(build(**QWEN), tmp_path, "fp8", stacked_fp8, STACKED, is_stacked=True)
    assert_is_twin(from_pretrained(tmp_path), twin, 1e-4)


@pytest.mark.parametrize(
    ("sizes", "options", "message"),
    [
        (QWEN | {"moe_intermediate_size": 96}, {"side": 128}, "gates end inside a block"),
        (QWEN, {"_zero_point": torch.ones(1)}, "_proj_zero_point .* in no layout"),
        (GPT_OSS, {}, "keeps it transposed"),
    ],
)
def test_experts_in_one_tensor_that_would_load_wrongly_are_refused(sizes, options, message, tmp_path):
    save(build(**sizes), tmp_path, "fp8", partial(stacked_fp8, **options), STACKED, is_stacked=True)
    with pytest.raises(ValueError, match=message):
        from_pretrained(tmp_path)


def test_experts_that_transformers_reorders_or_lacks_are_refused(tmp_path, monkeypatch):
    from transformers.core_model_loading import Transpose, WeightConverter

    save(build(**QWEN), tmp_path, "fp8", stacked_fp8, STACKED, is_stacked=True)
    with monkeypatch.context() as patch:
        transposes = [WeightConverter("experts.down_proj", "experts.down_proj", [Transpose(1, 2)])]
        name = "verglas.integrations.transformers._stored_experts.get_model_conversion_mapping"
        patch.setattr(name, lambda _: transposes)
        with pytest.raises(ValueError, match="loads it through Transpose"):
            from_pretrained(tmp_path)

    file = tmp_path / "model.safetensors"
    save_file({name.replace("experts.down", "experts.out"): x.clone() for name, x in load_file(file).items()}, file)
    with pytest.raises(ValueError, match=r"has no .*experts\.down_proj"):
        from_pretrained(tmp_path)
