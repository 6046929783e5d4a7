"""Reduces an embedding table's gradient by rows, to the very bits that the whole would give.

The rows are found by their values, so whatever else has added to the gradient is reduced too. The
ranks exchange their ids first, and then the rows.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

import gradwire as gw
from gradwire.handle import Handle, together
from gradwire.torch.gradients.layout import Sending, Slot
from gradwire.torch.gradients.relay import Relay
from gradwire.torch.ops import operations
from gradwire.torch.ops.operations import URGENT

# The bytes of the rows, as a share of the whole table's, beyond which it is sent whole again. A
# tied table's rows come on top of the whole.
_MOST_TOUCHED, _MOST_CORRECTED = 0.9, 0.25
_PART_ELEMENTS = 1 << 17


@dataclass(frozen=True, slots=True)
class Head:
    """The part of a tied table's gradient that leaves before the lookups have added theirs."""

    part: Tensor
    total: Tensor
    handle: Handle[Tensor]
    #: Whether the parameter's `.grad` has only the other terms.
    is_apart: bool


@dataclass(frozen=True, slots=True)
class Table:
    group: gw.Group
    op: str
    name: str
    slot: Slot
    priority: int

    def send_touched(self, gradient: Tensor) -> Relay:
        """Sends the rows that are not zero, and reduces in place."""
        mine = _ids(_is_not_zero(gradient))

        def send_rows(ids: Tensor) -> Handle[object]:
            # A row that one rank has touched needs no sum, and so crosses each link only once.
            ranks = torch.bincount(ids, minlength=len(gradient))
            single, shared = ids[ranks[ids] == 1], _ids(ranks > 1)
            row_bytes = gradient.nbytes / len(gradient)
            sent = (len(single) + 2 * len(shared)) * row_bytes + ids.nbytes
            self._keep_sending(sent <= _MOST_TOUCHED * 2 * gradient.nbytes)
            values = _rows(gradient, mine[ranks[mine] == 1])
            if self.op == "average":
                values = _divided(values, self.group.size())
            name = f"{self.name} (own rows)"
            gathered = operations.allgather(self.group, values, name, priority=self.priority)
            summed = self._reduce_rows(_rows(gradient, shared))
            return together([gathered, summed]).then(
                lambda parts: _put(_put(gradient, single, parts[0]), shared, parts[1])
            )

        return self._after_ids(mine, send_rows, gradient.device)

    def send_head(self, part: Tensor, total: Tensor, *, is_apart: bool = False) -> Head:
        handle = operations.allreduce(
            self.group, part, total, self.name, self.op, priority=self.priority
        )
        return Head(part, total, handle, is_apart)

    def send_corrections(self, gradient: Tensor, head: Head, out: Tensor) -> Relay:
        """Sends the rows in which the whole gradient differs from its head on any rank."""
        mine = _ids(_is_not_zero(gradient) if head.is_apart else _differs(gradient, head.part))

        def send_rows(ids: Tensor) -> Handle[object]:
            changed = torch.unique(ids)
            self._keep_sending(0 < len(changed) <= _MOST_CORRECTED * len(gradient))
            values = _rows(gradient, changed)
            if head.is_apart:
                values += _rows(head.part, changed)
            return together([head.handle, self._reduce_rows(values)]).then(
                lambda parts: _put(_copied(head.total, out), changed, parts[1])
            )

        return self._after_ids(mine, send_rows, gradient.device)

    def _after_ids(
        self, mine: Tensor, send_rows: Callable[[Tensor], Handle[object]], device: torch.device
    ) -> Relay:
        ids = operations.allgather(self.group, mine, f"{self.name} (ids)", priority=URGENT)
        return Relay(ids, send_rows, device)

    def _reduce_rows(self, values: Tensor) -> Handle[Tensor]:
        name = f"{self.name} (rows)"
        return operations.allreduce(
            self.group, values, values, name, self.op, priority=self.priority
        )

    def _keep_sending(self, is_worthwhile: bool) -> None:
        if not is_worthwhile:
            self.slot.wish = Sending.WHOLE


def _ids(marks: Tensor) -> Tensor:
    return marks.nonzero().view(-1).to("cpu", torch.int32)


def _is_not_zero(values: Tensor) -> Tensor:
    """A mark for each row that has a bit set. any() is several times slower."""
    octets = values.contiguous().view(torch.uint8)
    if octets.is_cuda:
        return octets.amax(dim=1)
    # On a host, amax() is as slow unless a row is a whole number of vectors.
    words = octets.numpy().view(f"u{math.gcd(octets.shape[1], 8)}")
    return torch.from_numpy(np.bitwise_or.reduce(words, axis=1) != 0)


def _differs(gradient: Tensor, head: Tensor) -> Tensor:
    rows = len(gradient) if gradient.is_cuda else _PART_ELEMENTS // gradient.shape[1] + 1
    pairs = zip(torch.split(gradient, rows), torch.split(head, rows), strict=True)
    return torch.cat([_is_not_zero(a != b) for a, b in pairs])


def _rows(gradient: Tensor, ids: Tensor) -> Tensor:
    return gradient.index_select(0, ids.to(gradient.device, non_blocking=True))


def _put(table: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
    return table.index_copy_(0, ids.long().to(table.device, non_blocking=True), rows)


def _copied(tensor: Tensor, out: Tensor) -> Tensor:
    return out if out is tensor else out.copy_(tensor)


def _divided(values: Tensor, divisor: int) -> Tensor:
    # A GPU would multiply by the reciprocal of a plain number, and so round otherwise.
    wide = torch.promote_types(values.dtype, torch.float32)
    by = torch.full((), divisor, dtype=wide, device=values.device)
    return (values.to(wide) / by).to(values.dtype)
