"""A step inside other packages' trainers, on gradwire's plugins and on stock DDP with Gloo."""

import functools
import gc
import itertools
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import accelerate
import entrants
import lightning
import numpy as np
import torch
import transformers
import workloads
from contest import Contender, Row, in_turn
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from turns import training_step

import gradwire as gw
from gradwire.accelerate import Accelerator
from gradwire.lightning import GradwireStrategy
from gradwire.transformers import Trainer

sys.path.append(str(Path(__file__).resolve().parents[2] / "examples"))
import finetune

REPLAY, MAX_NORM = "clipped-replay-resnet50", 1.0
#: DDP's best for this replay, in bench/targets' torch-clipped-resnet50.
BUCKET_MIB = 1
#: The steps before DDP has rebuilt its buckets, and gradwire's pipeline is full.
WARMUPS = 2

#: Trains for so many steps, and calls its second argument as each begins.
Fit = Callable[[int, Callable[..., None]], None]


class _Run(Contender):
    """A trainer keeps its loop to itself, so each turn is a new run."""

    def __init__(self, name: str, fit: Fit) -> None:
        super().__init__(name, lambda: None)
        self._fit = fit

    def run(self, samples: int) -> tuple[list[float], int]:
        starts: list[float] = []
        gc.collect()
        gc.freeze()  # a pass over all three packages' objects would take as long as a step
        self._fit(WARMUPS + samples + 1, lambda *_: starts.append(time.perf_counter()))
        gc.unfreeze()
        return np.diff(starts)[WARMUPS:].tolist(), len(starts)


class _Replay(lightning.LightningModule):
    """In a form that all three trainers take."""

    def __init__(self, on_step: Callable[..., None]) -> None:
        super().__init__()
        self.replay, self._optimizer = workloads.fresh(REPLAY, gw.rank())
        self.replay.register_forward_pre_hook(on_step)

    def forward(self, nothing: object = None) -> dict[str, Tensor]:
        return {"loss": self.replay()}

    training_step = forward

    def configure_optimizers(self) -> Optimizer:
        return self._optimizer


def _nothing(steps: int) -> Any:
    return [{"nothing": torch.zeros(())}] * steps * gw.size()


def _by_hand(steps: int, on_step: Callable[..., None]) -> None:
    model = _Replay(on_step)
    distribute = entrants.gradwire(overlap=True).distribute
    replay, optimizer = distribute(model.replay, model.configure_optimizers(), MAX_NORM)
    for step in itertools.repeat(training_step(replay, optimizer), steps):
        step()
    entrants.gradwire(overlap=True).finish(optimizer, True)


def _accelerate(is_ours: bool, steps: int, on_step: Callable[..., None]) -> None:
    options = accelerate.DistributedDataParallelKwargs(
        bucket_cap_mb=BUCKET_MIB, gradient_as_bucket_view=True
    )
    kind = Accelerator if is_ours else accelerate.Accelerator
    accelerator, replay = kind(cpu=True, kwargs_handlers=[options]), _Replay(on_step)
    model, optimizer = accelerator.prepare(replay, replay.configure_optimizers())
    for _ in range(steps):
        accelerator.backward(model()["loss"])
        accelerator.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
    accelerator.wait_for_everyone()


def _train(kind: Any, model: nn.Module, steps: int, data: Any, **more: Any) -> None:
    with tempfile.TemporaryDirectory() as folder:
        settings = finetune.settings(
            Path(folder), steps, ddp_bucket_cap_mb=BUCKET_MIB, ddp_find_unused_parameters=False,
            disable_tqdm=True,
        )  # fmt: skip
        trainer = kind(model, settings, train_dataset=data, **more)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()


def _transformers(is_ours: bool, steps: int, on_step: Callable[..., None]) -> None:
    model, kind = _Replay(on_step), Trainer if is_ours else transformers.Trainer
    data = _nothing(steps * finetune.BATCH)
    _train(kind, model, steps, data, optimizers=(model.configure_optimizers(), None))


def _lightning(is_ours: bool, steps: int, on_step: Callable[..., None]) -> None:
    ours = GradwireStrategy()
    stock = DDPStrategy(
        cluster_environment=ours.cluster_environment,
        bucket_cap_mb=BUCKET_MIB,
        gradient_as_bucket_view=True,
    )
    lightning.Trainer(
        strategy=ours if is_ours else stock,
        num_nodes=gw.size(),
        max_steps=steps,
        gradient_clip_val=MAX_NORM,
        barebones=True,
    ).fit(_Replay(on_step), DataLoader(_nothing(steps)))


def _finetune(is_ours: bool, steps: int, on_step: Callable[..., None]) -> None:
    import fine_tuning

    model = transformers.AutoModelForCausalLM.from_pretrained(
        fine_tuning.MODEL, local_files_only=True
    )
    model.register_forward_pre_hook(on_step)
    kind = functools.partial(Trainer, compression="int4") if is_ours else transformers.Trainer
    _train(kind, model, steps, finetune.split(fine_tuning.tokens().tolist())[0])


_FITS = {
    "accelerate": _accelerate,
    "transformers": _transformers,
    "lightning": _lightning,
    "finetune": _finetune,
}


def measure(names: list[str], rounds: int, samples: int) -> Row:
    """`speedup` and `over_loop` are those of the worst plugin."""
    os.environ.setdefault("MASTER_ADDR", gw.info()["hosts"][0])  # Accelerate insists, in vain
    runs = {
        (name, is_ours): _Run(
            f"{name}, {'gradwire' if is_ours else 'DDP'}", functools.partial(_FITS[name], is_ours)
        )
        for name in names
        for is_ours in (False, True)
    }
    loop = _Run("a loop, gradwire", _by_hand)
    contenders = [*runs.values(), *([] if "finetune" in names else [loop])]
    for number in range(rounds):
        for contender in in_turn(contenders, number):
            contender.take_turn(samples)

    def ratios(others: list[_Run]) -> list[float]:
        pairs = zip(names, others, strict=True)
        return [np.median(runs[n, True].seconds) / np.median(each.seconds) for n, each in pairs]

    row: Row = {"speedup": float(1 / max(ratios([runs[name, False] for name in names])))}
    if loop.seconds:
        row["over_loop"] = float(max(ratios([loop] * len(names))))
    return row | {"contenders": [each.result(1) for each in contenders]}
