"""Lets Horovod take turns in a contest, though it needs another Python and another MPI.

Rank 0 starts a second job of the same shape, and each rank directs its twin in that job. Horovod
polls even when idle, so the twins are stopped between their turns. All hosts must be on this
machine, as those of scripts/netlab are.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from contest import Contender, hosts

import gradwire as gw
import gradwire.torch as hvd

HERE = Path(__file__).resolve().parent
START_SECONDS = 60
TURN_SECONDS = 600


class Twin:
    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(TURN_SECONDS)
        self._line = connection.makefile("rw")
        self._pid, self.version = self._answer()

    def ask(self, *request: object) -> Any:
        self.resume()
        print(json.dumps(request), file=self._line, flush=True)
        return self._answer()

    def stop(self) -> None:
        os.kill(self._pid, signal.SIGSTOP)

    def resume(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._pid, signal.SIGCONT)

    def close(self) -> None:
        self.resume()
        self._line.close()

    def _answer(self) -> Any:
        if not (answer := self._line.readline()):
            raise RuntimeError("the Horovod job has ended; its error is above")
        return json.loads(answer)


class Guest(Contender):
    """Horovod, doing what horovod_rank.py builds for `request`. A twin holds one at a time."""

    def __init__(self, twin: Twin, *request: object) -> None:
        super().__init__("Horovod", lambda: None)
        self._twin = twin
        twin.ask(*request)
        twin.stop()

    def run(self, samples: int) -> tuple[list[float], int]:
        return self._twin.ask("turn", samples, self.calls), samples * self.calls

    def rest(self) -> None:
        self._twin.stop()


def _launch(prefix: Path, folder: str, threads: int) -> "subprocess.Popen[bytes]":
    foreign = ("OMPI_", "PMIX_", "PRTE_", "PYTHON", "GRADWIRE_")
    environment = {k: v for k, v in os.environ.items() if not k.startswith(foreign)}
    if hosts() > 1:
        # MPICH would find that the hosts share their memory, and skip the links.
        environment |= {"UCX_TLS": "tcp", "FI_PROVIDER": "tcp"}
        environment |= {"MPIR_CVAR_NUM_CLIQUES": str(hosts()), "MPIR_CVAR_CLIQUES_BY_BLOCK": "1"}
    if gw.size() > len(os.sched_getaffinity(0)):
        environment["MPIR_CVAR_ENABLE_HEAVY_YIELD"] = "1"
    program = [str(prefix / "bin" / "python"), str(HERE / "horovod_rank.py"), folder, str(threads)]
    netlab = str(HERE.parents[1] / "scripts" / "netlab")
    command = [str(prefix / "bin" / "mpiexec"), "-launcher", "fork", "-bind-to", "none"]
    for host in gw.info()["hosts"]:
        command += ["-n", "1", *([netlab, "on", host] if hosts() > 1 else []), *program, ":"]
    return subprocess.Popen(command[:-1], env=environment, stdin=subprocess.DEVNULL)


@contextlib.contextmanager
def horovod_twin(prefix: Path, threads: int) -> Iterator[Twin]:
    """Collective. `prefix` is an environment with Horovod, PyTorch and MPICH."""
    with contextlib.ExitStack() as stack:
        leads = gw.rank() == 0
        folder = stack.enter_context(tempfile.TemporaryDirectory()) if leads else ""
        folder = hvd.broadcast_object(folder)
        listener = stack.enter_context(socket.socket(socket.AF_UNIX))
        listener.bind(f"{folder}/{gw.rank()}")
        listener.listen()
        listener.settimeout(START_SECONDS)
        gw.barrier()
        if leads:
            job = _launch(prefix, folder, threads)
            stack.callback(_end, job)
        twin = Twin(stack.enter_context(listener.accept()[0]))
        stack.callback(twin.close)
        yield twin


def _end(job: "subprocess.Popen[bytes]") -> None:
    try:
        job.wait(5)
    except subprocess.TimeoutExpired:
        job.kill()  # its proxy then kills the ranks, stopped ones too
