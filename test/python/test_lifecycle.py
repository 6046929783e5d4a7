"""Starting and ending a job: init, its settings, shutdown, exit, fork and mpi4py."""

import subprocess

import pytest

from launch import run_code

PRELUDE = """
import os, sys, time
import numpy as np
from pytest import raises
import gradwire as gw
from samples import *
"""


def run(ranks, code, **options):
    return run_code(ranks, code, prelude=PRELUDE, **options)


@pytest.mark.parametrize("code", ["gw.init()", "gw.init(); kv = gw.KVStore()"])
def test_init_and_nothing_else_exits_quietly(code):
    job = run(2, code)
    assert job.stdout + job.stderr == ""


def test_with_no_launcher_a_program_is_a_job_of_one_and_needs_no_torch():
    run(
        None,
        """
        gw.init()
        assert (gw.rank(), gw.size()) == (0, 1)
        assert_still_works()
        assert "torch" not in sys.modules
        """,
    )


def test_calls_outside_init_and_shutdown_say_so_and_init_works_again():
    run(
        2,
        """
        for call in (gw.rank, gw.stats, gw.barrier, lambda: gw.allreduce(np.ones(1))):
            raises(gw.StateError, call).match("init")
        gw.shutdown()
        for schedule in ("fifo", "priority"):
            gw.init(schedule=schedule, shared_memory=False, slice_bytes=65536, timeline=None)
            gw.init()
            assert gw.info()["settings"]["schedule"] == schedule
            group, handle = gw.new_group([0, 1]), gw.allreduce_async(mine(3))
            kv = gw.KVStore()
            kv.init("w", mine(3))
            pulled = kv.pushpull_async("w", mine(3))
            assert_still_works()
            gw.shutdown()
            gw.shutdown()
            assert not gw.is_initialized()
            assert_same(handle.wait(), total(3, ranks=[0, 1]))
            raises(gw.StateError, gw.rank).match("shut down")
            raises(gw.StateError, group.barrier)
            assert_same(pulled.wait(), total(3, ranks=[0, 1]))
            raises(gw.StateError, kv.pull, "w")
        """,
    )


def test_a_second_init_that_asks_for_something_else_is_refused():
    run(
        2,
        """
        from mpi4py import MPI
        gw.init(slice_bytes="64K")
        gw.init(MPI.COMM_WORLD, slice_bytes="64K", schedule="priority")
        raises(gw.StateError, gw.init, slice_bytes="1M").match("slice_bytes=1M.*shutdown")
        raises(gw.StateError, gw.init, MPI.COMM_SELF).match("comm=")
        assert_still_works()
        """,
    )


def test_malformed_settings_are_refused_and_init_can_be_tried_again():
    run(
        2,
        """
        raises(gw.InvalidArgument, gw.init, slice_size=1).match("slice_size")
        raises(gw.InvalidArgument, gw.init, slice_bytes="big").match("big")
        raises(gw.InvalidArgument, gw.init, comm="world").match("mpi4py")
        os.environ["GRADWIRE_TIMEOUT_SECONDS"] = "soon"
        raises(gw.InvalidArgument, gw.init).match("GRADWIRE_TIMEOUT_SECONDS")
        del os.environ["GRADWIRE_TIMEOUT_SECONDS"]
        gw.init()
        assert_still_works()
        """,
    )


def test_conflicting_settings_are_an_error_and_unset_ones_follow_rank_0():
    run(
        2,
        """
        os.environ["GRADWIRE_SLICE_BYTES"] = ["64K", "128K"][launcher_rank()]
        raises(gw.Error, gw.init).match("(?i)slice_bytes")
        del os.environ["GRADWIRE_SLICE_BYTES"]
        gw.init(schedule="fifo" if launcher_rank() == 0 else None)
        assert gw.info()["settings"]["schedule"] == "fifo"
        """,
    )


def test_misspelt_and_ignored_variables_get_a_warning():
    variables = {"GRADWIRE_SLICE_BYTE": "1M", "HOROVOD_FUSION_THRESHOLD": "0"}
    job = run(2, "gw.init()", env=variables)
    assert all(name in job.stderr for name in variables), job


@pytest.mark.parametrize(
    "variables",
    [
        {"WORLD_SIZE": 2, "RANK": 0, "LOCAL_RANK": 0, "TORCHELASTIC_RUN_ID": "none"},
        {"SLURM_NTASKS": 2, "SLURM_STEP_NUM_TASKS": 2, "SLURM_PROCID": 0},
    ],
)
def test_a_launcher_that_mpi_cannot_see_is_an_error_with_the_cure(variables):
    run(None, 'raises(gw.Error, gw.init).match("mpirun")', env=variables)


def test_one_plain_process_runs_in_the_shell_of_an_allocation():
    variables = {"SLURM_NTASKS": 4, "SLURM_PROCID": 0, "SLURM_STEP_ID": 4294967290}
    run(None, "gw.init(); assert gw.size() == 1", env=variables)


@pytest.mark.parametrize("late", ["before", "after"])
def test_ctrl_c_ends_a_rank_that_waits_in_init_or_at_exit(late):
    job = run(
        2,
        f"""
        import os, signal, subprocess
        signal.signal(signal.SIGINT, signal.default_int_handler)
        is_first = os.environ.get("OMPI_COMM_WORLD_RANK", os.environ.get("PMI_RANK")) == "0"
        if {late == "after"}:
            gw.init()
        if is_first:
            subprocess.Popen(["sh", "-c", f"sleep 1; kill -INT {{os.getpid()}}"])
        else:
            time.sleep(100)
        gw.init()
        """,
        check=False,
        timeout=60,
    )
    assert job.returncode != 0 and "terminate called" not in job.stderr, job


def test_pending_operations_and_their_callbacks_finish_at_exit():
    job = run(
        2,
        """
        gw.init()
        time.sleep(0.3 * gw.rank())
        gw.allreduce_async(np.ones(1 << 20)).add_done_callback(lambda h: print(h.wait()[-1]))
        """,
    )
    assert job.stdout.count("2.0") == 2, job


def test_rank_0_may_work_alone_for_longer_than_the_timeout():
    job = run(
        2,
        """
        gw.init()
        gw.shutdown()  # the short timeout need not cover the skew of starting Python
        gw.init(timeout_seconds=2, stall_warning_seconds=1)
        assert_still_works()
        if gw.rank() == 0:
            time.sleep(4)
        """,
    )
    assert job.stderr == ""


def test_a_forked_child_is_refused_and_leaves_the_job_unharmed():
    run(
        2,
        """
        gw.init()
        group, kv = gw.new_group([0, 1]), gw.KVStore()
        kv.init("w", mine(1 << 20))
        pending, pulled = gw.allreduce_async(mine(1 << 20)), kv.pushpull_async("w", mine(1 << 20))
        alone = gw.allreduce_async(mine(1), f"first on rank {gw.rank()}")
        child = os.fork()
        if child == 0:
            for call in (gw.barrier, gw.init, group.barrier, alone.wait, gw.KVStore):
                raises(gw.StateError, call).match("fork")
            raises(gw.StateError, kv.pull, "w").match("fork")
            raises(gw.StateError, kv.set_optimizer, "sgd").match("fork")
            kv.close()  # as leaving a `with` block would
            sys.exit(7)  # runs every exit handler and destructor
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
        gw.barrier()
        assert_same(gw.allreduce(mine(1), f"first on rank {1 - gw.rank()}"), alone.wait())
        assert_same(pending.wait(), total(1 << 20))
        assert_same(pulled.wait(), total(1 << 20))
        assert_same(kv.pushpull("w", mine(1 << 20)), total(1 << 20))
        assert_still_works()
        """,
    )


@pytest.mark.parametrize("start", ["from mpi4py import MPI", "gw.init(); from mpi4py import MPI"])
def test_mpi4py_may_come_first_or_second(start):
    run(
        2,
        f"""
        {start}
        gw.init()
        kv = gw.KVStore()
        kv.init("w", mine(1 << 20))
        pending = [gw.allreduce_async(mine(1 << 20)), kv.pushpull_async("w", mine(1 << 20))]
        assert MPI.COMM_WORLD.allreduce(1) == 2
        for handle in pending:
            assert_same(handle.wait(), total(1 << 20))
        """,
    )


def test_an_mpi4py_on_another_mpi_is_refused(tmp_path):
    library = tmp_path / "other.so"
    compiler = ["cc", "-shared", "-x", "c", "-", "-o", library]
    subprocess.run(compiler, input=b"int MPI_Init(void) { return 0; }", check=True)
    run(
        None,
        f"""
        from unittest import mock
        other = mock.Mock(__file__="{library}", get_vendor=lambda: ("Other MPI", (1, 0)))
        with mock.patch.dict(sys.modules, {{"mpi4py.MPI": other}}):
            raises(gw.StateError, gw.init).match("Other MPI.*MPI4PY_LIBMPI")
        gw.init()
        """,
    )


def test_a_communicator_makes_a_job_of_some_ranks():
    run(
        3,
        """
        from mpi4py import MPI
        raises(gw.InvalidArgument, gw.init, MPI.COMM_NULL)
        half = MPI.COMM_WORLD.Split(launcher_rank() % 2)
        gw.init(comm=half)
        assert (gw.rank(), gw.size()) == (half.rank, half.size)
        assert_still_works()
        gw.shutdown()
        assert MPI.COMM_WORLD.allreduce(1) == 3
        """,
    )


def test_an_idle_job_hardly_wakes_with_or_without_a_store():
    # gradwire-bench measures the share of a core. These bounds only catch a thread that spins.
    run(
        2,
        """
        def share_of_a_core():
            assert_still_works()
            time.sleep(0.3)
            before = time.process_time()
            time.sleep(1.5)
            return (time.process_time() - before) / 1.5

        gw.init()
        assert share_of_a_core() < 0.05
        kv = gw.KVStore()
        kv.init("w", mine(9))
        assert share_of_a_core() < 0.1
        """,
    )
