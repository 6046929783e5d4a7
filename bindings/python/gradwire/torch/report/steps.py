"""What the ranks have measured of their recent steps, and how that divides a step's time."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Seconds = NDArray[np.float64]


@dataclass(frozen=True)
class Setup:
    """How the optimizer communicates now. It is the same on all ranks."""

    hosts: int
    #: The elements that an integer codec would take, their bytes, and those of the others.
    large_elements: int
    large_bytes: int
    small_bytes: int
    local_steps: int | None = None
    #: Why the next forward pass waits for all gradients, or None if it does not.
    overlap_off: str | None = None
    #: A trainer plugin has no delay_steps of its own, but takes 1.
    is_in_trainer: bool = False


@dataclass(frozen=True)
class Steps:
    """Each figure is for one step. The two arrays have a row for each rank, and a column a step."""

    seconds: Seconds
    blocked: Seconds
    #: From the end of a step to the next backward pass, without the waits.
    forward_seconds: float
    transfer_seconds: float
    codec_seconds: float
    bytes_sent: float
    #: Of those, what crossed a link; and the gradient's bytes that a codec saved.
    link_bytes: float
    bytes_saved: float
    #: A rank's share of its host's link, in bytes a second.
    link_rate: float
    round_trip_seconds: float

    @property
    def compute(self) -> Seconds:
        return self.seconds - self.blocked

    @property
    def step_seconds(self) -> float:
        return float(self.seconds.mean())

    @property
    def late_seconds(self) -> float:
        """What an average rank waits for the one that computes longest in each step."""
        return min(slowest(self.compute) - float(self.compute.mean()), float(self.blocked.mean()))

    @property
    def exchange_seconds(self) -> float:
        """What an exchange takes with no bytes at all: a vote, and two hops."""
        return self.round_trip_seconds * (1 + math.ceil(math.log2(len(self.seconds))) / 2)

    @property
    def waited_seconds(self) -> float:
        """For communication itself. Beyond that, a host can only have waited for its own GPU."""
        most = self.transfer_seconds + 2 * self.exchange_seconds
        return min(float(self.blocked.mean()) - self.late_seconds, most)

    @property
    def codec_wait_seconds(self) -> float:
        """The part of that wait in which the runtime was busy with a codec."""
        share = self.codec_seconds / max(self.transfer_seconds, self.codec_seconds, 1e-9)
        return self.waited_seconds * share

    @property
    def bytes_seconds(self) -> float:
        """How long the link needs for the step's bytes."""
        beyond_latency = self.transfer_seconds - self.round_trip_seconds / 2
        return max(min(self.link_bytes / max(self.link_rate, 1), beyond_latency), 0)


def slowest(compute: Seconds) -> float:
    """The mean time of a step that waits for every rank."""
    return float(compute.max(axis=0).mean())
