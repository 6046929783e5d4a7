"""Tensors at the extremes of shape, size and number, in real jobs."""

import os

import pytest

from launch import run_code

PRELUDE = """
import numpy as np
import gradwire as gw
from samples import *
gw.init()
"""


def run(ranks, code, **options):
    return run_code(ranks, code, prelude=PRELUDE, **options)


def test_scalars_empty_shapes_one_element_and_a_column():
    run(
        3,
        """
        for shape in [(), (0,), (0, 4), (4, 0), (1,)]:
            assert_same(gw.allreduce(mine(shape)), total(shape))
            assert_same(gw.broadcast(mine(shape), root=2), sample(2, shape))
            parts = [np.atleast_1d(part) for part in everyones(shape)]
            assert_same(gw.allgather(mine(shape)), np.concatenate(parts))
            if shape:
                share = np.array_split(total(shape), 3)[gw.rank()]
                assert_same(gw.reduce_scatter(mine(shape)), share)
                assert_same(gw.allreduce(mine(shape), "c", compression="topk:1"), total(shape))
        assert gw.alltoall(mine((0, 4))).shape == (0, 4)

        for rows in (5, 300_000):
            matrix, expected = mine((rows, 3)), mine((rows, 3))
            expected[:, 1] = total((rows, 3))[:, 1]
            gw.allreduce(matrix[:, 1], out=matrix[:, 1])
            assert_same(matrix, expected)
        """,
    )


def needs_gibibytes(count):
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return pytest.mark.skipif(memory_bytes < count << 30, reason=f"needs {count} GiB")


@pytest.mark.parametrize(
    ("call", "shared_memory"),
    [
        pytest.param("gw.allreduce(x, out=x)", True, marks=needs_gibibytes(7)),
        pytest.param("gw.allreduce(x, out=x)", False, marks=needs_gibibytes(7)),
        pytest.param(
            "kv = gw.KVStore(); kv.init(0, x); kv.pushpull(0, x, out=x)",
            True,
            marks=needs_gibibytes(14),
        ),
    ],
    ids=["shared memory", "MPI", "store"],
)
def test_the_tail_beyond_two_to_the_31_is_right(call, shared_memory):
    run(
        2,
        f"""
        count = 2**31 + 5
        x = np.zeros(count, np.uint8)
        marks = np.r_[0:count - 1000:1_000_003, count - 1000:count]
        x[marks] = mine(len(marks), np.uint8)
        {call}
        assert_same(x[marks], total(len(marks), np.uint8))
        assert np.count_nonzero(x) == len(marks)
        """,
        env={"GRADWIRE_SHARED_MEMORY": int(shared_memory)},
        timeout=300,
    )


def test_memory_levels_off_under_ever_changing_names_and_sizes():
    run(
        2,
        """
        import resource

        def collective(i):
            return gw.allreduce_async(np.ones(1 + i * 7919 % 3001, np.float32), name=f"{i:0200}")

        def rows(i):
            ids = np.arange(1 + i * 7919 % 61) * (1 + i % 13)
            kv.row_sparse_push_async("table", ids, np.ones((len(ids), 8), np.float32))
            return kv.row_sparse_pull_async("table", ids)

        def peak_bytes_after(start, steps):
            for first in steps[::50]:
                for handle in [start(i) for i in range(first, first + 50)]:
                    result = handle.wait()
                    assert (result[1] if start is rows else result).flat[-1] == 2
            return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

        kv = gw.KVStore()
        kv.init_rows("table", 1000, 8)
        # The store goes first, while the peak is too low to hide its growth.
        for start, half in [(rows, 25_000), (collective, 50_000)]:
            halfway = peak_bytes_after(start, range(half))
            growth = peak_bytes_after(start, range(half, 2 * half)) - halfway
            assert growth < 4 << 20, (start, growth)  # the second half's names alone are 10 MB
        """,
        timeout=300,
    )


def test_random_delays_change_no_bit():
    code = """
        import hashlib, random, time

        rng = np.random.default_rng(gw.rank())
        tensors = [rng.standard_normal(3**i, np.float32) for i in range(14)]
        kv = gw.KVStore()
        kv.init([*range(14)], tensors)
        kv.set_optimizer("adam", lr=0.1)
        handles = {}
        for i in random.sample(range(14), 14):
            time.sleep(random.random() / 100)
            handles[i] = gw.allreduce_async(tensors[i], str(i), priority=random.randrange(5))
            kv.push_async(i, tensors[i] ** 3)
            handles[14 + i] = kv.pushpull_async(i, tensors[i], priority=random.randrange(5))
        results = np.concatenate([handles[i].wait() for i in range(28)])
        digests = gw.allgather(hashlib.sha256(results).digest())
        assert digests == 3 * digests[:32]
        if gw.rank() == 0:
            print(digests[:32].hex())
        """
    first = run(3, code).stdout
    assert len(first.strip()) == 64
    assert run(3, code, env={"GRADWIRE_SLICE_BYTES": "48K"}).stdout == first
