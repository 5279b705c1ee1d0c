"""Four layers of a model in Transformers, with seeded weights, after `enable`. The peer is the stock model.

Qwen3.5-35B-A3B has three layers with linear attention and one with full attention. Nemotron-H-8B has two Mamba-2
layers, an MLP and attention. There is no output head, and no optimiser.
"""

import copy
import importlib.util
import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from verglas.integrations.transformers import disable, enable

from .harness import Call, Case, Inputs, relative_error

_VOCABULARY = 1024
_CHECKED = 256
_QWEN, _NEMOTRON = "qwen3_5_moe_text", "nemotron_h"
_QWEN_SIZES = {
    "hidden_size": 2048,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
_NEMOTRON_SIZES = {
    "hidden_size": 4096,
    "layers_block_type": ["mamba", "mlp", "mamba", "attention"],
    "intermediate_size": 21504,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "mamba_num_heads": 128,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_groups": 8,
}
_SIZES: dict[str, dict[str, Any]] = {_QWEN: _QWEN_SIZES, _NEMOTRON: _NEMOTRON_SIZES}
_Pass = Callable[[Any, Inputs], Tensor]


@lru_cache(maxsize=1)
def _models(device: torch.device, family: str = _QWEN) -> tuple[Any, Any]:
    """The enabled model and the stock one, which share their parameters."""
    from transformers import AutoConfig, AutoModel

    with device:
        config = AutoConfig.for_model(family, vocab_size=_VOCABULARY, **_SIZES[family])
        model = enable(AutoModel.from_config(config, dtype=torch.bfloat16))
    return model, disable(copy.deepcopy(model, {id(x): x for x in model.parameters()}))


@torch.no_grad()
def _prefill(model: Any, inputs: Inputs) -> Tensor:
    hidden: Tensor = model(inputs["ids"], use_cache=True).last_hidden_state
    return hidden


def _train(model: Any, inputs: Inputs) -> Tensor:
    """Finds every parameter's gradient, and returns that of the embedded tokens."""
    embedded = model.get_input_embeddings()(inputs["ids"])
    hidden = model(inputs_embeds=embedded, use_cache=False).last_hidden_state
    return torch.autograd.grad(hidden, [embedded, *model.parameters()], inputs["d_y"][:, : hidden.shape[1]])[0]


@torch.no_grad()
def _generate(model: Any, inputs: Inputs) -> Tensor:
    """The first call fills the model's cache, and each one adds a token."""
    if model not in inputs["caches"]:
        inputs["caches"][model] = model(inputs["ids"], use_cache=True).past_key_values
    # cuDNN's attention makes a plan for each new length, which takes far longer than the step.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        hidden: Tensor = model(inputs["ids"][:, :1], past_key_values=inputs["caches"][model]).last_hidden_state
    return hidden


def _inputs(device: torch.device, family: str, tokens: int) -> Inputs:
    d_y = torch.randn(1, tokens, _SIZES[family]["hidden_size"], device=device, dtype=torch.bfloat16)
    return {"ids": torch.randint(_VOCABULARY, (1, tokens), device=device), "d_y": d_y, "caches": {}}


def _error(run: _Pass, device: torch.device, family: str, inputs: Inputs, _: Tensor) -> float:
    """Against the stock model, on the first tokens.

    A rounding can change a token's experts, and with them its whole result, so both models get the same routing.
    """
    first: Inputs = inputs | {"ids": inputs["ids"][:, :_CHECKED], "caches": {}}
    choices: list[Tensor] = []
    results = []

    def record(_: Any, __: Any, routing: tuple[Tensor, ...]) -> None:
        choices.append(routing[2])

    def replay(_: Any, __: Any, routing: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        logits, indices = routing[0], choices.pop(0)
        return logits, logits.gather(1, indices).softmax(1), indices

    for model, hook in zip(_models(device, family), (record, replay), strict=True):
        with ExitStack() as hooks:
            for router in (x for name, x in model.named_modules() if name.endswith("mlp.gate")):
                hooks.enter_context(router.register_forward_hook(hook))
            results.append(run(model, first))
    return relative_error(*results)


def _call(run: _Pass, device: torch.device, family: str, which: int) -> Call:
    return lambda inputs: run(_models(device, family)[which], inputs)


def cases(device: torch.device, engine: str | None) -> Iterator[Case]:
    if device.type != "cuda" or engine is not None or importlib.util.find_spec("transformers") is None:
        return
    passes = {"prefill": _prefill, "training step": _train, "one token": _generate}
    # On 8192 tokens, each temporary of the stock Mamba-2 layer would take 64 GiB.
    workloads = [
        ("qwen3.5-4-layers", _QWEN, 8192, True),
        ("nemotron-4-layers", _NEMOTRON, 8192, False),
        ("nemotron-4-layers-2k", _NEMOTRON, 2048, True),
    ]
    for (workload, family, tokens, has_peer), (name, run) in itertools.product(workloads, passes.items()):
        peers = {"Transformers": partial(_call, run, device, family, 1)} if has_peer else {}
        make_inputs, error = partial(_inputs, device, family, tokens), partial(_error, run, device, family)
        yield Case(workload, name, make_inputs, _call(run, device, family, 0), error, 0.1, peers, is_eager=True)
