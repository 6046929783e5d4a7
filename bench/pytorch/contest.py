"""Times contenders in turns within one job, and checks the bytes that each puts on the links."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from turns import sent_bytes, time_samples

import gradwire as gw

Row = dict[str, Any]
_C = TypeVar("_C")


class SkippedLinkError(Exception):
    """A contender sent less than its result takes, so it has found another way between hosts."""


@dataclass
class Contender:
    name: str
    step: Callable[[], object]
    #: For a contender whose step() leaves work in flight: waits for it.
    drain: Callable[[], object] | None = None
    #: The least share of the dense bytes that it must send.
    least_share: float = 1.0
    #: The steps before it runs as it will go on to run.
    warmups: int = 1
    #: The calls of step() in a sample.
    calls: int = 1
    seconds: list[float] = field(default_factory=list)
    link_bytes: list[float] = field(default_factory=list)

    def take_turn(self, samples: int) -> None:
        """Collective. A sample lasts as long as its slowest rank takes."""
        sent = sent_bytes()
        gw.barrier()
        mine, steps = self.run(samples)
        self.seconds += gw.allreduce(torch.tensor(mine, dtype=torch.float64), op="max").tolist()
        self.rest()
        self.link_bytes.append(sum_over_hosts(sent_bytes() - sent) / steps)

    def run(self, samples: int) -> tuple[list[float], int]:
        """Returns this rank's samples, and the steps that it took."""
        if self.drain is None:
            return time_samples(self.step, samples, self.calls), samples * self.calls
        # Starting from an empty pipeline would let the first sample pass off its traffic as free.
        seconds = time_samples(self.step, 1 + samples, self.calls)[1:]
        self.drain()
        return seconds, (1 + samples) * self.calls

    def rest(self) -> None:
        """Called when every rank has ended the turn."""

    def warm_up(self) -> float:
        """Returns the seconds of its last step."""
        self.take_turn(self.warmups)
        last = self.seconds[-1]
        self.seconds.clear()
        self.link_bytes.clear()
        return last

    def result(self, dense_bytes: int) -> Row:
        """`dense_bytes` is the size of what a step averages."""
        link_bytes = statistics.median(self.link_bytes)
        check_links(self.name, link_bytes, self.least_share * dense_bytes)
        return {"name": self.name, "seconds": self.seconds, "link_bytes": link_bytes}


def hosts() -> int:
    return len(set(gw.info()["hosts"]))


def sum_over_hosts(value: int) -> int:
    return int(gw.allreduce(torch.tensor(value if gw.local_rank() == 0 else 0)))


def check_links(name: str, link_bytes: float, payload_bytes: float) -> None:
    """No allreduce takes less than each byte crossing to one host, and from there to all."""
    least = 2 * (hosts() - 1) * payload_bytes
    if link_bytes < least:
        raise SkippedLinkError(
            f"{name} put {link_bytes:.0f} bytes a step on the links, but needs {least:.0f}"
        )


def in_turn(contenders: Sequence[_C], number: int) -> Iterator[_C]:
    """Each round starts with another, and every second one runs backwards."""
    first = number // 2 % len(contenders)
    order = [*contenders[first:], *contenders[:first]]
    return reversed(order) if number % 2 else iter(order)


def run_contest(contenders: Sequence[Contender], rounds: int, samples: int) -> None:
    """Leaves each contender with `rounds` times `samples` samples."""
    for contender in contenders:
        contender.warm_up()
    for number in range(rounds):
        for contender in in_turn(contenders, number):
            contender.take_turn(samples)
