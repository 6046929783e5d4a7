"""Tells what a script has done to a gradient between two backward passes."""

import weakref

from torch import Tensor

from gradwire.torch.ops import private

_SAMPLED = 1024


class GradientNote:
    """A gradient as it was. Each method takes the parameter's `.grad` as it is now."""

    __slots__ = ("_gradient", "_version", "_was_nonzero")

    def __init__(self, gradient: Tensor | None, *, by_values: bool = False) -> None:
        """`by_values` also notices `grad.data.zero_()`, which PyTorch does not count as a write."""
        # Weakly, or a gradient that zero_grad() has dropped would keep its memory.
        self._gradient = None if gradient is None else weakref.ref(gradient)
        self._version = 0 if gradient is None else private.version(gradient)
        self._was_nonzero = by_values and gradient is not None and _any(gradient)

    def is_same(self, gradient: Tensor | None) -> bool:
        return gradient is not None and self._gradient is not None and self._gradient() is gradient

    def was_edited(self, gradient: Tensor | None) -> bool:
        """Whether it has been written in place."""
        if gradient is None or not self.is_same(gradient):
            return False
        return private.version(gradient) != self._version

    def was_dropped(self, gradient: Tensor | None) -> bool:
        """Whether it was taken away or zeroed. Only an edit or `by_values` has it read values."""
        if gradient is None or not self.is_same(gradient):
            return True
        return bool(self.was_edited(gradient) or self._was_nonzero) and not _any(gradient)


def _any(gradient: Tensor) -> Tensor:
    values = gradient.coalesce().values() if gradient.is_sparse else gradient
    if values.is_cpu and values.is_contiguous():  # a few elements most often settle it
        found = values.view(-1)[:: values.numel() // _SAMPLED | 1].any()
        if found:
            return found
    return values.any()
