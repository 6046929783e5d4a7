"""Shows gradwire's waits and transfers as spans in torch.profiler."""

from typing import TypeVar

import torch

from gradwire import spans
from gradwire.handle import Handle
from gradwire.torch.ops import private

_T = TypeVar("_T")

spans.is_recording, spans.record = private.is_profiling, torch.profiler.record_function


def traced(handle: Handle[_T], kind: str, name: str = "") -> Handle[_T]:
    """Records a span from now until the handle is done, if a profiler is running."""
    if private.is_profiling():
        ended: torch.futures.Future[None] = torch.futures.Future()
        private.record_until(f"gradwire {kind} {name}".rstrip(), ended)
        handle.add_done_callback(lambda _: ended.set_result(None))
    return handle
