"""The call to a store in which a step pushes its dense keys and its tables."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

import gradwire as gw
from gradwire import _core
from gradwire.store_arguments import Key

Kind = _core.PushKind


class Push(NamedTuple):
    """A dense key also pulls its new value into `out`. With `row_ids` the push is row-sparse."""

    key: Key
    gradient: Tensor | None
    out: Tensor | None = None
    priority: int = 0
    kind: Kind = Kind.TERM
    keep_sum: bool = False
    row_ids: Tensor | None = None


def start(kv: gw.KVStore, pushes: Sequence[Push]) -> list[gw.Handle[Any]]:
    """Starts all of them or none."""
    require_optimizers(kv, [push.key for push in pushes])
    return [handle_of(operation) for operation in kv.native.pushpull_async([*pushes], None)]


def require_optimizers(kv: gw.KVStore, keys: Iterable[Key]) -> None:
    for key in keys:
        if not kv.native.has_optimizer(key):
            raise gw.StateError(
                f"the store has no optimizer for {key!r}, so gradients would replace the "
                "weights: call kv.set_optimizer first"
            )


def handle_of(operation: _core.Handle) -> gw.Handle[None]:
    return gw.Handle((operation,), lambda: None)


def require_in_checkpoint(kv: gw.KVStore, new_keys: Iterable[Key]) -> None:
    """Refuses after kv.load what kv.load would have refused after making the keys."""
    missing = list(new_keys)
    if missing and kv.loaded_strictly:
        raise gw.CheckpointError(
            f"the checkpoint that this store has loaded lacks {_some(missing)}; it has "
            f"{_some(list(kv.keys()))}. Use the keys and the prefix= that it was saved with, or "
            "pass strict=False to kv.load to start the missing ones afresh"
        )


def _some(keys: Sequence[Key], most: int = 5) -> str:
    more = f" and {len(keys) - most} more" if len(keys) > most else ""
    return (", ".join(map(repr, keys[:most])) or "no keys") + more
