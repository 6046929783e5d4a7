"""Where a framework's profiler hears of gradwire's waits. Its plugin sets both names."""

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager

is_recording: Callable[[], bool] = bool
record: Callable[[str], AbstractContextManager[object]] = contextlib.nullcontext


def waiting() -> AbstractContextManager[object]:
    return record("gradwire wait") if is_recording() else contextlib.nullcontext()
