"""Decides which gradients travel together, in a way that every rank can check against its own."""

import enum
import re
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gradwire.torch.gradients.notes import GradientNote
from gradwire.torch.gradients.sketch import Sketch
from gradwire.torch.ops.compression import Codec

# Below this size, copying a gradient twice is cheaper than an operation of its own from Python.
_SMALL_BYTES = 16 << 10
# A pack goes with the priority of its most urgent member, so it must not hold the link for long.
_PACK_BYTES = 256 << 10

#: The attribute of a parameter that gives its gradient's type. It is None where any type will do.
GRADIENT_DTYPE = "grad_dtype" if hasattr(Tensor, "grad_dtype") else "dtype"


class Sending(enum.IntEnum):
    """How a gradient travels. Of the ranks' wishes the highest counts."""

    WHOLE = 0
    #: An embedding table: only the rows that were touched.
    ROWS = 1
    #: A table that is tied to a head: the head's term at once, and then the rows that differ.
    HEAD_FIRST = 2


@dataclass(slots=True, eq=False)
class Slot:
    """One parameter of an optimizer."""

    name: str
    parameter: Tensor
    codec: Codec
    #: Whether it had no shape when it was first seen. Ranks may give it one at different times.
    is_lazy: bool
    #: Whether its optimizer chooses the codec, so that it may have a residual whatever that is now.
    is_auto: bool = False
    #: The explicit group that the user put it in.
    group: int | None = None
    #: Its dimensions from outermost to innermost in memory, if they are permuted on every rank.
    dims: tuple[int, ...] | None = None
    #: What the ranks have agreed on, and what this one would like.
    sending: Sending = Sending.WHOLE
    wish: Sending = Sending.WHOLE

    #: How often this pass has added to its gradient, and the most that any pass has.
    arrivals: int = 0
    most_arrivals: int = 0
    #: Its gradient as the last pass or reduction left it, where a later edit would matter.
    note: GradientNote | None = None
    #: Whether that gradient is a sum over the ranks, which must not be summed again.
    is_summed: bool = False
    #: A copy of such a sum, once passes add to it.
    earlier_sum: Tensor | None = None
    #: That of the bucket which it is first in, until a step uses the gradients or they are dropped.
    sketch: Sketch | None = None

    @property
    def may_have_residual(self) -> bool:
        return self.is_auto or self.codec.keeps_residual

    @property
    def dtype(self) -> torch.dtype:
        """The type of its gradient."""
        return getattr(self.parameter, GRADIENT_DTYPE) or self.parameter.dtype


def in_canonical_order(slots: Iterable[Slot]) -> list[Slot]:
    """Sorts by name, layer 2 before layer 10, as ranks may list their parameters differently."""

    def key(slot: Slot) -> tuple[str, str]:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(12), slot.name), slot.name

    return sorted(slots, key=key)


class Layout:
    """The buckets of some parameters, and digests by which the ranks compare them.

    Packing hides shapes and names from the runtime's own check, so the ranks compare these.
    """

    def __init__(self, slots: Iterable[Slot], clipping: str = "") -> None:
        """`clipping` describes the limit on their norm, if there is one."""
        self.buckets = _plan(in_canonical_order(slots))
        self.slots = [slot for bucket in self.buckets for slot in bucket]
        self.descriptions = {slot.name: describe(slot, clipping) for slot in self.slots}
        self._dims = [_memory_order(slot) for slot in self.slots]
        self.digest, self.format_digest = _digest(self.descriptions), _digest(self._dims)
        #: Whether the ranks share their memory formats. None until they have agreed on the layout.
        self.formats_agree: bool | None = None

    def agree(self, formats_agree: bool) -> None:
        self.formats_agree = formats_agree
        for slot, dims in zip(self.slots, self._dims, strict=True):
            slot.dims = dims if formats_agree else None


def describe(slot: Slot, clipping: str = "") -> str:
    """Whatever about a parameter the ranks must have in common."""
    shape = "lazy" if slot.is_lazy else list(slot.parameter.shape)
    group = "" if slot.group is None else f", group {slot.group}"
    kind = f"{slot.dtype} {shape} on {slot.parameter.device.type}"
    codec = f"auto, now {slot.codec.spelling}" if slot.is_auto else slot.codec.spelling
    return f"{kind}, compression {codec}{group}{clipping and ', '}{clipping}"


def _plan(slots: Sequence[Slot]) -> list[list[Slot]]:
    """Packs small gradients and explicit groups. Every other gradient travels alone."""
    buckets: list[list[Slot]] = []
    filling: dict[object, tuple[list[Slot], int]] = {}
    for slot in slots:
        parameter, is_explicit = slot.parameter, slot.group is not None
        has_layout = not slot.is_lazy and getattr(parameter, GRADIENT_DTYPE) is not None
        size = parameter.numel() * slot.dtype.itemsize if has_layout else 0
        if not (has_layout and slot.codec.is_elementwise and (is_explicit or size <= _SMALL_BYTES)):
            buckets.append([slot])
            continue
        kind = slot.group, slot.codec.spelling, slot.dtype, parameter.device.type
        pack, filled = filling.get(kind, ([], 0))
        if not is_explicit and filled + size > _PACK_BYTES:
            pack, filled = [], 0
        if not pack:
            buckets.append(pack)
        pack.append(slot)
        filling[kind] = pack, filled + size
    return buckets


def _memory_order(slot: Slot) -> tuple[int, ...] | None:
    # Residuals and top-k's ties go by position, and must not depend on the memory format.
    parameter = slot.parameter
    if slot.is_lazy or parameter.is_contiguous() or not slot.codec.is_elementwise:
        return None
    return tuple(sorted(range(parameter.ndim), key=parameter.stride, reverse=True))


def _digest(value: object) -> list[int]:
    """In pieces that a float32 holds exactly."""
    return list(divmod(zlib.crc32(repr(value).encode()), 1 << 16))
