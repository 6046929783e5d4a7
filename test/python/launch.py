"""Starts real jobs under mpirun for the tests, and ends those that outstay their time."""

import functools
import os
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
STAGED_PACKAGE = ROOT / "build" / "python"
BY_RANK = ROOT / "scripts" / "lib" / "by-rank"


@dataclass
class Job:
    returncode: int
    stdout: str
    stderr: str
    seconds: float

    def __str__(self):
        return f"exit status {self.returncode}\n{self.stdout}\n{self.stderr}"


def in_job():
    """Whether a launcher started this process."""
    return "OMPI_COMM_WORLD_SIZE" in os.environ or "PMI_SIZE" in os.environ


@functools.cache
def is_mpich():
    return "HYDRA" in subprocess.getoutput("mpirun --version")


def environment(extra=None):
    paths = [os.environ.get("PYTHONPATH"), STAGED_PACKAGE, Path(__file__).parent]
    return {
        # Open MPI's options go by variable, so that the command line suits any mpirun.
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
        **os.environ,
        "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
        **{name: str(value) for name, value in (extra or {}).items()},
    }


def on_hosts(slots, rate="none"):
    """For `under`: namespace hosts with so many ranks each. Skips the test where there are none."""
    netlab = ROOT / "scripts" / "netlab"
    probe = subprocess.run([netlab, "check"], capture_output=True, text=True, timeout=60)
    if probe.returncode != 0:
        pytest.skip(probe.stderr)
    return ["env", "NETLAB_SLOTS=" + ",".join(map(str, slots)), netlab, len(slots), rate]


def run_program(ranks, *command, env=None, timeout=120, check=True, under=()):
    """Runs `command` on `ranks` ranks, or with no launcher for None, and returns a Job.

    With `check`, a non-zero exit fails the test. Outlasting `timeout` always does. `under` is a
    command that runs the launcher, such as on_hosts() gives. The Job has each
    rank's output whole, in the order of the ranks.
    """
    launcher = under
    if ranks is not None:
        launcher = [BY_RANK, *under, "mpirun", "-n", ranks, "--bind-to", "none", "--"]
    started = time.monotonic()
    with subprocess.Popen(
        [*map(str, launcher), *map(str, command)],
        env=environment(env),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
    ) as process:
        try:
            stdout, stderr = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            process.terminate()  # unlike kill(), this lets mpirun end its ranks
            stdout, stderr = process.communicate(timeout=30)
            raise AssertionError(f"still running after {timeout} s\n{stdout}\n{stderr}") from None
    job = Job(process.returncode, stdout, stderr, time.monotonic() - started)
    assert not check or job.returncode == 0, str(job)
    return job


def run_python(ranks, *arguments, **options):
    """The same for `python ARGUMENTS`."""
    return run_program(ranks, sys.executable, *arguments, **options)


def run_code(ranks, code, prelude="", **options):
    """The same for a program given as indented text."""
    return run_python(ranks, "-c", prelude + textwrap.dedent(code), **options)
