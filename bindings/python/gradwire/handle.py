"""The caller's side of an operation that is under way."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from gradwire import _core

_T = TypeVar("_T")


class Handle(Generic[_T]):
    """Any thread may use a handle. Dropping one does not cancel its operation."""

    __slots__ = ("_make_result", "_result", "native")
    _result: _T

    def __init__(self, native: _core.Handle, make_result: Callable[[], _T]) -> None:
        """`make_result` builds what wait() returns, once the operation has ended well."""
        self.native = native
        self._make_result: Callable[[], _T] | None = make_result

    def done(self) -> bool:
        """Whether the operation has ended, well or badly. Never blocks."""
        return self.native.done()

    def wait(self) -> _T:
        """Blocks until the operation ends, then returns its result or raises its error."""
        self.native.wait()
        return self._outcome()

    def wait_on(self, stream: Any) -> _T:
        """Like wait(), but returns once the work is queued on the GPU; `stream` waits for the rest.

        `stream` is PyTorch's or CuPy's, or a cudaStream_t as an integer, and only it may use the
        result. An error that comes later is raised by wait(), and by every later call.
        """
        self.native.wait_on(getattr(stream, "cuda_stream", getattr(stream, "ptr", stream)))
        return self._outcome()

    def _outcome(self) -> _T:
        make_result = self._make_result
        if make_result is not None:
            self._result = make_result()
            self._make_result = None
        return self._result

    def wait_for(self, seconds: float) -> bool:
        """Blocks for at most `seconds`, and returns done(). Raises no error of the operation."""
        return self.native.wait_for(seconds)

    def received_splits(self) -> list[int]:
        """Waits, then gives the rows that each rank contributed to an allgather or an alltoall."""
        return self.native.received_splits()

    def add_done_callback(self, callback: "Callable[[Handle[_T]], object]") -> None:
        """Calls `callback(self)` once the operation has ended; wait() then gives the outcome.

        Callbacks run one at a time on a Python thread of their own, so a slow one delays other
        callbacks but not communication. If the operation has ended already, the callback runs here
        and now. What one raises goes to `sys.unraisablehook`.
        """
        self.native.on_done(lambda: callback(self))
