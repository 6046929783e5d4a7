"""LocalStepOptimizer gives what one process gives that plays every rank."""

import copy
import math
import signal
import time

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

RANKS = (1, 2, 3)

with_peers = pytest.mark.skipif("hvd.size() == 1", reason="it needs another rank")


def local(model, make=sgd, **options):
    return hvd.LocalStepOptimizer(make(model.parameters()), model, **options)


def wide():
    """Large enough for three fragments, which cut its middle weight."""
    return nn.Sequential(nn.Linear(8, 450), nn.Tanh(), nn.Linear(450, 450), nn.Linear(450, 2))


def mean_gradient():
    return (hvd.size() + 1) / 2


def played_by_one(model, steps, local_steps, delay_steps, outer_lr, outer_momentum):
    """For a model of one fragment. It ends as synchronize() does."""
    models = [copy.deepcopy(model) for _ in range(hvd.size())]
    optimizers, anchor = [sgd(each.parameters()) for each in models], copy.deepcopy(model)
    outer = torch.optim.SGD(
        anchor.parameters(), outer_lr, outer_momentum, nesterov=outer_momentum > 0
    )

    @torch.no_grad()
    def apply(sent):
        for name, weight in anchor.named_parameters():
            weight.grad = sum(weight - each.get_parameter(name) for each in sent) / len(sent)
        outer.step()
        for now, then in zip(models, sent, strict=True):
            for name, weight in now.named_parameters():
                weight += anchor.get_parameter(name) - then.get_parameter(name)

    in_flight = {}
    for step in range(1, steps + 1):
        for rank, (each, optimizer) in enumerate(zip(models, optimizers, strict=True)):
            train(each, optimizer, [step - 1], lambda m, s, rank=rank: loss_of(m, s, rank))
        if step % local_steps == 0:
            in_flight[step + delay_steps] = copy.deepcopy(models)
        if step in in_flight:
            apply(in_flight.pop(step))
    for sent in in_flight.values():
        apply(sent)
    if steps % local_steps:
        apply(copy.deepcopy(models))
    return anchor


@pytest.mark.parametrize(("outer_lr", "outer_momentum"), [(1, 0), (0.7, 0.9)])
@pytest.mark.parametrize(("local_steps", "delay_steps"), [(1, 0), (3, 0), (3, 2)])
def test_rounds_delays_and_outer_steps(local_steps, delay_steps, outer_lr, outer_momentum):
    recipe = (local_steps, delay_steps, outer_lr, outer_momentum)
    model = built(mlp)
    expected = played_by_one(model, 10, *recipe)
    names = ("local_steps", "delay_steps", "outer_lr", "outer_momentum")
    optimizer = local(model, **dict(zip(names, recipe, strict=True)))
    train(model, optimizer, range(10))
    optimizer.synchronize()
    assert_close(model, expected)
    assert_same_on_all_ranks(model.state_dict())


@pytest.mark.parametrize("afresh", [False, True])
def test_synchronizing_again_moves_no_weight(afresh):
    model, options = built(wide), {"outer_lr": 0.7, "outer_momentum": 0.9, "compression": "int2"}
    optimizer = local(model, **options)
    train(model, optimizer, range(7))
    optimizer.synchronize()
    weights, state = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
    if afresh:
        optimizer = local(model, local_steps=2, **options)
        optimizer.load_state_dict(state)
    optimizer.synchronize()
    assert_same_bits(model.state_dict(), weights)


def test_one_local_step_of_sgd_is_data_parallel_training_under_a_scheduler():
    model = built(wide)
    expected = trained_alone(model, lambda p: torch.optim.SGD(p, 0.01))
    optimizer = local(model, lambda p: torch.optim.SGD(p, 0.02), local_steps=1)
    schedule = torch.optim.lr_scheduler.ConstantLR(optimizer, 0.5, 9)
    for step in range(4):
        train(model, optimizer, [step])
        schedule.step()
    assert isinstance(optimizer, torch.optim.SGD)
    assert_close(model, expected)


@with_peers
def test_fragments_take_turns_and_keep_the_link_evenly_busy():
    model = Weights(200_000, 62_144 + LARGE)
    optimizer, sizes = local(model, unit_sgd, local_steps=4, compression="int4"), []
    for _ in range(8):
        before = gw.stats()["bytes_before_compression"]
        take_step(model, optimizer, hvd.rank() + 1.0)
        sizes.append(gw.stats()["bytes_before_compression"] - before)
    assert sizes == [262_144 + LARGE] * 8
    optimizer.synchronize()
    assert torch.cat(list(model.all)).detach().sub(-8 * mean_gradient()).abs().max() < 0.1
    assert_same_on_all_ranks(model.state_dict())


@with_peers
def test_with_a_delay_no_step_waits_for_a_late_rank():
    model = Weights(4)
    optimizer = local(model, unit_sgd, local_steps=4, delay_steps=3)
    for rank in range(hvd.size()):
        for _ in range(6 if rank == hvd.rank() else 0):
            take_step(model, optimizer, rank + 1.0)
        hvd.barrier()
    take_step(model, optimizer, 0.0)
    assert model.values() == [-4 * mean_gradient() - 2 * (hvd.rank() + 1)]


@pytest.mark.parametrize("compression", [None, "int2", "topk:0.1"])
@pytest.mark.parametrize("cut", [0, 3, 4, 5])
def test_a_state_dict_from_any_step_resumes_to_the_same_bits(cut, compression):
    def start():
        model = built(wide)
        options = {"local_steps": 4, "delay_steps": 2, "outer_lr": 0.7, "outer_momentum": 0.5}
        return model, local(model, adam, compression=compression, **options)

    model, optimizer = start()
    train(model, optimizer, range(cut))
    saved = copy.deepcopy([optimizer.state_dict(), model.state_dict()])
    train(model, optimizer, range(cut, 11))
    resumed, optimizer = start()
    optimizer.load_state_dict(saved[0])
    resumed.load_state_dict(saved[1])
    train(resumed, optimizer, range(cut, 11))
    assert_same_bits(resumed.state_dict(), model.state_dict())


@with_peers
def test_a_checkpoint_that_one_rank_alone_has_loaded_names_the_cure():
    model = built(wide)
    optimizer = local(model, local_steps=3)
    train(model, optimizer, [0])
    state, optimizer = optimizer.state_dict(), local(model, local_steps=3)
    if hvd.rank() == 0:
        optimizer.load_state_dict(state)
    with pytest.raises(gw.MismatchError, match="broadcast_optimizer_state"):
        train(model, optimizer)


def test_a_checkpoint_of_rank_0_reaches_every_rank_and_fits_another_recipe():
    model = built(wide)
    optimizer = local(model, local_steps=3, delay_steps=2, compression="int4")
    train(model, optimizer, range(5))
    in_mid_round = optimizer.state_dict()
    optimizer.synchronize()
    saved = copy.deepcopy([optimizer.state_dict(), model.state_dict()])
    resumed = wide()
    optimizer = local(resumed, local_steps=2, compression="int4")
    with pytest.raises(gw.InvalidArgument, match=r"after synchronize\(\)"):
        optimizer.load_state_dict(in_mid_round)
    with pytest.raises(gw.InvalidArgument, match="format 2"):
        optimizer.load_state_dict({**saved[0], "gradwire_local_steps": {"version": 2}})
    if hvd.rank() == 0:
        optimizer.load_state_dict(saved[0])
        resumed.load_state_dict(saved[1])
    hvd.broadcast_parameters(resumed.state_dict(), 0)
    hvd.broadcast_optimizer_state(optimizer, 0)
    optimizer.synchronize()
    torch.testing.assert_close(resumed.state_dict(), saved[1], rtol=0, atol=1e-3)
    train(resumed, optimizer)
    optimizer.synchronize()
    assert_same_on_all_ranks(resumed.state_dict())


@pytest.mark.parametrize("then", ["steps", "synchronize", "join before", "join after"])
@pytest.mark.parametrize("delay_steps", [0, 1])
def test_weights_that_are_loaded_in_mid_run_are_neither_rounded_nor_magnified(delay_steps, then):
    model, loaded = Weights(LARGE), torch.randn(LARGE, generator=torch.Generator().manual_seed(0))
    options = {"compression": "int2", "outer_lr": 0.5, "delay_steps": delay_steps}
    optimizer = local(model, unit_sgd, local_steps=3, **options)
    for _ in range(3):
        take_step(model, optimizer, hvd.rank() + 1.0)
    if then == "join before":
        hvd.join()
    model.load_state_dict({"all.0": loaded})
    if then == "join after":
        hvd.join()
    for _ in range(7 if then == "steps" else 0):
        take_step(model, optimizer, 0.0)
    optimizer.synchronize()
    torch.testing.assert_close(model.all[0].detach(), loaded)


@with_peers
def test_constant_buffers_stay_while_a_rank_has_joined():
    model = Weights(4)
    for size in (4, LARGE):
        model.register_buffer(f"of_{size}", torch.full((size,), 6.0))
    optimizer = local(model, unit_sgd, local_steps=2)
    for _ in range(3 if hvd.rank() else 0):
        take_step(model, optimizer, 1.0)
        optimizer.synchronize()
    hvd.join()
    optimizer.synchronize()
    assert torch.cat(list(model.buffers())).unique() == 6
    assert_same_on_all_ranks(model.state_dict())


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_one_rank_s_scaler_skips_still_counts_and_each_clips_its_own(fused):
    model, scaler = Weights(4), torch.amp.GradScaler("cpu")
    optimizer = local(
        model, lambda p: torch.optim.SGD(p, 1, fused=fused), local_steps=2, max_grad_norm=3
    )
    for step in range(2):
        optimizer.zero_grad()
        gradient = math.inf if (step, hvd.rank()) == (1, 0) else hvd.rank() + 1.0
        scaler.scale(model(gradient)).backward()
        scaler.step(optimizer)
        scaler.update()
        assert optimizer.grad_norm() == 2 * gradient
    assert model.values() == pytest.approx([-(1 + 3 * (hvd.size() - 1)) / hvd.size()])


def test_buffers_are_averaged_and_constant_ones_stay():
    model = nn.Sequential(nn.BatchNorm1d(2, momentum=1.0))
    model.register_buffer("mask", torch.tensor([0, -math.inf]))
    model.register_buffer("large", torch.full((LARGE,), hvd.rank() + 1.0))
    optimizer = local(model, local_steps=2, delay_steps=1, outer_lr=0.5, outer_momentum=0.5)
    for _ in range(3):
        model(torch.full((3, 2), hvd.rank() + 1.0)).sum().backward()
        optimizer.step()
    assert model[0].running_mean.tolist() == [mean_gradient()] * 2
    for _ in range(hvd.rank()):
        model(torch.full((3, 2), mean_gradient()))
    optimizer.synchronize()
    assert model.mask.tolist() == [0, -math.inf] and model.large.unique() == mean_gradient()
    assert model[0].num_batches_tracked == 2 + hvd.size()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_weights_of_other_types(dtype):
    model = Weights(LARGE, 4).to(dtype)
    compression = None if dtype == torch.float64 else "int8"
    optimizer = local(model, unit_sgd, local_steps=2, delay_steps=1, compression=compression)
    for _ in range(5):
        take_step(model, optimizer, hvd.rank() + 1.0)
    optimizer.synchronize()
    assert [each.dtype for each in model.all] == [dtype] * 2
    assert [each.float().mean().item() for each in model.all] == pytest.approx(
        [-5 * mean_gradient()] * 2, rel=0.01
    )
    assert_same_on_all_ranks(model.state_dict())


@with_peers
@pytest.mark.parametrize("broadcasts", [False, True])
def test_a_rank_that_has_joined_catches_up_and_loses_none_of_its_steps(broadcasts):
    model = Weights(4)
    optimizer = local(model, unit_sgd, local_steps=2, delay_steps=1)
    for _ in range(6 if hvd.rank() else 3):
        take_step(model, optimizer, float(hvd.size()))
    hvd.join()
    if broadcasts:
        hvd.broadcast_parameters(model.state_dict(), 1)
    optimizer.synchronize()
    steps = 6 * (hvd.size() - 1) + (2 if broadcasts else 3)
    assert model.values() == pytest.approx([-steps])
    for _ in range(3):
        take_step(model, optimizer, 1.0)
    assert model.values() == pytest.approx([-steps - 3])


@pytest.mark.skipif("hvd.size() != 3", reason="it needs a rank outside the set")
def test_a_process_set_averages_apart_from_the_other_ranks():
    pair, model = hvd.add_process_set([0, 2]), Weights(4)
    optimizer = local(model, unit_sgd, local_steps=1, process_set=pair)
    take_step(model, optimizer, [1.0, 7.0, 5.0][hvd.rank()])
    optimizer.synchronize()
    assert model.values() == [[-3, -7, -3][hvd.rank()]]
    hvd.remove_process_set(pair)


def test_a_parameter_that_is_unfrozen_later_is_exchanged_too():
    model = Weights(4, 4)
    model.all[1].requires_grad_(False)
    optimizer = local(model, unit_sgd, local_steps=2)
    for step in range(4):
        model.all[1].requires_grad_(step >= 1)
        take_step(model, optimizer, hvd.rank() + 1.0)
    assert model.values() == [-4 * mean_gradient(), -3 * mean_gradient()]


@with_peers
def test_an_interrupted_step_leaves_a_whole_model_and_can_be_called_again():
    model = Weights(LARGE, 4)
    optimizer = local(model, unit_sgd, local_steps=1)
    model(hvd.rank() + 1.0).backward()
    if hvd.rank() == 0:
        previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 1)
        with pytest.raises(KeyboardInterrupt):
            optimizer.step()
        signal.signal(signal.SIGALRM, previous)
        assert model.values() == [-1, -1]
    hvd.barrier()
    time.sleep(0.01 * hvd.rank())
    optimizer.step()
    assert model.values() == [-mean_gradient()] * 2


@with_peers
def test_replicas_that_start_apart_are_an_error_at_the_first_exchange():
    model = Weights(4)
    model.all[0].data += hvd.rank()
    optimizer = local(model, unit_sgd, local_steps=1)
    with pytest.raises(gw.MismatchError, match="broadcast_parameters"):
        take_step(model, optimizer, 1.0)
    hvd.broadcast_parameters(model.state_dict(), 0)
    take_step(model, optimizer, hvd.rank() + 1.0)
    assert model.values() == [-1 - mean_gradient()]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"local_steps": 0}, "from 1 up"),
        ({"local_steps": 2.5}, "whole number"),
        ({"local_steps": 3, "delay_steps": 3}, "from 0 to 2"),
        ({"compression": "int3"}, "Supported: .*int8, int4, int2"),
        ({"outer_lr": 0}, "above 0"),
        ({"outer_momentum": 1}, "below 1"),
    ],
)
def test_bad_options_are_refused_at_the_call(options, complaint):
    with pytest.raises(gw.InvalidArgument, match=complaint):
        local(mlp(), **options)


@with_peers
@pytest.mark.parametrize(
    "options", [{"local_steps": 9}, {"compression": "int4"}, {"outer_lr": 0.5}]
)
def test_options_that_differ_between_ranks_are_refused_at_the_call(options):
    ((name, value),) = options.items()
    with pytest.raises(gw.MismatchError, match=rf"{name} {value}.* on ranks \[0\]"):
        local(mlp(), **(options if hvd.rank() == 0 else {}))
