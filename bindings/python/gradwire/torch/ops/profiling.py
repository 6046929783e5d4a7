"""Shows gradwire's waits and transfers as spans in torch.profiler."""

import functools
import threading
from typing import TypeVar

import torch

from gradwire import spans
from gradwire.handle import Handle
from gradwire.torch.ops import private

_T = TypeVar("_T")

spans.is_recording, spans.record = private.is_profiling, torch.profiler.record_function


class _OpenSpans:
    """A span writes into its profiler's memory as it ends, so none may outlive the profiler."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._ends: set[torch.futures.Future[None]] = set()
        private.call_before_profiler_stops(self._end_all)

    def start(self, name: str, handle: Handle[_T]) -> None:
        ended: torch.futures.Future[None] = torch.futures.Future()
        with self._lock:
            private.record_until(name, ended)
            self._ends.add(ended)
        handle.add_done_callback(lambda _: self._end(ended))

    def _end(self, ended: torch.futures.Future[None]) -> None:
        with self._lock:
            if ended in self._ends:
                self._ends.remove(ended)
                ended.set_result(None)

    def _end_all(self) -> None:
        with self._lock:
            for ended in list(self._ends):
                self._end(ended)


#: Made at the first span, so that PyTorch is left as it is in a run that nobody profiles.
_open_spans = functools.cache(_OpenSpans)


def traced(handle: Handle[_T], kind: str, name: str = "") -> Handle[_T]:
    """Records a span from now until the handle is done, if a profiler is running."""
    if private.is_profiling():
        _open_spans().start(f"gradwire {kind} {name}".rstrip(), handle)
    return handle
