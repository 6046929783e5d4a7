"""The integer codecs under the optimizers, `auto`, and the warning of a codec that starves."""

import contextlib
import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from toy_training import (
    LARGE,
    Transformer,
    Weights,
    assert_same_bits,
    assert_same_on_all_ranks,
    built,
    distributed,
    mlp,
    seeded,
    train,
    unit_sgd,
)

import gradwire as gw
import gradwire.torch as hvd
from gradwire.torch.gradients import auto

RANKS = (2, 3)


@pytest.fixture(autouse=True)
def _process_group():
    hvd.init_process_group()
    yield
    dist.destroy_process_group()


def start(through, model, make, compression):
    if through == "local steps":
        return model, hvd.LocalStepOptimizer(make(model.parameters()), model, 1, compression)
    if through == "optimizer":
        return model, distributed(model, make, overlap=True, compression=compression)
    ddp = DistributedDataParallel(model)
    ddp.register_comm_hook(*hvd.ddp_hook(ddp, compression))
    return ddp, make(model.parameters())


class Sums(Weights):
    """The gradient of each vector is noise, which `total` adds up over the ranks' averages."""

    def __init__(self):
        super().__init__(LARGE, 100)
        self.total = torch.zeros(LARGE)

    def forward(self, step):
        noise = torch.randn(hvd.size(), LARGE, generator=seeded(step))
        self.total -= noise.mean(0)
        return sum((each * noise[hvd.rank(), : len(each)]).sum() for each in self.all)


def follow(model, optimizer, steps):
    train(model, optimizer, steps, lambda called, step: called(step))


@pytest.mark.parametrize("through", ["optimizer", "ddp_hook", "local steps"])
@pytest.mark.parametrize(("compression", "behind"), [("int8", 0.03), ("int4", 0.5), ("int2", 3)])
def test_integers_never_fall_far_behind_and_small_tensors_travel_exact(
    compression, behind, through
):
    model = Sums()
    follow(*start(through, model, unit_sgd, compression), range(40))
    assert 1e-4 < (model.all[0] - model.total).abs().max() < behind
    torch.testing.assert_close(model.all[1].detach(), model.total[:100])
    assert_same_on_all_ranks(model.state_dict())


def test_a_checkpoint_holds_all_that_the_ranks_and_the_owners_have_held_back():
    model = Sums()
    optimizer = distributed(model, unit_sgd, compression="int2")
    follow(model, optimizer, range(5))
    saved = optimizer.state_dict()["gradwire_residuals"]
    held = (saved["local"]["all.0"] + saved["others"]["all.0"]) / hvd.size()
    torch.testing.assert_close(model.all[0].detach() - held, model.total)


def settle(link_of, steps=400):
    """The levels that a job takes, whose link needs link_of(level, step) seconds of 1 at least."""
    choice, levels = auto.Choice(), [0]
    for step in range(steps):
        link = link_of(choice.level, step)
        choice, reason = auto.choose(choice, link, max(link, 1), 0.8)
        levels += [choice.level] if reason else []
    return levels


BITS = (32, 8.25, 4.25)


@pytest.mark.parametrize(
    ("dense", "levels"), [(0.5, [0]), (0.81, [0, 1]), (3, [0, 1]), (4, [0, 1, 2]), (99, [0, 1, 2])]
)
def test_auto_takes_the_mildest_codec_that_frees_the_link_and_keeps_it(dense, levels):
    def noisy(level, step):
        return dense * BITS[level] / 32 * (1, 0.9, 1.02)[step % 3]

    assert settle(noisy) == levels


def test_auto_follows_a_link_that_changes_and_leaves_a_codec_that_does_not_help():
    def recovering(level, step):
        return (9 if step < 50 else 0.2) * BITS[level] / 32

    def flickering(level, step):
        return (2 if step % 2 else 0.1) * BITS[level] / 32

    assert settle(recovering) == [0, 1, 2, 1, 0]
    assert settle(lambda level, step: 2) == [0, 1, 0]
    assert len(settle(flickering)) < 16


@pytest.fixture
def scripted(monkeypatch):
    """Has `auto` take the levels in this list, one at each measurement."""
    levels, facts = [], gw.info() | {"hosts": list(range(hvd.size()))}
    monkeypatch.setattr(gw, "info", lambda: facts)
    monkeypatch.setattr(
        auto,
        "choose",
        lambda last, *_: (auto.Choice(levels.pop(0)), "so") if levels else (last, ""),
    )
    return levels


@pytest.mark.parametrize("through", ["optimizer", "local steps"])
def test_no_residual_is_lost_when_auto_changes(scripted, through):
    scripted += [1, 2, 1, 0]
    model, gaps = Sums(), []
    called, optimizer = start(through, model, unit_sgd, "auto")
    for step in range(32):
        follow(called, optimizer, [step])
        gaps.append((model.all[0] - model.total).abs().max().item())
    assert not scripted and max(gaps[:6]) < 1e-5 < 0.05 < max(gaps) and gaps[-1] < 1e-4
    assert_same_on_all_ranks(model.state_dict())


def test_a_checkpoint_resumes_with_the_codec_that_auto_had_taken(scripted):
    scripted += [2]
    model = Sums()
    optimizer = distributed(model, unit_sgd, compression="auto")
    follow(model, optimizer, range(9))
    resumed, saved = copy.deepcopy(model), copy.deepcopy(optimizer.state_dict())
    follow(model, optimizer, range(9, 12))
    optimizer = distributed(resumed, unit_sgd, compression="auto")
    optimizer.load_state_dict(saved)
    follow(resumed, optimizer, range(9, 12))
    assert_same_bits(resumed.state_dict(), model.state_dict())


@pytest.mark.parametrize("through", ["optimizer", "local steps"])
def test_auto_keeps_its_choice_through_a_join_and_a_broadcast(scripted, through):
    scripted += [2]
    model = Sums()
    _, optimizer = start(through, model, unit_sgd, "auto")
    follow(model, optimizer, range(9 if hvd.rank() else 0))
    hvd.join()
    hvd.broadcast_parameters(model.state_dict(), 1)
    hvd.broadcast_optimizer_state(optimizer, 1)
    before = gw.stats()
    follow(model, optimizer, range(12))
    assert_same_on_all_ranks(model.state_dict())  # which also ends the step that overlaps
    after = gw.stats()
    given, sent = (
        after[f"bytes_{x}_compression"] - before[f"bytes_{x}_compression"]
        for x in ("before", "after")
    )
    assert given > 7 * sent > 0


def test_auto_leaves_sparse_gradients_exact(scripted):
    scripted += [2]
    model = built(lambda: torch.nn.Embedding(LARGE, 2, sparse=True))
    first = model.weight[0].tolist()
    optimizer = distributed(model, unit_sgd, compression="auto")
    train(model, optimizer, range(10), lambda table, _: table(torch.tensor(0)).sum())
    assert model.weight[0].tolist() == pytest.approx([each - 10 for each in first])


def test_auto_is_exact_on_one_host_and_is_refused_where_there_are_no_steps():
    model = Sums()
    follow(model, distributed(model, unit_sgd, compression="auto"), range(20))
    torch.testing.assert_close(model.all[0].detach(), model.total)
    with pytest.raises(gw.InvalidArgument, match="optimizers also take auto"):
        hvd.allreduce(torch.ones(3), name="x", compression="auto")
    with pytest.raises(gw.InvalidArgument, match="use DistributedOptimizer"):
        start("ddp_hook", mlp(), unit_sgd, "auto")


@pytest.mark.skipif("hvd.size() != 2", reason="other sizes add nothing")
@pytest.mark.parametrize(
    ("through", "compression", "starves"),
    [
        *((through, "2bit:0.5", True) for through in ("optimizer", "ddp_hook", "local steps")),
        ("optimizer", "topk:0.5", False),
    ],
)
def test_a_codec_that_starves_adamw_says_so_within_100_steps(through, compression, starves):
    model, optimizer = start(through, built(Transformer), torch.optim.AdamW, compression)
    told = pytest.warns(UserWarning, match='almost nothing through.*"int4"')
    with warnings.catch_warnings(), told if starves else contextlib.nullcontext():
        if not starves:
            warnings.simplefilter("error")
        train(model, optimizer, range(100))
