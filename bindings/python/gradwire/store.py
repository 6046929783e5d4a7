"""The parameter server. Every rank is a worker, and serves one shard of the keys."""

import json
import os
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, overload

import numpy as np

from gradwire import _core, arrays, job
from gradwire import store_arguments as arguments
from gradwire.compression import CompressionSpec, parse_compression
from gradwire.errors import InvalidArgument
from gradwire.handle import Handle, together
from gradwire.listeners import Listeners, after_join
from gradwire.store_arguments import Key, Keys, Priority


class KeyDescription(NamedTuple):
    dtype: str
    #: An unbounded table's is (None, width).
    shape: tuple[int | None, ...]
    table: bool


class RowCounts(NamedTuple):
    held: int
    admitted: int
    evicted: int


class KVStore:
    """Any thread may call any method. A call that is refused changes nothing on any shard.

    Making a store, `init*`, `set_*`, `save` and `load` are collective: every rank makes them in
    the same order. `push`, `pull` and `pushpull` take one key or a list, and then lists of values,
    outputs and, if wanted, priorities.
    """

    def __init__(self, mode: str = "sync", *, staleness: int | None = None) -> None:
        """In "sync" a key is updated once a round, from one push of each worker. In "async" each
        push is applied on arrival, and a pull waits while its worker is more than `staleness`
        pushes ahead of the slowest.
        """
        if mode not in ("sync", "async"):
            raise InvalidArgument(f'a store is "sync" or "async", not {mode!r}')
        self.mode = mode
        self.staleness = None if staleness is None else arguments.integer("staleness", staleness)
        runtime = job.runtime()
        self.size = runtime.size()
        self.native = _core.KVStore(runtime, mode == "sync", self.staleness)
        self.closed = False
        self._kinds: dict[Key, Any] = {}
        #: Whether the last load() was strict, so that a new key may be a misspelt one.
        self.loaded_strictly = False
        self._listeners = {event: Listeners() for event in ("save", "load", "join", "export")}
        after_join.add(self._after_join)

    def __enter__(self) -> "KVStore":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        # After an exception the others must learn that this worker is lost, not train on alone.
        if error_type is None:
            self.close()

    def init(self, key: Key | Keys, value: Any) -> None:
        """Makes a dense key with rank 0's value. A pull returns the same kind of array."""
        keys = arguments.key_list(key)
        for name, array in zip(keys, arguments.for_each("values", key, value), strict=True):
            self.native.init(name, array)
            self._kinds[name] = arguments.kind_of(array)

    def init_rows(
        self,
        key: Key,
        rows: int | None,
        width: int,
        init: str = "zeros",
        seed: int = 0,
        dtype: Any = None,
        *,
        zero_row: int | None = None,
        admit_after: int = 1,
        evict_after_rounds: int | None = None,
        max_rows: int | None = None,
        weight: Any = None,
        weight_ids: Any = None,
    ) -> None:
        """Builds a table on its shards, from "zeros", "normal:STD" or "uniform:A".

        With `rows=None` any 64-bit id has a row, which appears when it is pushed; see
        set_row_limits. `zero_row` starts as zeros, as an embedding's padding does. `weight`, the
        same on all ranks, has pretrained rows: those of `weight_ids`, or else of 0, 1, 2 and so on.
        `dtype` defaults to the weight's, or to float32.
        """
        if not isinstance(init, str):
            raise InvalidArgument(f'init must be text such as "normal:0.01", not {init!r}')
        self.native.init_rows(
            arguments.one_key(key),
            arguments.optional_integer("rows", rows),
            arguments.integer("width", width),
            init,
            arguments.integer("seed", seed, bits=65) % 2**64,
            None
            if dtype is None
            else getattr(dtype, "__name__", str(dtype)).removeprefix("torch."),
            arguments.optional_integer("zero_row", zero_row),
            arguments.limits(admit_after, evict_after_rounds, max_rows),
            weight.detach() if arrays.is_torch(weight) else weight,
            None if weight_ids is None else arguments.id_array(key, weight_ids),
        )

    def set_row_limits(
        self,
        key: Key,
        *,
        admit_after: int = 1,
        evict_after_rounds: int | None = None,
        max_rows: int | None = None,
    ) -> None:
        """Replaces all the limits of an unbounded table, from its next round on.

        An id takes a row in the `admit_after`-th round that pushes it. A row goes after
        `evict_after_rounds` rounds with no push, and the oldest go beyond `max_rows`.
        """
        self.native.set_row_limits(
            arguments.one_key(key), arguments.limits(admit_after, evict_after_rounds, max_rows)
        )

    def set_optimizer(self, name: str, *, keys: Key | Keys | None = None, **options: Any) -> None:
        """Has the shards run "sgd", "adagrad", "rowwise_adagrad", "adam" or "adamw".

        It updates `keys`, or else every key that has none of its own. The options are
        torch.optim's, and `rescale_grad`, `clip_value`, `clip_norm` and `schedule`.
        """
        try:
            text = json.dumps({**options, "type": name}, allow_nan=False, default=arguments.plain)
        except (TypeError, ValueError) as error:
            raise InvalidArgument(f"cannot use the optimizer options {options}: {error}") from None
        self.native.set_optimizer(text, arguments.optional_key_list(keys))

    def set_learning_rate(self, lr: float, keys: Key | Keys | None = None) -> None:
        """Changes the rate that the store's schedule, or that of `keys`, starts from."""
        self.native.set_learning_rate(
            arguments.number("the learning rate", lr), arguments.optional_key_list(keys)
        )

    def set_multipliers(self, key: Key | Keys, lr: float = 1, weight_decay: float = 1) -> None:
        """Gives keys their own factors on the optimizer's rate and weight decay."""
        self.native.set_multipliers(
            arguments.key_list(key),
            arguments.number("lr", lr),
            arguments.number("weight_decay", weight_decay),
        )

    def set_gradient_compression(
        self, compression: CompressionSpec, keys: Key | Keys | None = None
    ) -> None:
        """Chooses the codec for dense pushes: of every key, or of `keys`."""
        self.native.set_gradient_compression(
            arguments.codec(compression), arguments.optional_key_list(keys)
        )

    def push(
        self,
        key: Key | Keys,
        value: Any,
        priority: Priority = 0,
        *,
        compression: CompressionSpec = None,
    ) -> None:
        """Returns once the gradient is on its way. None adds nothing to the round."""
        self._start("push", key, value, None, priority, compression).wait()

    @overload
    def push_async(
        self, key: Key, value: Any, priority: int = 0, *, compression: CompressionSpec = None
    ) -> Handle[None]: ...
    @overload
    def push_async(
        self, key: Keys, value: Any, priority: Priority = 0, *, compression: CompressionSpec = None
    ) -> Handle[list[Any]]: ...
    def push_async(
        self, key: Any, value: Any, priority: Any = 0, *, compression: CompressionSpec = None
    ) -> Any:
        """Starts push(). Leave the gradient alone until the handle is done."""
        return self._start("push", key, value, None, priority, compression)

    def pull(self, key: Key | Keys, out: Any = None, priority: Priority = 0) -> Any:
        """The value after this worker's earlier pushes: in "sync", after exactly their rounds."""
        return self._start("pull", key, None, out, priority, None).wait()

    @overload
    def pull_async(self, key: Key, out: Any = None, priority: int = 0) -> Handle[Any]: ...
    @overload
    def pull_async(
        self, key: Keys, out: Any = None, priority: Priority = 0
    ) -> Handle[list[Any]]: ...
    def pull_async(self, key: Any, out: Any = None, priority: Any = 0) -> Any:
        """Starts pull()."""
        return self._start("pull", key, None, out, priority, None)

    def pushpull(
        self,
        key: Key | Keys,
        value: Any,
        out: Any = None,
        priority: Priority = 0,
        *,
        compression: CompressionSpec = None,
    ) -> Any:
        """A push and a pull in one trip. `out=value` works in place."""
        return self.pushpull_async(key, value, out, priority, compression=compression).wait()

    def pushpull_async(
        self,
        key: Key | Keys,
        value: Any,
        out: Any = None,
        priority: Priority = 0,
        *,
        compression: CompressionSpec = None,
    ) -> Any:
        """Starts pushpull()."""
        return self._start("pushpull", key, value, out, priority, compression)

    def row_sparse_push(
        self,
        key: Key,
        row_ids: Any,
        rows: Any,
        priority: int = 0,
        *,
        compression: CompressionSpec = None,
    ) -> None:
        """Pushes a gradient for each id; repeats are summed. Naming a codec is an error."""
        self.row_sparse_push_async(key, row_ids, rows, priority, compression=compression).wait()

    def row_sparse_push_async(
        self,
        key: Key,
        row_ids: Any,
        rows: Any,
        priority: int = 0,
        *,
        compression: CompressionSpec = None,
    ) -> Handle[None]:
        """Starts row_sparse_push(). The ids and rows are copied before it returns."""
        native = self.native.row_sparse_push_async(
            arguments.one_key(key),
            arguments.id_array(key, row_ids),
            np.empty(0) if isinstance(rows, list | tuple) and not rows else rows,
            arguments.one_priority(priority),
            parse_compression(compression),
        )
        return Handle((native,), lambda: None)

    def row_sparse_pull(self, key: Key | Keys, row_ids: Any, priority: Priority = 0) -> Any:
        """Returns the sorted, unique ids and their rows: tensors for a tensor of ids.

        For a list of keys and a list of their ids it returns a list of those pairs, in one trip.
        """
        return self.row_sparse_pull_async(key, row_ids, priority).wait()

    def row_sparse_pull_async(
        self, key: Key | Keys, row_ids: Any, priority: Priority = 0
    ) -> Handle[Any]:
        """Starts row_sparse_pull()."""
        keys, given = arguments.key_list(key), arguments.for_each("sets of ids", key, row_ids)
        pulls = zip(
            keys,
            map(arguments.id_array, keys, given),
            arguments.priority_list(key, priority),
            strict=True,
        )
        started = self.native.row_sparse_pull_async([*pulls])
        handles = [*map(self._rows_handle, keys, given, started)]
        return together(handles) if isinstance(key, list | tuple) else handles[0]

    def row_limits(self, key: Key) -> dict[str, Any]:
        """The limits in force, as the keywords of set_row_limits()."""
        names = "admit_after", "evict_after_rounds", "max_rows"
        return dict(zip(names, self.native.row_limits(arguments.one_key(key)), strict=True))

    def row_counts(self, key: Key) -> RowCounts:
        """The rows that a table holds after this worker's pushes, and has admitted and evicted."""
        return RowCounts(*self.native.row_counts(arguments.one_key(key)))

    def row_ids(self, key: Key) -> Any:
        """The ids that hold a row in an unbounded table, as an ascending NumPy array."""
        return arrays.wrap(self.native.row_ids(arguments.one_key(key)))

    def export_values(self, path: str | os.PathLike[str], keys: Key | Keys | None = None) -> None:
        """Streams the values of `keys`, or of all, into one safetensors file. One rank is enough.

        A dense key has its own name, a table "KEY.weight" and, if it is unbounded, "KEY.ids".
        """
        self._listeners["export"].call()
        self.native.export_values(os.fspath(path), arguments.optional_key_list(keys))

    def learning_rate(self, key: Key) -> float:
        """The rate of the key's next update. Like a pull, it follows this worker's pushes."""
        return self.native.learning_rate(arguments.one_key(key))

    def save(self, folder: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Replaces the checkpoint in a folder that all ranks share, atomically.

        One that is damaged, is newer, or has keys that this store lacks needs `overwrite`.
        """
        self._listeners["save"].call()
        self.native.save(os.fspath(folder), bool(overwrite))

    def save_shard(self, folder: str | os.PathLike[str]) -> str:
        """For hosts that share no disk: each rank writes its shard into a new folder of its own.

        Those folders, merged, are a checkpoint once the returned text is their `manifest.json`.
        """
        self._listeners["save"].call()
        return self.native.save_shard(os.fspath(folder))

    def load(self, folder: str | os.PathLike[str], strict: bool = True) -> None:
        """Restores the optimizers, the codecs and the saved keys, on any number of ranks.

        If `strict`, it refuses a checkpoint that lacks one of this store's keys.
        """
        self.native.load(os.fspath(folder), bool(strict))
        self.loaded_strictly = bool(strict)
        self._listeners["load"].call()

    def listen(
        self, event: Literal["save", "load", "join", "export"], method: Callable[[], None]
    ) -> None:
        """For objects that keep pulled values: calls `method` before a save or an export, or after
        a load or a join, for as long as its object lives."""
        self._listeners[event].add(method)

    def close(self) -> None:
        """Stops this worker holding rounds up. Its shard serves until all workers have closed."""
        self.closed = True
        self.native.close()

    def optimizer(self, key: Key | None = None) -> dict[str, Any] | None:
        """The "type" and every option of the store's optimizer, or of the one that `key` has."""
        text = self.native.optimizer(None if key is None else arguments.one_key(key))
        return None if text is None else dict(json.loads(text))

    def keys(self) -> dict[Key, KeyDescription]:
        return {
            key: KeyDescription(dtype, (None, shape[1]) if unbounded else tuple(shape), table)
            for key, dtype, shape, table, unbounded in self.native.describe_keys()
        }

    def _after_join(self) -> None:
        if not self.closed:
            self._listeners["join"].call()

    def _start(
        self,
        verb: str,
        key: Key | Keys,
        value: Any,
        out: Any,
        priority: Priority,
        compression: CompressionSpec,
    ) -> Any:
        keys, priorities = arguments.key_list(key), arguments.priority_list(key, priority)
        values, outs = (
            arguments.for_each("values", key, value),
            arguments.for_each("outputs", key, out),
        )
        entries = [
            (*entry, _core.PushKind.TERM, False, None)
            for entry in zip(keys, values, outs, priorities, strict=True)
        ]
        call = getattr(self.native, f"{verb}_async")
        natives = call(entries, None if compression is None else arguments.codec(compression))
        handles = [
            Handle((native,), lambda: None) if verb == "push" else self._handle(native, *entry[:3])
            for native, entry in zip(natives, entries, strict=True)
        ]
        return together(handles) if isinstance(key, list | tuple) else handles[0]

    def _rows_handle(self, key: Key, given: Any, pull: tuple[Any, _core.Handle]) -> Handle[Any]:
        ids, native = pull
        id_kind = given if arrays.is_torch(given) else None
        row_kind = self._kinds.get(key) if id_kind is None else id_kind
        return Handle(
            (native,), lambda: (arrays.wrap(ids, id_kind), arrays.wrap(native.output(), row_kind))
        )

    def _handle(self, native: _core.Handle, key: Key, value: Any, out: Any) -> Handle[Any]:
        if out is not None:
            return Handle((native,), lambda: out)
        kind = self._kinds.get(key) if value is None else value
        return Handle((native,), lambda: arrays.wrap(native.output(), kind))
