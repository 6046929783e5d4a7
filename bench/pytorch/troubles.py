"""Made-up jobs with one trouble each: does opt.report() name it, and is its prediction right?"""

import random
import time
import timeit
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from contest import Row
from torch import Tensor, nn

import gradwire as gw
import gradwire.torch as hvd

LAYERS, STEPS = 8, 42
SECONDS = 0.06


class _Work(torch.autograd.Function):
    """Waits as a host does beside a GPU, twice as long in the backward pass as in the forward."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, weight: Tensor, seconds: float) -> Tensor:
        ctx.gradient, ctx.seconds = weight + gw.rank(), seconds
        time.sleep(seconds / 3)
        return value + weight[0]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None]:
        time.sleep(2 * ctx.seconds / 3)
        return gradients[0], ctx.gradient, None


@dataclass(frozen=True)
class Job:
    cause: str
    #: How long its gradients take on a link of 200 Mbit, over its compute.
    load: float
    #: From a step's number to this rank's share of the usual compute.
    pace: Callable[[int], float] = lambda step: 1.0
    #: What it is once the advice has been followed, unless that has settings.
    cure: dict[str, Any] = field(default_factory=dict)
    overlaps: bool = True
    settings: dict[str, Any] = field(default_factory=dict)


def _train(job: Job) -> tuple[hvd.Report, float]:
    """Returns its report, and the seconds that the meter takes of a step."""
    torch.manual_seed(0)
    elements = int(job.load * SECONDS * 200e6 / 32 / LAYERS)
    model = nn.ParameterList(torch.randn(elements) for _ in range(LAYERS))
    plain = torch.optim.SGD(model.parameters(), 1e-3)
    optimizer: Any
    if "local_steps" in job.settings:
        optimizer = hvd.LocalStepOptimizer(plain, model, **job.settings)
    else:
        overlap = model if job.overlaps else None
        optimizer = hvd.DistributedOptimizer(
            plain, model.named_parameters(), overlap_forward=overlap, **job.settings
        )
    for step in range(STEPS):
        optimizer.zero_grad()
        value = torch.zeros(())
        for weight in model:
            value = _Work.apply(value, weight.view_as(weight), SECONDS * job.pace(step) / LAYERS)
        torch.autograd.backward(value)
        optimizer.step()
    report, meter = optimizer.report(), optimizer.meter
    optimizer.synchronize()

    def measure_a_step() -> None:
        meter.before_pass()
        meter.end_step(None, model.parameters)

    return report, timeit.timeit(measure_a_step, number=1000) / 1000


def measure(*, is_long: bool) -> Iterator[Row]:
    def uneven(step: int) -> float:
        return (
            1.6
            if random.Random(step).randrange(gw.size()) == gw.rank()
            else 1 - 0.6 / (gw.size() - 1)
        )

    even = {"pace": Job.pace}
    jobs = [
        Job("slow link", 4),
        Job("slow rank", 0.2, lambda step: 1.7 if gw.rank() == 1 else 1, even),
        Job("uneven batches", 0.2, uneven, even),
        Job("no overlap", 0.95, cure={"overlaps": True}, overlaps=False),
        Job("none", 0.2),
    ]
    for job in [Job("long link", 1)] if is_long else jobs:
        report, cost = _train(job)
        after, _ = _train(replace(job, settings=report.settings, **job.cure))
        if gw.rank() == 0:
            print(report)
        yield {
            "trouble": job.cause,
            "is_right": report.cause == job.cause
            and report.late_rank == (1 if job.cause == "slow rank" else None),
            "step_seconds": report.step_seconds,
            "predicted_seconds": report.predicted_step_seconds,
            "measured_seconds": after.step_seconds,
            "error_percent": 100 * abs(report.predicted_step_seconds / after.step_seconds - 1),
            "cost_percent": 100 * cost / report.step_seconds,
        }
