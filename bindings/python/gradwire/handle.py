"""The caller's side of operations that are under way."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from gradwire import _core, spans

_T = TypeVar("_T", covariant=True)
_U = TypeVar("_U")


class Handle(Generic[_T]):
    """Some of the runtime's operations, most often one, and what to make of their results.

    Any thread may use a handle. Dropping one does not cancel its operations.
    """

    __slots__ = ("_make_result", "_result", "gpu", "operations", "parts")
    _result: _T

    def __init__(
        self,
        operations: Sequence[_core.Handle],
        make_result: Callable[[], _T],
        parts: "Sequence[Handle[Any]]" = (),
        gpu: int | None = None,
    ) -> None:
        """`make_result` builds what wait() returns, once the operations have ended well."""
        self.operations = operations
        #: The handles that together() made this one of.
        self.parts = parts
        #: For a framework's plugin: the index of the GPU that the result lies on.
        self.gpu = gpu
        self._make_result: Callable[[], _T] | None = make_result

    def done(self) -> bool:
        """Whether the operations have ended, well or badly. Never blocks."""
        return all(operation.done() for operation in self.operations)

    def wait(self) -> _T:
        """Blocks until the operations end, then returns the result or raises the first error."""
        for operation in self.operations:
            _wait(operation, operation.wait)
        return self._outcome()

    # Horovod's sparse handles are functions.
    __call__ = wait

    def wait_on(self, stream: Any) -> _T:
        """Like wait(), but returns once the work is queued on the GPU; `stream` waits for the rest.

        `stream` is PyTorch's or CuPy's, or a cudaStream_t as an integer, and only it may use the
        result. An error that comes later is raised by wait(), and by every later call.
        """
        address = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
        for operation in self.operations:
            _wait(operation, operation.wait_on, address)
        return self._outcome()

    def wait_for(self, seconds: float) -> bool:
        """Blocks for at most `seconds`, and returns done(). Raises no error of the operations."""
        deadline = time.monotonic() + seconds
        for operation in self.operations:
            if not _wait(operation, operation.wait_for, seconds):
                return False
            seconds = max(deadline - time.monotonic(), 0)
        return True

    def received_splits(self) -> list[int]:
        """Waits, then gives the rows that each rank contributed to an allgather or an alltoall."""
        return self.operations[0].received_splits()

    def sender(self) -> int:
        """Waits, then gives the position of the rank that a recv got its values from."""
        return self.operations[0].sender()

    def then(self, convert: Callable[[_T], _U]) -> "Handle[_U]":
        """A handle for `convert(result)`, which the first wait that succeeds works out."""
        return Handle(self.operations, lambda: convert(self._outcome()), gpu=self.gpu)

    def add_done_callback(self, callback: "Callable[[Handle[_T]], object]") -> None:
        """Calls `callback(self)` once the operations have ended; wait() then gives the outcome.

        Callbacks run one at a time on a Python thread of their own, so a slow one delays other
        callbacks but not communication. If the operations have ended already, the callback runs
        here and now. What one raises goes to `sys.unraisablehook`.
        """

        def follow() -> None:
            running = next((each for each in self.operations if not each.done()), None)
            if running is None:
                callback(self)
            else:
                running.on_done(follow)

        if self.operations:
            self.operations[0].on_done(follow)
        else:
            callback(self)

    def __iter__(self) -> "Iterator[Handle[Any]]":
        """The handle of a call on several keys or tensors also has one for each."""
        return iter(self.parts)

    def __getitem__(self, index: int) -> "Handle[Any]":
        return self.parts[index]

    def _outcome(self) -> _T:
        make_result = self._make_result
        if make_result is not None:
            self._result = make_result()
            self._make_result = None
        return self._result


def _wait(operation: _core.Handle, wait: Callable[..., _U], *arguments: object) -> _U:
    if not spans.is_recording() or operation.done():
        return wait(*arguments)
    with spans.waiting():
        return wait(*arguments)


def together(handles: Sequence[Handle[_U]]) -> Handle[list[_U]]:
    """One handle for the results of several."""
    operations = [operation for handle in handles for operation in handle.operations]
    gpu = next((handle.gpu for handle in handles if handle.gpu is not None), None)
    return Handle(operations, lambda: [handle._outcome() for handle in handles], handles, gpu)
