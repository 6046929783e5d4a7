"""The torch.distributed backend, stock DDP on it, and ddp_hook."""

import contextlib
import copy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel as DDP
from toy_training import (
    Branches,
    Transformer,
    assert_close,
    assert_same_bits,
    assert_same_on_all_ranks,
    built,
    distributed,
    loss_of,
    mlp,
    seeded,
    sgd,
    train,
    trained_alone,
)

import gradwire as gw
import gradwire.torch as hvd

RANKS = (3,)


@pytest.fixture(autouse=True)
def process_group():
    hvd.init_process_group()
    yield
    dist.destroy_process_group()


def data(rank=None, length=6):
    return torch.randint(1, 9, (length,), generator=seeded(hvd.rank() if rank is None else rank))


def everyone():
    return torch.stack([data(rank) for rank in range(3)])


def test_the_default_group():
    assert (dist.get_backend(), dist.get_rank(), dist.get_world_size()) == (
        "gradwire",
        gw.rank(),
        3,
    )
    dist.barrier()


@pytest.mark.parametrize(
    ("op", "reduce"),
    [("SUM", torch.sum), ("AVG", torch.mean), ("MIN", torch.amin), ("PRODUCT", torch.prod)],
)
def test_all_reduce_and_reduce(op, reduce):
    mine, expected = data().float(), reduce(everyone().float(), 0)
    work = dist.all_reduce(mine, getattr(dist.ReduceOp, op), async_op=True)
    torch.testing.assert_close(work.get_future().wait(), [expected])
    assert work.wait() and work.is_completed()
    mine = data().float()
    dist.reduce(mine, 1, getattr(dist.ReduceOp, op))
    torch.testing.assert_close(mine, expected if hvd.rank() == 1 else data().float())


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_collectives_that_move_tensors():
    rank, mine = hvd.rank(), data()
    dist.broadcast(mine, 2)
    assert_same_bits(mine, data(2))

    uneven = [torch.empty(r + 1, dtype=torch.int64) for r in range(3)]
    dist.all_gather(uneven, data(length=rank + 1))
    assert_same_bits(uneven, [data(r, r + 1) for r in range(3)])
    whole = torch.zeros_like(everyone())
    dist.all_gather_into_tensor(whole, data())
    assert_same_bits(whole, everyone())

    whole.zero_()
    dist.gather(data(), list(whole) if rank == 1 else None, dst=1)
    assert_same_bits(whole, everyone() * (rank == 1))
    dist.scatter(mine, list(whole) if rank == 1 else None, src=1)
    assert_same_bits(mine, data())

    dist.all_to_all_single(mine, data())
    assert_same_bits(mine, everyone().chunk(3, 1)[rank].flatten())
    parts = [torch.empty(rank + 1, dtype=torch.int64) for _ in range(3)]
    dist.all_to_all(parts, list(data().split([1, 2, 3])))
    assert_same_bits(torch.stack(parts), everyone().split([1, 2, 3], 1)[rank])

    share = torch.empty(2, dtype=torch.int64)
    dist.reduce_scatter_tensor(share, data())
    assert_same_bits(share, everyone().sum(0).chunk(3)[rank])
    dist.reduce_scatter(parts[0], list(data().split([1, 2, 3])), dist.ReduceOp.MAX)
    assert_same_bits(parts[0], everyone().amax(0).split([1, 2, 3])[rank])


def empty(*sizes):
    return [torch.zeros(size, dtype=torch.int64) for size in sizes]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "call",
    [
        lambda _: dist.all_to_all_single(*empty(6), data(), [1, 2, 3], [2, 2, 2]),
        lambda _: dist.all_to_all(empty(1, 2, 3), empty(2, 2, 2)),
        lambda rank: dist.all_gather(empty(3, 2, 1), data(length=rank + 1)),
        lambda rank: dist.all_gather_into_tensor(*empty(6), data(length=rank + 1)),
        lambda rank: dist.reduce_scatter(
            *empty(2), empty(*[[2, 1, 3], [1, 2, 3], [1, 3, 2]][rank])
        ),
        lambda rank: dist.reduce(data(), dst=rank),
    ],
)
def test_ranks_that_cut_the_same_total_otherwise_are_told(call):
    with pytest.raises(gw.MismatchError, match=r"split into|disagree"):
        call(hvd.rank())


def test_a_root_that_gathers_the_same_total_in_other_shares_is_told():
    is_root = hvd.rank() == 0
    with pytest.raises(gw.MismatchError) if is_root else contextlib.nullcontext():
        dist.gather(data(length=hvd.rank() + 1), empty(2, 2, 2) if is_root else None)


def test_a_barrier_ends_the_calls_before_it():
    gathered, (share,), large = empty(6, 6, 6), empty(6), torch.ones(1 << 22)
    dist.all_gather(gathered, data(), async_op=True)
    dist.reduce_scatter(share, [data()] * 3, async_op=True)
    dist.all_reduce(large, async_op=True)
    dist.barrier()
    assert large[-1] == 3
    assert_same_bits([torch.stack(gathered), share], [everyone(), everyone().sum(0)])


def test_a_barrier_raises_the_error_of_a_call_that_nobody_waited_for():
    dist.all_reduce(data(length=hvd.rank() + 1), async_op=True)
    dist.all_reduce(data())
    dist.all_reduce(data())
    with pytest.raises(gw.MismatchError):
        dist.barrier()
    dist.barrier()


def test_a_sharded_tensor_is_refused_by_name_and_its_shard_is_not():
    from torch.distributed._tensor import Shard, distribute_tensor, init_device_mesh

    sharded = distribute_tensor(data(0).float(), init_device_mesh("cpu", (3,)), [Shard(0)])
    calls = [hvd.allreduce_, hvd.allreduce, hvd.allgather, dist.all_reduce]
    for call in (*calls, lambda tensor: hvd.broadcast_parameters([nn.Parameter(tensor)], 0)):
        with pytest.raises(gw.InvalidArgument, match=r"DTensor.*to_local"):
            call(sharded)
    total = hvd.allreduce(sharded.to_local(), op=hvd.Sum)
    assert_same_bits(total, data(0).float().view(3, 2).sum(0))


def test_object_forms():
    rank, texts = hvd.rank(), ["", "x", "xx"]
    gathered, one, at_root = [None] * 3, [texts[rank]], [None] * 3 if hvd.rank() == 1 else None
    dist.all_gather_object(gathered, texts[rank])
    assert gathered == texts
    dist.broadcast_object_list(one, src=2)
    assert one == ["xx"]
    dist.gather_object(texts[rank], at_root, dst=1)
    assert at_root == (texts if rank == 1 else None)
    dist.scatter_object_list(one, at_root, src=1)
    assert one == [texts[rank]]


def test_sends_meet_by_tag_in_any_form():
    rank = hvd.rank()
    after, before = (rank + 1) % 3, (rank - 1) % 3
    first, second = torch.zeros(6, 2).t()[0], torch.zeros(3, dtype=torch.complex64)
    works = [dist.irecv(second, before, tag=2), dist.irecv(first, before, tag=1)]
    dist.barrier()
    dist.send(data().float(), after, tag=1)
    works.append(dist.isend(torch.view_as_complex(data().float().view(3, 2)), after, tag=2))
    assert all(work.wait() for work in works)
    assert_same_bits([first, torch.view_as_real(second).flatten()], [data(before).float()] * 2)

    (received,) = empty(6)
    batch = [dist.P2POp(dist.isend, data(), after), dist.P2POp(dist.irecv, received, before)]
    assert all(work.wait() for work in dist.batch_isend_irecv(batch))
    assert_same_bits(received, data(before))


def test_a_recv_from_any_rank_of_a_group_tells_the_sender_and_objects_travel():
    group, (received,), objects = dist.new_group([0, 2]), empty(6), [None]
    if hvd.rank() == 2:
        dist.send(data(), 0, group)
        dist.send_object_list([{"a": 1}], 0, group)
    elif hvd.rank() == 0:
        assert dist.recv(received, group=group) == 2
        dist.recv_object_list(objects, 2, group)
        assert objects == [{"a": 1}] and torch.equal(received, data(2))


def test_a_recv_of_another_type_fails_at_both_ends():
    if hvd.rank() < 2:
        with pytest.raises(gw.MismatchError, match=r"rank [01]'s \w+ \w+ rank [01] with tag 9"):
            dist.send(data(), 1, tag=9) if hvd.rank() == 0 else dist.recv(torch.zeros(6), 0, tag=9)


def test_a_group_that_asks_for_gloo_and_a_barrier_after_init_work(monkeypatch):
    monkeypatch.setenv("TORCH_DIST_INIT_BARRIER", "1")
    dist.destroy_process_group()
    hvd.init_process_group()
    group, mine = dist.new_group(backend="gloo"), data()
    dist.all_reduce(mine, group=group)
    assert_same_bits(mine, everyone().sum(0))


def test_the_memory_of_destroyed_groups_is_freed():
    def segments():
        return Path("/proc/self/maps").read_text().count("/SYSV")

    kept = dist.new_group([0, 1])
    before = segments()
    for _ in range(20):
        dist.destroy_process_group(dist.new_group([1, 2]))
    assert 0 < segments() <= before + 1
    if hvd.rank() < 2:
        dist.barrier(kept)


def test_new_group_and_ddp_on_it():
    groups = [dist.new_group([0, 2]), dist.new_group([1])]
    ranks, group = [[0, 2], [1]][hvd.rank() % 2], groups[hvd.rank() % 2]
    mine = data()
    dist.broadcast(mine, ranks[-1], group)
    assert_same_bits(mine, data(ranks[-1]))
    model = built(mlp)
    expected = trained_alone(model, ranks=ranks)
    train(DDP(model, process_group=group), sgd(model.parameters()))
    assert_close(model, expected)


@pytest.mark.parametrize(
    "call",
    [
        lambda: dist.all_reduce(data(), dist.ReduceOp.BXOR),
        lambda: dist.new_group(backend="nccl"),
        lambda: dist.new_group([hvd.rank()], use_local_synchronization=True),
    ],
)
def test_what_is_not_offered_says_so(call):
    with pytest.raises(NotImplementedError, match="gradwire"):
        call()


def test_a_transformer_reaches_the_same_weights_on_every_route(tmp_path, monkeypatch):
    def through_ddp():
        model = built(Transformer)
        train(DDP(model), sgd(model.parameters()))
        return model

    results = [through_ddp()]
    for overlap in (False, True):
        model = built(Transformer)
        results.append(train(model, distributed(model, overlap=overlap)))
    dist.destroy_process_group()
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = hvd.broadcast_object(f"file://{tmp_path}/store")
    dist.init_process_group("gloo", init_method=store, rank=hvd.rank(), world_size=3)
    on_gloo = through_ddp()
    assert not torch.equal(on_gloo.head.weight, built(Transformer).head.weight)
    for model in results:
        assert_close(model, on_gloo)


def test_ddp_with_no_sync_and_unused_parameters():
    def loss(model, step, rank=None):
        rank = hvd.rank() if rank is None else rank
        return loss_of(model, step, rank, use=("small",) if rank == 1 else ())

    model = built(Branches)
    expected = trained_alone(
        model, steps=range(3), loss=lambda m, s, r: loss(m, 2 * s, r) + loss(m, 2 * s + 1, r)
    )
    ddp, optimizer = DDP(model, find_unused_parameters=True), sgd(model.parameters())
    for step in range(3):
        optimizer.zero_grad()
        for index in range(2):
            with ddp.no_sync() if index == 0 else contextlib.nullcontext():
                loss(ddp, 2 * step + index).backward()
        optimizer.step()
    assert_close(model, expected)
    assert model.large.weight.grad is None


@pytest.mark.parametrize("hooked", [False, True])
def test_ddp_with_sparse_gradients(hooked):
    def loss(model, step, rank=None):
        return model(data(rank) + step).square().mean()

    def make(parameters):
        return torch.optim.SGD(parameters, lr=0.1)

    model = built(lambda: nn.Sequential(nn.Embedding(20, 4, sparse=True), nn.Linear(4, 2)))
    expected, ddp = trained_alone(model, make, loss=loss), DDP(model)
    if hooked:
        ddp.register_comm_hook(*hvd.ddp_hook(ddp))
    train(ddp, make(model.parameters()), loss=loss)
    assert_close(model, expected)


def test_a_compiled_ddp_shares_its_buffers():
    model = nn.BatchNorm1d(2)
    ddp = torch.compile(DDP(model), backend="eager")
    ddp(torch.randn(4, 2, generator=seeded(gw.rank()))).square().sum().backward()
    ddp.eval()(torch.ones(4, 2))
    assert_same_on_all_ranks([model.running_mean, model.weight.grad])


def test_ddp_joins_uneven_inputs():
    model = built(mlp)
    expected = trained_alone(
        model, steps=range(3), loss=lambda m, step, rank: loss_of(m, step, rank) * (step <= rank)
    )
    ddp = DDP(model)
    with ddp.join():
        train(ddp, sgd(model.parameters()), range(hvd.rank() + 1))
    assert_close(model, expected)


@pytest.mark.parametrize("name", ["fp16", "powerSGD"])
def test_pytorchs_own_hooks(name):
    model = built(mlp)
    ddp = DDP(model)
    if name == "fp16":
        ddp.register_comm_hook(None, default_hooks.fp16_compress_hook)
    else:
        state = powerSGD_hook.PowerSGDState(None, 8, start_powerSGD_iter=2)
        ddp.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    expected = trained_alone(model)
    train(ddp, sgd(model.parameters()))
    assert_same_on_all_ranks(model.state_dict())
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=5e-3)


@pytest.mark.parametrize(
    "compression", ["2bit:0.01", "fp16", lambda name: None if "bias" in name else "topk:0.1"]
)
def test_the_hook_equals_the_optimizer_across_rebuilt_buckets_and_a_restart(compression):
    expected = built(mlp)
    train(expected, distributed(expected, compression=compression), range(6))

    def start(model):
        ddp = DDP(model, bucket_cap_mb=0.001)
        state, hook = hvd.ddp_hook(ddp, compression=compression)
        ddp.register_comm_hook(state, hook)
        return ddp, sgd(model.parameters()), state

    ddp, optimizer, state = start(built(mlp))
    train(ddp, optimizer, range(3))
    assert ddp._has_rebuilt_buckets
    resumed, resumed_optimizer, resumed_state = start(copy.deepcopy(ddp.module))
    resumed_optimizer.load_state_dict(optimizer.state_dict())
    resumed_state.load_state_dict(state.gather_state_dict())
    train(resumed, resumed_optimizer, range(3, 6))
    assert_same_bits(resumed.module.state_dict(), expected.state_dict())


def test_a_failure_in_the_runtime_surfaces_from_backward():
    ddp = DDP(built(mlp))
    with pytest.raises(RuntimeError, match=r"MismatchError"):
        if hvd.rank() == 0:
            try:
                dist.all_reduce(data())
            except gw.MismatchError as error:
                raise RuntimeError(repr(error)) from error
        loss_of(ddp, 0).backward()
