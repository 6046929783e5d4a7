"""One table of a store as a trainer sees it: it pulls rows, gathers their gradients, and pushes
them once a step.

A table has an anchor, an empty parameter that stands for it in `model.parameters()`. Through the
anchor it learns which optimizer's step() is its own, and when zero_grad() was called.
"""

import functools
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import gradwire as gw
from gradwire.store import Key

# A prefetch that no lookup has claimed after this many steps is dropped.
_PREFETCH_STEPS = 2


@dataclass(slots=True, eq=False)
class _Prefetch:
    ids: Tensor
    handle: gw.Handle[tuple[Tensor, Tensor]] | None = None
    steps: int = 0


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, table: "Table", ids: Tensor, rows: Tensor) -> Tensor:
        ctx.table, ctx.ids = table, ids
        return rows.view_as(rows)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        ctx.table.this_pass.append((ctx.ids, gradients[0].detach()))
        return ctx.table.anchor_gradient(), None, None, None


class Table:
    def __init__(self, kv: gw.KVStore, key: Key, priority: int) -> None:
        self.kv, self.key, self.priority = kv, key, priority
        self.anchor = nn.Parameter(torch.zeros(0))
        self.this_pass: list[tuple[Tensor, Tensor]] = []
        self._gradients: list[tuple[Tensor, Tensor]] = []
        self._prefetches: list[_Prefetch] = []
        self._push: gw.Handle[None] | None = None
        self._push_is_due = False
        self.has_owner = False
        # Autograd holds hooks where the garbage collector cannot see a cycle.
        end_pass = weakref.WeakMethod(self._end_pass)
        self.anchor.register_hook(  # type: ignore[no-untyped-call]
            lambda _: method() if (method := end_pass()) else None
        )
        kv.call_after_load(self._refresh)

    def anchor_gradient(self) -> Tensor:
        return torch.zeros(0, dtype=self.anchor.dtype, device=self.anchor.device)

    def lookup(self, ids: Tensor, frozen_id: int | None) -> tuple[Tensor, Tensor]:
        """Returns the sorted, unique ids and their rows. `frozen_id`'s row gets no gradient."""
        unique, rows = self._pull(ids).wait()
        if not (torch.is_grad_enabled() and self.anchor.requires_grad):
            return unique, rows
        self._push_is_due = True
        pushed = unique if frozen_id is None else unique.masked_fill(unique == frozen_id, -1)
        return unique, _Lookup.apply(self.anchor, self, pushed, rows)

    def prefetch(self, ids: Tensor) -> None:
        prefetch = _Prefetch(ids.clone())
        # In a synchronous store, rows fetched before this step's push would be a round too old.
        if not (self._push_is_due and self.kv.mode == "sync"):
            prefetch.handle = self.kv.row_sparse_pull_async(self.key, prefetch.ids, self.priority)
        self._prefetches.append(prefetch)

    def step(self) -> None:
        """Pushes this worker's share of the average gradient: no rows, if it used none."""
        require_optimizer(self.kv)
        gradients, self._gradients = self._gradients, []
        self._push_is_due = False
        self.this_pass.clear()
        if self._push is not None:
            self._push.wait()  # so that a trainer that never pulls cannot run ahead for ever
        if gradients and self.anchor.grad is not None:
            ids, rows = (torch.cat(parts) for parts in zip(*gradients, strict=True))
            if bool((ids < 0).any()):
                ids, rows = ids[ids >= 0], rows[ids >= 0]
            rows /= self.kv.size
            self._push = self.kv.row_sparse_push_async(self.key, ids, rows, self.priority)
        else:
            self._push = self.kv.push_async(self.key, None, self.priority)

        for prefetch in self._prefetches:
            prefetch.steps += 1
        self._prefetches = [each for each in self._prefetches if each.steps <= _PREFETCH_STEPS]
        if self.kv.mode == "sync":
            self._refresh()

    def _pull(self, ids: Tensor) -> gw.Handle[tuple[Tensor, Tensor]]:
        for prefetch in self._prefetches:
            if prefetch.handle is not None and torch.equal(prefetch.ids.to(ids.device), ids):
                self._prefetches.remove(prefetch)
                return prefetch.handle
        return self.kv.row_sparse_pull_async(self.key, ids, self.priority)

    def _refresh(self) -> None:
        for prefetch in self._prefetches:
            prefetch.handle = self.kv.row_sparse_pull_async(self.key, prefetch.ids, self.priority)

    def _end_pass(self) -> None:
        if self.anchor.grad is None:  # zero_grad() has dropped the earlier passes
            self._gradients.clear()
        self._gradients += self.this_pass
        self.this_pass.clear()


def require_optimizer(kv: gw.KVStore) -> None:
    if kv.native.optimizer() is None:
        raise gw.StateError(
            "the store has no optimizer, so gradients would replace the weights: call "
            "kv.set_optimizer first"
        )


# Modules on one key share its table, so that tied embeddings still make one push a step.
_tables: "weakref.WeakValueDictionary[tuple[int, Key], Table]" = weakref.WeakValueDictionary()


def table_of(kv: gw.KVStore, key: Key, priority: int) -> Table:
    table = _tables.get((id(kv), key))
    if table is None:
        table = _tables[id(kv), key] = Table(kv, key, priority)
        _follow_optimizers()
    return table


def is_anchor(parameter: Tensor) -> bool:
    return any(parameter is table.anchor for table in _tables.values())


def step_tables(parameter_ids: set[int]) -> None:
    """Steps the tables of the optimizer that holds these parameters.

    A table that no optimizer has held goes with any, so that it is never left untrained.
    """
    for table in list(_tables.values()):
        held = id(table.anchor) in parameter_ids
        table.has_owner |= held
        if table.anchor.requires_grad and (held or not table.has_owner) and not table.kv.closed:
            table.step()


def _after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if _tables:
        step_tables({id(p) for group in optimizer.param_groups for p in group["params"]})


@functools.cache
def _follow_optimizers() -> None:
    register_optimizer_step_post_hook(_after_step)
