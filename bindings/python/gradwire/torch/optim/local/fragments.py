"""Cuts a model into fragments of equal traffic, which take turns on the link.

A fragment has a run for each kind of tensor in it. A run travels as one flat tensor, and keeps its
*anchor*: the weights as of its last exchange, which are the same on all ranks.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

import gradwire as gw
from gradwire.torch.ops import private
from gradwire.torch.ops.compression import (
    EXACT,
    SMALL_ELEMENTS,
    Codec,
    CompressionChoice,
    codec_of_parameter,
)

# An exchange of fewer is mostly headers and round trips.
_LEAST_ELEMENTS = 1 << 16
# About what an exact element costs, beside one in a codec.
_EXACT_COST = 8
_SAMPLED = 251


@dataclass(frozen=True)
class Entry:
    """A parameter or a small buffer. A module may put a new tensor in a buffer's place."""

    name: str
    tensor: Callable[[], Tensor]
    is_buffer: bool
    codec: Codec

    def values(self) -> Tensor:
        tensor = self.tensor().detach()
        return torch.atleast_1d(torch.view_as_real(tensor) if tensor.is_complex() else tensor)  # type: ignore[no-untyped-call,no-any-return]


class Run:
    def __init__(self, name: str, pieces: Sequence[tuple[Entry, slice]]) -> None:
        """Each piece is some rows of an entry."""
        self.name, self._pieces = name, pieces
        self.codec, self.is_buffer = pieces[0][0].codec, pieces[0][0].is_buffer
        self._shapes = [entry.values()[rows].shape for entry, rows in pieces]
        # A forward pass has already moved the ranks' buffers apart.
        self.anchor = self.read().zero_() if self.is_buffer else self.read()
        self.momentum: Tensor | None = None

    def read(self, out: Tensor | None = None) -> Tensor:
        """This rank's values, flat and in float32 at least."""
        tensors = self._tensors()
        if out is None:
            wide = torch.promote_types(tensors[0].dtype, torch.float32)
            out = tensors[0].new_empty(sum(map(math.prod, self._shapes)), dtype=wide)
        private.foreach_copy_(self._views(out), tensors)
        return out

    def write(self, flat: Tensor) -> None:
        private.foreach_copy_(self._tensors(), self._views(flat))

    def as_written(self, flat: Tensor) -> Tensor:
        """What read() would give after write(flat)."""
        return flat.to(self._pieces[0][0].values().dtype).to(flat.dtype)

    def subtract(self, first: Tensor, second: Tensor, out: Tensor) -> Tensor:
        if not self.is_buffer:
            return torch.sub(first, second, out=out)
        is_same = first == second  # a mask's infinities have not changed
        return torch.sub(first, second, out=out).masked_fill_(is_same, 0)

    def sample(self, flat: Tensor) -> Tensor:
        return flat[:: len(flat) // _SAMPLED | 1].nan_to_num(0, 0, 0)

    def describe(self) -> object:
        return self.codec.spelling, [entry.name for entry, _ in self._pieces], self._shapes

    def split_into(self, parts: dict[str, list[Tensor]], flat: Tensor) -> None:
        for (entry, _), view in zip(self._pieces, self._views(flat), strict=True):
            parts.setdefault(entry.name, []).append(view)

    def gather_from(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """A flat tensor of its pieces of `tensors`, which are shaped as the entries are."""
        flat = torch.empty_like(self.anchor)
        for (entry, rows), view in zip(self._pieces, self._views(flat), strict=True):
            if entry.name not in tensors or tensors[entry.name].shape != entry.values().shape:
                raise gw.InvalidArgument(
                    f"the local steps in this state_dict are of another model: they lack a "
                    f"'{entry.name}' of shape {list(entry.values().shape)}"
                )
            view.copy_(tensors[entry.name][rows])
        return flat

    def _tensors(self) -> list[Tensor]:
        return [entry.values()[rows] for entry, rows in self._pieces]

    def _views(self, flat: Tensor) -> list[Tensor]:
        parts = flat.split_with_sizes(list(map(math.prod, self._shapes)))
        return [part.view(shape) for part, shape in zip(parts, self._shapes, strict=True)]


@dataclass(frozen=True)
class Fragment:
    name: str
    index: int
    #: The step of each round, from 1 on, after which it is exchanged.
    turn: int
    runs: list[Run]


def entries_of(
    model: nn.Module, parameters: Iterable[Tensor], compression: CompressionChoice
) -> list[Entry]:
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    entries = []
    for index, parameter in enumerate(parameters):
        name = names.get(id(parameter), f"parameter.{index}")
        codec = codec_of_parameter(compression, name, parameter.dtype, parameter.numel())
        entries.append(Entry(name, parameter.detach, False, codec))
    for name, buffer in saved_buffers(model).items():
        if takes_turns(buffer):
            entries.append(Entry(name, functools.partial(model.get_buffer, name), True, EXACT))
    return sorted((each for each in entries if each.tensor().numel()), key=lambda each: each.name)


def takes_turns(buffer: Tensor) -> bool:
    """Running statistics do. A large buffer is most often a constant, and only synchronized."""
    return buffer.is_floating_point() and buffer.numel() <= SMALL_ELEMENTS


def saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Those in the state_dict. Any other is a constant or a cache."""
    saved = model.state_dict().keys()
    return {name: buffer for name, buffer in model.named_buffers() if name in saved}


def cut(entries: Sequence[Entry], local_steps: int, prefix: str) -> list[Fragment]:
    """The runs' anchors are the entries as they are now."""
    # Small tensors stay together, since they travel exact and so in runs of their own.
    ordered = sorted(entries, key=lambda entry: entry.values().numel() <= SMALL_ELEMENTS)
    elements = [entry.values().numel() for entry in ordered]
    costs = [
        n * (_EXACT_COST if e.codec is EXACT else 1) for e, n in zip(ordered, elements, strict=True)
    ]
    count = max(min(local_steps, sum(elements) // _LEAST_ELEMENTS), 1)
    share, start = sum(costs) / count, 0
    kinds: list[dict[object, list[tuple[Entry, slice]]]] = [{} for _ in range(count)]
    for entry, cost in zip(ordered, costs, strict=True):
        values = entry.values()
        kind, rows = (entry.codec, entry.is_buffer, values.dtype, values.device), len(values)
        ends = [round(rows * (share * index - start) / cost) for index in range(1, count)]
        cuts = [0, *(min(max(end, 0), rows) for end in ends), rows]
        for index in range(count):
            if cuts[index] < cuts[index + 1]:
                kinds[index].setdefault(kind, []).append((entry, slice(*cuts[index : index + 2])))
        start += cost
    return [
        Fragment(
            f"{prefix}fragment {index}",
            index,
            (index + 1) * local_steps // count,
            [Run(f"{prefix}fragment {index}.{n}", each) for n, each in enumerate(runs.values())],
        )
        for index, runs in enumerate(kinds)
        if runs
    ]
