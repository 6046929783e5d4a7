"""What sending less costs a language model under AdamW: held-out loss against steps and bytes."""

import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from contest import Row, sum_over_hosts
from entrants import Entrant
from torch import Tensor, nn
from turns import sent_bytes

import gradwire as gw

sys.path.append(str(Path(__file__).resolve().parents[2] / "examples"))
import corpus
import train_gpt

POINTS = 5


@dataclass(frozen=True)
class Task:
    #: The model gives the mean loss of some passages.
    build: Callable[[], tuple[nn.Module, torch.optim.Optimizer]]
    passages: Tensor
    held_out: Tensor
    batch: int
    #: The share of the learning rate, from the step and the number of steps.
    rate: Callable[[int, int], float]
    max_norm: float | None = None


class OnOneBatch(nn.Module):
    """A task's model and optimizer, for timing a step."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.model, self._optimizer = task.build()
        self._batch = task.passages[torch.randint(len(task.passages), (task.batch,))]

    def forward(self) -> Tensor:
        loss: Tensor = self.model(self._batch)
        return loss

    def make_optimizer(self) -> torch.optim.Optimizer:
        return self._optimizer


def _shuffled_passages(text: Tensor, length: int) -> Tensor:
    passages = text[: len(text) // length * length].view(-1, length)
    return passages[torch.randperm(len(passages), generator=torch.Generator().manual_seed(0))]


def gpt() -> Task:
    """The example's GPT, over 128 symbols and with a head of its own, from scratch."""

    def build() -> tuple[nn.Module, torch.optim.Optimizer]:
        model = train_gpt.Gpt(symbols=128, is_tied=False)
        options = {"betas": (0.9, 0.95), "weight_decay": 0.1, "fused": True}
        return model, torch.optim.AdamW(model.parameters(), 3e-3, **options)  # type: ignore[arg-type]

    def rate(step: int, steps: int) -> float:
        return min((step + 1) / 50, 1, 0.02 + (steps - step) / (0.3 * steps))

    text = torch.frombuffer(bytearray(corpus.read_text([]).encode()), dtype=torch.uint8) % 128
    passages = _shuffled_passages(text, train_gpt.CONTEXT + 1)
    return Task(build, passages[512:], passages[:512], train_gpt.BATCH, rate)


def distilgpt2() -> Task:
    """Pretrained, and fine-tuned with clipping."""
    import fine_tuning

    def build() -> tuple[nn.Module, torch.optim.Optimizer]:
        model = fine_tuning.Distilgpt2()
        return model, model.make_optimizer()

    passages = _shuffled_passages(fine_tuning.tokens(), 64)
    return Task(build, passages[32:], passages[:32], 2, lambda step, steps: 1 - step / steps, 1.0)


def _train(task: Task, entrant: Entrant, steps: int, seed: int) -> Row:
    torch.manual_seed(seed)
    model, plain = task.build()
    wrapped, optimizer = entrant.distribute(model, plain, task.max_norm)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: task.rate(step, steps))
    draws = torch.randint(len(task.passages), (steps, gw.size(), task.batch))[:, gw.rank()]
    curve = [(0, train_gpt.held_out_loss(model, task.held_out))]
    seconds, link_bytes, taken = 0.0, 0, 0
    for stretch in torch.tensor_split(draws, POINTS):
        gw.barrier()
        start = time.perf_counter(), sent_bytes()
        for batch in stretch:
            optimizer.zero_grad()
            wrapped(task.passages[batch]).backward()
            optimizer.step()
            schedule.step()
        taken += len(stretch)
        # Only the last point is of one model, where the ranks take steps alone.
        entrant.finish(optimizer, taken == steps)
        gw.barrier()
        seconds += time.perf_counter() - start[0]
        link_bytes += sent_bytes() - start[1]
        curve.append((taken, train_gpt.held_out_loss(model, task.held_out)))
    if gw.rank() == 0:
        print(f"{entrant.name}: {', '.join(f'{loss:.4f}' for _, loss in curve)}", flush=True)
    return {
        "name": entrant.name,
        "curve": curve,
        "seconds": [seconds / steps],
        "link_bytes": sum_over_hosts(link_bytes) / steps,
    }


def measure(task: Task, entrants: Sequence[Entrant], steps: int, seed: int) -> Row:
    """All start from the same weights and see the same batches."""
    runs = [_train(task, entrant, steps, seed) for entrant in entrants]
    return {"steps": steps, "seed": seed, "contenders": runs}
