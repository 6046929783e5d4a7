"""Tells what a script has done to a gradient between two backward passes."""

import weakref

from torch import Tensor

from gradwire.torch.ops import private


class GradientNote:
    """A gradient as it was. Each method takes the parameter's `.grad` as it is now."""

    __slots__ = ("_gradient", "_version")

    def __init__(self, gradient: Tensor | None) -> None:
        # Weakly, or a gradient that zero_grad() has dropped would keep its memory.
        self._gradient = None if gradient is None else weakref.ref(gradient)
        self._version = 0 if gradient is None else private.version(gradient)

    def is_same(self, gradient: Tensor | None) -> bool:
        return gradient is not None and self._gradient is not None and self._gradient() is gradient

    def was_edited(self, gradient: Tensor | None) -> bool:
        """Whether it has been written in place."""
        if gradient is None or not self.is_same(gradient):
            return False
        return private.version(gradient) != self._version

    def was_dropped(self, gradient: Tensor | None) -> bool:
        """Whether it was taken away or zeroed. Only after an edit does this read the values."""
        if gradient is None or not self.is_same(gradient):
            return True
        if not self.was_edited(gradient):
            return False
        return not (gradient.coalesce().values() if gradient.is_sparse else gradient).any()
