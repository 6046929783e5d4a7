"""DistributedOptimizer, against one process that sees every rank's data."""

import contextlib
import copy
import warnings

import pytest
import torch
from torch import nn
from toy_training import (
    Branches,
    adam,
    assert_close,
    assert_same_bits,
    assert_same_on_all_ranks,
    built,
    distributed,
    inputs,
    loss_of,
    mlp,
    seeded,
    sgd,
    train,
    trained_alone,
)

import gradwire as gw
import gradwire.torch as hvd
from gradwire.torch.ops import operations

RANKS = (1, 3)

with_and_without_overlap = pytest.mark.parametrize("overlap", [False, True])


@pytest.fixture
def several_ranks():
    if hvd.size() == 1:
        pytest.skip("needs several ranks")


def operations_a_step():
    """mlp()'s large weight, its pack and the presence. One rank has nothing to reduce."""
    return 3 if hvd.size() > 1 else 0


def operations_of(run):
    before = gw.stats()["operations"]
    run()
    return gw.stats()["operations"] - before


@with_and_without_overlap
def test_ranks_reach_the_weights_of_one_process_on_the_joined_batch(overlap):
    torch.manual_seed(hvd.rank())
    model = mlp()
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    alone = built(mlp)

    def on_joined_batch(model, step):
        batch = torch.cat([inputs(step, rank) for rank in range(hvd.size())])
        return (model(batch) - 0.5).square().mean()

    train(alone, sgd(alone.parameters()), loss=on_joined_batch)
    train(model, distributed(model, overlap=overlap))
    assert_close(model, alone)
    assert_same_on_all_ranks(model.state_dict())


@pytest.mark.parametrize("options", [{"gradient_predivide_factor": 4.0}, {"groups": 2}])
def test_options_that_only_change_the_route_keep_the_result(options):
    model = built(mlp)
    expected = trained_alone(model)
    assert_close(train(model, distributed(model, **options)), expected)


def test_only_a_rank_with_a_spare_core_sends_during_the_backward_pass(monkeypatch, several_ranks):
    model = built(lambda: nn.Linear(128, 128, bias=False))
    optimizer = distributed(model)
    train(model, optimizer, [0], lambda model, _: model.weight.sum())
    optimizer.zero_grad()
    names, allreduce, sent_in_pass = [], operations.allreduce, []
    monkeypatch.setattr(
        operations, "allreduce", lambda *a, **k: (names.append(a[3]), allreduce(*a, **k))[1]
    )
    earliest = torch.full((128,), float(hvd.rank()), requires_grad=True)
    earliest.register_hook(lambda _: sent_in_pass.extend(names))
    model(earliest.clone()).sum().backward()
    assert len(sent_in_pass) == (hvd.rank() % 2 == 0)
    optimizer.step()
    assert len(names) == 1
    assert torch.allclose(model.weight.grad, torch.tensor((hvd.size() - 1) / 2))


def test_an_explicit_group_is_one_operation(several_ranks):
    model = built(mlp)
    optimizer = distributed(model, groups=[list(model.parameters())])
    train(model, optimizer)
    assert operations_of(lambda: train(model, optimizer, [0])) == 2  # the group, and the presence


def test_sum_adds_the_gradients():
    model = built(mlp)
    expected = trained_alone(model, loss=lambda *args: loss_of(*args) * hvd.size())
    assert_close(train(model, distributed(model, op=hvd.Sum)), expected)


def test_ranks_may_list_their_parameters_in_any_order():
    model = built(mlp)
    expected = trained_alone(model)
    named = list(model.named_parameters())[:: -1 if hvd.rank() == 1 else 1]
    optimizer = hvd.DistributedOptimizer(sgd([parameter for _, parameter in named]), named)
    assert_close(train(model, optimizer), expected)


def test_parameters_need_no_names():
    model = built(mlp)
    expected = trained_alone(model)
    assert_close(train(model, hvd.DistributedOptimizer(sgd(model.parameters()))), expected)


@with_and_without_overlap
def test_a_parameter_unused_on_one_rank_contributes_zero(overlap):
    def loss(model, step, rank=None):
        rank = hvd.rank() if rank is None else rank
        return loss_of(model, step, rank, use=[("small",), ("large",), ()][(rank + step) % 3])

    model = built(Branches)
    expected = trained_alone(model, loss=loss)
    assert_close(train(model, distributed(model, overlap=overlap), loss=loss), expected)


@with_and_without_overlap
@pytest.mark.parametrize("compression", [None, "2bit:0.01"])
def test_a_parameter_unused_on_all_ranks_keeps_no_gradient_and_stays(overlap, compression):
    model = built(Branches)
    optimizer = distributed(model, overlap=overlap, compression=compression)
    train(model, optimizer, range(2))
    before = copy.deepcopy(model)
    train(model, optimizer, range(2), lambda model, step: loss_of(model, step, use=()))
    for name in ("small", "large"):
        assert getattr(model, name).weight.grad is None
        assert_same_bits(getattr(model, name).state_dict(), getattr(before, name).state_dict())
    assert not torch.equal(model.trunk.weight, before.trunk.weight)


@with_and_without_overlap
@pytest.mark.parametrize("way", ["backward_passes_per_step", "no_sync"])
def test_three_backward_passes_make_one_reduction(overlap, way):
    model = built(mlp)
    expected = trained_alone(
        model, steps=range(2), loss=lambda m, s, r: sum(loss_of(m, 3 * s + i, r) for i in range(3))
    )
    passes = 3 if way == "backward_passes_per_step" else 1
    optimizer = distributed(model, overlap=overlap, backward_passes_per_step=passes)

    def step(number):
        optimizer.zero_grad()
        for index in range(3):
            quiet = way == "no_sync" and index < 2
            with optimizer.no_sync() if quiet else contextlib.nullcontext():
                loss_of(model, 3 * number + index).backward()
        optimizer.step()
        optimizer.finish_updates()

    step(0)
    assert operations_of(lambda: step(1)) == operations_a_step()
    assert_close(model, expected)


@with_and_without_overlap
@pytest.mark.parametrize("skip", [False, True])
def test_synchronize_clip_and_step_make_one_reduction(overlap, skip):
    model = built(mlp)
    alone = copy.deepcopy(model)
    plain, optimizer = sgd(alone.parameters()), distributed(model, overlap=overlap, op=hvd.Sum)

    def step(number):
        model.zero_grad()
        loss_of(model, number).backward()
        optimizer.synchronize()
        assert nn.utils.clip_grad_norm_(model.parameters(), 0.1) > 0.1
        with optimizer.skip_synchronize() if skip else contextlib.nullcontext():
            optimizer.step()

    counts = [operations_of(lambda number=number: step(number)) for number in range(3)]
    assert counts[1:] == [operations_a_step()] * 2
    for number in range(3):
        plain.zero_grad()
        sum(loss_of(alone, number, rank) for rank in range(hvd.size())).backward()
        nn.utils.clip_grad_norm_(alone.parameters(), 0.1)
        plain.step()
    assert_close(model, alone)


def test_a_skipped_step_does_not_hide_the_next_gradients():
    model = built(nn.Linear, 8, 2)
    expected = trained_alone(model, steps=[1])
    optimizer = distributed(model)
    loss_of(model, 0).backward()
    optimizer.synchronize()
    model.zero_grad(set_to_none=False)
    loss_of(model, 1).backward()
    optimizer.step()
    assert_close(model, expected)


@with_and_without_overlap
def test_join_lets_ranks_have_uneven_batches(overlap):
    model = built(mlp)
    steps = range(2 * hvd.size() - 2)  # rank 0 has no batch at all

    def loss(model, step, rank):
        return loss_of(model, step, rank) * (step < 2 * rank)

    expected = trained_alone(model, steps=steps, loss=loss)
    optimizer = distributed(model, overlap=overlap)
    train(model, optimizer, range(2 * hvd.rank()))
    last = hvd.join()
    assert last == hvd.size() - 1
    hvd.broadcast_parameters(model.state_dict(), last)
    hvd.broadcast_optimizer_state(optimizer, last)
    assert_close(model, expected)
    assert_same_on_all_ranks(train(model, optimizer).state_dict())


@pytest.mark.parametrize("wrap", [False, True])
def test_a_checkpoint_loaded_on_rank_0_alone_reaches_every_rank(wrap):
    saved = built(mlp)
    saved_optimizer = adam(saved.parameters())
    train(saved, saved_optimizer, loss=lambda model, step: loss_of(model, step, 0))
    saved_optimizer.param_groups[0]["lr"] = 0.00123

    model = mlp()
    optimizer = distributed(model, adam) if wrap else adam(model.parameters())
    if hvd.rank() == 0:
        model.load_state_dict(saved.state_dict())
        optimizer.load_state_dict(saved_optimizer.state_dict())
    hvd.broadcast_parameters(model.named_parameters(), root_rank=0)
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    assert_same_bits(model.state_dict(), saved.state_dict())
    assert_same_bits(optimizer.state_dict()["state"], saved_optimizer.state_dict()["state"])
    assert optimizer.state_dict()["param_groups"] == saved_optimizer.state_dict()["param_groups"]


@with_and_without_overlap
@pytest.mark.parametrize("scheduler_first", [False, True])
def test_it_is_a_real_optimizer_to_a_scheduler(overlap, scheduler_first):
    model = built(mlp)
    plain = sgd(model.parameters())
    if scheduler_first:
        scheduler = torch.optim.lr_scheduler.StepLR(plain, 1, 0.5)
    optimizer = hvd.DistributedOptimizer(plain, overlap_forward=model if overlap else None)
    if not scheduler_first:
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    optimizer.load_state_dict(optimizer.state_dict())
    hook_calls = []
    optimizer.register_step_post_hook(lambda *_: hook_calls.append(1))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for step in range(2):
            train(model, optimizer, [step])
            scheduler.step()
    assert isinstance(optimizer, torch.optim.SGD)
    assert optimizer.param_groups[0]["lr"] == 0.0125
    assert_same_on_all_ranks(model.state_dict())
    assert len(hook_calls) == 2


@with_and_without_overlap
@pytest.mark.parametrize("zero_through", ["optimizer", "model"])
def test_two_optimizers_train_a_gan(overlap, zero_through):
    def play(make, ranks):
        generator = built(lambda: nn.Sequential(nn.Linear(8, 600), nn.Linear(600, 8)))
        critic = built(mlp)
        players = [(critic, make(critic), 1), (generator, make(generator), -1)]
        for step in range(3):
            for player, optimizer, sign in players:
                (optimizer if zero_through == "optimizer" else player).zero_grad()
                scores = [critic(generator(inputs(step, rank))).mean() for rank in ranks]
                (sign * sum(scores) / len(ranks)).backward()
                optimizer.step()
        return nn.ModuleList([generator, critic])

    expected = play(lambda model: sgd(model.parameters()), range(hvd.size()))
    assert_close(play(lambda model: distributed(model, overlap=overlap), [hvd.rank()]), expected)


def test_two_optimizers_may_share_parameters():
    def run(wrap, loss):
        model = built(mlp)
        first = wrap(sgd(model.parameters()))
        train(model, first, range(2), loss)
        second = wrap(sgd(model[2].parameters()))
        for step in range(4):
            train(model, second if step % 2 else first, [step], loss)
        return model

    expected = run(lambda o: o, lambda m, s: sum(loss_of(m, s, r) for r in range(hvd.size())))
    assert_close(run(lambda o: hvd.DistributedOptimizer(o, op=hvd.Sum), loss_of), expected)


@with_and_without_overlap
def test_parameters_may_be_unfrozen_and_added_later(overlap):
    def run(wrap, loss):
        model = built(mlp)
        model[2].requires_grad_(False)
        optimizer = wrap(sgd(model[1:].parameters()), model)
        train(model, optimizer, range(2), loss)
        model[2].requires_grad_(True)
        train(model, optimizer, range(2), loss)
        optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.01})
        return train(model, optimizer, range(2), loss)

    size = hvd.size()
    expected = run(lambda o, _: o, lambda m, s: sum(loss_of(m, s, r) for r in range(size)) / size)
    model = run(
        lambda o, m: hvd.DistributedOptimizer(o, overlap_forward=m if overlap else None), loss_of
    )
    assert_close(model, expected)


@with_and_without_overlap
@pytest.mark.parametrize("rows", [20, 2000])
@pytest.mark.parametrize("sparse_as_dense", [False, True])
def test_sparse_gradients_stay_sparse(overlap, rows, sparse_as_dense):
    def loss(model, step, rank=None):
        rank = hvd.rank() if rank is None else rank
        ids = torch.randint(20, (5,), generator=seeded(10 * step + rank))
        return model[1](torch.ones(4) if rank == 1 else model[0](ids)).square().mean()

    def make(parameters):
        return torch.optim.Adagrad(parameters, lr=0.1)

    model = built(lambda: nn.Sequential(nn.Embedding(rows, 4, sparse=True), nn.Linear(4, 2)))
    expected = trained_alone(model, make, loss=loss)
    optimizer = distributed(model, make, overlap=overlap, sparse_as_dense=sparse_as_dense)
    assert_close(train(model, optimizer, loss=loss), expected)
    assert model[0].weight.grad.is_sparse


@pytest.mark.parametrize("on_ranks", [(0, 1, 2), (1,)])
def test_channels_last_works_whether_or_not_the_ranks_agree_on_it(on_ranks):
    def loss(model, step, rank=None):
        rank = hvd.rank() if rank is None else rank
        return model(torch.randn(2, 24, 5, 5, generator=seeded(10 * step + rank))).square().mean()

    model = built(lambda: nn.Sequential(nn.Conv2d(24, 24, 3), nn.Conv2d(24, 3, 3)))
    expected = trained_alone(model, loss=loss)
    if hvd.rank() in on_ranks:
        model.to(memory_format=torch.channels_last)
    assert_close(train(model, distributed(model), loss=loss), expected)


def test_only_rank_0_gathers_residuals_that_grow_with_the_ranks(several_ranks):
    model = built(mlp)
    optimizer = distributed(model, compression="2bit:0.01")
    train(model, optimizer)
    saved = optimizer.gather_state_dict()["gradwire_residuals"]
    parts = saved["gathered"] if hvd.rank() == 0 else [saved["local"], saved["others"]]
    assert len(parts) == (hvd.size() if hvd.rank() == 0 else 2)
    totals = hvd.allgather_object(sum(part["2.weight"] for part in parts))
    torch.testing.assert_close(totals[hvd.rank()], totals[0])


def test_lbfgs_takes_one_path_on_all_ranks():
    def run(wrap, ranks):
        model = built(nn.Linear, 8, 2).double()
        optimizer = wrap(torch.optim.LBFGS(model.parameters(), 1, 4, line_search_fn="strong_wolfe"))

        def closure():
            optimizer.zero_grad()
            loss = sum((model(inputs(0, rank).double()) - 1).square().mean() for rank in ranks)
            (loss / len(ranks)).backward()
            return loss.detach() / len(ranks)

        optimizer.step(closure)
        return model

    assert_close(run(hvd.DistributedOptimizer, [hvd.rank()]), run(lambda o: o, range(hvd.size())))


def test_a_process_set_trains_apart_from_the_other_ranks(several_ranks):
    pair = hvd.add_process_set([0, 2])
    model = built(mlp)
    expected = trained_alone(model, ranks=pair.ranks if pair.included() else [hvd.rank()])
    assert_close(train(model, distributed(model, overlap=True, process_set=pair)), expected)
    hvd.remove_process_set(pair)


def test_models_that_differ_are_named_on_every_rank(several_ranks):
    model = nn.Linear(*((2, 3) if hvd.rank() == 1 else (3, 2)), bias=False)
    optimizer = distributed(model)
    with pytest.raises(gw.MismatchError, match=r"'weight'.*\[2, 3\].*\[0, 2\].*\[3, 2\].*\[1\]"):
        model.weight.sum().backward()
        optimizer.step()
    assert hvd.allreduce(torch.ones(()), op=hvd.Sum) == hvd.size()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"op": hvd.Adasum}, "does not offer Adasum"),
        ({"compression": "3bit"}, "2bit"),
        ({"compression": lambda name: "topk:7"}, "topk"),
        ({"backward_passes_per_step": 0}, "at least 1"),
        ({"gradient_predivide_factor": 2.0, "op": hvd.Sum}, "needs op=Average"),
        ({"groups": -1}, "groups must be"),
        ({"named_parameters": []}, "leaves out 6"),
        ({"named_parameters": [torch.ones(2)]}, "pairs"),
        ({"named_parameters": [("w", torch.ones(2))] * 2}, "repeats"),
        ({"overlap_forward": True}, "must be the model"),
        ({"grad_scaler": 2.0}, "must be a torch.amp.GradScaler"),
        ({"process_set": hvd.ProcessSet([0])}, "not registered"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        hvd.DistributedOptimizer(sgd(mlp().parameters()), **options)
