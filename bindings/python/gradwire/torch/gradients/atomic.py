"""A block for writing results and weights, which nothing can see half done."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from gradwire.torch.ops import private

# What terminals, timers and job schedulers send. A handler may raise, or save the model.
_SIGNALS = (
    *(signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU),
)
_lock = threading.RLock()


@contextlib.contextmanager
def atomically() -> Iterator[None]:
    """Runs the block with autograd, autocast and watches off. It must not wait for other ranks.

    Python's signal handlers run after it. A signal mask would not do that: any thread of the
    process may take the signal, and the main one then runs the handler.
    """
    handlers: dict[int, Callable[[int, FrameType | None], Any]] = {}
    caught: list[tuple[int, FrameType | None]] = []
    is_holding = True

    def hold(number: int, frame: FrameType | None) -> None:
        if is_holding:
            caught.append((number, frame))
        else:
            handlers[number](number, frame)

    try:
        if threading.current_thread() is threading.main_thread():
            for each in _SIGNALS:
                if callable(handler := private.signal_handler(each)):
                    handlers[each] = handler
                    private.set_signal_handler(each, hold)
        with _lock, private.outside_forward():
            yield
    finally:
        is_holding = False
        for number, original in handlers.items():
            private.set_signal_handler(number, original)
        for number, frame in caught:
            handlers[number](number, frame)
