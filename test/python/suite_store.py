"""KVStore's keys, rounds, rows, bad input and checkpoints, on NumPy arrays."""

import json
import resource
import signal
import struct
import threading
import zlib

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gradwire as gw

RANKS = (1, 2, 3)
pytest_plugins = ["store_fixtures"]


@pytest.fixture
def several_ranks():
    if gw.size() == 1:
        pytest.skip("needs several ranks")


def data(shape, seed, dtype=np.float32):
    return np.asarray(np.random.default_rng(seed).integers(-9, 10, shape)).astype(dtype)


def total(shape, seed=0, dtype=np.float32):
    return sum(data(shape, seed + rank, dtype) for rank in range(gw.size()))


@pytest.mark.parametrize("dtype", ["float32", "float16", "float64", "int32"])
def test_init_takes_rank_zeros_value_and_a_sum_replaces_it(kv, dtype):
    for key, shape in enumerate([(), (0,), (0, 4), (1,), (301, 1001)]):
        kv.init(key, data(shape, 100 + gw.rank(), dtype))
        assert_array_equal(kv.pull(key), data(shape, 100, dtype), strict=True)
        kv.push(key, data(shape, gw.rank(), dtype))
        assert_array_equal(kv.pull(key), total(shape, 0, dtype))


def test_init_is_exact_under_compression_and_pushes_are_compressed(kv):
    kv.set_gradient_compression({"type": "2bit", "threshold": 0.5})
    value = np.linspace(-1, 1, 50_000, dtype=np.float32)
    kv.init("w", value)
    assert_array_equal(kv.pull("w"), value)
    for gradient, sent in zip([0.4, 0.2, 0.2, 0.5], [0, 0.5, 0, 0.5], strict=True):
        assert_array_equal(kv.pushpull("w", np.full_like(value, gradient)), sent * gw.size())
    assert_array_equal(kv.pushpull("w", value * 0 + 1, compression="none"), gw.size())


def test_lists_outputs_and_strided_arrays(kv):
    kv.init([3, "3"], [np.zeros(7, np.float32), np.zeros(40_000, np.float32)])
    matrix = np.ones((40_000, 2), np.float32)
    matrix[:, 0] = data(40_000, gw.rank())
    values = [data(7, gw.rank()), matrix[:, 0]]
    results = kv.pushpull_async([3, "3"], values, out=values, priority=[0, 1]).wait()
    assert results[1] is values[1]
    assert_array_equal(matrix, np.stack([total(40_000), np.ones(40_000)], axis=1))
    assert_array_equal(kv.pull(["3", 3])[1], total(7))


def test_a_worker_runs_ahead_and_each_pull_has_its_own_round(kv):
    kv.init("w", np.zeros(30_000, np.float32))
    if gw.rank() != 0:
        gw.barrier()
    pulls = []
    for step in range(20):
        kv.push("w", data(30_000, 10 * step + gw.rank()))
        pulls.append(kv.pull_async("w", priority=step))
    if gw.rank() == 0:
        gw.barrier()
    for step, pull in enumerate(pulls):
        assert_array_equal(pull.wait(), total(30_000, 10 * step))


def test_threads_share_a_store_with_allreduce_and_collective_calls(kv):
    kv.init([0, 1], [np.zeros(9000, np.float32)] * 2)
    right = []

    def work(key):
        for step in range(20):
            pulled = kv.pushpull(key, data(9000, step + gw.rank()))
            right.append(np.array_equal(pulled, total(9000, step)))

    threads = [threading.Thread(target=work, args=(key,)) for key in (0, 1)]
    for thread in threads:
        thread.start()
    for step in range(5):
        kv.set_multipliers(0, lr=step)
        assert_array_equal(gw.allreduce(data(9000, gw.rank())), total(9000))
    for thread in threads:
        thread.join()
    assert right == [True] * 40


def test_joined_and_closed_workers_hold_no_round_up(kv):
    kv.set_optimizer("sgd", lr=1)
    kv.init("w", np.zeros(20_000, np.float32))
    down = np.full(20_000, -1, np.float32)
    for _ in range(2 + gw.rank()):
        kv.pushpull("w", down)
    gw.join()
    pushes = sum(2 + rank for rank in range(gw.size()))
    assert_array_equal(kv.pull("w"), pushes)
    assert_array_equal(kv.pushpull("w", down), pushes + gw.size())
    if gw.rank() == 0:
        assert_array_equal(kv.pushpull("w", down), pushes + gw.size() + 1)
    kv.close()
    gw.barrier()
    with pytest.raises(gw.StateError, match="closed"):
        kv.pull("w")


def test_an_async_store_applies_each_push_and_bounds_staleness():
    with gw.KVStore("async", staleness=1) as kv:
        kv.init("w", np.zeros(gw.size(), np.float32))
        mine = -np.eye(gw.size(), dtype=np.float32)[gw.rank()]
        with pytest.raises(gw.StateError, match="set_optimizer"):
            kv.push("w", mine)
        with pytest.raises(gw.InvalidArgument, match="sync"):
            kv.set_optimizer("sgd", clip_norm=1)
        kv.set_optimizer("sgd", lr=1)
        for step in range(1, 30):
            counts = kv.pushpull("w", mine)
            assert counts[gw.rank()] == step
            assert counts.min() >= step - 1


@pytest.mark.parametrize("table", [False, True])
def test_repeated_rows_are_summed_and_updated_once(kv, table):
    if table:
        kv.init_rows("emb", 6, 3)
    else:
        kv.init("emb", np.zeros((6, 3), np.float32))
    kv.set_optimizer("adagrad", lr=1, initial_accumulator_value=1)
    ids = [[3, 1, 3], [3], []][gw.rank()]
    kv.row_sparse_push("emb", ids, np.ones((len(ids), 3), np.float32))
    expected = np.zeros((6, 3))
    for row, gradient in ((1, 1), (3, min(gw.size(), 2) + 1)):
        expected[row] = -gradient / np.sqrt(1 + gradient**2)
    assert_allclose(kv.pull("emb"), expected, rtol=1e-6)


def test_rows_come_back_sorted_and_unique_from_keys_of_any_shape(kv):
    value = data((50, 7, 900), 0, np.float16)
    kv.init("w", value)
    ids, rows = kv.row_sparse_pull("w", np.array([[49, 3], [3, 20]], np.uint32).T)
    assert_array_equal(ids, np.array([3, 20, 49]), strict=True)
    assert_array_equal(rows, value[ids], strict=True)
    assert kv.row_sparse_pull("w", [])[1].shape == (0, 7, 900)

    kv.row_sparse_push("w", np.array([[20, 20]]), np.ones((1, 2, 7, 900), np.float16))
    value[20] = 2 * gw.size()
    assert_array_equal(kv.pull("w"), value)


def test_a_table_can_be_exported_and_otherwise_only_its_rows_travel(kv):
    kv.init_rows("emb", rows=20_000, width=64, init="normal:0.01", seed=5)
    whole = kv.pull("emb")
    assert whole.std() == pytest.approx(0.01, rel=0.01)
    gw.barrier()
    before = gw.stats()["bytes_sent"]
    ids, rows = kv.row_sparse_pull("emb", np.arange(300))
    gw.barrier()
    assert gw.stats()["bytes_sent"] - before < 300 * 256
    assert_array_equal(rows, whole[ids])
    assert_array_equal(kv.pushpull("emb", data(whole.shape, gw.rank())), total(whole.shape))


def test_bad_input_is_refused_and_changes_nothing(kv):
    value = data((4, 2), 0)
    kv.init("w", value)
    kv.init_rows("emb", 4, 2)
    row = np.ones((1, 2), np.float32)
    for complaint, call in [
        ("integers", lambda: kv.row_sparse_push("emb", [1.0], row)),
        ("-1 is out of range", lambda: kv.row_sparse_push("emb", [-1], row)),
        ("4 is out of range", lambda: kv.row_sparse_pull("emb", [0, 4])),
        ("out of range", lambda: kv.row_sparse_pull("emb", np.array([2**63], np.uint64))),
        (r"\[1, 2\]", lambda: kv.row_sparse_push("emb", [1], np.ones((1, 3), np.float32))),
        ("dense pushes", lambda: kv.row_sparse_push("emb", [1], row, compression="2bit")),
        ("dense pushes", lambda: kv.set_gradient_compression("2bit", keys="emb")),
        ("no key 'v'", lambda: kv.push(["w", "v"], [value + 1, value])),
        ("twice", lambda: kv.push(["w", "w"], [value + 1, value])),
        ("as many values", lambda: kv.push(["w"], [value, value])),
        ("float64", lambda: kv.push("w", value.astype(np.float64))),
        ("shape", lambda: kv.pushpull("w", value + 1, out=row)),
        ("read-only", lambda: kv.pull("w", out=np.broadcast_to(row, (4, 2)))),
        ("already", lambda: kv.init("w", value + 1)),
        ("integer", lambda: kv.init(1.5, value)),
        ("negative", lambda: kv.init_rows("t", -1, 2)),
        ("memory", lambda: kv.init_rows("t", 2**44, 1024)),
        ("normal", lambda: kv.init_rows("t", 1, 2, "gauss:1")),
        ("no option 'betas'", lambda: kv.set_optimizer("sgd", betas=(0.9, 0.99))),
        ("nan", lambda: kv.set_optimizer("sgd", lr=float("nan"))),
        ("sync", lambda: gw.KVStore("dist")),
        ("async", lambda: gw.KVStore("sync", staleness=1)),
    ]:
        with pytest.raises(gw.InvalidArgument, match=complaint):
            call()
    assert list(kv.keys()) == ["w", "emb"]
    assert_array_equal(kv.pull("w"), value)
    assert_array_equal(kv.pushpull("emb", None), 0)


@pytest.mark.usefixtures("several_ranks")
def test_collective_calls_that_differ_fail_on_every_rank(kv):
    first = gw.rank() == 0
    with pytest.raises(gw.MismatchError, match=r"rank 0 called init\('w'.*\[2, 3\].*\[3, 2\]"):
        kv.init("w", np.zeros((2, 3) if first else (3, 2)))
    with pytest.raises(gw.MismatchError, match=r"set_optimizer.*init_rows"):
        kv.set_optimizer("sgd") if first else kv.init_rows("w", 1, 1)
    with pytest.raises(gw.MismatchError, match=r"sync.*async"):
        gw.KVStore("sync" if first else "async")
    kv.init("w", np.ones(1))
    if first:
        with pytest.raises(gw.PeerError, match="closed the store"):
            kv.set_optimizer("sgd")


def test_the_rate_changes_on_every_shard_from_one_round_on(kv):
    kv.init(["a", "b", "c"], [np.zeros(n, np.float32) for n in (1, 1, 50_000)])
    schedule = {"type": "exponential", "decay_steps": 1, "decay_rate": 0.5}
    kv.set_optimizer("sgd", lr=1, rescale_grad=1 / gw.size(), schedule=schedule)
    kv.set_multipliers("b", lr=2)
    for rate in (1, 1, 8, 0, 0):
        kv.set_learning_rate(rate)
        kv.push_async(["a", "b", "c"], [np.full(n, -1, np.float32) for n in (1, 1, 50_000)])
    for key, factor in (("a", 1), ("b", 2), ("c", 1)):
        assert_allclose(kv.pull(key), factor * (1 + 0.5 + 2), rtol=1e-6)


def test_the_norm_spans_shards(kv):
    kv.init(["a", "b"], [np.zeros(1, np.float32)] * 2)
    kv.set_optimizer("sgd", lr=1, clip_norm=1)
    gradients = [np.float32([value / gw.size()]) for value in (3, 4)]
    assert_allclose(kv.pushpull(["a", "b"], gradients), [[-3 / 5], [-4 / 5]], rtol=1e-5)


def train(kv, steps):
    for step in steps:
        gradient = data(9000, step + gw.rank()) / 10
        kv.push(["w", 1], [gradient, gradient[:5].astype(np.float16)])
        kv.row_sparse_push("emb", [step, gw.rank()], data((2, 8), step))
    return kv.pull(["w", 1, "emb"])


def prepare(kv):
    kv.init(["w", 1], [data(9000, 0), data(5, 0, np.float16)])
    kv.init_rows("emb", 11, 8, "uniform:1")
    kv.set_optimizer("adam", lr=0.1, schedule={"type": "cosine", "decay_steps": 6})
    kv.set_multipliers("emb", lr=0.5)
    kv.set_gradient_compression("2bit:0.5")


@pytest.mark.parametrize("fresh", [False, True])
def test_training_resumes_with_the_same_bits(kv, folder, fresh):
    prepare(kv)
    train(kv, range(2))
    kv.set_learning_rate(0.05)
    kv.set_gradient_compression("topk:0.4", keys=[1])
    kv.save(folder / "new" / "checkpoint")
    expected = train(kv, range(2, 4))
    with gw.KVStore() as other:
        resumed = other if fresh else kv
        resumed.load(folder / "new" / "checkpoint")
        for value, wanted in zip(train(resumed, range(2, 4)), expected, strict=True):
            assert_array_equal(value, wanted, strict=True)


def test_the_files_are_plain_safetensors_as_the_manual_describes(kv, folder):
    kv.init_rows("emb", 11, 8, "uniform:1")
    kv.save(folder)
    manifest = json.loads((folder / "manifest.json").read_text())
    name = f"generation-{manifest['generation']}/shard-{gw.rank()}.safetensors"
    content = (folder / name).read_bytes()
    assert manifest["shards"][gw.rank()] == {"bytes": len(content), "crc32": zlib.crc32(content)}
    (length,) = struct.unpack_from("<Q", content)
    entry = json.loads(content[8 : 8 + length])["0.values"]
    assert (entry["dtype"], entry["data_offsets"]) == ("F32", [0, len(content) - 8 - length])
    rows = np.frombuffer(content, np.float32, offset=8 + length).reshape(entry["shape"])
    assert_array_equal(rows, kv.pull("emb")[gw.rank() :: gw.size()])


def test_a_full_disk_on_one_rank_leaves_the_previous_checkpoint(kv, folder):
    prepare(kv)
    saved = train(kv, range(1))
    kv.save(folder)
    train(kv, range(1, 2))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    if gw.rank() == gw.size() - 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(gw.CheckpointError, match=f"shard-{gw.size() - 1}.* cannot be written"):
            kv.save(folder)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    kv.load(folder)
    assert_array_equal(kv.pull("w"), saved[0])
    assert sorted(path.name for path in folder.iterdir()) == ["generation-1", "manifest.json"]


def test_a_checkpoint_that_does_not_fit_or_is_damaged_changes_nothing(kv, folder):
    prepare(kv)
    kv.save(folder)
    with gw.KVStore() as other:
        other.init("w", np.zeros(3, np.float32))
        with pytest.raises(gw.CheckpointError, match=r"'w'.*\[9000\].*\[3\]"):
            other.load(folder)
        assert list(other.keys()) == ["w"]

    trained = train(kv, range(1))
    last = folder / "generation-1" / f"shard-{gw.size() - 1}.safetensors"
    if gw.rank() == 0:
        last.write_bytes(last.read_bytes()[:-1] + b"!")
    with pytest.raises(gw.CheckpointError, match=f"{last.name} is corrupt"):
        kv.load(folder)
    assert_array_equal(kv.pull("w"), trained[0])


def contents(folder):
    gw.barrier()
    found = {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}
    gw.barrier()
    return found


@pytest.mark.parametrize(
    ("held", "complaint"),
    [
        ("another key", "'w'"),
        ("another shape", "'w'"),
        ("a newer format", "version 99"),
        ("a damaged manifest", "corrupt"),
    ],
)
def test_a_save_replaces_what_it_would_lose_only_when_told_to(kv, folder, held, complaint):
    kv.init("w", data(3, 0))
    kv.save(folder)
    manifest = folder / "manifest.json"
    if gw.rank() == 0 and held == "a newer format":
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 99}))
    if gw.rank() == 0 and held == "a damaged manifest":
        manifest.write_text(manifest.read_text()[:-9])
    before = contents(folder)
    with gw.KVStore() as other:
        other.init("v" if held == "another key" else "w", data(3 + (held == "another shape"), 1))
        with pytest.raises(gw.CheckpointError, match=f"{complaint}.*overwrite"):
            other.save(folder)
        assert contents(folder) == before
        other.save(folder, overwrite=True)
        other.init("more", data(1, 0))
        other.save(folder)
        other.load(folder)


def test_a_load_that_would_leave_keys_as_they_are_names_them(kv, folder):
    kv.init("old.w", data(3, 0))
    kv.save(folder)
    with gw.KVStore() as other:
        other.init("new.w", data(3, 1))
        with pytest.raises(gw.CheckpointError, match=r"lacks .*'new\.w', and has 'old\.w'"):
            other.load(folder)
        assert list(other.keys()) == ["new.w"]
        other.load(folder, strict=False)
        assert_array_equal(other.pull(["old.w", "new.w"]), [data(3, 0), data(3, 1)])


def test_a_folder_with_a_nul_in_its_name_is_refused(kv, folder):
    with pytest.raises(gw.InvalidArgument, match="NUL"):
        kv.save(f"{folder}/x\0y")
    assert contents(folder) == {}


@pytest.mark.usefixtures("several_ranks")
def test_a_save_after_a_dropped_round_raises_its_error_once(kv, folder):
    kv.init(["a", "b"], [np.zeros(1, np.float32)] * 2)
    kv.set_optimizer("sgd", lr=1, clip_norm=1)
    for keys in [["a", "b"]] if gw.rank() == 0 else [["a"], ["b"]]:
        kv.push(keys, [np.ones(1, np.float32)] * len(keys))
    with pytest.raises(gw.MismatchError, match="was dropped"):
        kv.save(folder)
    assert contents(folder) == {}
    kv.save(folder)


@pytest.mark.usefixtures("several_ranks")
def test_a_save_in_mid_round_is_refused(kv, folder):
    kv.init("w", np.zeros(1))
    if gw.rank() == 0:
        kv.push("w", np.ones(1))
    with pytest.raises(gw.MismatchError, match="'w', rank 0 made 1"):
        kv.save(folder)
