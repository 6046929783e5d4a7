"""Keeps track, in the background, of which hosts there are and which of them answer."""

import contextlib
import os
import shlex
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Sequence

from gradwire.errors import InvalidArgument
from gradwire.launcher import hosts
from gradwire.launcher.flags import Elasticity, Launch
from gradwire.launcher.output import say

_PAUSE_SECONDS, _CHECK_SECONDS = 1.0, 15.0
ANSWER_SECONDS = 10.0


def _output_of(command: Sequence[str]) -> bytes:
    """Raises OSError. Whatever the command has started ends with it."""
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE,
        start_new_session=True,
    ) as process:  # fmt: skip
        _running.add(process.pid)
        try:
            printed, errors = process.communicate(timeout=ANSWER_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            raise OSError(f"no answer within {ANSWER_SECONDS:g} s") from None
        finally:
            _running.discard(process.pid)
    if process.returncode != 0:
        raise OSError(
            f"status {process.returncode}: {errors.decode(errors='replace').strip()[-300:]}"
        )
    return printed


_running: set[int] = set()


class Lookout:
    def __init__(self, launch: Launch, elasticity: Elasticity) -> None:
        """Raises InvalidArgument if the discovery script gives no first list."""
        self._launch, self._elasticity = launch, elasticity
        self.slots = launch.slots
        #: For each host that has been called: when the last finished call began, and its fault.
        self._calls: dict[str, tuple[float, str | None]] = {}
        self._calling: set[str] = set()
        self._failing_since: dict[str, float] = {}
        self._ended = threading.Event()
        if elasticity.discovery:
            try:
                self.slots = self._discover()
            except (OSError, ValueError) as error:
                raise InvalidArgument(f"the discovery script has failed: {error}") from None
            threading.Thread(target=self._keep_discovering, daemon=True).start()

    def close(self) -> None:
        self._ended.set()
        for process in _running.copy():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process, signal.SIGKILL)

    def answers(self, host: str, since: float) -> bool | None:
        """By a call that began after `since`, which it starts if need be. None until then."""
        began, fault = self._calls.get(host, (-1.0, None))
        is_known = began >= since
        is_due = not is_known or (fault and time.monotonic() - began > _PAUSE_SECONDS)
        if is_due and host not in self._calling:
            self._calling.add(host)
            threading.Thread(target=self._call, args=(host,), daemon=True).start()
        return fault is None if is_known else None

    def silent_seconds(self, host: str) -> float:
        """For how long every call has failed. Asking keeps the calls going."""
        now = time.monotonic()
        self.answers(host, since=now - _CHECK_SECONDS)
        return now - self._failing_since.get(host, now)

    def run_on(self, host: str, command: Sequence[str]) -> None:
        """Through the remote shell that mpirun uses. Raises OSError."""
        if host in ("localhost", "127.0.0.1", socket.gethostname()):
            _output_of(command)
            return
        names = ("OMPI_MCA_plm_rsh_agent", "PRTE_MCA_plm_ssh_agent")
        agent = next(filter(None, map(os.environ.get, names)), "ssh -o BatchMode=yes")
        shell = agent.partition(":")[0].split()
        _output_of([*shell, *self._launch.ssh_arguments, host, shlex.join(command)])

    def _call(self, host: str) -> None:
        began, fault = time.monotonic(), None
        try:
            self.run_on(host, ["true"])
            self._failing_since.pop(host, None)
        except OSError as error:
            fault = str(error)
            if host not in self._failing_since and not self._ended.is_set():
                say(f"{host} does not answer ({fault})")
            self._failing_since.setdefault(host, time.monotonic())
        self._calls[host] = began, fault
        self._calling.discard(host)

    def _discover(self) -> hosts.Slots:
        lines = _output_of(self._elasticity.discovery or ()).decode("utf-8-sig").splitlines()
        return hosts.parse(lines, self._elasticity.default_slots)

    def _keep_discovering(self) -> None:
        warned = None
        while not self._ended.wait(_PAUSE_SECONDS):
            try:
                self.slots, warned = self._discover(), None
            except (OSError, ValueError) as error:
                if str(error) != warned and not self._ended.is_set():
                    say(f"the discovery script has failed, so its last list stays: {error}")
                warned = str(error)
