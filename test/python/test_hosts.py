"""Jobs on namespace hosts: many ranks, links that are slow or cut, and little shared memory."""

import os

import pytest

from faults import assert_reported, run, run_with_a_fault, through_both
from launch import on_hosts, run_code


def test_sixteen_ranks_on_four_hosts_get_the_documented_bits():
    code = """
        def noise(rank, count):
            return np.random.default_rng(rank).standard_normal(count, np.float32)

        gw.init()
        rank, ranks = gw.rank(), range(16)
        assert (gw.local_size(), gw.cross_size()) == (4, 4)
        assert gw.info()["backends"]["shared memory"] == "in use"
        counts = [1, 15, 4097, 300_001]
        kv = gw.KVStore()
        kv.init(counts, [noise(rank, count) for count in counts])
        kv.init_rows("table", 100, 4)

        order = np.random.default_rng(rank).permutation(counts).tolist()
        summed = {count: gw.allreduce_async(noise(rank, count), str(count)) for count in order}
        pulled = {count: kv.pushpull_async(count, noise(rank, count)) for count in order}
        for count in counts:
            terms = [noise(other, count) for other in ranks]
            by_host = [sum(terms[first : first + 4]) for first in (0, 4, 8, 12)]
            assert_same(summed[count].wait(), sum(by_host))
            assert_same(pulled[count].wait(), sum(terms))

        shape = (32, 1001)
        assert_same(gw.allreduce(mine(shape), "coded", compression="fp16"), total(shape))
        assert_same(gw.broadcast(mine(shape), root=6), sample(6, shape))
        assert_same(gw.allgather(mine(shape)), np.concatenate(everyones(shape)))
        assert_same(gw.reduce_scatter(mine(shape)), total(shape)[2 * rank : 2 * rank + 2])
        shares = everyones(shape)[:, 2 * rank : 2 * rank + 2]
        assert_same(gw.alltoall(mine(shape)), np.concatenate(shares))
        kv.row_sparse_push("table", [rank, 99], mine((2, 4)))
        rows = np.concatenate([everyones((2, 4))[:, 0], total((2, 4))[1:]])
        assert_same(kv.row_sparse_pull("table", [*ranks, 99])[1], rows)

        if rank < 5:
            assert_same(gw.allreduce(mine(shape), "uneven"), total(shape, ranks=range(5)))
        gw.join()
        """
    run("collectives", 16, code, under=on_hosts([4, 4, 4, 4]), timeout=300)


@through_both
def test_a_link_cut_in_mid_transfer_ends_the_ranks_on_both_sides(through):
    # mpirun waits for its daemon behind the cut, so the link returns once both ranks have exited.
    cut = """
        sleep 0.3; ip link set eth0 down
        while kill -0 $1 || kill -0 $2; do sleep 0.1; done
        ip link set eth0 up
        """
    quietly = "start_new_session=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL"
    fault = f"subprocess.Popen(['sh', '-c', {cut!r}, 'sh', *map(str, pids)], {quietly})"
    job = run_with_a_fault(through, 1, fault, 3, under=on_hosts([1, 1], "1gbit"))
    assert_reported(job, r"TimeoutError.*no answer from rank 1 \(.*'gradient'")
    assert_reported(job, r"TimeoutError.*no answer from rank 0 \(.*'gradient'")


def test_a_stopped_neighbour_is_named_on_the_other_host_too():
    job = run_with_a_fault("collectives", 1, "soon(stop)", 3, ranks=4, under=on_hosts([2, 2]))
    assert_reported(job, r"\[gradwire rank [23]\].*no answer from rank 1 \(.*'gradient'")


@through_both
def test_a_transfer_that_outlasts_the_timeout_on_a_slow_link_is_no_error(through):
    code = """
        count = 1 << 21
        init({"w": count, "behind": 1 << 16}, timeout_seconds=2)
        started = time.monotonic()
        handles = [start_sum("w", mine(count)), start_sum("behind", mine(1 << 16))]
        assert_same(handles[0].wait(), total(count))
        assert_same(handles[1].wait(), total(1 << 16))
        assert time.monotonic() - started > 2
        """
    run(through, 2, code, under=on_hosts([1, 1], "20mbit"))


@pytest.mark.parametrize(
    ("slots", "pages"),
    [([2], 4), ([2, 2], 5000)],
    ids=["no window fits", "only one host's fits"],
)
def test_with_too_little_shared_memory_ranks_reduce_through_mpi_and_say_so(slots, pages, tmp_path):
    limit = f'echo {pages} >/proc/sys/kernel/shmall && exec "$@"'
    limited = ["unshare", "--ipc", "sh", "-c", limit, "sh"]
    code = """
        gw.init()
        assert "ipcs" in gw.info()["backends"]["shared memory"]
        assert_same(gw.allreduce(mine(1 << 20)), total(1 << 20))
        kv = gw.KVStore()
        kv.init("w", mine(1 << 20))
        assert_same(kv.pushpull("w", mine(1 << 20)), total(1 << 20))
        """
    job = run(
        "collectives",
        sum(slots),
        code,
        under=[*on_hosts(slots), *limited],
        env={"OMPI_MCA_btl_vader_backing_directory": tmp_path},
    )
    assert_reported(job, r"shared memory is not in use.*through MPI.*No space left")


def test_auto_compresses_on_a_slow_link_and_logs_why():
    code = """
        import torch
        import gradwire.torch as hvd

        hvd.init(log_level="info")
        torch.manual_seed(0)
        model = torch.nn.Linear(500, 500)
        sgd = torch.optim.SGD(model.parameters(), 0.01)
        optimizer = hvd.DistributedOptimizer(sgd, model.named_parameters(), compression="auto")
        for _ in range(10):
            optimizer.zero_grad()
            model(torch.ones(500)).square().mean().backward()
            optimizer.step()
        assert hvd.stats()["bytes_after_compression"] > 0
        """
    job = run_code(2, code, under=on_hosts([1, 1], "20mbit"))
    assert "auto takes int8: the link is busy for" in job.stderr, job


def test_no_allreduce_beats_the_delay_of_the_links():
    if not os.access("/dev/net/tun", os.W_OK):
        pytest.skip("a delay needs /dev/net/tun")
    code = """
        import time

        gw.init()
        gw.barrier()
        start = time.monotonic()
        for _ in range(4):
            assert_same(gw.allreduce(np.ones(100_000, np.float32)), np.full(100_000, 2, np.float32))
        assert time.monotonic() - start > 3 * 0.1, "each takes a trip one way at the least"
    """
    run("collectives", 2, code, under=["env", "NETLAB_RTT_MS=200", *on_hosts([1, 1])])


def test_a_job_that_tcps_buffers_hold_back_says_so_once():
    if not os.access("/dev/net/tun", os.W_OK):
        pytest.skip("a delay needs /dev/net/tun")
    code = "gw.init(); gw.allreduce(np.ones(1 << 23, np.float32))"
    link = ["env", "NETLAB_RTT_MS=50", "NETLAB_TCP_BYTES=500000", *on_hosts([1, 1])]
    job = run("collectives", 2, code, under=link)
    assert 1 <= job.stderr.count("sysctl -w net.ipv4.tcp_wmem") <= 2, job
