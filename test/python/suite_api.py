"""The collectives, handles and groups, as Python sees them."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gradwire as gw
from samples import assert_same, everyones, mine, sample, total

RANKS = (1, 2, 3, 4)

DTYPES = ["float16", "float32", "float64", "int8", "uint8", "int16", "int32", "int64", "bool"]
REDUCTIONS = {"sum": np.sum, "min": np.min, "max": np.max, "product": np.prod}
needs_a_peer = pytest.mark.skipif("gw.size() == 1", reason="needs a second rank")


def test_the_job_has_the_launchers_shape():
    assert gw.is_initialized()
    assert gw.allgather(np.int64(gw.rank())).tolist() == gw.world.ranks() == [*range(gw.size())]
    assert (gw.local_rank(), gw.local_size()) == (gw.rank(), gw.size())
    assert (gw.cross_rank(), gw.cross_size()) == (0, 1)
    info = gw.info()
    assert info["version"] == gw.__version__
    assert len(info["hosts"]) == gw.size()
    assert info["settings"]["schedule"] == "priority"


@pytest.mark.parametrize("dtype", DTYPES)
def test_allreduce_of_every_type_and_op(dtype):
    for op, reduce in REDUCTIONS.items():
        tensor = mine((3, 67), dtype)
        expected = reduce(everyones((3, 67), dtype), axis=0).astype(dtype)
        assert_same(gw.allreduce(tensor, op=op), expected)
        assert_same(tensor, mine((3, 67), dtype))


def test_average_and_scales():
    result = gw.allreduce(mine(9), op="average", prescale=0.5, postscale=8)
    np.testing.assert_allclose(result, 4 * total(9) / gw.size(), rtol=1e-6)
    # A negative prescale shows that it comes before the reduction.
    assert_same(gw.allreduce(mine(9), op="max", prescale=-1), -everyones(9).min(axis=0))


def test_out_receives_the_result_and_is_returned():
    tensor, out = mine(1_000_003), np.empty(1_000_003, np.float32)
    assert gw.allreduce(tensor, out=out) is out
    assert gw.allreduce_async(tensor, out=tensor).wait() is tensor
    assert_same(out, total(1_000_003))
    assert_same(tensor, out)


def test_broadcast_from_every_root():
    for root in range(gw.size()):
        tensor = mine((4, 5))
        assert_same(gw.broadcast(tensor, root=root), sample(root, (4, 5)))
        assert_same(tensor, mine((4, 5)))
        assert_same(gw.broadcast(tensor, root=root, out=tensor), sample(root, (4, 5)))


def test_allgather_of_uneven_rows():
    handle = gw.allgather_async(mine((gw.rank(), 3), np.int16))
    parts = [sample(rank, (rank, 3), np.int16) for rank in range(gw.size())]
    assert_same(handle.wait(), np.concatenate(parts))
    assert handle.received_splits() == [*range(gw.size())]


def test_reduce_scatter_gives_lower_ranks_the_odd_rows():
    expected = np.array_split(2 * total((7, 2)), gw.size())[gw.rank()]
    assert_same(gw.reduce_scatter(mine((7, 2)), postscale=2), expected)


def test_alltoall_with_equal_shares():
    shape = (2 * gw.size(), 3)
    expected = [np.split(part, gw.size())[gw.rank()] for part in everyones(shape)]
    assert_same(gw.alltoall(mine(shape)), np.concatenate(expected))


def test_alltoall_with_splits():
    def sent_by(rank):
        splits = (np.arange(gw.size()) + 2 * rank) % 3
        return sample(rank, (splits.sum(), 4)), splits

    handle = gw.alltoall_async(*sent_by(gw.rank()))
    parts = [
        np.split(tensor, np.cumsum(splits))[gw.rank()]
        for tensor, splits in map(sent_by, range(gw.size()))
    ]
    assert_same(handle.wait(), np.concatenate(parts))
    assert handle.received_splits() == [len(part) for part in parts]


def test_names_match_in_any_order():
    order = np.random.default_rng(gw.rank()).permutation(50).tolist()
    handles = {i: gw.allreduce_async(mine(i), name=f"größe {i}", priority=-i) for i in order}
    for i, handle in handles.items():
        assert_same(handle.wait(), total(i))
        assert handle.done()
        assert handle.wait() is handle.wait()


def test_threads_submit_and_wait_at_once():
    def work(i):
        return [gw.allreduce(mine(i + step), name=f"thread {i}") for step in range(20)]

    with ThreadPoolExecutor(4) as pool:
        for i, results in enumerate(pool.map(work, range(4))):
            for step, result in enumerate(results):
                assert_same(result, total(i + step))


@needs_a_peer
def test_a_barrier_holds_until_the_last_rank():
    if gw.rank() == 0:
        handle = gw.barrier_async()
        assert not handle.wait_for(0.05)
        assert not handle.done()
        gw.allreduce(mine(1), name="go")
        assert handle.wait_for(float("inf"))
    else:
        gw.allreduce(mine(1), name="go")
        gw.barrier()


@needs_a_peer
def test_other_threads_run_while_one_waits():
    # The peers submit "first" only after "second", which rank 0 leaves to another thread.
    if gw.rank() == 0:
        threading.Timer(0.05, gw.allreduce, (mine(2), "second")).start()
    else:
        gw.allreduce(mine(2), "second")
    assert_same(gw.allreduce(mine(3), "first"), total(3))


@needs_a_peer
def test_a_slow_callback_stalls_no_communication():
    entered, resume, results = threading.Event(), threading.Event(), []

    def callback(handle):
        results.append(handle.wait())
        entered.set()
        resume.wait(60)

    if gw.rank() == 0:
        gw.allreduce_async(mine(4), name="watched").add_done_callback(callback)
    gw.barrier()
    if gw.rank() == 0:
        assert entered.wait(60)
        assert_same(results[0], total(4))
    else:
        gw.allreduce(mine(4), name="watched")
    started = time.monotonic()
    assert_same(gw.allreduce(mine(6)), total(6))
    assert time.monotonic() - started < 30
    resume.set()


def test_a_failing_callback_is_reported_and_harms_nothing(monkeypatch):
    reports = []
    monkeypatch.setattr(sys, "unraisablehook", reports.append)
    handle = gw.allreduce_async(mine(4))
    handle.wait()
    handle.add_done_callback(lambda _: 1 / 0)
    assert [report.exc_type for report in reports] == [ZeroDivisionError]


def test_join_lets_ranks_with_fewer_batches_finish():
    for batch in range(2 + gw.rank()):
        active = [rank for rank in range(gw.size()) if batch < 2 + rank]
        result = gw.allreduce(mine(8), name="gradient", op="average")
        np.testing.assert_allclose(result, total(8, ranks=active) / gw.size(), rtol=1e-6)
    assert gw.join() == gw.size() - 1
    assert_same(gw.allreduce(mine(8), name="gradient"), total(8))


def test_a_group_works_without_the_other_ranks():
    members = [*range(gw.size() - 1, -1, -2)][::-1]
    group = gw.new_group(members)
    assert (group.ranks(), group.size()) == (members, len(members))
    if gw.rank() in members:
        assert group.rank() == members.index(gw.rank())
        assert_same(group.allreduce(mine(7)), total(7, ranks=members))
        assert_same(group.broadcast(mine(7), root=0), sample(members[0], 7))
        assert_same(group.allgather(mine((1, 2))), everyones(2, ranks=members))
    else:
        assert group.rank() == -1
        with pytest.raises(gw.Error, match="member"):
            group.allreduce(mine(7))
    gw.remove_group(group)
    with pytest.raises(gw.Error):
        group.allreduce(mine(7))


@needs_a_peer
def test_stats_count_what_is_sent():
    before = gw.stats()
    gw.allreduce(mine(1 << 18))
    after = gw.stats()
    assert after["operations"] == before["operations"] + 1
    assert 1 << 19 <= after["bytes_sent"] - before["bytes_sent"] <= 1 << 22
    assert after["bytes_sent_between_hosts"] == 0


@needs_a_peer
def test_stats_show_a_straggler_and_the_time_lost_to_it():
    late = gw.size() - 1
    gw.barrier()
    before = gw.stats()
    for _ in range(5):
        time.sleep(0.1 if gw.rank() == late else 0)
        gw.allreduce(mine(4))
    gw.barrier()
    after = gw.stats()
    assert np.argmax(np.subtract(after["times_last"], before["times_last"])) == late
    assert after["most_often_last"] == np.argmax(after["times_last"])
    assert gw.rank() == late or after["seconds_blocked"] - before["seconds_blocked"] > 0.2
