"""Horovod's calls on the handle of an asynchronous operation."""

from typing import Any, TypeVar

from gradwire.errors import InvalidArgument
from gradwire.handle import Handle

_T = TypeVar("_T")


def poll(handle: Handle[Any]) -> bool:
    """Whether the operation has ended, so that synchronize() will not block."""
    return _checked(handle).done()


def synchronize(handle: Handle[_T]) -> _T:
    """Waits for an asynchronous operation, and returns its result."""
    return _checked(handle).wait()


def _checked(handle: Handle[_T]) -> Handle[_T]:
    if not isinstance(handle, Handle):
        raise InvalidArgument(f"expected the handle of an asynchronous operation, not {handle!r}")
    return handle
