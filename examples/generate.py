"""Generates text with a Transformers checkpoint, before and after `enable`, and prints the tokens per second."""

import argparse
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from verglas.integrations.transformers import enable


def report(label: str, model: Any, tokenizer: Any, prompt: str, tokens: int) -> None:
    ids = tokenizer(prompt, return_tensors="pt").input_ids.to(model.device)
    model.generate(ids, max_new_tokens=2, do_sample=False)  # The first call loads kernels.
    start = time.perf_counter()
    result = model.generate(ids, max_new_tokens=tokens, do_sample=False)[0].tolist()
    print(f"{label}: {(len(result) - ids.shape[1]) / (time.perf_counter() - start):.1f} tokens per second")
    print(tokenizer.decode(result))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", help="a folder, or a name such as Qwen/Qwen3.5-0.8B")
    parser.add_argument("--prompt", default="Ice forms on roads when")
    parser.add_argument("--tokens", type=int, default=64)
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(arguments.checkpoint)
    model: Any = AutoModelForCausalLM.from_pretrained(arguments.checkpoint)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    # cuDNN's attention makes a plan for each new length, which would take most of the time in both runs.
    torch.backends.cuda.enable_cudnn_sdp(False)
    report("stock", model, tokenizer, arguments.prompt, arguments.tokens)
    report("Verglas", enable(model), tokenizer, arguments.prompt, arguments.tokens)


if __name__ == "__main__":
    main()
