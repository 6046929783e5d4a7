"""What goes wrong on a real GPU: each job ends soon, with an error that names the cause."""

import shutil

import pytest

import launch

pytestmark = pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="this machine has no GPU")

# NCCL lets ranks share a GPU if each has another host name.
PRELUDE = """
import os, signal, time
os.environ.update(NCCL_HOSTID=os.environ["OMPI_COMM_WORLD_RANK"], NCCL_SOCKET_IFNAME="lo")
import torch
import gradwire as gw

gw.init()
torch.cuda.set_device(gw.local_rank() % torch.cuda.device_count())
stream = torch.cuda.current_stream()
mine = torch.arange(1 << 22, device="cuda") % 1000 * (gw.rank() + 1.0)

def check_sum():
    assert torch.equal(gw.allreduce(mine, op="sum"), mine / (gw.rank() + 1) * 3)

def strand_rank_0():
    # Rank 1 queues its half behind a kernel that runs for half a minute, so rank 0's spins.
    check_sum()
    if gw.rank() == 1:
        torch.cuda._sleep(60_000_000_000)
    handle = gw.allreduce_async(mine, name="w", out=mine)
    handle.wait_on(stream)
    return handle
"""


def run(code, **options):
    return launch.run_code(2, code, prelude=PRELUDE, timeout=60, **options)


def test_a_rank_that_is_killed_in_mid_collective_fails_the_other():
    job = run(
        """
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # mpirun's, which would hide our own error
        handle = strand_rank_0()
        if gw.rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            handle.wait()
        except gw.Error as error:
            torch.cuda.synchronize()
            print("the GPU is free again after:", error)
        """,
        env={"GRADWIRE_TIMEOUT_SECONDS": 3, "OMPI_MCA_odls_base_sigkill_timeout": 7},
        check=False,
    )
    assert job.returncode != 0 and "the GPU is free again" in job.stdout, job


@pytest.mark.parametrize("wait", ["pass", "torch.cuda.empty_cache()"])
def test_the_timeout_holds_while_nccl_waits_for_a_stopped_rank(wait):
    job = run(
        f"""
        torch.empty(1 << 26, device="cuda")  # for empty_cache, whose cudaFree blocks all threads
        handle = strand_rank_0()
        if gw.rank() == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        started = time.monotonic()
        try:
            {wait}
            handle.wait()
        except gw.TimeoutError:
            print("timed out in time:", time.monotonic() - started < 15)
            raise
        """,
        env={"GRADWIRE_TIMEOUT_SECONDS": 3},
        check=False,
    )
    assert job.returncode != 0 and "timed out in time: True" in job.stdout, job


def test_spare_memory_is_freed_and_then_running_out_is_an_error_on_every_rank():
    job = run(
        """
        rows = torch.ones(1 << 27, device="cuda")
        assert gw.allgather(rows).sum() == 1 << 28  # leaves a spare GiB in gradwire's pool
        gw.barrier()
        free, _ = torch.cuda.mem_get_info()
        if gw.rank() == 0:
            ballast = torch.empty(free - (300 << 20), dtype=torch.uint8, device="cuda")
        gw.barrier()
        smaller = gw.allgather(rows[: 3 << 25])
        print("reused", len(smaller))
        try:
            for _ in range(2):
                gw.allgather(rows)
        except gw.Error as error:
            print(error)
        """,
        check=False,
    )
    assert job.stdout.count(f"reused {3 << 26}") == 2, job
    assert job.stdout.count("bytes of device memory for GPU") == 2, job


def test_an_nccl_that_cannot_start_on_one_rank_leaves_both_staging():
    job = run("""
        if gw.rank() == 1:
            os.environ["NCCL_NET"] = "no such network"
        check_sum()
        """)
    assert "staged" in job.stderr and "rank 1 could not start NCCL" in job.stderr, job


BESIDE = """
        import torch.distributed as dist

        def start_pytorchs_nccl():
            store = dist.FileStore(os.environ["STORE"], 2)
            dist.init_process_group("nccl", store=store, rank=gw.rank(), world_size=2)
"""


def test_gradwire_stages_beside_pytorchs_nccl_whatever_the_order_of_their_calls(tmp_path):
    code = """
        start_pytorchs_nccl()
        for step in range(10):
            theirs = mine.clone()
            if (step + gw.rank()) % 2:
                ours = gw.allreduce_async(mine, op="sum")
                dist.all_reduce(theirs)
            else:
                dist.all_reduce(theirs)
                ours = gw.allreduce_async(mine, op="sum")
            assert torch.equal(ours.wait_on(stream), theirs)
        dist.destroy_process_group()
        """
    job = run(BESIDE + code, env={"STORE": tmp_path / "store"})
    assert "staged" in job.stderr and "PyTorch's NCCL backend" in job.stderr, job


def test_pytorchs_nccl_is_refused_after_gradwires_until_it_is_gone(tmp_path):
    code = """
        check_sum()
        start_pytorchs_nccl()
        try:
            check_sum()
        except gw.StateError as error:
            print(error)
        dist.destroy_process_group()
        check_sum()
        """
    job = run(BESIDE + code, env={"STORE": tmp_path / "store"})
    assert job.stdout.count("GRADWIRE_GPU_ROUTE=staged") == 2, job
