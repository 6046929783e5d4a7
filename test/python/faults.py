"""What the fault tests share: one program for the collectives and the store, and its faults."""

import re
from pathlib import Path

import pytest

from launch import run_code

_PRELUDE = """
import os, signal, subprocess, sys, threading, time
import numpy as np
from pytest import raises
import gradwire as gw
from samples import *

def init(shapes, **settings):
    global kv
    gw.init()
    gw.shutdown()  # a short timeout then need not cover the skew of starting Python
    gw.init(**settings)
    assert_still_works()
    if THROUGH == "store":
        kv = gw.KVStore()
        kv.init([*shapes], [np.zeros(shape, np.float32) for shape in shapes.values()])

def start_sum(name, x, out=None):
    if THROUGH == "store":
        return kv.pushpull_async(name, x, out)
    return gw.allreduce_async(x, name, out=out)

def stop():
    os.kill(os.getpid(), signal.SIGSTOP)

def soon(action):
    threading.Timer(0.3, action).start()
"""

through_both = pytest.mark.parametrize("through", ["collectives", "store"])


def run(through, ranks, code, **options):
    """In `code`, init() takes the tensors' shapes by name, and start_sum() goes `through`."""
    return run_code(ranks, code, prelude=f"THROUGH = {through!r}\n{_PRELUDE}", **options)


def run_with_a_fault(through, victim, fault, timeout_seconds, ranks=2, prelude="", **options):
    """`victim` does `fault` while the others wait for it. The job must fail, and free all."""
    code = f"""
        {prelude}
        x = np.zeros(1 << 23, np.float32)
        init({{"gradient": x.shape}}, timeout_seconds={timeout_seconds})
        with open("/proc/self/maps") as maps:  # other jobs' segments must not count
            print(*{{line.split()[4] for line in maps if " /SYSV" in line}}, "", flush=True)
        pids = gw.allgather(np.int64(os.getpid()))
        if gw.rank() == {victim}:
            {fault}
        while True:
            start_sum("gradient", x, out=x).wait()
        """
    job = run(through, ranks, code, check=False, timeout=60, **options)
    assert job.returncode != 0, job
    left = {line.split()[1] for line in Path("/proc/sysvipc/shm").read_text().splitlines()}
    assert left.isdisjoint(job.stdout.split())
    return job


def assert_reported(job, pattern):
    assert re.search(pattern, job.stderr), job
