"""The handles of asynchronous operations, and the step from a torch.Tensor to the runtime."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from gradwire import _core
from gradwire.errors import InvalidArgument

_T = TypeVar("_T", covariant=True)


class Handle(Generic[_T]):
    """One or more of the runtime's operations, and what to make of their results."""

    __slots__ = ("_make_result", "_result", "operations")
    _result: _T

    def __init__(self, operations: Sequence[_core.Handle], make_result: Callable[[], _T]) -> None:
        self.operations = operations
        self._make_result: Callable[[], _T] | None = make_result

    def done(self) -> bool:
        """Whether wait() would return, or raise, without blocking."""
        return all(operation.done() for operation in self.operations)

    def wait(self) -> _T:
        """Blocks until the operations end, then returns the result or raises the first error."""
        if self._make_result is not None:
            for operation in self.operations:
                operation.wait()
            self._result = self._make_result()
            self._make_result = None
        return self._result

    # Horovod's sparse handles are functions.
    __call__ = wait


def together(handles: Sequence[Handle[_T]]) -> Handle[list[_T]]:
    """One handle for the results of several."""
    operations = [operation for handle in handles for operation in handle.operations]
    return Handle(operations, lambda: [handle.wait() for handle in handles])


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


def memory_of(tensor: Tensor) -> Tensor:
    """The same memory as a tensor of a type that the runtime knows."""
    if type(tensor) is not Tensor:
        if not isinstance(tensor, Tensor):
            raise InvalidArgument(f"expected a torch.Tensor, not {type(tensor).__name__}")
        tensor = tensor.detach()  # this also finishes a parameter's deferred update
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def output_of(operation: _core.Handle, like: Tensor) -> Tensor:
    """The result that the runtime allocated for an operation on memory_of(like)."""
    output: Tensor = from_dlpack(operation.output())
    return torch.view_as_complex(output) if like.is_complex() else output
