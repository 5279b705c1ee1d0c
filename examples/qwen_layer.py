"""Runs Verglas on the tensors that one linear-attention layer of Qwen3.5 sees on a page of English.

python examples/qwen_layer.py record layer.pt            # downloads Qwen/Qwen3.5-0.8B
python examples/qwen_layer.py record layer.pt --seeded   # the same architecture with random weights
python examples/qwen_layer.py check layer.pt             # the error against float64, and FLA's if it is installed
"""

import argparse
import importlib.util
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import verglas.torch

_PAGE = Path(__file__).parent.parent / "LICENSE"


def load_model(checkpoint: str, seeded: bool, text: str) -> tuple[Any, Tensor]:
    """A model, and the text as its tokens."""
    import transformers

    if not seeded:
        tokens = transformers.AutoTokenizer.from_pretrained(checkpoint)(text, return_tensors="pt").input_ids
        return transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.bfloat16), tokens
    # With no tokenizer, each distinct word is a token.
    words = {word: number for number, word in enumerate(dict.fromkeys(text.split()))}
    torch.manual_seed(0)
    config = transformers.Qwen3_5TextConfig(
        vocab_size=len(words), hidden_size=1024, intermediate_size=3584, num_hidden_layers=3, linear_num_value_heads=16
    )
    return transformers.Qwen3_5TextModel(config).to(torch.bfloat16), torch.tensor([[words[x] for x in text.split()]])


def record(arguments: argparse.Namespace) -> None:
    from transformers.models.qwen3_5 import modeling_qwen3_5

    model, tokens = load_model(arguments.checkpoint, arguments.seeded, arguments.text.read_text())
    layers: list[dict[str, Tensor]] = []

    def spy(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **_: object) -> tuple[Tensor, Tensor | None]:
        layers.append({"q": q, "k": k, "v": v, "g": g, "beta": beta})
        return verglas.torch.gated_delta_net(q, k, v, g, beta, use_qk_l2norm_in_kernel=True)

    with torch.no_grad(), mock.patch.object(modeling_qwen3_5, "torch_chunk_gated_delta_rule", spy):
        model(tokens[:, : arguments.tokens], use_cache=False)
    torch.save({name: x.contiguous() for name, x in layers[arguments.layer].items()}, arguments.file)
    print(f"saved linear-attention layer {arguments.layer}: v is {list(layers[arguments.layer]['v'].shape)}")


def check(arguments: argparse.Namespace) -> None:
    inputs = torch.load(arguments.file)
    exact = {name: x.float() for name, x in inputs.items()}
    expected, _ = verglas.torch.gated_delta_net(**exact, use_qk_l2norm_in_kernel=True, engine="reference")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    inputs = {name: x.to(device) for name, x in inputs.items()}
    functions = {"Verglas": verglas.torch.gated_delta_net}
    if device == "cuda" and importlib.util.find_spec("fla"):
        functions["FLA"] = importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
    for name, function in functions.items():
        o, _ = function(**inputs, use_qk_l2norm_in_kernel=True)
        print(f"{name} on {device}: error {(o.float().cpu() - expected).norm() / expected.norm():.5f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=("record", "check"))
    parser.add_argument("file", type=Path)
    parser.add_argument("--checkpoint", default="Qwen/Qwen3.5-0.8B")
    parser.add_argument("--seeded", action="store_true", help="use random weights, and download nothing")
    parser.add_argument("--text", type=Path, default=_PAGE)
    parser.add_argument("--tokens", type=int, default=1000)
    parser.add_argument("--layer", type=int, default=2, help="counted among the linear-attention layers")
    arguments = parser.parse_args()
    {"record": record, "check": check}[arguments.command](arguments)


if __name__ == "__main__":
    main()
