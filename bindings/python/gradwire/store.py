"""The parameter server. Every rank is a worker, and serves one shard of the keys."""

import json
import operator
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, overload

import numpy as np

from gradwire import _core, arrays, job
from gradwire.compression import CompressionSpec, parse_compression
from gradwire.errors import InvalidArgument
from gradwire.handle import Handle, together
from gradwire.listeners import Listeners, after_join

Key: TypeAlias = str | int
Keys: TypeAlias = list[Any] | tuple[Key, ...]
Priority: TypeAlias = int | Sequence[int]


class KeyDescription(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    table: bool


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
        self.staleness = None if staleness is None else _integer("staleness", staleness)
        runtime = job.runtime()
        self.size = runtime.size()
        self.native = _core.KVStore(runtime, mode == "sync", self.staleness)
        self.closed = False
        self._kinds: dict[Key, Any] = {}
        #: Whether the last load() was strict, so that a new key may be a misspelt one.
        self.loaded_strictly = False
        self._listeners = {event: Listeners() for event in ("save", "load", "join")}
        after_join.add(self._after_join)

    def __enter__(self) -> "KVStore":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        # After an exception the others must learn that this worker is lost, not train on alone.
        if error_type is None:
            self.close()

    def init(self, key: Key | Keys, value: Any) -> None:
        """Makes a dense key with rank 0's value. A pull returns the same kind of array."""
        keys = _keys(key)
        for name, array in zip(keys, _for_each("values", key, value), strict=True):
            self.native.init(name, array)
            self._kinds[name] = _kind_of(array)

    def init_rows(
        self,
        key: Key,
        rows: int,
        width: int,
        init: str = "zeros",
        seed: int = 0,
        dtype: Any = "float32",
        *,
        zero_row: int | None = None,
    ) -> None:
        """Builds a table on its shards, from "zeros", "normal:STD" or "uniform:A".

        `zero_row` starts as zeros, as an embedding's padding does.
        """
        if not isinstance(init, str):
            raise InvalidArgument(f'init must be text such as "normal:0.01", not {init!r}')
        self.native.init_rows(
            _key(key),
            _integer("rows", rows),
            _integer("width", width),
            init,
            _integer("seed", seed, bits=65) % 2**64,
            getattr(dtype, "__name__", str(dtype)).removeprefix("torch."),
            None if zero_row is None else _integer("zero_row", zero_row),
        )

    def set_optimizer(self, name: str, **options: Any) -> None:
        """Has the shards run "sgd", "adagrad", "adam" or "adamw".

        The options are torch.optim's, and `rescale_grad`, `clip_value`, `clip_norm` and `schedule`.
        """
        try:
            text = json.dumps({**options, "type": name}, allow_nan=False, default=_plain)
        except (TypeError, ValueError) as error:
            raise InvalidArgument(f"cannot use the optimizer options {options}: {error}") from None
        self.native.set_optimizer(text)

    def set_learning_rate(self, lr: float) -> None:
        """Changes the rate that the schedule starts from, from the next round on."""
        self.native.set_learning_rate(_number("the learning rate", lr))

    def set_multipliers(self, key: Key | Keys, lr: float = 1, weight_decay: float = 1) -> None:
        """Gives keys their own factors on the optimizer's rate and weight decay."""
        self.native.set_multipliers(
            _keys(key), _number("lr", lr), _number("weight_decay", weight_decay)
        )

    def set_gradient_compression(
        self, compression: CompressionSpec, keys: Key | Keys | None = None
    ) -> None:
        """Chooses the codec for dense pushes: of every key, or of `keys`."""
        self.native.set_gradient_compression(
            _codec(compression), None if keys is None else _keys(keys)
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
            _key(key),
            _ids(row_ids),
            np.empty(0) if isinstance(rows, list | tuple) and not rows else rows,
            _priority(priority),
            parse_compression(compression),
        )
        return Handle((native,), lambda: None)

    def row_sparse_pull(self, key: Key, row_ids: Any, priority: int = 0) -> tuple[Any, Any]:
        """Returns the sorted, unique ids and their rows: tensors for a tensor of ids."""
        return self.row_sparse_pull_async(key, row_ids, priority).wait()

    def row_sparse_pull_async(
        self, key: Key, row_ids: Any, priority: int = 0
    ) -> Handle[tuple[Any, Any]]:
        """Starts row_sparse_pull()."""
        key = _key(key)
        ids, native = self.native.row_sparse_pull_async(key, _ids(row_ids), _priority(priority))
        id_kind = row_ids if _is_torch(row_ids) else None
        row_kind = self._kinds.get(key) if id_kind is None else id_kind
        return Handle(
            (native,), lambda: (arrays.wrap(ids, id_kind), arrays.wrap(native.output(), row_kind))
        )

    def learning_rate(self, key: Key) -> float:
        """The rate of the key's next update. Like a pull, it follows this worker's pushes."""
        return self.native.learning_rate(_key(key))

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
        """Restores the optimizer, the codecs and the saved keys, on any number of ranks.

        If `strict`, it refuses a checkpoint that lacks one of this store's keys.
        """
        self.native.load(os.fspath(folder), bool(strict))
        self.loaded_strictly = bool(strict)
        self._listeners["load"].call()

    def listen(self, event: Literal["save", "load", "join"], method: Callable[[], None]) -> None:
        """For objects that keep pulled values: calls `method` before a save, or after a load or a
        join, for as long as its object lives."""
        self._listeners[event].add(method)

    def close(self) -> None:
        """Stops this worker holding rounds up. Its shard serves until all workers have closed."""
        self.closed = True
        self.native.close()

    def optimizer(self) -> dict[str, Any] | None:
        """The optimizer's "type" and every option."""
        text = self.native.optimizer()
        return None if text is None else dict(json.loads(text))

    def keys(self) -> dict[Key, KeyDescription]:
        return {
            key: KeyDescription(dtype, tuple(shape), table)
            for key, dtype, shape, table in self.native.describe_keys()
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
        keys = _keys(key)
        if isinstance(priority, Iterable):
            priorities = [_priority(each) for each in _for_each("priorities", key, priority)]
        else:
            priorities = [_priority(priority)] * len(keys)
        values, outs = _for_each("values", key, value), _for_each("outputs", key, out)
        entries = [
            (*entry, _core.PushKind.TERM, False, None)
            for entry in zip(keys, values, outs, priorities, strict=True)
        ]
        call = getattr(self.native, f"{verb}_async")
        natives = call(entries, None if compression is None else _codec(compression))
        handles = [
            Handle((native,), lambda: None) if verb == "push" else self._handle(native, *entry[:3])
            for native, entry in zip(natives, entries, strict=True)
        ]
        return together(handles) if isinstance(key, list | tuple) else handles[0]

    def _handle(self, native: _core.Handle, key: Key, value: Any, out: Any) -> Handle[Any]:
        if out is not None:
            return Handle((native,), lambda: out)
        kind = self._kinds.get(key) if value is None else value
        return Handle((native,), lambda: arrays.wrap(native.output(), kind))


def _integer(name: str, value: Any, bits: int = 64) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise InvalidArgument(f"{name} must be an integer, not {value!r}")
    if not -(2 ** (bits - 1)) <= operator.index(value) < 2 ** (bits - 1):
        raise InvalidArgument(f"{name} is out of range: {value}")
    return operator.index(value)


def _number(name: str, value: Any) -> float:
    if not hasattr(value, "__float__"):
        raise InvalidArgument(f"{name} must be a number, not {value!r}")
    return float(value)


def _priority(value: Any) -> int:
    return _integer("priority", value, bits=32)


def _key(key: Any) -> Key:
    return key if isinstance(key, str) else _integer("a key that is not a string", key)


def _keys(key: Key | Keys) -> list[Key]:
    return [_key(each) for each in key] if isinstance(key, list | tuple) else [_key(key)]


def _for_each(what: str, key: Key | Keys, given: Any) -> Sequence[Any]:
    if not isinstance(key, list | tuple):
        return [given]
    if given is None:
        return [None] * len(key)
    if not isinstance(given, list | tuple | range) or len(given) != len(key):
        raise InvalidArgument(f"a list of {len(key)} keys needs a list of as many {what}")
    return given


def _codec(spec: CompressionSpec) -> _core.Compression:
    return parse_compression(spec) or _core.Compression("none")


def _plain(value: Any) -> Any:
    """What JSON makes of NumPy's and PyTorch's numbers and arrays."""
    if isinstance(value, Mapping):
        return dict(value)
    if not hasattr(value, "tolist"):
        raise TypeError(f"{value!r} is not a number, a list or a dict")
    return value.tolist()


def _is_torch(array: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def _kind_of(array: Any) -> Any:
    """An empty array that stands for `array` in arrays.wrap, without keeping it alive."""
    if _is_torch(array):
        return array.new_empty(0)
    return np.empty(0, array.dtype) if isinstance(array, np.ndarray) else None


def _ids(row_ids: Any) -> Any:
    if isinstance(row_ids, list | tuple | range | int):
        row_ids = np.asarray(row_ids)
    if isinstance(row_ids, np.ndarray) and row_ids.dtype.kind == "u":
        if row_ids.max(initial=0) >= 2**63:
            raise InvalidArgument(f"the row id {row_ids.max()} is out of range")
        return row_ids.astype(np.int64)
    return row_ids
