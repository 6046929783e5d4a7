"""Presents gradwire's handles to torch.distributed, as work objects and as futures."""

import atexit
import datetime
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

import gradwire as gw
from gradwire.handle import Handle

_T = TypeVar("_T")


class _Waiter:
    """A thread that waits for handles and completes their futures.

    DDP blocks on a future, outside gradwire. A thread blocked in wait() drives communication at
    once, which a callback from the napping coordinator would not.
    """

    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()

    def run(self, task: Callable[[], None]) -> None:
        # A future's callback, such as PowerSGD's, may start an operation and wait for it.
        if threading.current_thread() is self._thread:
            task()
            return
        with self._lock:
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._serve, name="gradwire-futures", daemon=True
                )
                self._thread.start()
        self._tasks.put(task)

    def _serve(self) -> None:
        while (task := self._tasks.get()) is not None:
            task()
            del task  # or it would hold its tensors until the next one

    def stop(self) -> None:
        """Python ends a daemon thread wherever it is, which inside a future can hang the exit."""
        with self._lock:
            thread, self._thread = self._thread, None
        if thread is not None:
            self._tasks.put(None)
            # An operation that still waits for other ranks ends only with the shutdown after this.
            thread.join(timeout=1)


_waiter = _Waiter()
atexit.register(_waiter.stop)


def future_of(handle: Handle[_T]) -> Future[_T]:
    """A future of the handle's result, whose error also reaches a waiter in C++."""
    ended: Future[None] = Future()
    # Only an exception raised by a callback becomes a C++ error; set_exception() would not.
    future: Future[_T] = ended.then(lambda _: handle.wait())
    # What the callbacks queue on a GPU must come before what the caller queues after waiting.
    stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None  # type: ignore[no-untyped-call]

    def end() -> None:
        if stream is not None:
            # For good: restoring this thread's first stream would make a context on GPU 0.
            torch.cuda.set_stream(stream)
        ended.set_result(None)

    _waiter.run(end)
    return future


# In PyTorch 2.4, C++ holds a Work but not the Python object that has its methods, and would wait
# for ever on the base class. So the latest are kept until somebody waits for them.
_unclaimed: dict[int, "Work"] = {}
_MAX_UNCLAIMED = 64


class Work(dist.Work):
    """One call's outcome. Its outputs are written by whichever thread first sees it end."""

    def __init__(self, handle: Handle[list[Tensor]]) -> None:
        super().__init__()
        self._lock = threading.Lock()
        self._handle = handle
        self._future: Future[list[Tensor]] | None = None
        _unclaimed[id(self)] = self
        if len(_unclaimed) > _MAX_UNCLAIMED:
            _unclaimed.pop(next(iter(_unclaimed.copy())), None)

    def result(self) -> list[Tensor]:
        _unclaimed.pop(id(self), None)
        with self._lock:
            return self._handle.wait()

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        if timeout:
            deadline = time.monotonic() + timeout.total_seconds()
            for operation in self._handle.operations:
                if not operation.wait_for(max(deadline - time.monotonic(), 0)):
                    raise gw.Error(f"the operation is still under way after {timeout}")
        self.result()
        return True

    def is_completed(self) -> bool:
        if not self._handle.done():
            return False
        self.exception()
        return True

    def is_success(self) -> bool:
        return self.is_completed() and self.exception() is None

    def exception(self) -> Any:
        try:
            if self._handle.done():
                self.result()
        except gw.Error as error:
            return error
        return None

    def get_future(self) -> Future[list[Tensor]]:
        if self._future is None:
            self._future = future_of(Handle((), self.result))
        return self._future
