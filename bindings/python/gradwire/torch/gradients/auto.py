"""The codec "auto": the mildest that keeps the link from holding up the step.

Every few steps the ranks agree on how long a step takes and how long the link is busy in it. Each
then comes to the same choice, at the same step.
"""

import statistics
import time
from dataclasses import dataclass, replace

import numpy as np
import torch

import gradwire as gw
from gradwire import job, listeners
from gradwire.torch.gradients.presence import Floats, maximum
from gradwire.torch.ops.compression import Codec, codec_for

#: From the mildest on, each with the bits that an element takes.
_LADDER = (("none", 32.0), ("int8", 8.25), ("int4", 4.25))
_CODECS = [codec_for(spelling, torch.float32) for spelling, _ in _LADDER]
# It sends everything exactly, and with it what the residual still holds.
_DRAINING = codec_for("topk:1", torch.float32)
_DRAINED = 1e-3
_WINDOW_STEPS = 5


@dataclass(frozen=True)
class Choice:
    level: int = 0
    #: The measurements to let pass before a milder codec is tried, and after the next change.
    rest: int = 0
    next_rest: int = 4
    #: Just after a change to a stronger codec: the link's seconds before it.
    link_before: float | None = None
    #: The link's seconds up to which a stronger codec has been found not to help.
    no_help_below: float = 0.0


def choose(last: Choice, link: float, step: float, busy_share: float) -> tuple[Choice, str]:
    """The next choice, and the reason if it is another codec. Times are seconds in a step."""
    level, now = last.level, replace(last, rest=max(last.rest - 1, 0), link_before=None)
    if last.link_before is not None and link > 0.85 * last.link_before:
        back = replace(now, level=level - 1, no_help_below=1.5 * last.link_before)
        return back, "fewer bytes did not shorten that"
    if level + 1 < len(_LADDER) and link > max(busy_share * step, last.no_help_below):
        rests = {"rest": last.next_rest, "next_rest": 2 * last.next_rest}
        return Choice(level + 1, **rests, link_before=link), "that holds up the step"
    # Not all of the link's time grows with the bytes, so this errs on the side of staying.
    milder = link * _LADDER[level - 1][1] / _LADDER[level][1]
    if level > 0 and last.rest == 0 and milder < busy_share * step / 2:
        return replace(now, level=level - 1), "that leaves room for more bytes"
    return now, ""


class Auto:
    """The choice for one optimizer. Every rank of the group makes each call."""

    def __init__(self, group: gw.Group, name: str, *, overlaps: bool) -> None:
        self._group, self._name = group, name
        # Without overlap the link can hide only behind a part of the step.
        self._busy_share = 0.8 if overlaps else 0.4
        hosts = gw.info()["hosts"]
        self._has_link = len({hosts[rank] for rank in group.ranks()}) > 1
        self._is_joining = False
        self.start_over(0, has_residuals=False)
        listeners.after_join.add(self._after_join)
        if not self._has_link:
            self._log("compression auto takes none: all ranks are on one host")

    @property
    def level(self) -> int:
        return self._choice.level

    @property
    def codec(self) -> Codec:
        return _DRAINING if self.level == 0 and self._held > _DRAINED else _CODECS[self.level]

    def start_over(self, level: int, *, has_residuals: bool) -> None:
        """After a load or a join, from which on the ranks count their steps alike."""
        self._choice = Choice(level if self._has_link else 0)
        #: The most that may be left of the residuals since the last codec that added to them.
        self._held = float(has_residuals)
        self._is_whole_step = False  # a round of local steps may be half over
        self._samples: list[tuple[float, float]] = []
        self._agreement: gw.Handle[Floats] | None = None

    def before_join(self) -> None:
        self._is_joining = True

    def before_step(self) -> None:
        if self._agreement is not None:
            self._agreement.wait()

    def after_step(self, weight: float) -> None:
        """Does not wait. `weight` is that of the step's commit. The codec may change here."""
        self._held = 1.0 if self.level > 0 else self._held * (1 - weight * self._is_whole_step)
        self._is_whole_step = True
        if self._agreement is not None:
            link, step = self._agreement.wait().tolist()
            self._agreement = None
            self._choice, reason = choose(self._choice, link, step, self._busy_share)
            if reason:
                self._samples = []
                self._log(
                    f"compression auto takes {_LADDER[self.level][0]}: the link is busy for "
                    f"{1e3 * link:.3g} ms of {1e3 * step:.3g}, and {reason}"
                )
        if self._has_link:
            self._measure()

    def _after_join(self) -> None:
        """A rank that has joined early has missed the last choices."""
        if self._is_joining:
            self._is_joining = False
            mine = np.array([self.level, self._held > _DRAINED], np.float32)
            level, has_residuals = maximum(self._group, f"{self._name} after join", mine).wait()
            self.start_over(int(level), has_residuals=bool(has_residuals))

    def _measure(self) -> None:
        self._samples.append((gw.stats()["seconds_in_transfer"], time.perf_counter()))
        if len(self._samples) > _WINDOW_STEPS:
            medians = [statistics.median(each) for each in np.diff(self._samples, axis=0).T]
            self._agreement = maximum(self._group, self._name, np.array(medians, np.float32))
            del self._samples[:-1]

    def _log(self, line: str) -> None:
        if self._group.rank() == 0:
            job.runtime().log(line)
