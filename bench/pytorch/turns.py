"""Times one contender's turn on one rank. Horovod's ranks import it too, under Python 3.9."""

import time
from collections.abc import Callable
from pathlib import Path

import torch


def time_samples(step: Callable[[], object], samples: int, calls: int) -> list[float]:
    """The seconds of one call, in each of `samples` runs of `calls` calls."""
    seconds = []
    for _ in range(samples):
        start = time.perf_counter()
        for _ in range(calls):
            step()
        seconds.append((time.perf_counter() - start) / calls)
    return seconds


def training_step(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> Callable[[], None]:
    def step() -> None:
        optimizer.zero_grad()
        model().backward()
        optimizer.step()

    return step


def sent_bytes() -> int:
    """What this host has sent on all its interfaces but the loopback."""
    rows = [line.split(":") for line in Path("/proc/net/dev").read_text().splitlines()[2:]]
    return sum(int(counters.split()[8]) for name, counters in rows if name.strip() != "lo")
