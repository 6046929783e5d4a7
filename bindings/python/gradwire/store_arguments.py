"""Checks what a caller gives to a KVStore, and turns it into what the runtime takes."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from gradwire import _core
from gradwire.arrays import is_torch
from gradwire.compression import CompressionSpec, parse_compression
from gradwire.errors import InvalidArgument

Key: TypeAlias = str | int
Keys: TypeAlias = list[Any] | tuple[Key, ...]
Priority: TypeAlias = int | Sequence[int]


def integer(name: str, value: Any, bits: int = 64) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise InvalidArgument(f"{name} must be an integer, not {value!r}")
    if not -(2 ** (bits - 1)) <= operator.index(value) < 2 ** (bits - 1):
        raise InvalidArgument(f"{name} is out of range: {value}")
    return operator.index(value)


def optional_integer(name: str, value: Any) -> int | None:
    return None if value is None else integer(name, value)


def limits(admit_after: Any, evict_after: Any, max_rows: Any) -> tuple[int, int | None, int | None]:
    return (
        integer("admit_after", admit_after),
        optional_integer("evict_after_rounds", evict_after),
        optional_integer("max_rows", max_rows),
    )


def number(name: str, value: Any) -> float:
    if not hasattr(value, "__float__"):
        raise InvalidArgument(f"{name} must be a number, not {value!r}")
    return float(value)


def one_priority(value: Any) -> int:
    return integer("priority", value, bits=32)


def priority_list(key: Key | Keys, priority: Priority) -> list[int]:
    if isinstance(priority, Iterable):
        return [one_priority(each) for each in for_each("priorities", key, priority)]
    return [one_priority(priority)] * (len(key) if isinstance(key, list | tuple) else 1)


def one_key(key: Any) -> Key:
    return key if isinstance(key, str) else integer("a key that is not a string", key)


def key_list(key: Key | Keys) -> list[Key]:
    return [one_key(each) for each in key] if isinstance(key, list | tuple) else [one_key(key)]


def optional_key_list(keys: Key | Keys | None) -> list[Key] | None:
    return None if keys is None else key_list(keys)


def for_each(what: str, key: Key | Keys, given: Any) -> Sequence[Any]:
    if not isinstance(key, list | tuple):
        return [given]
    if given is None:
        return [None] * len(key)
    if not isinstance(given, list | tuple | range) or len(given) != len(key):
        raise InvalidArgument(f"a list of {len(key)} keys needs a list of as many {what}")
    return given


def codec(spec: CompressionSpec) -> _core.Compression:
    return parse_compression(spec) or _core.Compression("none")


def plain(value: Any) -> Any:
    """What JSON makes of NumPy's and PyTorch's numbers and arrays."""
    if isinstance(value, Mapping):
        return dict(value)
    if not hasattr(value, "tolist"):
        raise TypeError(f"{value!r} is not a number, a list or a dict")
    return value.tolist()


def kind_of(array: Any) -> Any:
    """An empty array that stands for `array` in arrays.wrap, without keeping it alive."""
    if is_torch(array):
        return array.new_empty(0)
    return np.empty(0, array.dtype) if isinstance(array, np.ndarray) else None


def id_array(key: Key, given: Any) -> Any:
    """An unsigned id of 2**63 or more, as a hash may be, is the int64 with the same bits."""
    if is_torch(given):
        return given.long() if str(given.dtype).startswith("torch.uint") else given
    if not (
        given is None or isinstance(given, list | tuple | range | np.ndarray) or np.isscalar(given)
    ):
        return given
    ids = np.asarray(given)
    if ids.dtype.kind in "iu":
        return ids.astype(np.int64, copy=False)
    # NumPy has no integer type for a list with both such an id and a negative one.
    numbers = np.asarray(given, object) if isinstance(given, list | tuple) else ids
    for each in numbers.flat:
        if type(each) is not int or not -(2**63) <= each < 2**64:
            raise InvalidArgument(
                f"the store's key {key!r}: row ids must be integers of 64 bits, not {each!r}"
            )
    return np.asarray(numbers.astype(object) % 2**64, np.uint64).astype(np.int64)
