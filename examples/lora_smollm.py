"""Fine-tune SmolLM2 with LoRA on a base that is stored in FP8, using Hugging Face's Trainer."""

import argparse
from pydoc_data.topics import topics

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import fp8_compile


def documentation(tokenizer, length: int) -> list[dict[str, torch.Tensor]]:
    """Python's own, without the paragraphs that its topics repeat."""
    paragraphs = dict.fromkeys(p for name in sorted(topics) for p in topics[name].split("\n\n"))
    tokens = torch.tensor(tokenizer("\n\n".join(paragraphs), verbose=False)["input_ids"])
    return [{"input_ids": row, "labels": row} for row in tokens.unfold(0, length, length)]


@torch.no_grad()
def held_out_loss(model, rows: list[dict[str, torch.Tensor]]) -> float:
    """Uncompiled, so on the stored weights' values."""
    tokens = torch.stack([row["input_ids"] for row in rows]).to(model.device)
    with torch.compiler.set_stance("force_eager"):
        return model(input_ids=tokens, labels=tokens).loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--recipe", default="rowwise")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--output", default="build/lora", help="a folder for the adapters")
    args = parser.parse_args()
    options, has_gpu = {"recipe": args.recipe}, torch.cuda.is_available()

    dtype = torch.bfloat16 if has_gpu else torch.float32
    base = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype, use_cache=False)
    fp8_compile.quantize_parameters(base, options)
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules="all-linear"))
    fp8_compile.register(model)
    for block in base.model.layers:  # they share one graph, which compiles quickly
        block.compile(backend="fp8", options=options)

    rows = documentation(AutoTokenizer.from_pretrained(args.model), args.length)
    every = len(rows) // 8
    held_out, training = rows[::every], [row for i, row in enumerate(rows) if i % every]
    settings = TrainingArguments(
        args.output, max_steps=args.steps, per_device_train_batch_size=args.batch_size,
        learning_rate=1e-3, logging_steps=5, save_strategy="no", report_to=[], bf16=has_gpu,
        remove_unused_columns=False, dataloader_drop_last=True, dataloader_pin_memory=has_gpu,
    )  # fmt: skip
    trainer = Trainer(model, settings, train_dataset=training)
    before = held_out_loss(model, held_out)
    trainer.train()
    model.save_pretrained(args.output)

    gemms = [gemm for gemm in fp8_compile.report().gemms if "base_layer" in gemm.fqn]
    stored = [weight for name, weight in model.named_parameters() if "base_layer.weight" in name]
    size = sum(weight.fp8_bytes.nbytes + weight.descales.nbytes for weight in stored)
    print(f"{sum(gemm.converted for gemm in gemms)} of {len(gemms)} base GEMMs in FP8.")
    print(f"Base weights take {size / sum(2 * w.numel() for w in stored):.3f} of their bf16 bytes.")
    print(f"Held-out loss went from {before:.3f} to {held_out_loss(model, held_out):.3f}.")
    print(f"The adapters are in {args.output}.")


if __name__ == "__main__":
    main()
