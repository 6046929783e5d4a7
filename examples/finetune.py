"""Fine-tunes pretrained distilgpt2 on a text, through Hugging Face's Trainer.

mpirun -n 2 --bind-to none python examples/finetune.py --text book.txt --compression int4
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import corpus
import training
from bad_data import DataError, exit_on_bad_data
from gradwire.transformers import Trainer  # in place of transformers.Trainer

BATCH, TOKENS = 2, 64  # passages on each rank, and the tokens in each
LEARNING_RATE = 1e-4
HELD_OUT, MOST_HELD_OUT = 20, 32  # one passage in so many measures the loss, up to so many

Passages = list[dict[str, Tensor]]


def split(tokens: list[int]) -> tuple[Passages, Passages]:
    """Cuts the text into passages, and holds some out from all over it."""
    count = len(tokens) // TOKENS
    if count < HELD_OUT:
        raise DataError(
            f"the text has {len(tokens)} tokens, and training needs at least {HELD_OUT * TOKENS}"
        )
    rows = torch.tensor(tokens[: count * TOKENS]).view(count, TOKENS)
    passages = [{"input_ids": row, "labels": row} for row in rows]
    interval = max(HELD_OUT, count // MOST_HELD_OUT)
    return [each for n, each in enumerate(passages) if n % interval], passages[::interval]


def settings(output: Path, steps: int, **more: Any) -> transformers.TrainingArguments:
    return transformers.TrainingArguments(
        str(output),
        max_steps=steps,
        learning_rate=LEARNING_RATE,
        per_device_train_batch_size=BATCH,
        per_device_eval_batch_size=BATCH,
        dataloader_pin_memory=torch.cuda.is_available(),
        save_strategy="no",
        report_to=[],
        **more,
    )


def parse_arguments() -> argparse.Namespace:
    parser = training.argument_parser(__doc__, steps=100)
    add = parser.add_argument
    add("--text", type=Path, nargs="+", default=[], help="UTF-8 files (default: Debian's fortunes)")
    add("--model", default="distilbert/distilgpt2", help="a name or folder (default: %(default)s)")
    add("--output", type=Path, default="finetuned", help="the model's folder (%(default)s)")
    add("--local-steps", type=training.positive, help="steps that a rank takes between exchanges")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    with exit_on_bad_data():
        text = corpus.read_text(args.text)
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
        passages, held_out = split(tokenizer(text, verbose=False).input_ids)
        model = transformers.AutoModelForCausalLM.from_pretrained(args.model)

    trainer = Trainer(
        model,
        settings(args.output, args.steps, seed=args.seed, logging_steps=10),
        train_dataset=passages,
        eval_dataset=held_out,
        compression=args.compression,
        local_steps=args.local_steps,
    )
    training.share_the_cores()
    report = training.Report(args.json)
    report.end_period("before", held_out_loss=trainer.evaluate()["eval_loss"])
    trainer.train()
    report.end_period(f"step {args.steps}", held_out_loss=trainer.evaluate()["eval_loss"])
    trainer.save_model()
    if trainer.is_world_process_zero():
        tokenizer.save_pretrained(args.output)


if __name__ == "__main__":
    main()
