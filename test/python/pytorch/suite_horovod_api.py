"""Horovod's collectives, their gradients, process sets, and the broadcasts of a model."""

import inspect
import json
import pathlib
import pickle
import threading

import numpy as np
import pytest
import torch
from torch import nn
from toy_training import assert_same_bits, seeded

import gradwire as gw
import gradwire.torch as hvd

RANKS = (1, 3)

DTYPES = [torch.uint8, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float64]


@pytest.fixture
def several_ranks():
    if hvd.size() == 1:
        pytest.skip("needs several ranks")


def data(rank=None, shape=(6, 4), dtype=torch.float32, seed=0):
    rank = hvd.rank() if rank is None else rank
    return torch.randint(1, 6, shape, generator=seeded(100 * seed + rank)).to(dtype)


def everyone(**keywords):
    return torch.stack([data(rank, **keywords) for rank in range(hvd.size())])


def test_queries():
    hvd.init()
    assert hvd.is_initialized() and hvd.is_homogeneous() and hvd.mpi_built() and hvd.mpi_enabled()
    assert (hvd.local_rank(), hvd.local_size()) == (hvd.rank(), hvd.size())
    assert (hvd.cross_rank(), hvd.cross_size()) == (0, 1)
    assert not (hvd.gloo_built() or hvd.gloo_enabled() or hvd.ddl_built() or hvd.rocm_built())
    assert hvd.global_process_set.ranks == list(range(hvd.size()))


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (hvd.allreduce, "tensor average name compression op prescale_factor postscale_factor"),
        (hvd.allreduce_async_, "tensor average name op prescale_factor postscale_factor"),
        (hvd.reducescatter, "tensor name compression op process_set prescale_factor"),
        (hvd.broadcast_object, "obj root_rank name process_set"),
        (hvd.DistributedOptimizer, "optimizer named_parameters compression"),
    ],
)
def test_arguments_come_in_horovods_order(function, arguments):
    assert " ".join(inspect.signature(function).parameters).startswith(arguments)


def test_what_is_not_offered_says_so():
    with pytest.raises(ValueError, match="does not offer Adasum"):
        hvd.allreduce(data(), op=hvd.Adasum)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("op", "reduce"),
    [(hvd.Sum, torch.sum), (hvd.Min, torch.amin), (hvd.Max, torch.amax), (hvd.Product, torch.prod)],
)
def test_allreduce_in_every_form(dtype, op, reduce):
    expected, mine = reduce(everyone(), 0).to(dtype), data(dtype=dtype)
    assert_same_bits(hvd.allreduce(mine, op=op), expected)
    assert_same_bits(hvd.synchronize(hvd.allreduce_async(mine, name="x", op=op)), expected)
    assert_same_bits(hvd.grouped_allreduce([mine, mine[0]], op=op), [expected, expected[0]])
    assert_same_bits(mine, data(dtype=dtype))
    assert hvd.allreduce_(mine, op=op) is mine
    assert_same_bits(mine, expected)
    pair = [data(dtype=dtype), data(dtype=dtype)[1]]
    hvd.grouped_allreduce_(pair, name="pair", op=op)
    assert_same_bits(pair, [expected, expected[1]])


def test_allreduce_averages_scales_and_compresses():
    torch.testing.assert_close(hvd.allreduce(data()), everyone().mean(0))
    with pytest.warns(DeprecationWarning):
        assert_same_bits(hvd.allreduce(data(), average=False), everyone().sum(0))
    with pytest.raises(ValueError, match="not both"):
        hvd.allreduce(data(), average=True, op=hvd.Sum)
    factors = {"op": hvd.Sum, "prescale_factor": 0.5, "postscale_factor": 3}
    assert_same_bits(hvd.allreduce(data(), **factors), everyone().sum(0) * 1.5)
    integers = hvd.allreduce(data(dtype=torch.int64), **factors)
    assert_same_bits(integers, (everyone(dtype=torch.int64) // 2).sum(0) * 3)
    for dtype in (torch.float32, torch.float64):
        rough = data(dtype=dtype) + 1e-4
        total = hvd.allreduce(rough, op=hvd.Sum, compression=hvd.Compression.fp16)
        assert_same_bits(total, everyone(dtype=dtype).sum(0))


def test_any_strides_and_complex_numbers():
    matrix, expected = data(), data()
    hvd.allreduce_(matrix[:, 1], op=hvd.Sum)
    expected[:, 1] = everyone().sum(0)[:, 1]
    assert_same_bits(matrix, expected)

    images = data(shape=(2, 3, 3, 3))
    if hvd.rank() == 0:
        images = images.contiguous(memory_format=torch.channels_last)
    assert_same_bits(hvd.allreduce(images, op=hvd.Sum), everyone(shape=(2, 3, 3, 3)).sum(0))
    assert_same_bits(hvd.allgather(data().t()), everyone().transpose(1, 2).flatten(0, 1))
    assert_same_bits(hvd.allreduce(data() * 1j, op=hvd.Sum), everyone().sum(0) * 1j)
    assert_same_bits(hvd.allgather(data() * 1j), everyone().flatten(0, 1) * 1j)


def test_poll_tells_whether_the_others_have_come(several_ranks):
    if hvd.rank() == 0:
        handle = hvd.allreduce_async(data(), name="late")
        assert not hvd.poll(handle)
    hvd.barrier()
    if hvd.rank() != 0:
        handle = hvd.allreduce_async(data(), name="late")
    hvd.synchronize(handle)
    assert hvd.poll(handle)


def test_sparse_allreduce():
    def sparse(rank):
        return (data(rank) * (data(rank, seed=1) > 3) * (rank != 1)).to_sparse()

    expected = sum(sparse(rank).to_dense() for rank in range(hvd.size())) / hvd.size()
    handle = hvd.sparse_allreduce_async(sparse(hvd.rank()), "sparse", hvd.Average)
    torch.testing.assert_close(handle().to_dense(), expected)


def test_allgather_and_its_gradient():
    def rows(rank):
        return data(rank, shape=(rank + 1, 2))

    mine = rows(hvd.rank()).requires_grad_()
    gathered, scalars = hvd.grouped_allgather([mine, torch.tensor(hvd.rank())])
    assert_same_bits(gathered.detach(), torch.cat([rows(rank) for rank in range(hvd.size())]))
    assert scalars.tolist() == list(range(hvd.size()))
    gathered.backward(data(shape=gathered.shape, seed=1))
    start = sum(range(hvd.rank() + 1))
    average = everyone(shape=gathered.shape, seed=1).mean(0)
    torch.testing.assert_close(mine.grad, average[start : start + len(mine)])


def test_allreduce_and_broadcast_have_gradients():
    mine, root = data().requires_grad_(), hvd.size() - 1
    hvd.allreduce(mine, op=hvd.Sum, postscale_factor=2).backward(data(seed=1))
    assert_same_bits(mine.grad, 2 * everyone(seed=1).sum(0))
    mine.grad = None
    copied = hvd.broadcast(mine, root)
    assert_same_bits(copied.detach(), data(root))
    copied.backward(data(seed=1))
    torch.testing.assert_close(mine.grad, everyone(seed=1).mean(0) * (hvd.rank() == root))
    assert_same_bits(hvd.broadcast_(data(), root), data(root))


def test_alltoall_and_its_gradient():
    rank, size = hvd.rank(), hvd.size()
    assert_same_bits(hvd.alltoall(data()), everyone().chunk(size, 1)[rank].flatten(0, 1))

    splits = torch.arange(size) + rank
    mine = torch.arange(size).repeat_interleave(splits).add(10.0 * rank).requires_grad_()
    received, counts = hvd.alltoall(mine, splits)
    assert_same_bits(counts, splits.int())
    assert_same_bits(received.detach(), torch.arange(size).repeat_interleave(splits) * 10.0 + rank)
    received.backward(received.detach())
    assert_same_bits(mine.grad, mine.detach())


@pytest.mark.parametrize("op", [hvd.Sum, hvd.Average])
def test_reducescatter_and_its_gradient(op):
    size = hvd.size()
    mine = data(shape=(7, 2)).requires_grad_()
    total = everyone(shape=(7, 2)).sum(0) / (size if op == hvd.Average else 1)
    (share,) = hvd.grouped_reducescatter([mine], op=op)
    torch.testing.assert_close(share.detach(), total.tensor_split(size)[hvd.rank()])
    share.backward(share.detach())
    torch.testing.assert_close(mine.grad, total * (size if op == hvd.Sum else 1))
    with pytest.raises(ValueError, match="reducescatter cannot be compressed with topk"):
        hvd.reducescatter(mine, compression="topk")


def test_the_timeline_has_what_ran_between_start_and_stop(tmp_path):
    hvd.start_timeline(tmp_path / "trace.json", mark_cycles=True)
    hvd.allreduce(data(), name="traced")
    hvd.stop_timeline()
    hvd.allreduce(data(), name="afterwards")
    if hvd.rank() == 0:
        trace = repr(json.loads((tmp_path / "trace.json").read_text()))
        assert "traced" in trace and "afterwards" not in trace


def test_objects():
    assert hvd.broadcast_object({"from": hvd.rank()}, hvd.size() - 1) == {"from": hvd.size() - 1}
    assert hvd.allgather_object("x" * hvd.rank()) == ["x" * rank for rank in range(hvd.size())]
    with pytest.raises(ValueError, match="rank 0 cannot be pickled"):
        hvd.broadcast_object(threading.Lock())


def test_a_mismatch_is_horovods_error_and_the_next_call_works(several_ranks):
    with pytest.raises(hvd.HorovodInternalError, match="odd one"):
        hvd.allreduce(torch.ones(2, 3) if hvd.rank() else torch.ones(3, 2), name="odd one")
    assert_same_bits(hvd.allreduce(data(), op=hvd.Sum), everyone().sum(0))


def test_process_sets(several_ranks):
    pair = hvd.ProcessSet([2, 1])
    assert (pair.size(), pair.rank(), pair.included()) == (None, None, None)
    hvd.init(process_sets=[pair])
    assert (pair.size(), pair.rank(), pair.process_set_id) == (2, hvd.rank() - 1, 1)
    with pytest.raises(ValueError, match="exists already"):
        hvd.add_process_set([1, 2])

    waiting = hvd.allreduce_async(data(), name="x") if hvd.rank() < 2 else None
    if pair.included():  # makes progress while the global set waits for rank 2
        total = hvd.allreduce(data(), name="x", op=hvd.Sum, process_set=pair)
        assert_same_bits(total, data(1) + data(2))
        assert_same_bits(hvd.broadcast(data(), root_rank=2, process_set=pair), data(2))
        assert hvd.broadcast_object(hvd.rank(), 1, process_set=pair) == 1
        with pytest.raises(ValueError, match="root rank 0 is not among"):
            hvd.broadcast(data(), root_rank=0, process_set=pair)
    else:
        with pytest.raises(gw.Error, match="member"):
            hvd.allreduce(data(), process_set=pair)
    hvd.synchronize(waiting or hvd.allreduce_async(data(), name="x"))

    assert hvd.remove_process_set(pair) and pair.size() is None
    assert not hvd.remove_process_set(pair) and not hvd.remove_process_set(hvd.global_process_set)


def test_a_split_communicator_gives_each_rank_its_own_set(several_ranks):
    mpi = pytest.importorskip("mpi4py.MPI")
    assert hvd.mpi_threads_supported()
    half = hvd.add_process_set(hvd.ProcessSet(mpi.COMM_WORLD.Split(hvd.rank() % 2)))
    assert hvd.allgather_object(hvd.rank(), process_set=half) == [[0, 2], [1]][hvd.rank() % 2]
    hvd.shutdown()
    hvd.init(comm=half.ranks)
    assert hvd.size() == len(half.ranks) and half.size() is None
    hvd.shutdown()
    hvd.init()


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64])
def test_an_integer_average_is_cut_towards_zero_as_horovods_is(dtype):
    size = hvd.size()
    whole = torch.tensor([-55, 55, -1] * size, dtype=dtype)
    mine, expected = whole * (hvd.rank() == 0), (whole / size).trunc().to(dtype)
    assert_same_bits(hvd.allreduce(mine), expected)
    assert_same_bits(hvd.reducescatter(mine), expected[:3])
    assert_same_bits(
        hvd.sparse_allreduce_async(mine.to_sparse(), "", hvd.Average)().to_dense(), expected
    )
    assert_same_bits(gw.allreduce(mine, op="average"), whole // size)
    handle = hvd.allreduce_async_(mine)
    while not hvd.poll(handle):
        pass
    assert_same_bits(mine, expected)


def test_a_reduction_that_is_not_a_sum_refuses_to_give_a_gradient():
    for reduce in (hvd.allreduce, hvd.reducescatter):
        highest = reduce(data().requires_grad_(), op=hvd.Max)
        with pytest.raises(gw.InvalidArgument, match=r"by max has no gradient.*allgather"):
            highest.sum().backward()


def test_lazily_conjugated_and_negated_views_are_read_and_written_by_value():
    def view(values):  # only some ranks' are lazy
        return values.conj().resolve_conj().conj() if hvd.rank() % 2 == 0 else values

    total = everyone().sum(0)
    assert_same_bits(hvd.allreduce_(view(data() * 1j), op=hvd.Sum), total * 1j)
    assert_same_bits(hvd.allreduce_(view(data() * 1j).imag, op=hvd.Sum), total)
    assert_same_bits(hvd.broadcast_(view(data() * 1j), 0), data(0) * 1j)
    assert_same_bits(hvd.allgather(view(data() * 1j)), everyone().flatten(0, 1) * 1j)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.uint16, torch.uint64])
def test_a_type_with_no_arithmetic_here_can_still_be_moved(dtype):
    buffers = {"scale": data(dtype=dtype), "scalar": data(dtype=dtype)[0, 0]}
    hvd.broadcast_parameters(buffers, 0)
    assert_same_bits([each.float() for each in buffers.values()], [data(0), data(0)[0, 0]])
    gathered = hvd.allgather(data(dtype=dtype))
    assert gathered.dtype == dtype
    assert_same_bits(gathered.float(), everyone().flatten(0, 1))


def bytes_of_broadcasting(tensors):
    before = hvd.stats()["bytes_sent"]
    hvd.broadcast_parameters(tensors, 0)
    mine = hvd.stats()["bytes_sent"] - before
    return hvd.allreduce(torch.tensor(mine), op=hvd.Sum)


def test_tied_weights_are_broadcast_once(several_ranks):
    model = nn.Sequential(nn.Linear(300, 300, bias=False), nn.Linear(300, 300, bias=False))
    model[0].weight = model[1].weight = nn.Parameter(data(shape=(300, 300)))
    tied = bytes_of_broadcasting(model.state_dict())
    assert_same_bits(model[1].weight.detach(), data(0, (300, 300)))
    assert 0.9 < tied / bytes_of_broadcasting(model[0].state_dict()) < 1.1


def test_weights_that_only_the_root_has_tied_all_arrive():
    first = data()
    tensors = {"a": first, "b": first if hvd.rank() == 0 else data(), "c": first[0]}
    hvd.broadcast_parameters(dict(reversed(tensors.items())) if hvd.rank() else tensors, 0)
    assert_same_bits(tensors, {"a": data(0), "b": data(0), "c": data(0)[0]})


def test_optimizer_state_of_every_plain_kind_arrives_with_nothing_unpickled(monkeypatch):
    def refuse(*_arguments, **_keywords):
        raise AssertionError("something was unpickled")

    weight = nn.Parameter(data())
    optimizer = torch.optim.SGD([weight], lr=np.float32(0.5) if hvd.rank() == 0 else 1)
    options = {"a": (1, [None, "x"]), "b": {3: float("inf")}, "c": torch.half, "d": weight.shape}
    if hvd.rank() == 0:
        optimizer.param_groups[0].update(options, history=np.arange(3.0))
        optimizer.state[weight] = {"momentum_buffer": data().to_sparse(), "dense": data(seed=1)}
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.setattr(pickle, name, refuse)
    hvd.broadcast_optimizer_state(optimizer, 0)
    (group,) = optimizer.param_groups
    assert {key: group[key] for key in options} == options and group["lr"] == 0.5
    assert group["history"].tolist() == [0, 1, 2]
    expected = {"momentum_buffer": data(0).to_sparse(), "dense": data(0, seed=1)}
    assert_same_bits(optimizer.state[weight], expected)


def test_optimizer_state_that_needs_pickle_is_refused_on_every_rank():
    optimizer = torch.optim.SGD([nn.Parameter(data())], lr=1)
    if hvd.rank() == 0:
        optimizer.param_groups[0]["where"] = pathlib.Path()
    with pytest.raises(gw.InvalidArgument, match=r"holds a PosixPath.*broadcast_object"):
        hvd.broadcast_optimizer_state(optimizer, 0)
