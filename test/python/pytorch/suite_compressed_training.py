"""Codecs in DistributedOptimizer, their residuals in checkpoints, and GradScaler."""

import copy
import io

import pytest
import torch
from torch import nn
from toy_training import (
    LARGE,
    Weights,
    adam,
    assert_close,
    assert_same_bits,
    assert_same_on_all_ranks,
    built,
    distributed,
    loss_of,
    mlp,
    sgd,
    take_step,
    train,
    trained_alone,
    unit_sgd,
)

import gradwire as gw
import gradwire.torch as hvd

RANKS = (2,)

with_and_without_overlap = pytest.mark.parametrize("overlap", [False, True])


def two_bit(x):
    return 0.01 * ((x >= 0.01).float() - (x <= -0.01).float())


def top_tenth(x):
    kept = x.abs().flatten().argsort(descending=True, stable=True)[: -(-x.numel() // 10)]
    return torch.zeros(x.numel()).index_copy(0, kept, x.flatten()[kept]).view_as(x)


def simulated(model, send, feedback):
    """Plain PyTorch's version of training where each rank sends `send(name, gradient)`."""
    model = copy.deepcopy(model)
    optimizer, residuals = sgd(model.parameters()), {}
    for step in range(4):
        totals = {}
        for rank in range(hvd.size()):
            model.zero_grad()
            loss_of(model, step, rank).backward()
            for name, parameter in model.named_parameters():
                x = parameter.grad + residuals.get((rank, name), 0)
                residuals[rank, name] = (x - send(name, x)) * feedback
                totals[name] = totals.get(name, 0) + send(name, x)
        for name, parameter in model.named_parameters():
            parameter.grad = totals[name] / hvd.size()
        optimizer.step()
    return model


class Signs:
    """A compressor in Horovod's style."""

    @staticmethod
    def compress(tensor):
        return tensor.sign().half(), 0.01

    @staticmethod
    def decompress(tensor, ctx):
        return tensor.float() * ctx


@pytest.mark.parametrize(
    ("compression", "send", "feedback"),
    [
        ("2bit:0.01", lambda _, x: two_bit(x), True),
        ("threshold:0.01", lambda _, x: x * (x.abs() >= 0.01), True),
        ({"type": "topk", "ratio": 0.1}, lambda _, x: top_tenth(x), True),
        ({"type": "topk", "ratio": 0.1, "error_feedback": False}, lambda _, x: top_tenth(x), False),
        (Signs, lambda _, x: x.sign() * 0.01, False),
        (
            lambda name: None if "bias" in name else "2bit:0.01",
            lambda name, x: x if "bias" in name else two_bit(x),
            True,
        ),
    ],
)
def test_training_follows_the_codec(compression, send, feedback):
    model = built(mlp)
    expected = simulated(model, send, feedback)
    assert_close(train(model, distributed(model, compression=compression)), expected)
    assert_same_on_all_ranks(model.state_dict())


@pytest.mark.parametrize(
    ("compression", "dtype"), [(hvd.Compression.fp16, torch.float16), ("bf16", torch.bfloat16)]
)
def test_half_precision_gradients_are_the_rounded_average(compression, dtype):
    model = built(mlp)
    each = [torch.autograd.grad(loss_of(model, 0, rank), model.parameters()) for rank in (0, 1)]
    optimizer = distributed(model, compression=compression)
    loss_of(model, 0).backward()
    optimizer.synchronize()
    for parameter, first, second in zip(model.parameters(), *each, strict=True):
        average = (first.to(dtype).float() + second.to(dtype).float()) / 2
        assert_same_bits(parameter.grad, average.to(dtype).float())


def test_gradients_that_a_codec_cannot_take_are_refused_by_name():
    with pytest.raises(gw.InvalidArgument, match=r"'0.weight' is torch.float64"):
        distributed(mlp().double(), compression="2bit")
    table = nn.Embedding(10, 2, sparse=True)
    optimizer = distributed(table, compression="topk")
    with pytest.raises(gw.InvalidArgument, match=r"weight' cannot be compressed with topk"):
        table(torch.tensor([1])).sum().backward()
    optimizer.zero_grad()


def residuals_of(optimizer):
    return optimizer.state_dict()["gradwire_residuals"]["local"]


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@with_and_without_overlap
@pytest.mark.parametrize("gathered", [False, True])
def test_a_restart_with_another_slice_size_changes_no_bit(overlap, gathered):
    def start():
        model = built(mlp)
        return model, distributed(model, adam, overlap=overlap, compression="topk:0.1")

    unbroken = train(*start(), range(6)).state_dict()
    model, optimizer = start()
    train(model, optimizer, range(3))
    state = optimizer.gather_state_dict() if gathered else optimizer.state_dict()
    saved = through_a_file([model.state_dict(), state])
    if gathered:
        saved = hvd.broadcast_object(saved)
    hvd.shutdown()
    hvd.init(slice_bytes="4K")
    model, optimizer = start()
    model.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    assert_same_bits(train(model, optimizer, range(3, 6)).state_dict(), unbroken)
    hvd.shutdown()
    hvd.init()


def test_residuals_restored_on_another_number_of_ranks_keep_their_sum():
    model = built(mlp)
    optimizer = distributed(model, compression="2bit:0.01")
    train(model, optimizer)
    both, saved = hvd.allgather_object(residuals_of(optimizer)), optimizer.state_dict()

    alone = hvd.add_process_set([1])
    if alone.included():
        resumed = distributed(mlp(), compression="2bit:0.01", process_set=alone)
        resumed.load_state_dict(saved)
        total = {name: both[0][name] + both[1][name] for name in both[0]}
        torch.testing.assert_close(residuals_of(resumed), total)
        saved = resumed.state_dict()
    hvd.remove_process_set(alone)

    optimizer.load_state_dict(hvd.broadcast_object(saved, root_rank=1))
    halves = {name: (both[0][name] + both[1][name]) / 2 for name in both[0]}
    torch.testing.assert_close(residuals_of(optimizer), halves)


def test_residuals_never_pass_from_one_rank_to_another():
    model = built(mlp)
    optimizer = distributed(model, compression="2bit:0.01")
    train(model, optimizer)
    mine = residuals_of(optimizer)
    assert not torch.equal(*hvd.allgather_object(mine["2.weight"]))
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    assert_same_bits(residuals_of(optimizer), mine)


def two_bit_start(overlap=False, **options):
    model = Weights(4, LARGE)
    return model, distributed(model, unit_sgd, overlap=overlap, compression="2bit:0.5", **options)


@with_and_without_overlap
@pytest.mark.parametrize("loaded_by", ["all", "rank 0"])
def test_the_state_dict_of_rank_0_alone_is_a_whole_checkpoint(overlap, loaded_by):
    model, optimizer = two_bit_start(overlap)
    take_step(model, optimizer, 0.3 + hvd.rank() / 10)
    saved = through_a_file(optimizer.state_dict()) if hvd.rank() == 0 else None
    saved = hvd.broadcast_object(saved)

    model, optimizer = two_bit_start(overlap)
    if loaded_by == "all" or hvd.rank() == 0:
        optimizer.load_state_dict(saved)
    if loaded_by == "rank 0":
        hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    take_step(model, optimizer, 0.3 - hvd.rank() / 6)
    assert model.values() == [-0.5, -0.5]


def test_a_state_dict_of_a_later_format_is_refused():
    _, optimizer = two_bit_start()
    state = optimizer.state_dict()
    state["gradwire_residuals"]["version"] += 1
    with pytest.raises(gw.InvalidArgument, match=r"format 3.*upgrade"):
        optimizer.load_state_dict(state)


@with_and_without_overlap
@pytest.mark.parametrize(
    "drop",
    [
        lambda _, optimizer: optimizer.zero_grad(),
        lambda _, optimizer: optimizer.zero_grad(set_to_none=False),
        lambda model, _: model.zero_grad(),
        lambda model, _: model.zero_grad(set_to_none=False),
        lambda model, _: [each.grad.data.zero_() for each in model.all if each.grad is not None],
    ],
)
def test_a_dropped_pass_leaves_no_residual(overlap, drop):
    model, optimizer = two_bit_start(overlap)
    for gradient, is_dropped in [(0.3, False), (100, True), (0, False), (0.3, False), (0, False)]:
        drop(model, optimizer)
        model(gradient).backward()
        if not is_dropped:
            optimizer.step()
    assert model.values() == [-0.5, -0.5]


@with_and_without_overlap
def test_passes_that_add_up_keep_what_the_codec_held_back(overlap):
    model, optimizer = two_bit_start(overlap)
    model(0.3).backward()
    model(0.3).backward()
    optimizer.step()
    assert model.values() == [-0.5, -0.5]


@with_and_without_overlap
@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_the_scaler_skips_leaves_no_residual(overlap, fused):
    model, scaler = Weights(4, LARGE), new_scaler()
    optimizer = distributed(
        model, lambda p: torch.optim.SGD(p, lr=1, fused=fused),
        overlap=overlap, compression="2bit:0.5", grad_scaler=scaler,
    )  # fmt: skip
    for step in range(3):
        model.zero_grad()
        poison = torch.inf if step == 0 and hvd.rank() == 1 else 0
        scaler.scale(model(100 * (step == 0)) + poison * model.all[0][0]).backward()
        scaler.step(optimizer)
        scaler.update()
    assert model.values() == [0, 0]


def test_a_scaler_that_a_codec_was_not_told_of_is_an_error_at_the_first_step():
    (model, optimizer), scaler = two_bit_start(), new_scaler()
    scaler.scale(model(0.5)).backward()
    with pytest.raises(gw.StateError, match="grad_scaler="):
        scaler.step(optimizer)
    assert model.values() == [0, 0]


def test_a_replaced_parameter_starts_with_no_residual():
    model, optimizer = two_bit_start()
    take_step(model, optimizer, 0.3)
    model.all[0] = optimizer.param_groups[0]["params"][0] = nn.Parameter(torch.zeros(6))
    take_step(model, optimizer, 0.3)
    assert model.values() == [0, -0.5]


def test_a_residual_of_the_wrong_size_is_refused_and_nothing_changes():
    model = built(mlp)
    optimizer = distributed(model, compression="2bit:0.01")
    train(model, optimizer)
    before, broken = residuals_of(optimizer), copy.deepcopy(optimizer.state_dict())
    broken["gradwire_residuals"]["local"]["0.bias"] = torch.zeros(3)
    broken["param_groups"][0]["lr"] = 7
    with pytest.raises(gw.InvalidArgument, match=r"'0.bias' has 3 elements"):
        optimizer.load_state_dict(broken)
    assert optimizer.param_groups[0]["lr"] == 0.05
    assert_same_bits(residuals_of(optimizer), before)
    optimizer.release_residuals()
    assert residuals_of(optimizer) == {}


def train_scaled(model, optimizer, scaler, steps, poisoned=()):
    for step in steps:
        optimizer.zero_grad()
        poison = step in poisoned and hvd.rank() == 1
        hook = model[2].weight.register_hook(
            lambda g, poison=poison: g.index_put((torch.tensor(3),) * 2, g[3, 3] / (not poison))
        )
        scaler.scale(loss_of(model, step)).backward()
        hook.remove()
        scaler.step(optimizer)
        scaler.update()
    return model


def new_scaler():
    return torch.amp.GradScaler("cpu", init_scale=1024.0, growth_interval=3)


@with_and_without_overlap
@pytest.mark.parametrize("compression", [None, "fp16", "2bit:0.01", "threshold:0.01", "topk:0.1"])
def test_one_inf_on_one_rank_skips_the_step_everywhere(overlap, compression):
    model, scaler = built(mlp), new_scaler()
    optimizer = distributed(model, overlap=overlap, compression=compression, grad_scaler=scaler)
    before = copy.deepcopy(train_scaled(model, optimizer, scaler, range(2)).state_dict())
    train_scaled(model, optimizer, scaler, [2], poisoned=[2])
    assert_same_bits(model.state_dict(), before)
    assert scaler.get_scale() == 512
    assert all(torch.from_numpy(r).isfinite().all() for r in gw.compression_state().values())

    train_scaled(model, optimizer, scaler, range(3, 6))
    assert model[2].weight.isfinite().all() and not torch.equal(model[2].weight, before["2.weight"])
    assert_same_on_all_ranks(model.state_dict())


@with_and_without_overlap
@pytest.mark.parametrize("compression", [None, "2bit:0.01", "threshold:0.01"])
def test_thresholds_and_residuals_are_in_unscaled_units(overlap, compression):
    unscaled = built(mlp)
    train(unscaled, distributed(unscaled, compression=compression), range(7))
    model, scaler = built(mlp), new_scaler()
    optimizer = distributed(model, overlap=overlap, compression=compression, grad_scaler=scaler)
    train_scaled(model, optimizer, scaler, range(7))
    assert scaler.get_scale() == 4096
    assert_same_bits(model.state_dict(), unscaled.state_dict())


def test_an_overflow_of_the_fp16_codec_skips_the_same_steps_with_overlap():
    results = []
    for overlap in (False, True):
        model, scaler = built(mlp), torch.amp.GradScaler("cpu", init_scale=2.0**20)
        optimizer = distributed(model, overlap=overlap, compression="fp16", grad_scaler=scaler)
        results.append(train_scaled(model, optimizer, scaler, range(8)).state_dict())
        assert 2**13 < scaler.get_scale() < 2**20
    assert_same_bits(*results)


@pytest.mark.parametrize("make", [sgd, lambda p: torch.optim.SGD(p, lr=0.1, fused=True)])
def test_a_scaler_that_the_optimizer_was_not_told_of_still_skips_everywhere(make):
    model, scaler = built(mlp), new_scaler()
    expected = trained_alone(model, make, steps=[0, 2, 3])
    train_scaled(model, distributed(model, make), scaler, range(4), poisoned=[1])
    assert_close(model, expected)


@with_and_without_overlap
@pytest.mark.parametrize("synchronize", [False, True])
def test_unscaling_by_hand_sees_the_average(overlap, synchronize):
    model, scaler = built(mlp), new_scaler()
    expected = trained_alone(model)
    optimizer = distributed(model, overlap=overlap, grad_scaler=scaler)
    for step in range(4):
        optimizer.zero_grad()
        scaler.scale(loss_of(model, step)).backward()
        if synchronize:
            optimizer.synchronize()
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    assert_close(model, expected)

    optimizer.zero_grad()
    with optimizer.no_sync():
        scaler.scale(loss_of(model, 0)).backward()
    scaler.unscale_(optimizer)
    with pytest.raises(gw.StateError, match=r"synchronize\(\) before scaler.unscale_"):
        scaler.step(optimizer)


def test_a_scaler_keeps_the_overlap():
    model, scaler = built(mlp), new_scaler()
    train_scaled(model, distributed(model, overlap=True, grad_scaler=scaler), scaler, range(2))
    assert type(model[2].weight) is not nn.Parameter
