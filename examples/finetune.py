"""Fine-tunes a Transformers checkpoint on packed batches, from a text file that has one sample on each line.

python finetune.py Qwen/Qwen3.5-0.8B samples.txt --lora 16
torchrun --nproc-per-node 8 finetune.py Qwen/Qwen3.5-9B samples.txt --fsdp --checkpointing
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorWithFlattening, Trainer, TrainingArguments

from verglas.integrations.transformers import enable, report


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", help="a folder, or a name on the Hugging Face Hub")
    parser.add_argument("samples", type=Path)
    parser.add_argument("--output", default="finetuned")
    parser.add_argument("--epochs", type=float, default=1)
    parser.add_argument("--batch", type=int, default=16, help="the samples that each GPU packs into its row")
    parser.add_argument("--longest", type=int, default=2048, help="the tokens that are kept of each sample")
    parser.add_argument("--rate", type=float, default=2e-5)
    parser.add_argument("--lora", type=int, metavar="RANK", help="train adapters alone; needs PEFT")
    parser.add_argument("--fsdp", action="store_true", help="shard the model over the GPUs with FSDP2")
    parser.add_argument("--checkpointing", action="store_true", help="recompute each layer in the backward pass")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    tokenizer = AutoTokenizer.from_pretrained(arguments.checkpoint)
    lines = [line for line in arguments.samples.read_text().splitlines() if line.strip()]
    samples = [{"input_ids": ids} for ids in tokenizer(lines, truncation=True, max_length=arguments.longest).input_ids]

    # Weights that are trained stay in float32, or small updates would be rounded away. Autocast computes in bfloat16.
    dtype = torch.bfloat16 if arguments.lora else torch.float32
    model: Any = enable(AutoModelForCausalLM.from_pretrained(arguments.checkpoint, dtype=dtype))
    print(report(model))
    # FSDP's default list of classes can name those of a vision tower, which this model does not have.
    layers = sorted({type(layer).__name__ for layer in model.get_decoder().layers})
    if arguments.lora:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=arguments.lora, target_modules="all-linear", task_type="CAUSAL_LM"))

    # Where attention needs a mask, PyTorch would have cuDNN make a plan for each new length, which is each step.
    torch.backends.cuda.enable_cudnn_sdp(False)
    settings = TrainingArguments(
        arguments.output,
        num_train_epochs=arguments.epochs,
        per_device_train_batch_size=arguments.batch,
        learning_rate=arguments.rate,
        bf16=True,
        use_cpu=not torch.cuda.is_available(),
        gradient_checkpointing=arguments.checkpointing,
        fsdp=arguments.fsdp or None,
        fsdp_config={"transformer_layer_cls_to_wrap": layers},
        logging_steps=10,
        save_strategy="no",
    )
    trainer = Trainer(model, settings, DataCollatorWithFlattening(), samples, processing_class=tokenizer)
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
