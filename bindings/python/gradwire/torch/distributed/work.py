"""Presents gradwire's handles to torch.distributed, as work objects and as futures."""

import atexit
import contextlib
import datetime
import inspect
import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

import gradwire as gw
from gradwire.handle import Handle, together
from gradwire.torch.ops import private
from gradwire.torch.ops.tensors import result_of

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
    """A future of the handle's result, whose error also reaches a waiter in C++.

    For a result on a GPU it is complete once the work is queued. PyTorch then runs each callback on
    a stream of its own, and makes that stream, or a waiter's, wait for the result.
    """
    gpu = handle.gpu
    ended: Future[None] = Future(devices=[] if gpu is None else [torch.device("cuda", gpu)])
    # Only an exception raised by a callback becomes a C++ error; set_exception() would not.
    future: Future[_T] = ended.then(lambda _: result_of(handle))

    def end() -> None:
        if gpu is not None:
            torch.cuda.set_device(gpu)  # or this thread would make a context on GPU 0
        ended.set_result(None)

    _waiter.run(end)
    return future


# In PyTorch 2.4, C++ holds a Work but not the Python object that has its methods, and would wait
# for ever on the base class. So the latest are kept until somebody waits for them.
_unclaimed: dict[int, "Work"] = {}
_MAX_UNCLAIMED = 64


def called_from_cpp(kind: type[_T]) -> type[_T]:
    """Under a compiled DDP, the compiler would try to trace each method that DDP's C++ calls."""
    for name, method in list(vars(kind).items()):
        if inspect.isfunction(method) and hasattr(kind.__base__, name) and name != "__init__":
            setattr(kind, name, private.never_compiled(method))
    return kind


@called_from_cpp
class Work(dist.Work):
    """One call's outcome. Its outputs are written by whichever thread first sees it end."""

    def __init__(self, handle: Handle[list[Tensor]], backlog: dict[int, "Work"]) -> None:
        """It stays in `backlog` until the program has had its result, or its error."""
        super().__init__()
        self.handle, self._backlog = handle, backlog
        backlog[id(self)] = self
        self._lock = threading.Lock()
        self._written: torch.cuda.Event | None = None
        self._future: Future[list[Tensor]] | None = None
        _unclaimed[id(self)] = self
        if len(_unclaimed) > _MAX_UNCLAIMED:
            _unclaimed.pop(next(iter(_unclaimed.copy())), None)

    def deliver(self) -> list[Tensor]:
        """Waits, and writes the outputs. On a GPU the current stream waits, as under NCCL."""
        with self._lock:
            outputs = result_of(self.handle)
            if self.handle.gpu is not None:
                # The first stream to come may have been given copies to make, which others await.
                stream = torch.cuda.current_stream(self.handle.gpu)
                self._written = self._written or stream.record_event()
                stream.wait_event(self._written)
            return outputs

    def result(self) -> list[Tensor]:
        try:
            outputs = self.deliver()
        except gw.Error:
            self._claim()
            raise
        self._claim()
        return outputs

    def _claim(self) -> None:
        self._backlog.pop(id(self), None)
        _unclaimed.pop(id(self), None)

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        if timeout and not self.handle.wait_for(timeout.total_seconds()):
            raise gw.Error(f"the operation is still under way after {timeout}")
        self.result()
        return True

    def _source_rank(self) -> int:
        return self.handle.sender()

    source_rank = _source_rank

    def is_completed(self) -> bool:
        if not self.handle.done():
            return False
        self.exception()
        return True

    def is_success(self) -> bool:
        return self.is_completed() and self.exception() is None

    def exception(self) -> Any:
        try:
            if self.handle.done():
                self.result()
        except gw.Error as error:
            return error
        return None

    def get_future(self) -> Future[list[Tensor]]:
        if self._future is None:
            self._future = future_of(Handle((), self.result, gpu=self.handle.gpu))
        return self._future


class Backlog:
    """A group's calls whose outputs may be unwritten, since nobody has waited for them."""

    def __init__(self) -> None:
        self._works: dict[int, Work] = {}

    def add(self, handle: Handle[list[Tensor]]) -> Work:
        """The work object of a new call. Those that have ended well meanwhile are let go."""
        for key, work in self._works.copy().items():
            if not work.handle.done():
                break
            with contextlib.suppress(gw.Error):  # it stays, for its wait() or a barrier to raise
                work.deliver()
                self._works.pop(key, None)
        return Work(handle, self._works)

    def add_last(self, handle: Handle[None]) -> Work:
        """The same for a call that ends after all the earlier ones."""
        earlier = self._works.copy()

        def finish() -> list[Tensor]:
            for key, work in earlier.items():
                if key in self._works:
                    work.result()
            return []

        running = [work.handle for work in earlier.values() if not work.handle.done()]
        return Work(Handle(together([handle, *running]).operations, finish), self._works)
