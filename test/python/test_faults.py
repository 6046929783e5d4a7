"""No silent hangs: when a rank fails, the job ends non-zero and says which one."""

import re
from pathlib import Path

import pytest

from launch import run_code

PRELUDE = """
import os, signal, sys, threading, time
import numpy as np
from pytest import raises
import gradwire as gw
from samples import *

def init(**settings):
    gw.init()
    gw.shutdown()  # a short timeout then need not cover the skew of starting Python
    gw.init(**settings)
    assert_still_works()
"""

# Every file in /dev/shm that the ranks have mapped, so that other jobs' files do not count.
LIST_SHARED_MEMORY = """
with open("/proc/self/maps") as maps:
    print(*{line.split()[5] for line in maps if " /dev/shm/" in line}, sep="\\n", flush=True)
gw.barrier()
"""


def run(ranks, code, **options):
    return run_code(ranks, code, prelude=PRELUDE, **options)


def run_with_a_fault(victim, fault, timeout_seconds, prelude=""):
    """One of two ranks does `fault` where the other waits for it."""
    job = run(
        2,
        f"{prelude}\ninit(timeout_seconds={timeout_seconds})\n{LIST_SHARED_MEMORY}\n"
        f"x = np.ones(1 << 24, np.float32)\n"
        f"if gw.rank() == {victim}:\n    {fault}\n"
        f"while True:\n    gw.allreduce(x, name='gradient', out=x)",
        check=False,
        timeout=60,
    )
    assert job.returncode != 0, job
    assert re.search(rf"rank {victim}\b(?!\])", job.stderr, re.I), job
    assert [path for path in job.stdout.split() if Path(path).is_file()] == []
    return job


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_raises_ends_the_job_with_its_exception(victim):
    job = run_with_a_fault(victim, "raise KeyError('no such batch')", timeout_seconds=1000)
    assert re.search(rf"rank {victim}.*KeyError: 'no such batch'", job.stderr), job


def test_a_rank_that_raises_ends_a_job_whose_other_ranks_are_busy_elsewhere():
    code = """
        from mpi4py import MPI
        init()
        assert gw.rank() == 0, "only rank 0 is well"
        MPI.COMM_WORLD.barrier()
        """
    assert run(2, code, check=False, timeout=60).returncode != 0


@pytest.mark.parametrize("code", [0, 1])
def test_a_rank_that_exits_fails_those_that_wait_for_it(code):
    job = run_with_a_fault(1, f"sys.exit({code})", timeout_seconds=1000)
    assert re.search(r"PeerError.*'gradient'", job.stderr), job


def test_a_killed_rank_ends_the_job():
    run_with_a_fault(1, "os.kill(os.getpid(), signal.SIGKILL)", timeout_seconds=1000)


STOP = "os.kill(os.getpid(), signal.SIGSTOP)"
STOP_IN_MID_TRANSFER = f"threading.Timer(0.3, lambda: {STOP}).start()"


@pytest.mark.parametrize(
    ("victim", "fault", "prelude"),
    [
        (0, STOP, ""),
        (1, STOP, "from mpi4py import MPI"),
        (1, STOP_IN_MID_TRANSFER, ""),
        (0, STOP_IN_MID_TRANSFER, "os.environ['GRADWIRE_SHARED_MEMORY'] = '0'"),
    ],
    ids=["rank 0", "under mpi4py", "in shared memory", "in an MPI transfer"],
)
def test_a_stopped_rank_ends_the_job_at_the_timeout(victim, fault, prelude):
    job = run_with_a_fault(victim, fault, timeout_seconds=3, prelude=prelude)
    assert re.search(rf"TimeoutError.*rank {victim}", job.stderr), job


def test_ranks_that_wait_for_different_tensors_get_a_warning_and_then_an_error(tmp_path):
    job = run(
        2,
        f"""
        init(stall_warning_seconds=1, timeout_seconds=3)
        name = "ab"[gw.rank()]
        error = raises(gw.TimeoutError, gw.allreduce, mine(1), name)
        raises(gw.TimeoutError, gw.barrier)
        with open(f"{tmp_path}/{{name}}", "w") as report:
            report.write(str(error.value))
        while len(os.listdir("{tmp_path}")) < 2:  # the first rank to exit ends the other
            time.sleep(0.05)
        time.sleep(0.2)
        """,
        check=False,
    )
    assert job.returncode != 0
    assert re.search(r"'a'.*rank 1", job.stderr), job
    assert re.search(r"'b'.*rank 0", job.stderr), job
    for name in "ab":
        assert re.search(r"'[ab]'.*rank [01]", (tmp_path / name).read_text())


def test_a_slow_rank_within_the_timeout_is_no_error():
    job = run(
        2,
        """
        init(stall_warning_seconds=0.5, timeout_seconds=30)
        time.sleep(2 * gw.rank())
        assert_same(gw.allreduce(mine(3), "late"), total(3))
        """,
    )
    assert re.search(r"'late'.*rank 1", job.stderr), job


def test_ctrl_c_ends_the_wait_but_not_the_operation():
    run(
        2,
        """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        init()
        x = mine(1 << 20)
        if gw.rank() == 0:
            handle = gw.allreduce_async(mine(3), "handle")
            for wait in (handle.wait, lambda: gw.allreduce(x, "blocking", out=x), gw.barrier):
                threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
                started = time.monotonic()
                raises(KeyboardInterrupt, wait)
                assert time.monotonic() - started < 1.1
        gw.allreduce(mine(1), "interrupted")
        if gw.rank() == 1:
            handle = gw.allreduce_async(mine(3), "handle")
            gw.allreduce(x, "blocking", out=x)
            gw.barrier()
        assert_same(handle.wait(), total(3))
        gw.allreduce(mine(1), "finished")
        gw.shutdown()
        assert_same(x, total(1 << 20, ranks=[0, 1]))
        """,
    )
