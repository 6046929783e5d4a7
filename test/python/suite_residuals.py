"""Residuals that take effect with their step, and checkpoints of them that one rank makes."""

import time

import numpy as np
import pytest

import gradwire as gw
from samples import assert_same

RANKS = (1, 2, 3)
# It lets nothing through, so a residual is the sum of the gradients that counted.
HOLD = "threshold:1e9"
COUNT = 40_001


def gradient(step, rank=None):
    """Whole numbers, so that sums are exact in any order."""
    rank = gw.rank() if rank is None else rank
    return np.random.default_rng([step, rank]).integers(-99, 99, COUNT).astype(np.float32)


def held(steps, ranks):
    return sum((gradient(s, r) for s in steps for r in ranks), np.zeros(COUNT, np.float32))


def others():
    return [rank for rank in range(gw.size()) if rank != gw.rank()]


def submit(residuals, step, name="w"):
    return gw.allreduce_async(gradient(step), residuals.prefix + name, compression=HOLD)


def assert_holds(saved, steps, steps_of_others=None):
    zeros = np.zeros(COUNT, np.float32)
    assert_same(saved.own.get("w", zeros), held(steps, [gw.rank()]))
    steps_of_others = steps if steps_of_others is None else steps_of_others
    assert_same(saved.others.get("w", zeros), held(steps_of_others, others()))


@pytest.fixture
def residuals():
    gw.release_compression_state()
    made = gw.ResidualSet(gw.world, "test")
    yield made
    made.close()
    gw.barrier()


@pytest.mark.parametrize("codec", ["2bit:0.5", "threshold:200", "topk:0.01"])
def test_a_dropped_pass_changes_no_later_result(residuals, codec):
    for step in range(4):
        gw.allreduce(100 * gradient(9), residuals.prefix + "w", compression=codec)
        residuals.drop()
        result = gw.allreduce(gradient(step), residuals.prefix + "w", compression=codec)
        residuals.commit()
        assert_same(result, gw.allreduce(gradient(step), "plain", compression=codec))


def test_passes_add_up_until_they_are_committed_or_dropped(residuals):
    for step in (0, 1):
        submit(residuals, step).wait()
        submit(residuals, step, "dropped").wait()
    assert residuals.save().own == {}
    residuals.drop(["dropped"])
    residuals.commit()
    saved = residuals.save()
    assert [*saved.own] == ["w"]
    assert_holds(saved, [0, 1])


def test_a_weight_scales_only_what_its_own_step_held_back(residuals):
    for step, weight in enumerate((0.5, 1, 0.25, 0)):
        handle = submit(residuals, step)
        residuals.commit(weight)
        handle.wait()
    assert_same(residuals.save().own["w"], gradient(0) / 2 + gradient(1) + gradient(2) / 4)


@pytest.mark.parametrize(("verdict", "steps"), [("commit", [0]), ("drop", [])])
def test_a_verdict_does_not_wait_for_the_operation(residuals, verdict, steps):
    if gw.rank() != 0:
        gw.barrier()
    handle = submit(residuals, 0)
    getattr(residuals, verdict)()
    residuals.drop()
    residuals.commit()
    if gw.rank() == 0:
        assert gw.size() == 1 or not handle.done()
        gw.barrier()
    assert_holds(residuals.save(), steps)
    handle.wait()


def test_one_rank_saves_for_ranks_that_have_yet_to_commit(residuals):
    submit(residuals, 0).wait()
    if gw.rank() != 0:
        time.sleep(0.2)
    residuals.commit()
    if gw.rank() == 0:
        assert_holds(residuals.save(), [0])


def test_a_save_in_mid_step_is_of_the_last_commit_though_the_others_have_gone_on(residuals):
    submit(residuals, 0).wait()
    residuals.commit()
    submit(residuals, 1).wait()
    if gw.rank() != 0:
        residuals.commit()
        ahead = submit(residuals, 2)
    gw.barrier()
    if gw.rank() == 0:
        assert_holds(residuals.save(), [0])
        residuals.commit()
        assert_holds(residuals.save(), [0, 1])
        ahead = submit(residuals, 2)
    ahead.wait()


def test_ranks_that_have_joined_are_saved_and_then_count_steps_with_the_others(residuals):
    for step in range(3 if gw.rank() == 0 else 1):
        submit(residuals, step).wait()
        residuals.commit()
    if gw.rank() == 0:
        assert_holds(residuals.save(), [0, 1, 2], [0])
    gw.join()
    submit(residuals, 3).wait()
    residuals.commit()
    if gw.rank() == 0:
        assert_holds(residuals.save(), [0, 1, 2, 3], [0, 3])


@pytest.mark.parametrize("ending", ["close", "release"])
def test_a_rank_can_save_after_the_others_have_let_go(residuals, ending):
    submit(residuals, 0).wait()
    residuals.commit()
    if gw.rank() != 0:
        getattr(residuals, ending)()
        assert gw.compression_state() == {}
    gw.barrier()
    if gw.rank() == 0:
        assert_holds(residuals.save(), [0])


def test_any_ranks_checkpoint_keeps_the_sum_on_any_number_of_ranks(residuals):
    own, rest = gradient(0, 0), gradient(1, 0)
    for size in {gw.size(), 2, 5} - {1}:
        residuals.load(gw.SavedResiduals(1, size, {"w": own}, {"w": rest}))
        saved = residuals.save()
        if size != gw.size():
            share = (own + rest) / gw.size()
        else:
            share = own if gw.rank() == 1 else rest / (size - 1)
        np.testing.assert_allclose(saved.own["w"], share, rtol=1e-6)
        for _ in range(2):  # before the next step, and after it
            total = saved.own["w"] + saved.others.get("w", 0)
            np.testing.assert_allclose(total, own + rest, atol=1e-4)
            residuals.commit()
            saved = residuals.save()
        gw.barrier()


def test_a_rank_that_has_loaded_alone_saves_what_it_loaded(residuals):
    if gw.rank() == 0:
        loaded = {"w": held([4], others())}
        residuals.load(gw.SavedResiduals(0, gw.size(), {"w": gradient(4)}, loaded))
        assert_holds(residuals.save(), [4])


@pytest.mark.parametrize("root", [None, 0])
def test_gathered_residuals_differ_in_names_and_sizes_and_load_again(residuals, root):
    def state(rank):
        long = np.arange(700_000 * rank, dtype=np.float32)
        return {"w": gradient(0, rank), f"of {rank}": long, "z": gradient(1, rank)[:3]}

    residuals.load(gw.SavedResiduals(gw.rank(), gw.size(), state(gw.rank()), None))
    states = residuals.gather(root)
    kept = gw.size() if root in (None, gw.rank()) else 0
    np.testing.assert_equal(states, [state(rank) for rank in range(kept)])
    residuals.release()
    residuals.load_gathered([state(rank) for rank in range(gw.size())])
    assert_holds(residuals.save(), [0])


def test_bad_input_is_refused_and_changes_nothing(residuals):
    submit(residuals, 0).wait()
    residuals.commit()
    infinite = {"w": np.float32([np.inf])}
    for saved, complaint in [
        (gw.SavedResiduals(2, 2, {}, {}), "rank 2 of 2"),
        (gw.SavedResiduals(0, 9, infinite, {}), "inf or NaN"),
        (gw.SavedResiduals(0, 9, {"w": gradient(0)}, {"w": gradient(0)[:5]}), "40001 and 5"),
    ]:
        with pytest.raises(gw.InvalidArgument, match=complaint):
            residuals.load(saved)
    for weight in (-1, 2, np.nan):
        with pytest.raises(gw.InvalidArgument, match="from 0 to 1"):
            residuals.commit(weight)
    with pytest.raises(gw.InvalidArgument, match="root"):
        residuals.gather(gw.size())
    with pytest.raises(gw.InvalidArgument, match="letters"):
        gw.ResidualSet(gw.world, "a/b")
    assert_holds(residuals.save(), [0])
    residuals.close()
    with pytest.raises(gw.StateError, match="closed"):
        residuals.commit()


def test_names_that_never_return_are_refused_before_they_fill_the_memory():
    gw.release_compression_state()
    x = np.full(250_000, 0.3, np.float32)

    def train():
        for step in range(500):
            gw.allreduce(x, f"gradient {step}", compression="2bit:0.5")

    with pytest.raises(gw.InvalidArgument, match=r"never again.*the same name in every step"):
        train()
    names = [*gw.compression_state()]
    assert len(names) == 256
    # A name that returns no longer counts.
    assert gw.allreduce(x, names[0], op="average", compression="2bit:0.5")[0] == 0.5
    gw.allreduce(x, "one more", compression="2bit:0.5")
    gw.release_compression_state()


def test_tensors_of_two_sizes_that_share_a_name_are_refused():
    def train(sizes):
        for size in sizes:
            gw.allreduce(np.full(size, 0.3, np.float32), "shared", compression="2bit:0.5")

    train(size for size in range(1, 30) for _ in range(2))
    with pytest.raises(gw.InvalidArgument, match="a name of its own"):
        train([3, 4] * 10)
    gw.release_compression_state()
