"""One run of mpirun: its command, what it and its ranks report, and its end."""

import contextlib
import ctypes
import functools
import json
import os
import re
import secrets
import shlex
import signal
import subprocess
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import IO

from gradwire import launched
from gradwire.errors import StateError
from gradwire.launched import Report
from gradwire.launcher import hosts, output
from gradwire.launcher.flags import Launch

# horovodrun's exceptions, and what mpirun passes on by itself.
_NOT_FORWARDED = re.compile(r"BASH_FUNC_.*|OLDPWD|.*CUDA_VISIBLE_DEVICES|(OMPI|PRTE)_MCA_.*|.*\W.*")
_SILENT_RANK = re.compile(rb"rank (\d+) gave no sign of life")
_KILLED_RANK = re.compile(rb"noticed that process rank (\d+) with PID")
_LOST_HOST = re.compile(rb"(?:Remote daemon: .* on node|  Peer host:) +(\S+)")
# The runtime's note of an exception, whose traceback is shown anyway.
_ECHO = re.compile(rb"\[gradwire rank \d+\] \[error\] (rank \d+ failed: )?uncaught ")
_PR_SET_PDEATHSIG = 1


@functools.cache
def _open_mpi_version() -> int:
    try:
        text = subprocess.run(
            ["mpirun", "--version"], capture_output=True, text=True, timeout=60
        ).stdout
    except OSError:
        text = ""
    if not (found := re.search(r"\((?:Open MPI|OpenRTE)\) (\d+)", text)):
        raise StateError(
            "gradwire-run needs Open MPI's mpirun on the PATH (on Debian or Ubuntu: apt install "
            "openmpi-bin). With another MPI, use its own launcher"
        )
    return int(found[1])


def _environment(launch: Launch, more: Mapping[str, str]) -> dict[str, str]:
    # Each of mpirun's own parameters has a name in Open MPI 4, and one in 5.
    variables = {**os.environ, **launch.variables, **more, "GW_COMMAND": shlex.join(launch.command)}
    if launch.ssh_arguments:
        for name in ("OMPI_MCA_plm_rsh_args", "PRTE_MCA_plm_ssh_args"):
            variables[name] = " ".join(launch.ssh_arguments)
    if launch.elasticity:  # or it sleeps twice as it ends the ranks that are left
        for project in ("OMPI", "PRTE"):
            variables.setdefault(f"{project}_MCA_odls_base_sigkill_timeout", "0")
        variables.setdefault("GRADWIRE_PEER_TIMEOUT_SECONDS", "5")
    return variables


def _command(launch: Launch, placed: hosts.Slots, variables: Mapping[str, str]) -> list[str]:
    forwarded = [name for name in sorted(variables) if not _NOT_FORWARDED.fullmatch(name)]
    # Unless it is raw, Open MPI 5 joins an unfinished line to the next piece of any rank or stream.
    tagged = ["--output", "tag:raw"] if _open_mpi_version() >= 5 else ["--tag-output"]
    return [
        *("mpirun", "--allow-run-as-root", *tagged, "-n", str(sum(placed.values()))),
        *("-H", ",".join(f"{host}:{count}" for host, count in placed.items())),
        *launch.mpirun_arguments,
        *(word for name in forwarded for word in ("-x", name)),
        # mpirun would take a ":" or an "--mca" among the script's arguments for its own.
        *("sh", "-c", 'eval "exec $GW_COMMAND"'),
    ]


class Attempt:
    def __init__(
        self, launch: Launch, placed: hosts.Slots, variables: Mapping[str, str], given: bytes | None
    ) -> None:
        """Rank 0 reads `given` first, or with None the launcher's own standard input."""
        self.placed = placed
        self.began = time.monotonic()
        #: What the ranks have reported, by kind and rank, in the order of arrival.
        self.reports: dict[Report, dict[int, str]] = {kind: {} for kind in Report}
        self.last_commits: dict[str, int] = {}
        #: The host that was first named as lost.
        self.lost: str | None = None
        self.is_watched = False
        self._launch, self._mark = launch, secrets.token_hex(8)
        self._pieces: dict[int, list[str]] = {}
        self._has_space = _open_mpi_version() >= 5
        environment = _environment(launch, {**variables, launched.MARK: self._mark})
        command = _command(launch, placed, environment)
        if launch.is_verbose:
            output.say(shlex.join(command))
        self._process = subprocess.Popen(
            command,
            bufsize=0,
            env=environment,
            stdin=None if given is None else subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
            preexec_fn=functools.partial(
                ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, signal.SIGTERM
            ),
        )
        self._writing = threading.Thread(target=self._write, args=(given,), daemon=True)
        self._readers = [
            threading.Thread(
                target=self._read, args=(name, getattr(self._process, name)), daemon=True
            )
            for name in ("stdout", "stderr")
        ]
        for thread in (self._writing, *self._readers):
            thread.start()

    def wait(self, seconds: float) -> int | None:
        """mpirun's status as a shell gives it, or None while it runs."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            status = self._process.wait(seconds)
            return status if status >= 0 else 128 - status
        return None

    def pass_on(self, number: int) -> None:
        self._process.send_signal(number)

    def ask_to_restart(self) -> bool:
        """Returns whether it could."""
        if self._writing.is_alive():
            return False
        self._write(b"\n")
        return True

    def end(self, patience_seconds: float) -> None:
        """mpirun would wait for ever for a host that is cut off. Its daemons end with it."""
        if self.wait(0) is None:
            self.pass_on(signal.SIGTERM)
            self.wait(patience_seconds)
        marked = f"{launched.MARK}={self._mark}".encode()
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):  # it is another user's, or has ended
                if marked in (process / "environ").read_bytes():
                    os.kill(int(process.name), signal.SIGKILL)
        self._process.kill()
        self._process.wait()
        for reader in self._readers:
            reader.join(2)
        if self._process.stdin is not None:
            self._process.stdin.close()

    def _write(self, data: bytes | None) -> None:
        rest = memoryview(data or b"")
        with contextlib.suppress(OSError, ValueError):  # mpirun has ended
            while rest and self._process.stdin is not None:
                rest = rest[self._process.stdin.write(rest) :]

    def _read(self, stream: str, pipe: IO[bytes]) -> None:
        launch = self._launch
        with pipe:
            for rank, text in output.lines_by_rank(pipe, has_space=self._has_space):
                line, mark, report = text.partition(self._mark.encode() + b"[")
                if mark and rank is not None:
                    self._note(rank, b"[" + report)
                if stream == "stderr":
                    self._look_for_loss(rank, line)
                # The error has been reported, and what mpirun then adds says less.
                is_idle_talk = rank is None and self.reports[Report.FAILED]
                if line and not is_idle_talk and not _ECHO.search(line):
                    with contextlib.suppress(OSError):  # a closed screen must not stop the reports
                        output.show(
                            stream,
                            rank,
                            line + b"\n" * bool(mark),
                            launch.output_folder,
                            is_dated=launch.has_timestamps,
                        )

    def _note(self, rank: int, report: bytes) -> None:
        with contextlib.suppress(ValueError):  # its rank was killed in mid-line
            name, piece, is_last = json.loads(report)
            self._pieces.setdefault(rank, []).append(piece)
            if not is_last:
                return
            text = "".join(self._pieces.pop(rank))
            self.reports[kind := Report(name)][rank] = text
            if kind is Report.COMMITTED:
                series, number = text.split()
                self.last_commits[series] = int(number)
            self.is_watched = kind is Report.STARTED or (
                self.is_watched and kind is not Report.ENDED
            )

    def _look_for_loss(self, rank: int | None, line: bytes) -> None:
        if self.lost is not None:
            return
        if found := (_KILLED_RANK if rank is None else _SILENT_RANK).search(line):
            self.lost = hosts.host_of(int(found[1]), self.placed)
        elif found := _LOST_HOST.search(line):
            name = found[1].decode(errors="replace")
            self.lost = name if name in self.placed else None
