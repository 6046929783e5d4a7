"""Times one optimizer's steps on this rank, and brings the ranks' times together for a report."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.parameter import is_lazy

import gradwire as gw
from gradwire import job, listeners
from gradwire.torch.ops.compression import SMALL_ELEMENTS
from gradwire.torch.report.report import Report, make_report
from gradwire.torch.report.steps import Seconds, Setup, Steps

_KEPT_STEPS = 50
#: These make the optimizer's state and find the link's rate.
_FIRST_STEPS = 2
#: A step that computes for this many median steps has held an evaluation, a save or the like.
_PAUSE = 4
#: All counters need the coordinator's lock, so they are read only so often.
_COUNTED_EVERY = 20
_URGENT = 2**31 - 1


class Meter:
    def __init__(self, group: gw.Group, name: str, local_steps: int | None = None) -> None:
        self._group, self._name, self._local_steps = group, name, local_steps
        self._runtime = job.runtime()
        #: For a trainer plugin: report every so many steps, unasked and without waiting.
        self.reports_every: int | None = None
        self._coming: gw.Handle[Report] | None = None
        self._is_joining = False
        self._start_over()
        listeners.after_join.add(self._after_join)

    def _start_over(self) -> None:
        self._count = 0
        self._last: tuple[float, float] | None = None
        self._forward: float | None = None
        #: The seconds of each, how many were blocked, and how many came before its backward pass.
        self._steps: deque[tuple[float, float, float]] = deque(maxlen=_KEPT_STEPS)
        self._overlap_off: deque[str | None] = deque(maxlen=_KEPT_STEPS)
        self._counters: deque[tuple[int, dict[str, Any]]] = deque(maxlen=3)

    def before_join(self) -> None:
        self._is_joining = True

    def before_pass(self) -> None:
        if self._forward is None and self._last is not None:
            self._forward = time.perf_counter() - self._runtime.seconds_blocked()
            self._forward -= self._last[0] - self._last[1]

    def end_step(self, overlap_off: str | None, parameters: Callable[[], Iterable[Tensor]]) -> None:
        now = time.perf_counter(), self._runtime.seconds_blocked()
        if self._last is not None and self._count >= _FIRST_STEPS:
            seconds, blocked = now[0] - self._last[0], now[1] - self._last[1]
            self._steps.append((seconds, min(blocked, seconds), self._forward or 0.0))
            self._overlap_off.append(overlap_off)
        self._last, self._forward = now, None
        self._count += 1
        if self._count % _COUNTED_EVERY == _FIRST_STEPS and gw.is_initialized():
            self._counters.append((self._count, self._runtime.stats()))
        is_due = self.reports_every and self._count % self.reports_every == 0
        if is_due and self._steps and self._group.rank() >= 0:
            if self._coming is not None:
                self._coming.wait()
            self._coming = self._start_report(parameters(), "(unasked)")

    def take_report(self) -> Report | None:
        """The unasked report that has come in since the last call, if one has."""
        coming = self._coming
        if coming is None or not coming.done():
            return None
        self._coming = None
        return coming.wait()

    def report(self, parameters: Iterable[Tensor]) -> Report:
        """Collective."""
        if self._group.rank() < 0:
            raise gw.StateError("this rank is outside the optimizer's group, and has no report")
        if not self._steps:
            raise gw.StateError(f"a report needs {_FIRST_STEPS + 1} steps or more")
        return self._start_report(parameters, "").wait()

    def _after_join(self) -> None:
        """The ranks have taken different numbers of steps."""
        if self._is_joining:
            self._is_joining = False
            self._start_over()

    def _start_report(self, parameters: Iterable[Tensor], suffix: str) -> gw.Handle[Report]:
        (since, before), now = self._counters[0], self._runtime.stats()

        def a_step(name: str) -> float:
            return float(now[name] - before[name]) / max(self._count - since, 1)

        figures = [
            self._group.ranks()[self._group.rank()],
            len(self._steps),
            a_step("seconds_in_transfer"),
            a_step("seconds_in_codecs"),
            a_step("bytes_sent"),
            a_step("bytes_sent_between_hosts"),
            a_step("bytes_before_compression") - a_step("bytes_after_compression"),
            now["link_bytes_per_second"],
            now["round_trip_seconds"],
        ]
        steps = np.zeros((_KEPT_STEPS, 3))
        steps[_KEPT_STEPS - len(self._steps) :] = self._steps
        row = np.concatenate([steps.ravel(), figures])[None]
        setup = self._setup(parameters)
        gathered = self._group.allgather_async(row, self._name + suffix, priority=_URGENT)
        return gathered.then(lambda rows: _read(rows, setup))

    def _setup(self, parameters: Iterable[Tensor]) -> Setup:
        trained = [each for each in parameters if each.requires_grad and not is_lazy(each)]
        sizes = [(each.numel(), each.element_size()) for each in trained]
        large = [(count, size) for count, size in sizes if count > SMALL_ELEMENTS]
        large_bytes = sum(count * size for count, size in large)
        hosts, reasons = gw.info()["hosts"], [each for each in self._overlap_off if each]
        return Setup(
            hosts=len({hosts[rank] for rank in self._group.ranks()}),
            large_elements=sum(count for count, _ in large),
            large_bytes=large_bytes,
            small_bytes=sum(count * size for count, size in sizes) - large_bytes,
            local_steps=self._local_steps,
            overlap_off=reasons[-1] if 2 * len(reasons) > len(self._overlap_off) else None,
            is_in_trainer=self.reports_every is not None,
        )


def _without_pauses(steps: Seconds) -> NDArray[np.bool_]:
    """The steps that count. A pause is the script's own time, never a long wait for the link."""
    seconds, blocked, _ = steps.transpose(2, 0, 1)
    usual = np.median(seconds.max(axis=0))
    is_pause: NDArray[np.bool_] = (seconds - blocked).max(axis=0) > _PAUSE * usual
    is_pause[1:] |= is_pause[:-1].copy()  # with overlap the others wait for it a step later
    return is_pause if is_pause.all() else ~is_pause


def _read(rows: Seconds, setup: Setup) -> Report:
    ranks, counts, *figures = rows[:, 3 * _KEPT_STEPS :].T
    steps = rows[:, : 3 * _KEPT_STEPS].reshape(len(rows), _KEPT_STEPS, 3)[:, -int(counts.min()) :]
    seconds, blocked, forward = steps[:, _without_pauses(steps)].transpose(2, 0, 1)
    means = (float(each.mean()) for each in figures)
    measured = Steps(seconds, blocked, float(forward.mean()), *means)
    return make_report(measured, setup, [int(rank) for rank in ranks])
