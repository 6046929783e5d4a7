"""Trains a small GPT on the bytes of a text, as transformers are trained: with tied embeddings,
AdamW, a schedule and clipping. Each step overlaps the next one's forward pass.

mpirun -n 2 --bind-to none python examples/train_gpt.py --text book.txt --compression int4
gradwire-run -np 3 --min-np 1 -H one,two,three python examples/train_gpt.py --elastic
"""

import argparse
import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import BatchSampler

import corpus
import gradwire.torch as hvd
import training
from bad_data import DataError, exit_on_bad_data

BATCH, CONTEXT = 8, 64  # passages on each rank, and the bytes in each
WIDTH, HEADS, LAYERS = 128, 4, 2
LEARNING_RATE, MAX_GRAD_NORM = 3e-3, 1.0
HELD_OUT, MOST_HELD_OUT = 20, 512  # one passage in so many measures the loss, up to so many
REPORTS = 10
ELASTIC_BATCH, STEPS_A_COMMIT = 24, 10  # passages on all ranks together, however many they are


class Gpt(nn.Module):
    def __init__(self, symbols: int = 256, *, is_tied: bool = True) -> None:
        super().__init__()
        self.bytes = nn.Embedding(symbols, WIDTH)
        nn.init.normal_(self.bytes.weight, std=0.02)
        self.positions = nn.Parameter(0.02 * torch.randn(CONTEXT, WIDTH))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                WIDTH, HEADS, 4 * WIDTH, 0.0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(LAYERS)
        )
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, symbols, bias=not is_tied)
        if is_tied:
            self.head.weight = self.bytes.weight

    def forward(self, passages: Tensor) -> Tensor:
        """The mean loss in guessing each byte from those before it."""
        given, wanted = passages[:, :-1].long(), passages[:, 1:].long()
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        features = self.bytes(given) + self.positions
        for block in self.blocks:
            features = block(features, mask, is_causal=True)
        return functional.cross_entropy(self.head(self.norm(features)).mT, wanted)


def split(text: str) -> tuple[Tensor, Tensor]:
    """Cuts the text into passages, and holds some out from all over it."""
    content, length = text.encode(), CONTEXT + 1
    count = len(content) // length
    if count < HELD_OUT:
        raise DataError(
            f"the text has {len(content)} bytes, and training needs at least {HELD_OUT * length}"
        )
    passages = torch.frombuffer(bytearray(content[: count * length]), dtype=torch.uint8)
    interval = max(HELD_OUT, count // MOST_HELD_OUT)
    is_held_out = torch.arange(count) % interval == interval - 1
    return passages.view(count, length)[~is_held_out], passages.view(count, length)[is_held_out]


def rate_factor(steps: int, step: int) -> float:
    """Rises over the first twentieth of the steps, and falls over the last third."""
    return min(20 * (step + 1) / steps, 1, 3 * (steps - step) / steps)


@torch.no_grad()
def held_out_loss(model: nn.Module, passages: Tensor) -> float:
    mine = passages[hvd.rank() :: hvd.size()]
    total = model(mine) * len(mine) if len(mine) else torch.zeros(())
    return float(hvd.allreduce(total, name="held-out loss", op=hvd.Sum)) / len(passages)


def distribute(model: nn.Module, args: argparse.Namespace) -> Any:
    adamw = torch.optim.AdamW(model.parameters(), LEARNING_RATE, (0.9, 0.95), fused=True)
    options = {"compression": args.compression, "max_grad_norm": MAX_GRAD_NORM}
    if args.local_steps is None:
        named = model.named_parameters()
        return hvd.DistributedOptimizer(adamw, named, overlap_forward=model, **options)
    delay = min(1, args.local_steps - 1)
    return hvd.LocalStepOptimizer(adamw, model, args.local_steps, delay_steps=delay, **options)


def learn(model: nn.Module, optimizer: Any, schedule: LambdaLR, batch: Tensor) -> Any:
    optimizer.zero_grad()
    loss = model(batch)
    loss.backward()
    optimizer.step()
    schedule.step()
    return loss.detach()


def train(
    model: nn.Module,
    optimizer: Any,
    schedule: LambdaLR,
    texts: tuple[Tensor, Tensor],
    args: argparse.Namespace,
) -> None:
    passages, held_out = texts
    report, period = training.Report(args.json), -(-args.steps // REPORTS)
    for first in range(0, args.steps, period):
        steps, losses = range(first, min(first + period, args.steps)), []
        label = f"step {steps.stop}"
        for _ in training.progress(steps, f"to {label}"):
            # Every rank draws all the batches, and takes its own.
            batch = passages[torch.randint(len(passages), (hvd.size(), BATCH))[hvd.rank()]]
            losses.append(learn(model, optimizer, schedule, batch))
        if args.local_steps is not None:
            optimizer.synchronize()  # so that all ranks evaluate one model
        report.end_period(
            label,
            loss=float(hvd.allreduce(torch.stack(losses).mean(), name="loss")),
            held_out_loss=held_out_loss(model, held_out),
            gradient_norm=optimizer.grad_norm(),
        )


@hvd.elastic.run
def train_elastically(
    state: hvd.elastic.TorchState, texts: tuple[Tensor, Tensor], args: argparse.Namespace
) -> None:
    """After a host is lost or added, this runs again with `state` as of its last commit."""
    (passages, held_out), sampler = texts, state.sampler
    report, size = training.Report(args.json), -(-ELASTIC_BATCH // hvd.size())
    uses = torch.zeros_like(state.uses)
    while state.step < args.steps:
        batches = list(BatchSampler(sampler, size, drop_last=False))
        for index, numbers in enumerate(batches[: args.steps - state.step]):
            learn(state.model, state.optimizer, state.schedule, passages[numbers])
            uses[sampler.get_indices(index, size)] += 1
            sampler.record_batch(index, size)
            state.step += 1
            if state.step % STEPS_A_COMMIT == 0 or state.step == args.steps:
                state.uses += hvd.allreduce(uses, name="uses", op=hvd.Sum)
                uses.zero_()
                state.commit()
                if hvd.rank() == 0:
                    print(f"step {state.step}: committed on {hvd.size()} ranks", flush=True)
        sampler.set_epoch(sampler.epoch + 1)
    if args.local_steps is not None:
        state.optimizer.synchronize()
    report.end_period(
        f"step {state.step}",
        held_out_loss=held_out_loss(state.model, held_out),
        fewest_uses_of_a_passage=int(state.uses.min()),
        most_uses=int(state.uses.max()),
    )


def main() -> None:
    parser = training.argument_parser(__doc__, steps=1000)
    parser.add_argument(
        "--text", type=Path, nargs="+", default=[], help="UTF-8 files (default: Debian's fortunes)"
    )
    parser.add_argument(
        "--local-steps", type=training.positive, help="steps that a rank takes between exchanges"
    )
    parser.add_argument(
        "--elastic", action="store_true", help="go on when gradwire-run loses or adds a host"
    )
    args = parser.parse_args()
    with exit_on_bad_data():
        texts = split(corpus.read_text(args.text))

    hvd.init()
    training.share_the_cores()
    torch.manual_seed(args.seed)
    model = Gpt()
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    optimizer = distribute(model, args)
    schedule = LambdaLR(optimizer, functools.partial(rate_factor, args.steps))
    if not args.elastic:
        train(model, optimizer, schedule, texts, args)
        return
    state = hvd.elastic.TorchState(
        model,
        optimizer,
        schedule=schedule,
        sampler=hvd.elastic.ElasticSampler(texts[0], seed=args.seed),
        step=0,
        uses=torch.zeros(len(texts[0]), dtype=torch.int32),
    )
    train_elastically(state, texts, args)


if __name__ == "__main__":
    main()
