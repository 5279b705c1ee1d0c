"""Four layers of Qwen3.5-35B-A3B in Transformers, with seeded weights, after `enable`. The peer is the stock model.

Three layers have linear attention and one has full attention. There is no output head, and no optimiser.
"""

import copy
import importlib.util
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
_SIZES = {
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
_Pass = Callable[[Any, Inputs], Tensor]


@lru_cache(maxsize=1)
def _models(device: torch.device) -> tuple[Any, Any]:
    """The enabled model and the stock one, which share their parameters."""
    from transformers import AutoConfig, AutoModel

    with device:
        config = AutoConfig.for_model("qwen3_5_moe_text", vocab_size=_VOCABULARY, **_SIZES)
        model = enable(AutoModel.from_config(config, dtype=torch.bfloat16))
    return model, disable(copy.deepcopy(model, {id(x): x for x in model.parameters()}))


@torch.no_grad()
def _prefill(model: Any, inputs: Inputs) -> Tensor:
    hidden: Tensor = model(inputs["ids"], use_cache=True).last_hidden_state
    return hidden


def _train(model: Any, inputs: Inputs) -> Tensor:
    """Finds every parameter's gradient, and returns that of the embedded tokens."""
    embedded = model.embed_tokens(inputs["ids"])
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


def _inputs(device: torch.device, tokens: int) -> Inputs:
    d_y = torch.randn(1, tokens, _SIZES["hidden_size"], device=device, dtype=torch.bfloat16)
    return {"ids": torch.randint(_VOCABULARY, (1, tokens), device=device), "d_y": d_y, "caches": {}}


def _error(run: _Pass, device: torch.device, inputs: Inputs, _: Tensor) -> float:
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

    for model, hook in zip(_models(device), (record, replay), strict=True):
        with ExitStack() as hooks:
            for layer in model.layers:
                hooks.enter_context(layer.mlp.gate.register_forward_hook(hook))
            results.append(run(model, first))
    return relative_error(*results)


def _call(run: _Pass, device: torch.device, which: int) -> Call:
    return lambda inputs: run(_models(device)[which], inputs)


def cases(device: torch.device, engine: str | None) -> Iterator[Case]:
    if device.type != "cuda" or engine is not None or importlib.util.find_spec("transformers") is None:
        return
    for name, run in (("prefill", _prefill), ("training step", _train), ("one token", _generate)):
        peers = {"Transformers": partial(_call, run, device, 1)}
        make_inputs, error = partial(_inputs, device, 8192), partial(_error, run, device)
        yield Case("qwen3.5-4-layers", name, make_inputs, _call(run, device, 0), error, 0.1, peers, is_eager=True)
