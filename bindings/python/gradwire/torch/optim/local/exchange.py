"""One fragment's exchange: the ranks' changes are averaged, and an outer step applies them."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

import gradwire as gw
from gradwire.handle import Handle, together
from gradwire.torch.gradients.atomic import atomically
from gradwire.torch.gradients.presence import Floats, maximum
from gradwire.torch.ops import operations
from gradwire.torch.ops.compression import Codec
from gradwire.torch.ops.tensors import result_of
from gradwire.torch.optim.local.fragments import Fragment, Run

# Unlike processors round the outer step differently, which over a million steps adds up to less.
_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Outer:
    """SGD, with Nesterov's momentum, on the averaged change."""

    lr: float
    momentum: float

    def step(self, run: Run, change: Tensor) -> None:
        if self.momentum and not run.is_buffer:
            if run.momentum is None:
                run.momentum = torch.zeros_like(run.anchor)
            run.momentum.mul_(self.momentum).add_(change)
            change.add_(run.momentum, alpha=self.momentum)
        run.anchor.sub_(change, alpha=1 if run.is_buffer else self.lr)


@dataclass
class Exchange:
    """Each list has a tensor for each of the fragment's runs."""

    fragment: Fragment
    #: The step after which it is applied.
    due: int
    #: The anchors less the weights, and in the end their averages.
    changes: list[Tensor]
    #: The weights as they were sent, if steps are taken before it is due.
    sent: list[Tensor]
    #: Whether the script has rewritten some rank's weights. Then the changes mean nothing.
    is_void: bool = False
    #: Whether it has rewritten this rank's since they were sent. Then only the anchors move.
    is_overtaken: bool = False
    handles: list[Handle[Tensor]] = field(default_factory=list)
    check: gw.Handle[Floats] | None = None

    def wait(self) -> None:
        """Changes no weight, and so may be interrupted."""
        if self.check is not None:
            is_void, *pairs = self.check.wait().tolist()
            self.is_void = bool(is_void)
            _require_agreement(pairs, self.is_void)
        for handle in self.handles:
            result_of(handle)

    def apply(self, outer: Outer) -> None:
        """Call after wait(), and atomically. What a rank has learnt since it sent stays its own."""
        for index, (run, change) in enumerate(zip(self.fragment.runs, self.changes, strict=True)):
            outer.step(run, change)
            if self.is_overtaken:
                continue
            if self.sent:
                since = run.subtract(run.read(change), self.sent[index], out=change)
                run.write(since.add_(run.anchor))
            else:
                run.write(run.anchor)


class Reanchoring(Exchange):
    """Makes the exact average of the weights, which it has as its `changes`, the anchor."""

    def apply(self, outer: Outer) -> None:
        for run, average in zip(self.fragment.runs, self.changes, strict=True):
            run.anchor = average
            run.write(average)


def average_of_those_present(group: gw.Group, tensor: Tensor, name: str) -> Handle[Tensor]:
    """In place. A rank that has joined adds zeros: no change, but not a value to count."""
    present = torch.ones((), device="cpu")
    total = operations.allreduce(group, tensor, tensor, name)
    counted = operations.allreduce(group, present, present, f"{name} (ranks)")

    def divide(_: object) -> Tensor:
        with atomically():
            tensor.div_(present.item())
            present.fill_(1)  # if a signal makes this run again
        return tensor

    return together([total, counted]).then(divide)


def start(
    group: gw.Group,
    fragment: Fragment,
    codec_of: Callable[[Run], Codec],
    steps: int,
    delay: int,
    layout: int,
    *,
    is_void: bool,
) -> Exchange:
    """`steps` and `layout`, a digest, must be the same on all ranks."""
    exchange = Exchange(fragment, steps + delay, [], [])
    for run in fragment.runs:
        weights = run.read()
        run.anchor = run.anchor.to(weights)  # the model may have moved
        run.momentum = None if run.momentum is None else run.momentum.to(weights)
        out = torch.empty_like(weights) if delay else weights
        change = run.subtract(run.as_written(run.anchor), weights, out)
        exchange.changes.append(change)
        exchange.sent += [weights] if delay else []
        exchange.handles.append(
            average_of_those_present(group, change, run.name)
            if run.is_buffer
            else operations.allreduce(
                group, change, change, run.name, "average", codec=codec_of(run)
            )
        )
    same = (layout % (1 << 24), steps % (1 << 24), _sampled_sum(fragment))
    values = np.array([is_void, *(sign * each for each in same for sign in (1, -1))], np.float32)
    exchange.check = maximum(group, f"{fragment.name} (check)", values)
    return exchange


def reanchor(group: gw.Group, fragment: Fragment, steps: int) -> Exchange:
    weights = [run.read() for run in fragment.runs]
    handles = [
        average_of_those_present(group, each, f"{run.name} (weights)")
        for run, each in zip(fragment.runs, weights, strict=True)
    ]
    return Reanchoring(fragment, steps, weights, [], handles=handles)


def compare_steps(group: gw.Group, name: str, steps: int) -> gw.Handle[None]:
    """Ranks that are at different steps would wait for different fragments."""
    values = np.array([sign * (steps % (1 << 24)) for sign in (1, -1)], np.float32)
    return maximum(group, name, values).then(lambda maxima: _require_same_steps(maxima.sum()))


def _sampled_sum(fragment: Fragment) -> float:
    total = 0.0
    for run in fragment.runs:
        if not run.is_buffer:
            sample = run.sample(run.anchor)
            # No term is negative, so nothing cancels, and yet a changed sign shows.
            total += (sample.abs() + sample / 2).sum().item()
    return total


def _require_agreement(maxima: list[float], is_void: bool) -> None:
    """Each value's maximum is followed by that of its negative."""
    layouts, steps, anchors = (maxima[i] + maxima[i + 1] for i in (0, 2, 4))
    if layouts:
        raise gw.MismatchError("the ranks' LocalStepOptimizers train different parameters")
    _require_same_steps(steps)
    if anchors > _TOLERANCE * maxima[4] and not is_void:
        raise gw.MismatchError(
            "the ranks' weights differed before their local steps: call hvd.broadcast_parameters() "
            "before training"
        )


def _require_same_steps(difference: float) -> None:
    if difference:
        raise gw.MismatchError(
            "the ranks' LocalStepOptimizers have taken different numbers of steps: call "
            "hvd.broadcast_optimizer_state() after loading on one rank, and join() on a rank that "
            "runs out of data"
        )
