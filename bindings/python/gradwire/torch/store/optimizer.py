"""Trains a model through a store: the shards hold the weights and run the optimizer."""

import contextlib
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

import gradwire as gw
from gradwire.torch.gradients import loss_scale
from gradwire.torch.gradients.accumulation import checked_passes
from gradwire.torch.gradients.atomic import atomically
from gradwire.torch.ops import private
from gradwire.torch.store import pushes
from gradwire.torch.store.averages import Source
from gradwire.torch.store.dense_keys import DenseKeys
from gradwire.torch.store.table import push_tables, require_unscaled, tables


class StoreOptimizer:
    """Sends each gradient as soon as it is complete, by its layer's priority. It waits on the
    shards for step(), so a pass that is dropped leaves no trace.

    step() does not wait: a parameter takes its new value just before its next use. The update
    rule and its schedule are the store's; see KVStore.set_optimizer.
    """

    def __init__(
        self,
        kv: gw.KVStore,
        model: nn.Module,
        *,
        prefix: str = "",
        backward_passes_per_step: int = 1,
    ) -> None:
        """Collective. Each trainable parameter becomes the key `prefix` + its name.

        It takes the store's value if the key exists, and otherwise rank 0's.
        """
        self._kv, self._model = kv, model
        self._keys = DenseKeys(kv, model, prefix, checked_passes(backward_passes_per_step))
        self._keys.start()
        tables.claim(self._keys.anchors)
        for anchor in self._keys.anchors:
            anchor.rows.is_shared &= kv.mode == "sync"
        # Between a step's push, which is final, and the end of that step().
        self._is_stepping = self._is_unwatched = False
        kv.listen("save", self._before_save)
        kv.listen("export", self._before_export)
        kv.listen("load", self._after_load)
        kv.listen("join", self._after_join)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """A parameter with no gradient adds nothing. If interrupted, it may be called again."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._watch_updates()
        if not self._is_stepping or self._keys.passes:
            self._push()
            self._watch_updates()
        self._is_stepping = False
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._watch_updates()
        self._is_stepping = False
        self._keys.restore_gradients()
        self._keys.edited.clear()
        self._keys.passes = 0
        self._model.zero_grad(set_to_none)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes in this block send nothing, and leave this rank's own gradients."""
        before, self._keys.is_paused = self._keys.is_paused, True
        try:
            yield
        finally:
            self._keys.is_paused = before

    def synchronize(self) -> None:
        """Waits until every parameter holds the last step's result. It is not collective."""
        self._watch_updates()
        self._keys.first_use.finish_all()

    def pull(self) -> None:
        """Sets the parameters to the store's values."""
        self.synchronize()
        self._keys.pull(self._keys.active)

    @property
    def param_groups(self) -> list[Mapping[str, Any]]:
        """For a GradScaler. It has no rate, and cannot be changed: the store has the settings."""
        if self._keys.is_local and loss_scale.calling_scaler() is not None:
            # Every rank must find the same infinities, also after passes under no_sync().
            self._keys.watch_gradients()
        parameters = [key.parameter for key in self._keys.active]
        return [types.MappingProxyType({"params": [*parameters, *self._keys.anchors]})]

    def _push(self) -> None:
        kv, keys = self._kv, self._keys
        self.synchronize()
        keys.restore_gradients()
        keys.follow_model()
        self._check()
        due = tables.due(set(map(id, keys.anchors)))
        if loss_scale.calling_scaler() is not None:
            require_unscaled(due)
        own_tables = [table for table in due if table.kv is kv]
        rows = [table.prepare_push() for table in own_tables]
        keys.send_writes()
        has_averages = kv.mode == "sync" and kv.size > 1
        with private.outside_forward():
            dense = [
                key.prepare_push(
                    keys.order.priority(key.parameter),
                    is_average=key in keys.edited,
                    keep_sum=has_averages,
                )
                for key in keys.active
            ]
        with atomically():
            handles = iter(pushes.start(kv, dense + rows))
            for key, push in zip(keys.active, dense, strict=True):
                key.note_push(push, next(handles))
            for table in own_tables:
                table.note_push(next(handles))
            keys.passes = 0
            keys.edited.clear()
            keys.averages.start(keys.active, Source.LAST_ROUND if has_averages else Source.NONE)
            self._is_stepping = self._is_unwatched = True
        push_tables([table for table in due if table.kv is not kv])

    def _check(self) -> None:
        if self._keys.has_lost_all():
            raise gw.StateError(
                "a newer optimizer has taken over this StoreOptimizer's parameters: step that one"
            )
        for key in filter(self._keys.edited.__contains__, self._keys.active):
            if self._kv.native.compresses(key.name):
                raise gw.StateError(
                    f"the averaged gradient of '{key.name}' was changed, so it would travel "
                    "uncompressed: give kv.set_optimizer clip_norm, clip_value or rescale_grad "
                    "instead, or use a DistributedOptimizer, which also takes a GradScaler"
                )

    def _watch_updates(self) -> None:
        def commit() -> None:
            self._is_unwatched = False

        if self._is_unwatched:
            parameters = self._keys.order.sorted(key.parameter for key in self._keys.active)
            self._keys.first_use.watch(parameters, commit)

    def _before_save(self) -> None:
        self.synchronize()
        self._keys.follow_model()
        self._keys.send_writes()

    def _before_export(self) -> None:
        with private.outside_forward():
            written = [key.name for key in self._keys.active if key.was_written()]
        if written:
            raise gw.StateError(
                f"the parameter '{written[0]}' was written since the last step, and the export "
                "would lack that: first call kv.save on all ranks, which gives it to the store"
            )

    def _after_load(self) -> None:
        self.synchronize()
        self._keys.pull_all()

    def _after_join(self) -> None:
        """The rounds have gone on without this rank."""
        self.synchronize()
        with private.outside_forward():
            stale = [key for key in self._keys.active if not key.was_written()]
        self._keys.pull(stale)
