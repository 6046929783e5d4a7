"""The way in which the tests start their jobs."""

import pytest

from launch import run_code


def test_ranks_that_write_by_turns_are_read_one_after_the_other():
    code = """
        import sys, gradwire as gw
        gw.init()
        for _ in range(20):
            for stream in (sys.stdout, sys.stderr):
                print(gw.rank(), end="", file=stream, flush=True)
            gw.barrier()
        """
    job = run_code(2, code)
    assert job.stdout == job.stderr == "0" * 20 + "1" * 20


def test_a_job_that_outstays_its_time_is_ended_and_its_output_kept():
    with pytest.raises(AssertionError, match=r"still running.*\n(asleep\n){2}"):
        run_code(2, "import time; print('asleep'); time.sleep(60)", timeout=5)
