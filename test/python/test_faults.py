"""No silent hangs: when a rank fails, the job ends non-zero and says which one."""

import re

import pytest

from faults import assert_reported, run, run_with_a_fault, through_both
from launch import is_mpich

NEVER = 1000  # seconds: far longer than the job may take to end


@pytest.mark.parametrize(
    ("through", "victim"), [("collectives", 0), ("collectives", 1), ("store", 1)]
)
def test_a_rank_that_raises_ends_the_job_with_its_exception(through, victim):
    job = run_with_a_fault(through, victim, "raise KeyError('no such batch')", NEVER)
    assert_reported(job, rf"rank {victim}.*KeyError: 'no such batch'")


def test_a_rank_that_raises_ends_a_job_whose_other_ranks_are_busy_elsewhere():
    code = """
        from mpi4py import MPI
        init({})
        assert gw.rank() == 0, "only rank 0 is well"
        MPI.COMM_WORLD.barrier()
        """
    assert run("collectives", 2, code, check=False, timeout=60).returncode != 0


@through_both
@pytest.mark.parametrize("code", [0, 1])
def test_a_rank_that_exits_fails_those_that_wait_for_it(through, code):
    job = run_with_a_fault(through, 1, f"sys.exit({code})", NEVER)
    assert_reported(job, r"PeerError.*'gradient' needs .*rank 1")


@through_both
def test_a_killed_rank_ends_the_job(through):
    job = run_with_a_fault(through, 1, "soon(lambda: os.kill(os.getpid(), signal.SIGKILL))", NEVER)
    # The launcher says so, and MPICH's names no rank.
    assert ("Killed" in job.stdout) if is_mpich() else re.search("(?i)rank 1 ", job.stderr), job


@pytest.mark.parametrize(
    ("through", "victim", "fault", "prelude"),
    [
        ("collectives", 0, "stop()", ""),
        ("collectives", 1, "stop()", "from mpi4py import MPI"),
        ("collectives", 1, "soon(stop)", ""),
        ("collectives", 0, "soon(stop)", "os.environ['GRADWIRE_SHARED_MEMORY'] = '0'"),
        ("store", 0, "stop()", ""),
        ("store", 2, "soon(stop)", ""),
    ],
    ids=[
        "rank 0",
        "under mpi4py",
        "a neighbour in shared memory",
        "in an MPI transfer",
        "the store's rank 0",
        "a shard in mid-round",
    ],
)
def test_a_stopped_rank_and_no_other_is_named_at_the_timeout(through, victim, fault, prelude):
    job = run_with_a_fault(through, victim, fault, 2, ranks=3, prelude=prelude)
    assert_reported(job, rf"TimeoutError.*no answer from rank {victim} \(.*'gradient'")


@through_both
def test_a_rank_that_stops_while_the_others_shut_down_is_named(through):
    code = """
        init({"w": 5}, timeout_seconds=2)
        if gw.rank() == 1:
            soon(stop)
            time.sleep(60)
        """
    job = run(through, 2, code, check=False, timeout=50)
    assert job.returncode != 0, job
    assert_reported(job, "no answer from rank 1")


def test_a_rank_that_never_calls_init_fails_the_others_at_the_timeout():
    code = """
        from mpi4py import MPI
        if launcher_rank() == 1:
            time.sleep(60)
        gw.init(timeout_seconds=1)
        """
    job = run("collectives", 2, code, check=False, timeout=50)
    assert job.returncode != 0, job
    assert_reported(job, "TimeoutError.*every rank calls init")


@through_both
def test_ranks_that_wait_for_different_tensors_get_a_warning_and_then_an_error(through, tmp_path):
    job = run(
        through,
        2,
        f"""
        init({{"a": 1, "b": 1}}, stall_warning_seconds=1, timeout_seconds=3)
        name = "ab"[gw.rank()]
        error = raises(gw.TimeoutError, start_sum(name, mine(1)).wait)
        with open(f"{tmp_path}/{{name}}", "w") as report:
            report.write(str(error.value))
        while len(os.listdir("{tmp_path}")) < 2:  # the first rank to exit ends the other
            time.sleep(0.05)
        time.sleep(0.2)
        """,
        check=False,
    )
    assert job.returncode != 0
    assert_reported(job, r"stalled.*'a'[^;\n]* (missing on|a push from) rank 1")
    assert_reported(job, r"stalled.*'b'[^;\n]* (missing on|a push from) rank 0")
    for name in "ab":
        assert re.search(r"'[ab]'.*rank [01]", (tmp_path / name).read_text())


@through_both
def test_a_rank_that_is_slow_or_paused_within_the_timeout_is_never_an_error(through):
    # Together the delays are well beyond the timeout.
    job = run(
        through,
        2,
        """
        init({"late": 1 << 16}, stall_warning_seconds=0.5, timeout_seconds=3)
        for step in range(4):
            if gw.rank() == 1 and step % 2 == 0:
                time.sleep(1)
            elif gw.rank() == 1:
                pause = f"kill -STOP {os.getpid()}; sleep 1; kill -CONT {os.getpid()}"
                subprocess.run(["sh", "-c", pause], check=True)
            assert_same(start_sum("late", mine(1 << 16)).wait(), total(1 << 16))
        """,
    )
    assert_reported(job, r"stalled.*'late'.*rank 1")


def test_after_a_fatal_error_every_call_fails_at_once_and_the_exit_is_non_zero():
    job = run(
        "store",
        2,
        """
        init({"w": 1 << 16}, timeout_seconds=2)
        group, x, called = gw.new_group([0, 1]), mine(1 << 16), threading.Event()
        if gw.rank() == 1:
            stop()
        pending = [gw.allreduce_async(x), group.barrier_async(), kv.pushpull_async("w", x)]
        pending[1].add_done_callback(lambda _: called.set())
        first = str(raises(gw.TimeoutError, pending[0].wait).value)

        started = time.monotonic()
        for call in [
            *(handle.wait for handle in pending),
            *(gw.barrier, gw.join, group.barrier, gw.KVStore),
            lambda: gw.allgather_async(x),
            lambda: gw.new_group([0]),
            lambda: gw.remove_group(group),
            lambda: kv.push("w", x),
            lambda: kv.pull("w"),
            lambda: kv.set_optimizer("sgd"),
            lambda: kv.save("never written"),
        ]:
            assert str(raises(gw.TimeoutError, call).value) == first
        assert called.wait(10)
        gw.shutdown()
        raises(gw.StateError, gw.init).match("failed")
        assert time.monotonic() - started < 2, "some call waited for the timeout again"
        print("every error was caught")
        """,
        check=False,
        timeout=60,
    )
    assert "every error was caught" in job.stdout, job
    assert job.returncode != 0


def test_ctrl_c_ends_the_wait_but_not_the_operation():
    run(
        "collectives",
        2,
        """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        init({})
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


def test_a_result_that_no_rank_has_room_for_is_an_error_with_its_name_and_size():
    job = run(
        "collectives",
        2,
        """
        import resource
        init({})
        x = np.zeros(1 << 27, np.uint8)
        in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + (200 << 20),) * 2)
        gw.allgather(x, "wide")
        """,
        check=False,
    )
    assert_reported(job, f"OutOfMemory: out of memory.* {1 << 28} bytes for 'wide'")


def test_a_frozen_rank_is_named_within_the_peer_timeout_and_a_busy_one_is_not():
    code = """
        init({}, peer_timeout_seconds=2)
        if gw.rank() == 1:
            sum(range(10**8))  # it holds the GIL
            time.sleep(2)
        gw.barrier()
        print("the busy rank has arrived", flush=True)
        stop() if gw.rank() == 1 else gw.barrier()
        """
    job = run("collectives", 2, code, check=False, timeout=60)
    assert job.stdout.count("has arrived") == 2, job
    assert_reported(job, "rank 1 gave no sign of life for 2 s")
