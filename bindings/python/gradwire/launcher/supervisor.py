"""Starts and ends a job's attempts, and passes the launcher's signals on to them."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator

from gradwire.launched import Report
from gradwire.launcher import hosts
from gradwire.launcher.attempt import Attempt
from gradwire.launcher.flags import Launch
from gradwire.launcher.output import say

_TICK_SECONDS = 0.05
#: For mpirun to end by itself after an error or a signal, and after the loss of a host.
GRACE_SECONDS, _HASTE_SECONDS = 10.0, 0.2
_ENDING, _PASSED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP), (signal.SIGUSR1, signal.SIGUSR2)


class _Signalled(BaseException):
    pass


class Supervisor:
    def __init__(self, launch: Launch, given: bytes | None = None) -> None:
        """Rank 0 of each attempt reads `given` from its standard input."""
        self._launch, self._given = launch, given
        self._signal: int | None = None
        self.attempt: Attempt | None = None

    def supervise(self, job: Callable[[], int]) -> int:
        """Returns the job's status, or that of the signal that has ended it."""
        try:
            with self._passing_signals():
                return job()
        except _Signalled:
            return 128 + (self._signal or 0)

    @contextlib.contextmanager
    def attempting(self, placed: hosts.Slots, variables: dict[str, str]) -> Iterator[Attempt]:
        given = self._given or (b"" if self._launch.elasticity else None)
        attempt = self.attempt = Attempt(self._launch, placed, variables, given)
        try:
            yield attempt
        finally:
            attempt.end(GRACE_SECONDS if self._signal else _HASTE_SECONDS)

    def tick(self, attempt: Attempt | None = None) -> int | None:
        """Lets a moment pass. Returns mpirun's status, once it has ended."""
        status = attempt.wait(_TICK_SECONDS) if attempt else time.sleep(_TICK_SECONDS)  # type: ignore[func-returns-value]
        if self._signal:
            raise _Signalled
        return status

    def run_once(self) -> int:
        with self.attempting(hosts.place(self._launch.slots, self._launch.ranks), {}) as attempt:
            while (status := self.tick(attempt)) is None:
                if attempt.lost or attempt.reports[Report.FAILED]:
                    status = attempt.wait(GRACE_SECONDS)
                    break
        show_error(attempt)
        return 1 if status is None else status

    @contextlib.contextmanager
    def _passing_signals(self) -> Iterator[None]:
        def on_signal(number: int, _frame: object) -> None:
            if number in _ENDING:
                self._signal = number
            elif self.attempt is not None:
                self.attempt.pass_on(number)

        is_main = threading.current_thread() is threading.main_thread()
        heeded = [each for each in (*_ENDING, *_PASSED) if signal.getsignal(each) != signal.SIG_IGN]
        before = {number: signal.signal(number, on_signal) for number in heeded if is_main}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


def show_error(attempt: Attempt) -> None:
    for rank, traceback in list(attempt.reports[Report.FAILED].items())[:1]:
        host = hosts.host_of(rank, attempt.placed)
        say(f"rank {rank}, on {host}, has failed:\n{traceback.rstrip()}")
