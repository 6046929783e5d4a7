"""One table of a store as a trainer sees it: it pulls rows, and pushes once a step."""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

import gradwire as gw
from gradwire.store_arguments import Key
from gradwire.torch.gradients import first_use, steps
from gradwire.torch.gradients.atomic import atomically
from gradwire.torch.ops.profiling import traced
from gradwire.torch.ops.tensors import result_on
from gradwire.torch.store import pushes
from gradwire.torch.store.anchor import Anchor
from gradwire.torch.store.row_gradient import RowGradient, Rows

# A prefetch that no lookup has claimed after this many steps is dropped.
_PREFETCH_STEPS = 2
# The link carries these tables' rows while the next ones' are made ready.
_TABLES_A_CALL = 8


@dataclass(slots=True, eq=False)
class _Prefetch:
    ids: Tensor
    handle: gw.Handle[tuple[Tensor, Tensor]] | None = None
    steps: int = 0


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Anchor, ids: Tensor, rows: Tensor, frozen: int | None) -> Tensor:
        ctx.anchor, ctx.ids, ctx.frozen = anchor, ids, frozen
        return rows.view_as(rows)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        rows = Rows(ctx.ids, gradients[0].detach())
        if (frozen := ctx.frozen) is not None:
            rows = Rows(*(torch.cat([each[:frozen], each[frozen + 1 :]]) for each in rows))
        ctx.anchor.rows.arriving.append(rows)
        return torch.zeros_like(ctx.anchor), None, None, None


class Table:
    def __init__(
        self, kv: gw.KVStore, key: Key, width: int, dtype: torch.dtype, priority: int, is_new: bool
    ) -> None:
        self.kv, self.key, self.priority = kv, key, priority
        self.gradient = RowGradient(kv, key, width, dtype)
        self.anchor = Anchor.of(self.gradient)
        #: Whether some optimizer, or the user, steps it. None until that has been looked into.
        self.has_owner: bool | None = None
        #: The steps that have trained the rows, as a state_dict records them.
        self.steps = 0
        # Rows that were there before, or that kv.load has restored, may be of any step.
        self._is_restored = not is_new
        self._is_out_of_step = False
        self._prefetches: list[_Prefetch] = []
        # The last push, and pulls that no lookup claimed: only one pull hears of a failed round.
        self._unheard: list[gw.Handle[Any]] = []
        self._push_is_due = False
        kv.listen("save", self._before_save)
        kv.listen("load", self._after_load)
        kv.listen("join", self._refresh)

    def claim_prefetch(self, ids: Tensor) -> gw.Handle[tuple[Tensor, Tensor]] | None:
        """Each lookup starts here."""
        if self._is_out_of_step:
            raise gw.StateError(
                f"a state_dict was loaded that goes with other rows than the table {self.key!r} "
                "has. The rows are in the store's own checkpoint: call kv.load too. To load only "
                "the other weights, leave the table's entries out and pass strict=False"
            )
        for prefetch in self._prefetches:
            if prefetch.handle is not None and torch.equal(prefetch.ids.to(ids.device), ids):
                self._prefetches.remove(prefetch)
                return prefetch.handle
        return None

    def attach(self, ids: Tensor, rows: Tensor, frozen: int | None) -> Tensor:
        """Has the gradient of pulled rows, but for the one at `frozen`, go into the step's push."""
        if not (torch.is_grad_enabled() and self.anchor.requires_grad):
            return rows
        self._push_is_due = True
        attached: Tensor = _Lookup.apply(self.anchor, ids, rows, frozen)
        return attached

    def prefetch(self, ids: Tensor) -> None:
        prefetch = _Prefetch(ids.clone())
        # In a synchronous store, rows fetched before this step's push would be a round too old.
        if not (self._push_is_due and self.kv.mode == "sync"):
            prefetch.handle = self.kv.row_sparse_pull_async(self.key, prefetch.ids, self.priority)
        self._prefetches.append(prefetch)

    def expect_steps(self, saved_steps: int | None) -> None:
        """Notes that the model's other weights now are those after `saved_steps`, if known."""
        rows_fit = saved_steps == self.steps and not self._is_out_of_step
        self._is_out_of_step = not (self._is_restored or rows_fit)
        self.steps = self.steps if saved_steps is None else saved_steps

    def prepare_push(self, loss_scale: float = 1.0) -> pushes.Push:
        """This worker's share of the average gradient: no rows, if it used none."""
        self.hear()  # also so that a trainer that never pulls cannot run ahead for ever
        ids, values = self.gradient.share(loss_scale)
        return pushes.Push(self.key, values, priority=self.priority, row_ids=ids)

    def note_push(self, handle: gw.Handle[Any]) -> None:
        self._unheard.append(handle)
        self._push_is_due = self._is_restored = False
        self.anchor.grad = None
        self.steps += 1
        for prefetch in self._prefetches:
            prefetch.steps += 1
            if prefetch.steps > _PREFETCH_STEPS:
                self._give_up(prefetch)
        self._prefetches = [each for each in self._prefetches if each.steps <= _PREFETCH_STEPS]
        if self.kv.mode == "sync":
            self._refresh()

    def hear(self) -> None:
        """Waits for the last push, and raises its error."""
        while self._unheard:
            self._unheard.pop(0).wait()

    def is_trainable(self) -> bool:
        return self.anchor.requires_grad and not self.kv.closed

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise gw.StateError(
            f"the rows of the table {self.key!r} are in a store, so its module cannot be copied or "
            "pickled: save state_dict() and call kv.save, or take a copy with to_module()"
        )

    def _give_up(self, prefetch: _Prefetch) -> None:
        if prefetch.handle is not None:
            self._unheard.append(prefetch.handle)
        prefetch.handle = None

    def _before_save(self) -> None:
        for prefetch in self._prefetches:
            self._give_up(prefetch)
        self.hear()

    def _refresh(self) -> None:
        for prefetch in self._prefetches:
            self._give_up(prefetch)
            prefetch.handle = self.kv.row_sparse_pull_async(self.key, prefetch.ids, self.priority)

    def _after_load(self) -> None:
        self._is_restored, self._is_out_of_step = True, False
        self._refresh()


def pull_rows(lookups: Sequence[tuple[Table, Tensor]]) -> Iterator[tuple[Tensor, Tensor]]:
    """The sorted, unique ids and the rows of each lookup, in one call for each store."""
    handles = dict(enumerate(table.claim_prefetch(ids) for table, ids in lookups))
    missing: dict[gw.KVStore, list[int]] = {}
    for index, (table, _) in enumerate(lookups):
        if handles[index] is None:
            missing.setdefault(table.kv, []).append(index)
    for kv, indexes in missing.items():
        due = [lookups[index] for index in indexes]
        started = kv.row_sparse_pull_async(
            [table.key for table, _ in due],
            [ids for _, ids in due],
            [table.priority for table, _ in due],
        )
        handles.update(zip(indexes, traced(started, "row_sparse_pull"), strict=True))
    for (_, ids), handle in zip(lookups, handles.values(), strict=True):
        assert handle is not None
        first_use.update_while_waiting(handle.done)
        yield result_on(ids.device, handle)


def push_tables(tables: Sequence[Table], loss_scale: float = 1.0) -> None:
    """Of a store's tables, all are pushed or none."""
    for kv in dict.fromkeys(table.kv for table in tables):
        members = [table for table in tables if table.kv is kv]
        pushes.require_optimizers(kv, [table.key for table in members])
        for table in members:
            table.hear()
        is_clipped = any(kv.native.has_clip_norm(table.key) for table in members)
        count = len(members) if is_clipped else _TABLES_A_CALL  # a clip_norm spans one call
        with atomically():
            for first in range(0, len(members), count):
                some = members[first : first + count]
                rows = [table.prepare_push(loss_scale) for table in some]
                for table, handle in zip(some, pushes.start(kv, rows), strict=True):
                    table.note_push(handle)


class _Tables:
    """All tables of this process, and which optimizer's step is whose."""

    def __init__(self) -> None:
        # Modules on one key share its table, so that tied embeddings still make one push a step.
        self._by_key: weakref.WeakValueDictionary[tuple[int, Key], Table]
        self._by_key = weakref.WeakValueDictionary()

    def get(self, kv: gw.KVStore, key: Key) -> Table | None:
        return self._by_key.get((id(kv), key))

    def add(self, table: Table) -> Table:
        steps.follow(self)
        self._by_key[id(table.kv), table.key] = table
        return table

    def claim(self, anchors: Iterable[Tensor]) -> None:
        ids = {id(anchor) for anchor in anchors}
        for table in self._by_key.values():
            if id(table.anchor) in ids:
                table.has_owner = True

    def due(self, parameter_ids: set[int]) -> list[Table]:
        """Those that go with a step of the optimizer that holds these parameters.

        A table that no optimizer holds goes with any, so that it is never left untrained.
        """
        due = []
        for table in filter(Table.is_trainable, list(self._by_key.values())):
            is_held = id(table.anchor) in parameter_ids
            if is_held or table.has_owner is None:
                table.has_owner = is_held or bool(steps.optimizers_holding([id(table.anchor)]))
            if is_held or not table.has_owner:
                due.append(table)
        return due

    def before_step(self, step: steps.Step) -> None:
        if self._by_key and step.scaler is not None:
            require_unscaled(self.due(step.parameter_ids))

    def before_update(self, step: steps.Step) -> None:
        """Rows are pushed after the update, when nothing can edit them any more."""

    def after_step(self, step: steps.Step) -> None:
        due = self.due(step.parameter_ids) if self._by_key else []
        if due and not step.is_skipped():
            push_tables(due, step.remaining_scale())


def require_unscaled(due: Iterable[Table]) -> None:
    """Call under a GradScaler, which takes the loss scale only off what an optimizer holds."""
    for table in due:
        if not table.has_owner:
            raise gw.StateError(
                f"a GradScaler cannot unscale the gradient of the table {table.key!r}, since no "
                "optimizer holds it: add the module's parameters() to the optimizer's"
            )


tables = _Tables()
