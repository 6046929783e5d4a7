"""The gradient of one table's rows, from the lookups' backward passes to the step's push."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

import gradwire as gw
from gradwire.handle import Handle
from gradwire.store_arguments import Key
from gradwire.torch.gradients import hooks
from gradwire.torch.ops import operations, private
from gradwire.torch.ops.tensors import result_of

_T = TypeVar("_T")

# How often a rank that waits for the others' rows asks whether they have gone on without it.
_PATIENCE_SECONDS = 0.2


class Rows(NamedTuple):
    """Ids may repeat. Values beyond the last id belong to no row."""

    ids: Tensor
    values: Tensor


class RowGradient(hooks.Owner):
    """It stays this rank's own until somebody reads it. Then all ranks exchange their rows."""

    def __init__(self, kv: gw.KVStore, key: Key, width: int, dtype: torch.dtype) -> None:
        super().__init__()
        self._kv, self._key, self._width = kv, key, width
        self.dtype, self.master_dtype = dtype, torch.promote_types(dtype, torch.float32)
        #: False for a worker that never waits for the others: its own gradient is what counts.
        self.is_shared = kv.size > 1
        #: What the lookups have got in the pass that is under way.
        self.arriving: list[Rows] = []
        self.drop()

    def drop(self) -> None:
        self.arriving.clear()
        self._last_pass: tuple[Tensor, list[Rows]] | None = None
        self._own: list[Rows] = []
        self._average: Rows | None = None
        # Whoever adds to the average pushes a part of it, so a rank that has joined loses none.
        self._part = slice(0)
        self._has_had_pass = self._is_averaged = False

    def exists(self) -> bool:
        """A rank that made no lookup has one too, or it would not share in the others' rows."""
        return self._has_had_pass or bool(self._own)

    def end_pass(self) -> None:
        self._has_had_pass, self._is_averaged = True, False

    def collect(self, anchor_gradient: Tensor) -> None:
        self._last_pass, self.arriving = (anchor_gradient, self.arriving), []

    def accumulate(self) -> None:
        if self._last_pass is not None:
            self._own += self._last_pass[1]
        self._last_pass = None

    def replace(self, gradient: Tensor | None) -> None:
        """Follows an assignment to the anchor's `.grad`."""
        average, last_pass = self._average, self._last_pass
        if last_pass is not None and gradient is last_pass[0]:  # the result of autograd.grad()
            self.drop()
            self._last_pass = last_pass
            self.accumulate()
            self.end_pass()
        elif gradient is None or gradient.shape == (0,):
            self.drop()
        elif average is not None and gradient.shape == average.values.shape:
            self._own, self._average = [], Rows(average.ids, gradient.detach())
        else:
            raise gw.InvalidArgument(
                f"the gradient of the table {self._key!r} holds only the rows that were looked up, "
                f"and cannot become a tensor of shape {list(gradient.shape)}"
            )

    def average(self, device: torch.device) -> Tensor:
        """Collective once after each pass. One row for each id that any rank has looked up."""
        if not self._is_averaged:
            with private.outside_forward():
                self._exchange(device)
        assert self._average is not None
        return self._average.values

    def local_values(self, device: torch.device) -> list[Tensor]:
        """All that this rank holds of the gradient, to be scaled in place."""
        self._own = [self._joined(self._own, device)]
        return [rows.values for rows in (*self._own, self._average) if rows is not None]

    def share_maximum(self, flag: Tensor) -> None:
        """Collective."""
        if self.is_shared:
            name = f"overflow in the table {self._key!r}"
            self._wait(operations.allreduce(gw.world, flag, flag, name, "max"))

    def share(self, loss_scale: float) -> Rows:
        """This rank's term of the average gradient, in the table's type."""
        if len(self._own) == 1 and self._average is None and self.dtype == self.master_dtype:
            ids, values = self._own[0]  # the usual step, which needs only one pass over the rows
            return Rows(ids, values / (self._kv.size * loss_scale))
        device = self._own[0].values.device if self._own else torch.device("cpu")
        ids, values = self._joined(self._own, device)
        values /= self._kv.size * loss_scale
        if self._average is not None:
            part = Rows(*(each[self._part] for each in self._average))
            divisor = loss_scale * (1 if self.is_shared else self._kv.size)
            terms = Rows(ids, values), Rows(part.ids, part.values / divisor)
            ids, values = self._joined(terms, device)
        return Rows(ids, values.to(self.dtype))

    def _joined(self, parts: Sequence[Rows], device: torch.device) -> Rows:
        """A copy, with as many values as ids."""
        if not parts:
            return Rows(
                torch.empty(0, dtype=torch.int64, device=device),
                torch.empty(0, self._width, dtype=self.master_dtype, device=device),
            )
        ids = torch.cat([part.ids.to(device) for part in parts])
        values = [part.values[: len(part.ids)].to(device, self.master_dtype) for part in parts]
        return Rows(ids, torch.cat(values))

    def _exchange(self, device: torch.device) -> None:
        ids, values = self._joined(self._own, device)
        part = slice(None)
        if self.is_shared:
            name = f"gradient of the table {self._key!r}"
            # The extra id says that this rank takes part, even with no rows.
            marked = torch.cat([ids.new_zeros(1), ids])
            gathered = operations.allgather(gw.world, marked, f"{name} (ids)")
            by_rank = torch.split(self._wait(gathered), gathered.received_splits())
            ids = torch.cat([each[1:] for each in by_rank])
            values = result_of(operations.allgather(gw.world, values / self._kv.size, name))
            ranks = [rank for rank, count in enumerate(gathered.received_splits()) if count]
            part = slice(ranks.index(gw.rank()), None, len(ranks))
        if self._average is not None:
            ids, values = self._joined([self._average, Rows(ids, values)], device)
        unique, positions = torch.unique(ids, return_inverse=True)
        # An empty tensor has no maximum, and so no infinity norm.
        sums = values.new_zeros(max(len(unique), 1), self._width)
        # Unlike index_add_, this adds in a fixed order on a GPU too, so all ranks get one norm.
        sums.index_put_((positions,), values, accumulate=True)
        self._own, self._average, self._part = [], Rows(unique, sums), part
        self._is_averaged = True

    def _wait(self, handle: Handle[_T]) -> _T:
        while not handle.wait_for(_PATIENCE_SECONDS):
            if self._kv.native.pushes_waiting(self._key) and not handle.wait_for(_PATIENCE_SECONDS):
                raise gw.StateError(
                    f"only some ranks read the gradient of the table {self._key!r}, whose rows are "
                    "spread over all: clip or log it on every rank, or leave the table's anchor "
                    "out of the parameters"
                )
        return handle.wait()
