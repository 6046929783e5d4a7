"""PyTorch's own ways of sharding a model on our backend, their checkpoints, and fsdp_hook."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import parallel
from torch.nn.parallel import DistributedDataParallel as DDP
from toy_training import (
    adam,
    assert_close,
    assert_same_bits,
    built,
    distributed,
    inputs,
    loss_of,
    mlp,
    sgd,
    train,
    trained_alone,
    unit_sgd,
)

import gradwire as gw
import gradwire.torch as hvd

fully_shard = getattr(pytest.importorskip("torch.distributed.fsdp"), "fully_shard", None)
needs_fsdp2 = pytest.mark.skipif(fully_shard is None, reason="FSDP2 came with PyTorch 2.6")
needs_hook = pytest.mark.skipif(torch.__version__ < "2.16", reason="FSDP has no custom allreduce")

RANKS = (4,)
WHOLE = states.StateDictOptions(full_state_dict=True)


@pytest.fixture(scope="module", autouse=True)
def process_group():
    hvd.init_process_group()
    yield
    dist.destroy_process_group()


@pytest.fixture
def folder(tmp_path):
    return hvd.broadcast_object(tmp_path / "checkpoint")


def sharded(model, shape=(2, 2)):
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicas", "shards")[-len(shape) :])
    fully_shard(model[2], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def whole(model):
    return states.get_model_state_dict(model, options=WHOLE)


def assert_trains_as_one_process(model, expected):
    torch.testing.assert_close(whole(model), expected.state_dict(), rtol=1e-4, atol=1e-5)


def save(folder, model, optimizer, how=dcp.save, **more):
    weights, state = states.get_state_dict(model, optimizer)
    return how({"model": weights, "optimizer": state, **more}, checkpoint_id=folder)


def load(folder, model, optimizer, **more):
    weights, state = states.get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optimizer": state, **more}, checkpoint_id=folder)
    states.set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)


@needs_fsdp2
@pytest.mark.parametrize("shape", [(4,), (2, 2)], ids=["FSDP2", "HSDP"])
def test_a_fully_sharded_model_equals_one_process(shape):
    model = sharded(built(mlp), shape)
    assert_trains_as_one_process(train(model, sgd(model.parameters())), trained_alone(built(mlp)))


def test_tensor_parallelism_equals_one_process():
    model, plan = built(mlp), {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    parallel.parallelize_module(model, init_device_mesh("cpu", (4,)), plan)
    train(model, sgd(model.parameters()), loss=lambda model, step: loss_of(model, step, 0))
    assert_trains_as_one_process(model, trained_alone(built(mlp), ranks=[0]))


def test_zero_redundancy_equals_one_process():
    model = built(mlp)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
    train(DDP(model), optimizer)
    assert_close(model, trained_alone(built(mlp), adam))
    optimizer.consolidate_state_dict()
    assert hvd.rank() > 0 or len(optimizer.state_dict()["state"]) == 6


@needs_fsdp2
@pytest.mark.parametrize("schedule", ["ScheduleGPipe", "Schedule1F1B"])
def test_a_pipeline_of_two_stages_equals_one_process(schedule):
    from torch.distributed import pipelining

    def loss(output, target):
        return (output - target).square().mean()

    pairs = [dist.new_group([0, 1]), dist.new_group([2, 3])]
    pair, index = divmod(hvd.rank(), 2)
    model = built(mlp)
    expected = trained_alone(model, ranks=[pair])
    part = [model[:3], model[3:]][index]
    stage = pipelining.PipelineStage(part, index, 2, torch.device("cpu"), group=pairs[pair])
    plan, optimizer = getattr(pipelining, schedule)(stage, 2, loss), sgd(part.parameters())
    for step in range(4):
        optimizer.zero_grad()
        plan.step(inputs(step, pair)) if index == 0 else plan.step(target=torch.full((4, 2), 0.5))
        optimizer.step()
    assert_close(part, [expected[:3], expected[3:]][index])


@needs_fsdp2
def test_the_first_ranks_weights_load_exactly_into_the_shards():
    model, weights = sharded(built(mlp), (4,)), trained_alone(built(mlp)).state_dict()
    options = states.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    states.set_model_state_dict(
        model, copy.deepcopy(weights) if hvd.rank() == 0 else {}, options=options
    )
    assert_same_bits(whole(model), dict(weights))


@needs_fsdp2
def test_a_checkpoint_that_is_saved_during_training_loads_on_another_mesh(folder):
    model = sharded(built(mlp), (4,))
    optimizer = adam(model.parameters())
    train(model, optimizer, range(2))
    saving = save(folder, model, optimizer, dcp.async_save)
    train(model, optimizer, range(2, 12))
    saving.result()
    resumed = sharded(built(mlp))
    optimizer = adam(resumed.parameters())
    load(folder, resumed, optimizer)
    torch.testing.assert_close(whole(train(resumed, optimizer, range(2, 12))), whole(model))


@pytest.mark.parametrize(
    ("make", "codec"), [(adam, "int4"), (unit_sgd, "2bit:0.01"), (sgd, "auto")]
)
@pytest.mark.parametrize("is_zeroed", [False, True])
def test_a_compressed_optimizer_resumes_from_a_distributed_checkpoint_exactly(
    make, codec, is_zeroed, folder
):
    def start():
        model = built(mlp)
        return model, distributed(model, make, compression=codec)

    model, optimizer = start()
    train(model, optimizer, range(3))
    # With no state and no gradients, PyTorch takes a step to save. 2.4 refuses to save without one.
    if is_zeroed or torch.__version__ < "2.5":
        optimizer.zero_grad()
    save(folder, model, optimizer)
    resumed, resumed_optimizer = start()
    load(folder, resumed, resumed_optimizer)
    for each in ((model, optimizer), (resumed, resumed_optimizer)):
        train(*each, range(3, 6))
    assert_same_bits(resumed.state_dict(), model.state_dict())
    assert_same_bits(model.state_dict(), train(*start(), range(6)).state_dict())


def test_residuals_of_other_ranks_are_folded_and_missing_ones_start_from_zero(folder):
    model = built(mlp)
    weights, state = states.get_state_dict(model, adam(model.parameters()))
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder)
    optimizer = distributed(model, adam, compression="int4")
    with pytest.warns(UserWarning, match="nothing that fits 1 of gradwire's entries"):
        load(folder, model, optimizer)
    assert not optimizer.own_share()["2.weight"].any()

    of_three_ranks = torch.arange(3.0 * 6400).view(3, -1)
    state["state"]["2.weight"]["gradwire_residual"] = of_three_ranks
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder / "3")
    load(folder / "3", model, optimizer)
    assert_same_bits(optimizer.own_share()["2.weight"], of_three_ranks.sum(0) / 4)


def test_local_steps_refuse_a_checkpoint_that_would_keep_one_ranks_state():
    model = built(mlp)
    optimizer = hvd.LocalStepOptimizer(adam(model.parameters()), model, local_steps=2)
    train(model, optimizer, range(1))
    with pytest.raises(gw.InvalidArgument, match="have each rank"):
        states.get_optimizer_state_dict(model, optimizer)
    optimizer.synchronize()


def hooked(compression, make=sgd):
    model = sharded(built(mlp))
    return model, make(model.parameters()), hvd.fsdp_hook(model, compression)


@needs_hook
def test_the_hook_sends_less_and_stays_close():
    model, optimizer, _ = hooked("int8")
    before = gw.stats()
    train(model, optimizer)
    sent, given = (
        gw.stats()[k] - before[k] for k in ("bytes_after_compression", "bytes_before_compression")
    )
    assert 3.5 * sent < given == 4 * 3200 * 4
    torch.testing.assert_close(
        whole(model), trained_alone(built(mlp)).state_dict(), rtol=0, atol=1e-4
    )


@needs_hook
def test_the_hooks_residuals_go_into_the_checkpoint_and_a_dropped_pass_leaves_none(folder):
    model, optimizer, state = hooked("int2", adam)
    train(model, optimizer, range(3))
    save(folder, model, optimizer, hook=state)
    train(model, optimizer, range(3, 6))

    for keeps_residuals in (True, False):
        resumed, optimizer, state = hooked("int2", adam)
        load(folder, resumed, optimizer, **({"hook": state} if keeps_residuals else {}))
        loss_of(resumed, 99).backward()
        train(resumed, optimizer, range(3, 6))
        assert torch.equal(whole(resumed)["2.weight"], whole(model)["2.weight"]) == keeps_residuals


@needs_hook
def test_clipping_shrinks_what_the_hook_has_held_back():
    model, optimizer, state = hooked("int4")
    (1e6 * loss_of(model, 0)).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    assert 0 < state.state_dict()["gradwire_residuals"]["2.weight"].to_local().norm() < 1


@needs_hook
@pytest.mark.parametrize(
    ("model", "compression", "cure"),
    [
        (mlp, "int8", "fully_shard"),
        (lambda: sharded(mlp(), (4,)), "int8", "the same mesh of"),
        (lambda: sharded(mlp()), "topk:0.1", "supports int8"),
    ],
)
def test_the_hook_refuses_what_it_cannot_compress(model, compression, cure):
    with pytest.raises(gw.InvalidArgument, match=cure):
        hvd.fsdp_hook(model(), compression)
