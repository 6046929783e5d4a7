"""Horovod's calls on the handle of an asynchronous operation."""

import contextlib
from typing import Any, TypeVar

from gradwire.errors import Error, InvalidArgument
from gradwire.handle import Handle
from gradwire.torch.ops.tensors import result_of

_T = TypeVar("_T")


def poll(handle: Handle[Any]) -> bool:
    """Whether the operation has ended, so that synchronize() will not block."""
    if not _checked(handle).done():
        return False
    with contextlib.suppress(Error):  # synchronize() raises it
        handle.wait()  # some results reach a tensor that is reduced in place only here
    return True


def synchronize(handle: Handle[_T]) -> _T:
    """Waits for an asynchronous operation, and returns its result.

    For a tensor on a GPU the current stream waits, and the host only until the work is queued.
    """
    return result_of(_checked(handle))


def _checked(handle: Handle[_T]) -> Handle[_T]:
    if not isinstance(handle, Handle):
        raise InvalidArgument(f"expected the handle of an asynchronous operation, not {handle!r}")
    return handle
