"""Decides which gradients travel together, and checks that every rank decides the same."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

import gradwire as gw
from gradwire.torch.ops import operations
from gradwire.torch.ops.compression import Codec
from gradwire.torch.ops.objects import gather_objects

# Below this size, copying a gradient twice is cheaper than an operation of its own from Python.
_SMALL_BYTES = 16 << 10
# A pack goes with the priority of its most urgent member, so it must not hold the link for long.
_PACK_BYTES = 256 << 10


@dataclass(slots=True, eq=False)
class Slot:
    """One parameter of an optimizer."""

    name: str
    parameter: Tensor
    codec: Codec
    #: The explicit group that the user put it in.
    group: int | None = None
    #: Its dimensions from outermost to innermost in memory, if they are permuted on every rank.
    dims: tuple[int, ...] | None = None
    #: The backward passes that have reached it in this step.
    passes: int = 0


def in_canonical_order(slots: Iterable[Slot]) -> list[Slot]:
    """Sorts by name, layer 2 before layer 10, as ranks may list their parameters differently."""

    def key(slot: Slot) -> tuple[str, str]:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(12), slot.name), slot.name

    return sorted(slots, key=key)


def plan_bundles(slots: Sequence[Slot]) -> list[list[Slot]]:
    """Packs small gradients and explicit groups. Every other gradient travels alone."""
    bundles: list[list[Slot]] = []
    filling: dict[object, tuple[list[Slot], int]] = {}
    for slot in slots:
        parameter, is_explicit = slot.parameter, slot.group is not None
        packable = slot.codec.is_elementwise and not is_lazy(parameter)
        if not packable or not (is_explicit or parameter.nbytes <= _SMALL_BYTES):
            bundles.append([slot])
            continue
        kind = slot.group, slot.codec.spelling, parameter.dtype, parameter.device.type
        pack, filled = filling.get(kind, ([], 0))
        if not is_explicit and filled + parameter.nbytes > _PACK_BYTES:
            pack, filled = [], 0
        if not pack:
            bundles.append(pack)
        pack.append(slot)
        filling[kind] = pack, filled + parameter.nbytes
    return bundles


class Agreement:
    """A comparison of the ranks' parameters, under way in the background.

    Packing hides shapes and names from the runtime's own check, so they are compared here, once.
    """

    def __init__(self, group: gw.Group, name: str, slots: Sequence[Slot]) -> None:
        self._group, self._name, self._slots = group, name, slots
        self._descriptions = {slot.name: _describe(slot) for slot in slots}
        self._dims = [_memory_order(slot) for slot in slots]
        # The maxima of x and of -x both equal this rank's only if x is the same everywhere.
        digests = _digest(self._descriptions), _digest(self._dims)
        self._mine = [sign * digest for digest in digests for sign in (1, -1)]
        mine = torch.tensor(self._mine, device="cpu")
        self._handle = operations.allreduce(group, mine, mine, name, "max", priority=1)
        self._difference: str | None = None

    def wait(self) -> None:
        """Raises MismatchError if the ranks differ. Sets `dims` if their memory formats agree."""
        highest = self._handle.wait().tolist()
        if highest[:2] != self._mine[:2]:
            self._difference = self._difference or self._first_difference()
            raise gw.MismatchError(self._difference)
        if highest[2:] == self._mine[2:]:
            for slot, dims in zip(self._slots, self._dims, strict=True):
                slot.dims = dims

    def _first_difference(self) -> str:
        ranks = gather_objects(self._group, self._descriptions, f"{self._name}.details")
        for name in sorted({name for described in ranks.values() for name in described}):
            versions: dict[str, list[int]] = {}
            for rank, described in ranks.items():
                versions.setdefault(described.get(name, "absent or frozen"), []).append(rank)
            if len(versions) > 1:
                listed = "; ".join(f"{text} on ranks {who}" for text, who in versions.items())
                return f"the ranks' optimizers disagree on the parameter '{name}': {listed}"
        return "the optimizer of a rank that has joined has other parameters than this one"


def _describe(slot: Slot) -> str:
    parameter = slot.parameter
    shape = "lazy" if is_lazy(parameter) else list(parameter.shape)
    group = "" if slot.group is None else f", group {slot.group}"
    kind = f"{parameter.dtype} {shape} on {parameter.device.type}"
    return f"{kind}, compression {slot.codec.spelling}{group}"


def _memory_order(slot: Slot) -> tuple[int, ...] | None:
    # Residuals and top-k's ties go by position, and must not depend on the memory format.
    parameter = slot.parameter
    if is_lazy(parameter) or parameter.is_contiguous() or not slot.codec.is_elementwise:
        return None
    return tuple(sorted(range(parameter.ndim), key=parameter.stride, reverse=True))


def _digest(value: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=7).digest(), "little")
