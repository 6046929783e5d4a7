"""Notices replicas whose weights differ, from a few sampled sums in each gradient presence.

A difference there is only a suspicion: a script may broadcast after its first step, or move the
weights apart for a pass on purpose. The next step() confirms it with samples of every parameter.
"""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

import gradwire as gw
from gradwire.torch.gradients.layout import Slot
from gradwire.torch.gradients.presence import Floats, Presence, maximum
from gradwire.torch.ops.private import has_own_memory

_ELEMENTS = 16
_PARAMETERS_A_TURN = 4
# Unlike processors round an update differently, and over a million steps that adds up to less.
_RELATIVE_TOLERANCE = 1e-4
_ABSOLUTE_TOLERANCE = 1e-6
_LARGEST_SUM = 1e38


class _Sample:
    """A few elements of some parameters, on their way to the host."""

    def __init__(self, slots: Sequence[Slot], chosen: Sequence[int]) -> None:
        self._count = len(slots)
        self._chosen = [index for index in chosen if _has_values(slots[index].parameter)]
        self._elements: list[Tensor] = []
        gpus = set()
        for index in self._chosen:
            parameter = slots[index].parameter.detach()
            elements = parameter.take(_positions(parameter.numel(), parameter.device))
            if parameter.is_cuda:
                gpus.add(parameter.device)
                elements = elements.to("cpu", non_blocking=True)
            self._elements.append(elements.real if elements.is_complex() else elements)
        self._copied = [torch.cuda.current_stream(gpu).record_event() for gpu in gpus]

    def sums(self) -> Floats:
        """A sum for each parameter, 0 if it is not in the sample, and then their negatives."""
        for event in self._copied:
            event.synchronize()
        sums = np.zeros(2 * self._count, np.float32)
        for index, elements in zip(self._chosen, self._elements, strict=True):
            values = elements.tolist()
            # No term is negative, so nothing cancels, and yet a changed sign shows.
            total = sum(map(abs, values)) + sum(values) / 2
            if total < _LARGEST_SUM:  # and so not NaN
                sums[index], sums[self._count + index] = total, -total
        return sums


class Replicas:
    """Samples every parameter at first, and from then on a few in turn."""

    def __init__(self, group: gw.Group, name: str, slots: Sequence[Slot]) -> None:
        self._group, self._name, self._slots = group, name, slots
        self._on_gpu = any(slot.parameter.is_cuda for slot in slots)
        steps = [2 * torch.finfo(slot.parameter.dtype).eps for slot in slots]
        self._tolerances = np.maximum(steps, _RELATIVE_TOLERANCE, dtype=np.float32)
        self._turn: int | None = None
        self._ahead: _Sample | None = None
        self._confirmation: gw.Handle[Floats] | None = None

    def start_over(self) -> None:
        self._turn = self._ahead = None

    def sample(self) -> Floats:
        """What rides along with the next presence."""
        count = len(self._slots)
        if self._turn is None:
            self._turn = 0
            return self._sample_all()
        first, self._turn = self._turn, (self._turn + _PARAMETERS_A_TURN) % count
        chosen = [(first + step) % count for step in range(min(_PARAMETERS_A_TURN, count))]
        sample = _Sample(self._slots, chosen)
        if self._on_gpu:  # it is read a step later, so that the host does not wait for the GPU
            sample, self._ahead = self._ahead or _Sample(self._slots, ()), sample
        return sample.sums()

    def check(self, presence: Presence) -> None:
        """Takes the presence that a sample() rode with. If those differed, this is collective."""
        if presence.is_unanimous or not self._differing(presence.samples()):
            return
        if self._confirmation is None:  # or an interrupted call has started it
            self._confirmation = maximum(self._group, self._name, self._sample_all())
        differing = self._differing(self._confirmation.wait())
        self._turn, self._ahead, self._confirmation = 0, None, None
        if differing:
            raise gw.MismatchError(
                f"the ranks' weights differ, in {len(differing)} parameters such as "
                f"'{self._slots[differing[0]].name}': call hvd.broadcast_parameters() and "
                "hvd.broadcast_optimizer_state() before training, after loading on one rank and "
                "after join(). If they are meant to differ, pass check_replicas=False"
            )

    def _sample_all(self) -> Floats:
        return _Sample(self._slots, range(len(self._slots))).sums()

    def _differing(self, maxima: Floats) -> list[int]:
        highest, minus_lowest = maxima.reshape(2, -1)
        allowed = self._tolerances * highest + _ABSOLUTE_TOLERANCE
        return list((highest + minus_lowest > allowed).nonzero()[0])


def _has_values(parameter: Tensor) -> bool:
    return not is_lazy(parameter) and has_own_memory(parameter) and parameter.numel() > 0


@functools.lru_cache(maxsize=1024)
def _positions(elements: int, device: torch.device) -> Tensor:
    return torch.arange(_ELEMENTS, device=device) * (elements - 1) // (_ELEMENTS - 1)
