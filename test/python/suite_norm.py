"""The norm of several allreduces' results, and the sketch that estimates one."""

import numpy as np
import pytest

import gradwire as gw

RANKS = (1, 3)


def gradient(count, rank, dtype=np.float32):
    return np.random.default_rng([count, rank]).normal(size=count).astype(dtype)


def test_the_norm_is_that_of_the_results_with_the_same_bits_on_every_rank():
    types = {"half": np.float16, "single": np.float32, "double": np.float64}
    sums = [
        gw.allreduce_async(gradient(30_001, gw.rank(), dtype), name, op="average", in_norm=True)
        for name, dtype in types.items()
    ]
    squares = gw.squared_norm_async(types).wait()
    expected = sum(np.square(each.wait(), dtype=np.float64).sum() for each in sums)
    assert squares == pytest.approx(expected, rel=1e-12)
    assert set(gw.allgather(squares)) == {float(squares)}


def test_a_subgroup_has_norms_of_its_own():
    group = gw.new_group([gw.size() - 1])
    gw.allreduce_async(np.ones(4), "w", op="average", in_norm=True)
    if group.rank() == 0:
        group.allreduce_async(np.array([3.0, 4.0]), "w", in_norm=True)
        assert group.squared_norm_async(["w"]).wait() == 25
    assert gw.squared_norm_async(["w"]).wait() == 4
    gw.remove_group(group)


def test_averaged_sketches_give_the_norm_of_the_averaged_gradients():
    sketch = np.zeros(gw.SKETCH_SIZE, np.float32)
    counts = (7, 20_000, 100_003)
    for seed, count in enumerate(counts):
        gw.add_to_sketch(sketch, gradient(count, gw.rank()), seed)
    gw.allreduce_async(sketch, "sketch", op="average", in_norm=True)
    averages = [np.mean([gradient(n, r) for r in range(gw.size())], axis=0) for n in counts]
    norm = np.sqrt(gw.squared_norm_async(["sketch"]).wait())
    assert norm == pytest.approx(np.linalg.norm(np.concatenate(averages)), rel=0.05)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: gw.allreduce_async(np.ones(2), in_norm=True), "by name"),
        (lambda: gw.allreduce_async(np.arange(2), "n", in_norm=True), "floating-point"),
        (lambda: gw.squared_norm_async(["a", "a"]), "'a' twice"),
        (lambda: gw.squared_norm_async([], out=np.zeros((), np.float32)), "float64"),
        (lambda: gw.squared_norm_async([], out=np.zeros(2)), "shape"),
        (lambda: gw.squared_norm_async(["never"]).wait(), "'never'"),
        (lambda: gw.add_to_sketch(np.zeros(9, np.float32), gradient(3, 0), 0), "8192"),
        (lambda: gw.add_to_sketch(gradient(8192, 0), gradient(8, 0)[::2], 0), "contiguous"),
        (lambda: gw.add_to_sketch(gradient(8192, 0), np.ones(2), 0), "float64"),
    ],
)
def test_bad_input_is_refused_with_its_cause(call, cause):
    with pytest.raises(gw.InvalidArgument, match=cause):
        call()
