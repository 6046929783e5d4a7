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


@pytest.mark.skipif(
    os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 7 << 30, reason="needs 7 GiB"
)
@pytest.mark.parametrize("shared_memory", [True, False])
def test_the_tail_beyond_two_to_the_31_is_right(shared_memory):
    run(
        2,
        """
        count = 2**31 + 5
        x = np.zeros(count, np.uint8)
        marks = np.r_[0:count - 1000:1_000_003, count - 1000:count]
        x[marks] = mine(len(marks), np.uint8)
        gw.allreduce(x, out=x)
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

        def peak_bytes_after(steps):
            for first in steps[::50]:
                handles = [
                    gw.allreduce_async(np.ones(1 + i * 7919 % 3001, np.float32), name=f"{i:0200}")
                    for i in range(first, first + 50)
                ]
                assert all(handle.wait()[-1] == 2 for handle in handles)
            return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

        halfway = peak_bytes_after(range(50_000))
        growth = peak_bytes_after(range(50_000, 100_000)) - halfway
        assert growth < 4 << 20, growth  # the second half's names alone are 10 MB
        """,
        timeout=300,
    )


def test_random_delays_change_no_bit():
    code = """
        import hashlib, random, time

        rng = np.random.default_rng(gw.rank())
        tensors = [rng.standard_normal(3**i, np.float32) for i in range(14)]
        handles = {}
        for i in random.sample(range(14), 14):
            time.sleep(random.random() / 100)
            handles[i] = gw.allreduce_async(tensors[i], str(i), priority=random.randrange(5))
        results = np.concatenate([handles[i].wait() for i in range(14)])
        digests = gw.allgather(hashlib.sha256(results).digest())
        assert digests == 3 * digests[:32]
        if gw.rank() == 0:
            print(digests[:32].hex())
        """
    first = run(3, code).stdout
    assert len(first.strip()) == 64
    assert run(3, code, env={"GRADWIRE_SLICE_BYTES": "48K"}).stdout == first
