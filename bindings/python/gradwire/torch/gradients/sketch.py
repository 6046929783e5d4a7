"""Keeps sight of a gradient's norm through a codec, which changes the gradient that it carries.

A sketch is a few thousand signed sums with about the same norm as the tensor. It is linear, so the
ranks' sketches average as their gradients do.
"""

import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

import gradwire as gw
from gradwire.handle import Handle
from gradwire.torch.ops import operations
from gradwire.torch.ops.compression import codec_for
from gradwire.torch.ops.operations import URGENT

Gradients = Sequence[Tensor | None]

# Its rounding is small beside the sketch's own error, of about 1%.
_ON_THE_WIRE = codec_for("bf16", torch.float32)


class Sketch:
    """Of some gradients as this rank sent them, and as they came back."""

    def __init__(
        self,
        group: gw.Group,
        names: Sequence[str],
        gradients: Gradients,
        earlier: "Sketch | None" = None,
    ) -> None:
        """`earlier` is of a pass whose result these gradients were added to."""
        self._group, self._seeds = group, [zlib.crc32(name.encode()) for name in names]
        self._device = next(each.device for each in gradients if each is not None)
        self.sent = self._of(gradients)
        if earlier is not None and earlier.held_back is not None:
            self.sent += earlier.held_back.to(self._device)
        self._result: Tensor | None = None
        #: What the codec has not let through.
        self.held_back: Tensor | None = None

    def note_result(self, gradients: Gradients, op: str) -> None:
        """Call before the script can reach them."""
        self._result = self._of(gradients)
        self.held_back = self.sent - self._result / (self._group.size() if op == "sum" else 1)

    def then_and_now(self, gradients: Gradients, factor: float) -> tuple[Tensor, Tensor]:
        """Of the result, and of the gradients as the script has left it, times `factor`."""
        assert self._result is not None
        return self._result, self._of(gradients) * factor

    def _of(self, gradients: Gradients) -> Tensor:
        sketch = torch.zeros(gw.SKETCH_SIZE, dtype=torch.float32, device=self._device)
        for seed, gradient in zip(self._seeds, gradients, strict=True):
            if gradient is not None:
                values = gradient.detach().to_dense().contiguous()
                self._group.native.add_to_sketch(sketch, values, seed)
        return sketch


def reduce(group: gw.Group, name: str, op: str, sketches: Sequence[Sketch]) -> Handle[Tensor]:
    """Starts making one sketch of what all ranks have sent."""
    total = _added([each.sent for each in sketches])
    return operations.allreduce(group, total, total, name, op, codec=_ON_THE_WIRE, priority=URGENT)


def squared_norm(reduced: Tensor, results: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    """`results` has then_and_now() of all the sketches, or of none if the script has touched none.

    What the codecs have held back will come out of later steps, which the script will scale as it
    has scaled this one. With no edit this gives the very bits of `reduced`.
    """
    whole = reduced.double()
    if results:
        then, now = (_added(each).to(whole) for each in zip(*results, strict=True))
        scale = ((now * then).sum() / (then * then).sum()).nan_to_num(1)
        whole = scale * whole + (now - scale * then)
        whole = torch.where(whole.isfinite().all(), whole, now)  # it may have mended an overflow
    return whole.square().sum()


def _added(sketches: Sequence[Tensor]) -> Tensor:
    total = sketches[0].clone()
    for each in sketches[1:]:
        total += each.to(total.device)
    return total
