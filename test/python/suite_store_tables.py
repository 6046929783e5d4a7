"""Unbounded tables against a dictionary, keys' own optimizers, pretrained rows and exports."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors import safe_open
from safetensors.numpy import load_file

import gradwire as gw
from table_model import DictionaryTable, train_beside

RANKS = (1, 2, 3)
pytest_plugins = ["store_fixtures"]

EXTREMES = [-(2**63), -1, 0, 2**40, 2**63 - 1]


def ones(ids, width=2, dtype=np.float32):
    return np.ones((len(ids), width), dtype)


@pytest.mark.parametrize(
    "limits",
    [
        {},
        {"admit_after": 3},
        {"evict_after_rounds": 2},
        {"max_rows": 70},
        {"admit_after": 2, "evict_after_rounds": 4, "max_rows": 60},
    ],
    ids=str,
)
def test_an_unbounded_table_follows_a_dictionary(kv, limits):
    kv.init_rows("t", None, 5, "normal:1", seed=3, **limits)
    kv.set_optimizer("rowwise_adagrad", lr=0.5, keys=["t"])
    model = DictionaryTable(**limits)
    train_beside(kv, model, range(14))
    assert (model.evicted > 0) == bool(limits.keys() - {"admit_after"})


def test_a_first_value_depends_on_the_seed_and_the_id_and_a_pull_changes_nothing(kv):
    kv.init_rows("any", None, 4, "uniform:1", seed=9, zero_row=-1)
    kv.init_rows("fixed", 50, 4, "uniform:1", seed=9)
    ids, rows = kv.row_sparse_pull("any", [7, *EXTREMES, 7])
    assert ids.tolist() == sorted([7, *EXTREMES])
    assert len(np.unique(rows, axis=0)) == 6
    assert not rows[1].any()
    assert_array_equal(rows[3], kv.pull("fixed")[7])
    assert kv.row_counts("any") == (0, 0, 0)
    assert kv.row_counts("fixed") == (50, 50, 0)
    assert kv.keys()["any"] == ("float32", (None, 4), True)


def test_an_unsigned_hash_is_the_id_with_its_bits(kv):
    kv.init_rows("t", None, 2, dtype="float16")
    kv.row_sparse_push("t", np.array([2**64 - 1, 2**63], np.uint64), ones("ab", dtype=np.float16))
    ids, rows = kv.row_sparse_pull("t", [2**63, -1, 5])
    assert ids.tolist() == [-(2**63), -1, 5]
    assert rows[:, 0].tolist() == [gw.size(), gw.size(), 0]


def test_several_tables_are_pulled_in_one_call(kv):
    kv.init_rows("a", None, 2, "normal:1")
    kv.init_rows(5, 9, 3, "normal:1")
    together = kv.row_sparse_pull(["a", 5, "a"], [[-4, 2], [8], []])
    for (ids, rows), key in zip(together, ["a", 5, "a"], strict=True):
        assert_array_equal(rows, kv.row_sparse_pull(key, ids)[1])
    assert [len(ids) for ids, _ in together] == [2, 1, 0]


def test_bad_input_names_the_table_and_loses_no_row(kv):
    kv.init_rows("users", None, 2, max_rows=4)
    kv.row_sparse_push("users", [1, 2, 3, 4], ones("abcd"))
    for call in (
        lambda: kv.pull("users"),
        lambda: kv.push("users", ones("")),
        lambda: kv.pushpull("users", None),
        lambda: kv.row_sparse_pull("users", [1.5]),
        lambda: kv.row_sparse_pull("users", ["alice"]),
        lambda: kv.row_sparse_pull("users", [2**64]),
        lambda: kv.row_sparse_push("users", np.array([True]), ones("a")),
        lambda: kv.set_row_limits("users", max_rows=0),
        lambda: kv.init_rows("users 2", 10, 2, admit_after=2),
        lambda: kv.init_rows("users 2", None, 0),
    ):
        with pytest.raises(gw.InvalidArgument, match="'users"):
            call()

    kv.row_sparse_push("users", [4, 5, 6, 7, 8], ones("abcde"))
    with pytest.raises(gw.InvalidArgument, match=r"'users'.* 5 ids are more than max_rows"):
        kv.row_counts("users")
    assert kv.row_ids("users").tolist() == [1, 2, 3, 4]
    assert (kv.row_sparse_pull("users", [1, 4])[1] == gw.size()).all()

    kv.set_row_limits("users", max_rows=6)
    kv.row_sparse_push("users", [4, 5, 6, 7, 8], ones("abcde"))
    assert kv.row_ids("users").tolist() == [3, 4, 5, 6, 7, 8]


def test_a_limit_that_is_set_later_drops_by_the_ages_so_far(kv):
    kv.init_rows("t", None, 2)
    for ids in ([9, 1], [5], [3, 9]):
        kv.row_sparse_push("t", ids, ones(ids))
    kv.set_row_limits("t", max_rows=3)
    kv.push("t", None)
    assert kv.row_ids("t").tolist() == [3, 5, 9]


def test_an_async_table_stays_within_its_limit_and_keeps_what_is_in_use():
    with gw.KVStore("async") as kv:
        kv.set_optimizer("sgd", lr=1)
        kv.init_rows("t", None, 2, max_rows=100)
        for step in range(30):
            ids = [-1, *range(1000 * gw.rank() + 10 * step, 1000 * gw.rank() + 10 * step + 10)]
            kv.row_sparse_push("t", ids, ones(ids))
            assert kv.row_counts("t").held <= 100
        gw.barrier()
        assert kv.row_counts("t") == (100, 1 + 300 * gw.size(), 300 * gw.size() - 99)
        assert kv.row_sparse_pull("t", [-1])[1][0, 0] == -30 * gw.size()


def test_keys_keep_their_own_optimizer_and_schedule(kv, folder):
    kv.init(["w", "v"], [np.zeros(3, np.float32)] * 2)
    kv.init_rows("t", 4, 2)
    halving = {"type": "exponential", "decay_steps": 1, "decay_rate": 0.5}
    kv.set_optimizer(
        "rowwise_adagrad", lr=1, rescale_grad=1 / gw.size(), schedule=halving, keys="t"
    )
    kv.set_optimizer("sgd", lr=1, rescale_grad=1 / gw.size())
    kv.set_learning_rate(3, keys=["v"])
    kv.set_learning_rate(2)

    def step(store):
        store.push(["w", "v"], [np.ones(3, np.float32)] * 2)
        store.row_sparse_push("t", [2], np.array([[1, 7]], np.float32))
        return store.pull("w")[0], store.pull("v")[0], *store.pull("t")[2]

    assert_allclose(step(kv), [-2, -3, -1 / 5, -7 / 5], rtol=1e-6)
    assert [kv.learning_rate(key) for key in "wvt"] == [2, 3, 0.5]
    assert (kv.optimizer()["type"], kv.optimizer("t")["type"]) == ("sgd", "rowwise_adagrad")
    kv.save(folder)
    second = step(kv)
    assert_allclose(second[3], -7 / 5 - 0.5 * 7 / 50**0.5, rtol=1e-6)
    with gw.KVStore() as other:
        other.init_rows("t", 4, 2)
        other.set_optimizer("adam", keys=["t"])
        other.load(folder)
        assert step(other) == second


def test_clip_norm_spans_the_keys_that_have_one(kv):
    kv.init(["a", "b", "free"], [np.zeros(1, np.float32)] * 3)
    kv.set_optimizer("sgd", lr=1, rescale_grad=1 / gw.size())
    kv.set_optimizer("sgd", lr=1, rescale_grad=1 / gw.size(), clip_norm=1, keys=["a"])
    kv.set_optimizer("sgd", lr=1, rescale_grad=2 / gw.size(), clip_norm=1, keys=["b"])
    gradients = [np.array([value], np.float32) for value in (3, 2, 100)]
    assert_allclose(np.ravel(kv.pushpull(["a", "b", "free"], gradients)), [-0.6, -0.8, -100], 1e-5)


def test_rowwise_adagrad_refuses_a_dense_key(kv):
    kv.init("w", np.zeros((2, 2), np.float32))
    with pytest.raises(gw.InvalidArgument, match="'w' is a dense key"):
        kv.set_optimizer("rowwise_adagrad", keys=["w"])
    kv.set_optimizer("rowwise_adagrad")
    with pytest.raises(gw.InvalidArgument, match="'w' is a dense key"):
        kv.push("w", ones("ab"))


def test_a_table_starts_from_a_pretrained_weight(kv):
    weight = np.arange(12, dtype=np.float16).reshape(3, 4).T
    kv.init_rows("whole", 4, 3, weight=weight)
    kv.init_rows("some", 9, 3, weight=weight, weight_ids=[8, 0, 3, 4])
    kv.init_rows("any", None, 3, weight=weight, weight_ids=[-7, 2, 2**50, 2**60])
    assert_array_equal(kv.pull("whole"), weight, strict=True)
    assert_array_equal(kv.pull("some")[[8, 0, 3, 4, 1]], [*weight, [0, 0, 0]])
    assert_array_equal(kv.row_sparse_pull("any", kv.row_ids("any"))[1], weight)
    for rows, options, complaint in (
        (5, {}, "shape"),
        (None, {"weight_ids": [1, 2, 3, 1]}, "1 twice"),
        (None, {"max_rows": 3}, "max_rows"),
    ):
        with pytest.raises(gw.InvalidArgument, match=f"'bad'.*{complaint}"):
            kv.init_rows("bad", rows, 3, weight=weight, **options)
    if gw.size() > 1:
        with pytest.raises(gw.MismatchError, match="checksum"):
            kv.init_rows("bad", 4, 3, weight=weight + gw.rank())
    assert "bad" not in kv.keys()  # noqa: SIM118


def test_one_rank_exports_the_values_as_safetensors(kv, tmp_path):
    ids = np.random.default_rng(0).integers(-(2**63), 2**63 - 1, 90_000)
    weight = np.arange(len(ids) * 64, dtype=np.float32).reshape(-1, 64)
    kv.init_rows("any", None, 64, weight=weight, weight_ids=ids)
    kv.init_rows("empty", None, 2)
    kv.init_rows(3, 11, 3, "normal:1", dtype="float16")
    kv.init(["layer.bias", "3.weight"], [np.arange(5.0), np.zeros(1)])
    if gw.rank() != gw.size() - 1:
        return
    path = tmp_path / "values.safetensors"
    kv.export_values(path, ["layer.bias", 3, "any", "empty"])
    with pytest.raises(gw.InvalidArgument, match=r"two tensors named '3\.weight'"):
        kv.export_values(path)
    with pytest.raises(gw.CheckpointError, match="No such file"):
        kv.export_values(tmp_path / "missing" / "file", 3)
    assert [*tmp_path.iterdir()] == [path]
    saved = load_file(path)
    assert_array_equal(saved.pop("any.ids"), np.sort(ids))
    assert_array_equal(saved.pop("any.weight"), weight[np.argsort(ids)])
    assert_array_equal(saved.pop("3.weight"), kv.pull(3), strict=True)
    assert {name: each.shape for name, each in saved.items()} == {
        "layer.bias": (5,),
        "empty.ids": (0,),
        "empty.weight": (0, 2),
    }
    with safe_open(path, "numpy") as file:
        assert file.metadata() == {"format": "gradwire-values", "version": "1"}


def test_a_load_replaces_the_rows_that_a_table_has_gained(kv, folder):
    kv.init_rows("t", None, 2)
    kv.row_sparse_push("t", [1, 2], ones("ab"))
    kv.save(folder)
    kv.row_sparse_push("t", [2, 3], 5 * ones("ab"))
    kv.set_row_limits("t", max_rows=2)
    kv.load(folder)
    assert kv.row_sparse_pull("t", [1, 2, 3])[1][:, 0].tolist() == [gw.size(), gw.size(), 0]
    kv.row_sparse_push("t", [7], ones("a"))
    assert kv.row_ids("t").tolist() == [2, 7], "the saved table had no limits, so these stay"
    with gw.KVStore() as other:
        other.init_rows("t", 4, 2)
        with pytest.raises(gw.CheckpointError, match="'t' is an unbounded float32 table"):
            other.load(folder)


def test_pushes_that_outnumber_the_shared_cells_all_arrive(kv):
    values = np.arange(5 << 20, dtype=np.float32) % 99_991
    kv.init("w", np.zeros_like(values))
    if gw.rank() == 0:
        gw.barrier()  # the others' pushes wait on the shards meanwhile
    pushed = kv.push_async("w", values * (gw.rank() + 1))
    if gw.rank() != 0:
        pushed.wait()
        gw.barrier()
    assert_array_equal(kv.pull("w"), values * sum(range(gw.size() + 1)))


def test_a_limit_that_is_lowered_a_long_way_keeps_the_newest_rows():
    with gw.KVStore("sync") as kv:
        kv.init_rows("t", None, 1)
        for ids in np.arange(300_000).reshape(3, -1):
            kv.row_sparse_push("t", ids, np.ones((len(ids), 1), np.float32))
        kv.set_row_limits("t", max_rows=5)
        kv.row_sparse_push("t", [0, -1], np.float32([[2], [3]]))
        ids = kv.row_ids("t")
        assert ids.tolist() == [-1, 0, 299_997, 299_998, 299_999]
        assert (kv.row_sparse_pull("t", ids)[1][:, 0] / gw.size()).tolist() == [3, 2, 1, 1, 1]


def test_an_asynchronous_row_expires_only_with_a_whole_round():
    with gw.KVStore("async") as kv:
        kv.set_optimizer("sgd", lr=1)
        kv.init_rows("t", None, 1, evict_after_rounds=1)
        for turn in [*range(gw.size())] * 3:
            if turn == gw.rank():
                kv.row_sparse_push("t", [turn], np.float32([[1]]))
                assert kv.row_counts("t").evicted == 0
            gw.barrier()
