"""After backward() a gradient is the average, whatever the script does around it.

Rank r's gradient is most often r + 1, so that the average is 1.5.
"""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from toy_training import (
    LARGE,
    Weights,
    assert_close,
    assert_same_on_all_ranks,
    built,
    distributed,
    inputs,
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
small_and_large = pytest.mark.parametrize("size", [4, LARGE])


def mine():
    return hvd.rank() + 1


def start(*sizes, **options):
    model = Weights(*sizes)
    return model, distributed(model, unit_sgd, **options)


@with_and_without_overlap
def test_clipping_needs_no_synchronize(overlap):
    def run(model, optimizer, ranks):
        for step in range(3):
            optimizer.zero_grad()
            (sum(loss_of(model, step, rank) for rank in ranks) / len(ranks)).backward()
            assert nn.utils.clip_grad_norm_(model.parameters(), 0.1) > 0.1
            optimizer.step()
        return model

    for factory in (lambda: nn.Linear(8, 2), mlp):
        model, alone = built(factory), built(factory)
        run(model, distributed(model, overlap=overlap), [hvd.rank()])
        assert_close(model, run(alone, sgd(alone.parameters()), [0, 1]))


@with_and_without_overlap
def test_one_rank_alone_may_read_the_average(overlap):
    model, optimizer = start(4, 4, LARGE, overlap=overlap)
    for _ in range(2):
        optimizer.zero_grad()
        model(mine()).backward()
        if hvd.rank() == 0:
            assert [each.grad.data.numpy()[0] for each in model.all] == [1.5] * 3
        hvd.barrier()
        optimizer.step()
    assert model.values() == [-3] * 3


@with_and_without_overlap
def test_a_buffer_that_the_gradients_are_views_of_holds_the_average(overlap):
    model, optimizer = start(4, 4, LARGE, overlap=overlap)
    flat = torch.zeros(8 + LARGE)
    for parameter, part in zip(model.all, flat.split([4, 4, LARGE]), strict=True):
        parameter.grad = part
    for _ in range(2):
        flat.zero_()
        model(mine()).backward()
        assert flat.unique().tolist() == [1.5]
        optimizer.step()
    assert model.values() == [-3] * 3


@with_and_without_overlap
def test_a_rank_with_no_pass_may_run_a_collective_before_its_step(overlap):
    model, optimizer = start(4, 4, LARGE, overlap=overlap)
    take_step(model, optimizer, 1)
    optimizer.zero_grad()
    if hvd.rank() == 0:
        model(2).backward()
    hvd.barrier()
    optimizer.step()
    assert model.values() == [-2] * 3


def test_a_hook_of_the_scripts_own_edits_the_local_gradient():
    model, optimizer = start(LARGE)
    model.all[0].register_post_accumulate_grad_hook(lambda p: (p.grad.clamp_(max=1), None)[1])
    for _ in range(3):
        take_step(model, optimizer, 4 * hvd.rank())
    assert model.values() == [-1.5]


class Joined(nn.Module):
    """Autograd hands its two weights parts of one tensor, or the very same memory."""

    def __init__(self, how):
        super().__init__()
        self.how = how
        self.q, self.k = (nn.Parameter(torch.randn(72, 72) / 9) for _ in range(2))

    def forward(self, x):
        x = x.repeat(1, 9)
        if self.how == "cat":
            return nn.functional.linear(x, torch.cat([self.q, self.k]))
        return x @ (self.q.view(-1) + self.k.view(-1)).view(72, 72)


@with_and_without_overlap
@pytest.mark.parametrize(("how", "passes"), [("cat", 1), ("cat", 2), ("add", 1)])
def test_gradients_that_share_memory_do_not_disturb_each_other(overlap, how, passes):
    model = built(Joined, how)
    expected = trained_alone(model, loss=lambda *args: 2 * passes * loss_of(*args))
    optimizer = distributed(model, overlap=overlap, op=hvd.Sum, backward_passes_per_step=passes)
    for step in range(4):
        optimizer.zero_grad()
        for _ in range(passes):
            loss_of(model, step).backward()
        optimizer.step()
    assert_close(model, expected)


def test_a_tensor_that_autograd_made_a_gradient_of_is_not_written():
    (model, optimizer), given = start(LARGE), torch.full((LARGE,), float(mine()))
    for _ in range(3):
        optimizer.zero_grad()
        model.all[0].view(-1, 2).backward(given.view(-1, 2))
        optimizer.step()
    assert model.values() == [-4.5] and given.unique().item() == mine()


@with_and_without_overlap
@pytest.mark.parametrize("set_to_none", [False, True])
def test_a_pass_that_the_model_drops_does_not_count(overlap, set_to_none):
    model, optimizer = start(4, 4, LARGE, overlap=overlap, backward_passes_per_step=2)
    for _epoch in range(3):
        model.zero_grad(set_to_none)
        for batch in range(3):
            model(mine()).backward()
            if batch == 0:
                assert model.all[2].grad[0] == mine()
            if batch == 1:
                optimizer.step()
                model.zero_grad(set_to_none)
    assert model.values() == [-9] * 3


@with_and_without_overlap
@pytest.mark.parametrize(("op", "each"), [(hvd.Average, 1.5), (hvd.Sum, 3)])
def test_passes_add_up_within_a_step_and_across_steps(overlap, op, each):
    model, optimizer = start(4, 4, LARGE, overlap=overlap, op=op)
    for _ in range(2):
        model(mine()).backward()
        with optimizer.no_sync():
            model(mine()).backward()
        model(mine()).backward()
        optimizer.step()
    assert model.values() == [-9 * each] * 3


def test_ranks_that_reduce_different_numbers_of_passes_are_told():
    model, optimizer = start(4, 4)
    model(1).backward()
    if hvd.rank() == 1:
        optimizer.step()
    with pytest.raises(gw.MismatchError, match=r"numbers of backward passes.*no_sync"):
        model(1).backward()
        optimizer.step()


def test_editing_a_gradient_that_awaits_more_passes_is_an_error():
    model, optimizer = start(4, 4, backward_passes_per_step=2)
    model(mine()).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1)
    with pytest.raises(gw.StateError, match=r"'all.0'.*before the ranks averaged.*synchronize"):
        optimizer.step()


class Reused(nn.Module):
    """Uses one layer inside `times` reentrant checkpoints, and then once outside."""

    times = 2

    def __init__(self):
        super().__init__()
        self.first, self.shared = nn.Linear(8, 80), nn.Linear(80, 80)

    def forward(self, x):
        x = self.first(x)
        for _ in range(self.times):
            x = checkpoint(self.shared, x, use_reentrant=True).tanh()
        return self.shared(x)


@with_and_without_overlap
def test_a_layer_that_reentrant_checkpointing_reaches_several_times(overlap):
    model = built(Reused)
    expected = trained_alone(model)
    assert_close(train(model, distributed(model, overlap=overlap)), expected)


def test_a_layer_reached_more_often_than_ever_is_an_error_that_names_the_cure(monkeypatch):
    monkeypatch.setattr("gradwire.torch.gradients.reducer._reducing_displaces_training", bool)
    model = built(Reused)
    optimizer = distributed(model)
    train(model, optimizer, [0])
    model.times = 3
    with pytest.raises(gw.StateError, match=r"'shared.weight'.*use_reentrant=False"):
        train(model, optimizer, [1])
    assert_same_on_all_ranks(train(model, optimizer).state_dict())


@with_and_without_overlap
def test_a_pass_that_raises_can_be_dropped(overlap):
    def fail(_):
        raise MemoryError

    model = built(mlp)
    expected = trained_alone(model)
    optimizer = distributed(model, overlap=overlap)
    train(model, optimizer, range(2))
    optimizer.zero_grad()
    hidden = model[0](inputs(9))
    hidden.register_hook(fail)
    with pytest.raises(MemoryError):
        model[1:](hidden).sum().backward()
    assert_close(train(model, optimizer, range(2, 4)), expected)


@small_and_large
def test_a_closure_with_no_pass_does_not_reduce_again(size):
    model, optimizer = start(size, size, op=hvd.Sum)
    loss = model(3 + hvd.rank())
    loss.backward()
    optimizer.step(lambda: loss)
    assert model.values() == [-7, -7]


@with_and_without_overlap
def test_gradients_that_the_script_assigns_are_reduced(overlap):
    model, optimizer = start(4, 4, LARGE, overlap=overlap)
    for _ in range(2):
        optimizer.zero_grad()
        (model.all[0] * mine()).sum().backward()
        rest = list(model.all[1:])
        for parameter, gradient in zip(rest, torch.autograd.grad(model(mine()), rest), strict=True):
            parameter.grad = gradient.clone()
        optimizer.step()
    assert model.values() == [-3] * 3


@with_and_without_overlap
@small_and_large
def test_sparse_as_dense_takes_layouts_that_differ_by_rank(overlap, size):
    model = nn.ParameterList([torch.zeros(2, size), torch.zeros(1)])
    optimizer = distributed(model, unit_sgd, overlap=overlap, sparse_as_dense=True)
    for _ in range(2):
        optimizer.zero_grad()
        rows = nn.functional.embedding(torch.tensor([hvd.rank()]), model[0], sparse=hvd.rank() == 0)
        (rows.sum() + model[1].sum()).backward()
        optimizer.step()
    assert model[0].unique().tolist() == [-1]


def test_skip_synchronize_without_synchronize_still_reduces():
    model, optimizer = start(4, 4)
    model(mine()).backward()
    with optimizer.skip_synchronize():
        optimizer.step()
    assert model.values() == [-1.5, -1.5]


@with_and_without_overlap
@pytest.mark.parametrize("width", [2, 600])
def test_a_gradient_that_is_a_conjugate_view(overlap, width):
    def loss(model, step, rank=None):
        return (inputs(step, rank).cfloat().mul(1j) @ model[0].conj() - 1).abs().square().mean()

    model = built(lambda: nn.ParameterList([torch.randn(8, width, dtype=torch.cfloat)]))
    expected = trained_alone(model, loss=loss)
    assert_close(train(model, distributed(model, overlap=overlap), loss=loss), expected)


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="needs a later PyTorch")
@small_and_large
def test_a_gradient_with_a_type_of_its_own(size):
    model = Weights(size, size, size).bfloat16()
    model.all[0].grad_dtype = model.all[1].grad_dtype = torch.float32
    optimizer = distributed(model, unit_sgd)
    used = model.all if hvd.rank() == 0 else model.all[1:]
    sum((each.float() * 2 ** (-10 * hvd.rank())).sum() for each in used).backward()
    optimizer.synchronize()
    assert [each.grad[0].item() for each in model.all] == [0.5, 0.5 + 2**-11, 0.5]


@with_and_without_overlap
@small_and_large
def test_a_parameter_may_be_replaced(overlap, size):
    model, optimizer = start(size, overlap=overlap)
    take_step(model, optimizer, 1)
    model.all[0] = optimizer.param_groups[0]["params"][0] = nn.Parameter(torch.zeros(size + 1))
    model(mine()).backward()
    assert model.all[0].grad[0] == 1.5
    optimizer.step()
    assert model.values() == [-1.5]


@with_and_without_overlap
@pytest.mark.parametrize("change", [torch.Tensor.half, lambda tensor: tensor.repeat(2)])
def test_a_parameter_may_be_cast_or_resized(overlap, change):
    model, optimizer = start(4, 4, overlap=overlap)
    take_step(model, optimizer, 0)
    optimizer.zero_grad()
    model.all[0].data = change(model.all[0].data)
    (model.all[0].sum() * mine() + model.all[1].sum() * 1e5).backward()
    optimizer.step()
    assert model.values() == [-1.5, -1e5]


def test_lazy_modules_get_their_shapes_in_the_first_pass():
    def factory():
        return nn.Sequential(nn.LazyLinear(900), nn.LazyLinear(2))

    model = factory()
    optimizer = distributed(model, overlap=True)
    torch.manual_seed(0)
    train(model, optimizer)
    alone = built(factory)
    alone(inputs(0))
    assert_close(model, trained_alone(alone))


@with_and_without_overlap
def test_replicas_that_start_apart_are_an_error_by_the_second_step(overlap):
    model, optimizer = start(*[4] * 20, LARGE, overlap=overlap)
    nn.init.constant_(model.all[13], 10 * hvd.rank())
    take_step(model, optimizer, mine())
    with pytest.raises(gw.MismatchError, match=r"'all.13'.*broadcast_parameters"):
        take_step(model, optimizer, mine())
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    optimizer.step()
    assert model.values() == [-3] * 21


@with_and_without_overlap
def test_training_on_after_join_with_no_broadcast_is_an_error(overlap):
    model, optimizer = start(4, LARGE, overlap=overlap)
    for _ in range(mine()):
        take_step(model, optimizer, 2)
    hvd.join()
    take_step(model, optimizer, 2)
    with pytest.raises(gw.MismatchError, match=r"after join\(\)"):
        take_step(model, optimizer, 2)


def test_one_parameter_that_strays_later_is_found_in_its_turn():
    model, optimizer = start(*[4] * 20)
    take_step(model, optimizer, 1)
    model.all[18].data += hvd.rank() / 10
    with pytest.raises(gw.MismatchError, match=r"'all.18'"):
        for _ in range(6):
            take_step(model, optimizer, 1)


@with_and_without_overlap
@pytest.mark.parametrize("why", ["broadcast after the first step", "rounding", "meant"])
def test_replicas_that_may_differ(overlap, why):
    model = Weights(4, LARGE)
    options = {"check_replicas": False} if why == "meant" else {}
    optimizer = distributed(model, unit_sgd, overlap=overlap, **options)
    nn.init.constant_(model.all[0], 10 + hvd.rank() * (1e-5 if why == "rounding" else 1))
    for step in range(4):
        take_step(model, optimizer, mine())
        if step == 0 and why.startswith("broadcast"):
            hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    assert model.values() == pytest.approx([4 + hvd.rank() * (why == "meant"), -6], abs=1e-4)


@with_and_without_overlap
def test_a_deleted_optimizer_leaves_its_model_alone(overlap):
    model, optimizer = start(4, LARGE, overlap=overlap)
    take_step(model, optimizer, mine())
    del optimizer
    model.zero_grad()
    model(mine()).backward()
    assert [each.grad[0] for each in model.all] == [mine()] * 2
    assert model.values() == [-1.5, -1.5]


def test_an_optimizer_gets_its_parameters_back_from_a_newer_one_that_is_deleted():
    model, optimizer = start(4, LARGE)
    take_step(model, distributed(model, unit_sgd), mine())
    take_step(model, optimizer, mine())
    assert model.values() == [-3, -3]


def test_a_collection_within_a_pass_frees_a_model_that_was_dropped():
    model = nn.Linear(2, 2)
    dropped = [model, hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=1))]
    dropped.append(dropped)
    weight, is_freed = weakref.ref(model.weight), []

    def collect(_):
        gc.collect()
        is_freed.append(weight() is None)

    other = torch.ones(1, requires_grad=True)
    other.register_hook(collect)
    gc.disable()
    try:
        del model, dropped
        other.sum().backward()
    finally:
        gc.enable()
    assert is_freed == [True]
