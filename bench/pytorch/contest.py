"""Times contenders in turns within one job, and counts the bytes that each puts on the links."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch

import gradwire as gw


@dataclass
class Contender:
    name: str
    step: Callable[[], object]
    #: For a contender whose step() leaves work in flight: waits for it.
    drain: Callable[[], object] | None = None
    seconds: list[float] = field(default_factory=list)
    link_bytes: list[float] = field(default_factory=list)

    def median_seconds(self) -> float:
        return statistics.median(self.seconds)

    def take_turn(self, steps: int, calls: int) -> None:
        """Times `steps` samples of `calls` calls each, by their slowest rank."""
        gw.barrier()
        sent = _sent_bytes()
        # Starting from an empty pipeline would let the first sample pass off its traffic as free.
        untimed = 0 if self.drain is None else 1
        for _ in range(untimed):
            self.step()
        marks = [time.perf_counter()]
        for _ in range(steps):
            for _ in range(calls):
                self.step()
            marks.append(time.perf_counter())
        if self.drain is not None:
            self.drain()
        times = torch.tensor(marks, dtype=torch.float64).diff() / calls
        self.seconds += gw.allreduce(times, op="max").tolist()
        self.link_bytes.append((_sent_bytes() - sent) / (steps * calls + untimed))


def run_contest(contenders: list[Contender], rounds: int, steps: int, calls: int = 1) -> None:
    """Leaves each contender with its samples."""
    for contender in contenders:
        # DDP rebuilds its buckets in its second step.
        contender.take_turn(2 if contender.drain is None else 1, calls)
        contender.seconds.clear()
        contender.link_bytes.clear()
    for number in range(rounds):
        first = number % len(contenders)
        for contender in contenders[first:] + contenders[:first]:
            contender.take_turn(steps, calls)


def _sent_bytes() -> int:
    """What this host has sent on all its interfaces but the loopback."""
    rows = [line.split(":") for line in Path("/proc/net/dev").read_text().splitlines()[2:]]
    return sum(int(counters.split()[8]) for name, counters in rows if name.strip() != "lo")
