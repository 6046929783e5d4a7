"""Follows what `.grad` holds between two steps: how many passes, and which have been dropped.

A script drops gradients through its model as often as through its optimizer, and that leaves no
word. So each gradient that matters is noted, and looked at again before the next pass.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import gradwire as gw
from gradwire.torch.gradients.layout import Slot
from gradwire.torch.gradients.notes import GradientNote
from gradwire.torch.gradients.residuals import Residuals


class Accumulation:
    def __init__(self, residuals: Residuals, passes_per_step: int, sums: bool) -> None:
        """An average can be averaged again with what a pass adds to it. With `sums` it cannot."""
        self.passes_per_step = passes_per_step
        #: Whether a pass has added to the gradients since they were last reduced.
        self.is_local = False
        self._residuals, self._sums = residuals, sums
        self._passes = 0
        self._is_paused = False
        #: Whether the gradients hold anything that no step has used.
        self.is_unused = False
        self._awaits_passes = False

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Passes in this block are not counted, and not reduced."""
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    def is_last_pass(self) -> bool:
        """Whether the coming pass is to be reduced."""
        return not self._is_paused and self._passes + 1 >= self.passes_per_step

    def review(self, slots: Sequence[Slot]) -> None:
        """Call before gradients grow or are sent. Forgets those that the script has dropped."""
        if not (self.is_unused or self._sums):
            return
        noted = [(slot, slot.note) for slot in slots if slot.note is not None]
        if self.is_unused:
            dropped = [slot for slot, note in noted if note.was_dropped(slot.parameter.grad)]
        else:  # nothing then depends on their values, which may lie on a GPU
            dropped = [slot for slot, note in noted if not note.is_same(slot.parameter.grad)]
        self._residuals.drop(slot.name for slot in dropped if slot.codec.keeps_residual)
        _forget(dropped)
        if len(dropped) == len(noted):
            self._passes = 0
        _copy_sums(slot for slot, _ in noted)

    def count_pass(self, slots: Sequence[Slot]) -> bool:
        """A pass has reached the gradients. Returns whether to reduce them now."""
        is_last = self.is_last_pass()
        self._passes += not self._is_paused
        self._awaits_passes = not (is_last or self._is_paused)
        self.is_unused = self.is_local = True
        for slot in slots if self._sums else ():
            slot.is_summed = False
        for slot in () if is_last else slots:
            if slot.note is not None or self.passes_per_step > 1:
                slot.note = GradientNote(slot.parameter.grad)
        return is_last

    def before_reduction(self, slots: Sequence[Slot]) -> None:
        self.is_unused, self.is_local, self._awaits_passes = True, False, False
        if self._sums:
            _copy_sums(slots)  # those that overlap has delivered only now

    def first_edited(self, slots: Sequence[Slot]) -> str | None:
        for slot in slots if self._awaits_passes else ():
            note, gradient = slot.note, slot.parameter.grad
            if note is not None and note.was_edited(gradient) and not note.was_dropped(gradient):
                return slot.name
        return None

    def drop(self, slots: Sequence[Slot]) -> None:
        if self.is_unused or self._sums:
            _forget(slots)
        self.end_step(taken=False)

    def end_step(self, *, taken: bool, weight: float = 1.0) -> None:
        if taken:
            self._residuals.commit(weight)
        elif self.is_unused:
            self._residuals.drop()
        self._passes = 0
        self.is_unused = self.is_local = self._awaits_passes = False


def checked_passes(passes: int) -> int:
    if not isinstance(passes, int) or passes < 1:
        raise gw.InvalidArgument(f"backward_passes_per_step must be at least 1, not {passes!r}")
    return passes


def _forget(slots: Iterable[Slot]) -> None:
    for slot in slots:
        slot.note, slot.is_summed, slot.earlier_sum, slot.sketch = None, False, None, None


def _copy_sums(slots: Iterable[Slot]) -> None:
    for slot in slots:
        gradient = slot.parameter.grad
        if slot.is_summed and gradient is not None and slot.note and slot.note.is_same(gradient):
            slot.earlier_sum = gradient.detach().clone()
