"""Embedding tables travel by rows, and no bit of the result shows it."""

import threading

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from toy_training import (
    adam,
    assert_close,
    assert_same_bits,
    assert_same_on_all_ranks,
    built,
    distributed,
    seeded,
    sgd,
    train,
    trained_alone,
    unit_sgd,
)

import gradwire as gw
import gradwire.torch as hvd
from gradwire.torch.gradients import bucket, rows

RANKS = (1, 2, 3, 5)

ROWS, WIDTH = 2100, 64
STEPS = range(6)
with_peers = pytest.mark.skipif("hvd.size() == 1", reason="one rank sends nothing")
on_few_ranks = pytest.mark.skipif("hvd.size() not in (2, 3)", reason="other sizes add nothing")
tied_or_not = pytest.mark.parametrize("tied", [False, True])


class Scaled(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) * 8


class Model(nn.Module):
    def __init__(self, tied, way="plain", **options):
        super().__init__()
        self.table = (Scaled if way == "scaled" else nn.Embedding)(ROWS, WIDTH, **options)
        nn.init.normal_(self.table.weight, std=0.1)
        self.middle, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, ROWS if tied else 9)
        if tied:
            self.head.weight = self.table.weight
        self.way = way

    def forward(self, ids):
        if self.way == "checkpointed":
            return checkpoint(self.scores, ids, use_reentrant=False)
        return self.scores(ids)

    def scores(self, ids):
        x = self.table(ids)
        if self.way == "twice":
            x = x + functional.embedding(ids // 2, self.table.weight)
        x = self.middle(x).tanh()
        if self.way == "reentrant head":
            return checkpoint(self.head, x, use_reentrant=True)
        if self.way == "two heads":
            return self.head(x) + self.head(x.square())
        if self.way == "decayed":
            return self.head(x) * (1 + self.table.weight.square().mean())
        return self.head(x)


def ids_of(step, rank=None):
    """Some are every rank's, and some repeat."""
    rank = hvd.rank() if rank is None else rank
    own = torch.randint(ROWS, (20,), generator=seeded(100 * step + rank))
    return torch.cat([own, own[:3], torch.tensor([0, 1, step + 2])])


def loss_of(model, step, rank=None):
    ids = ids_of(step, rank)
    return functional.cross_entropy(model(ids).float(), ids % 9)


@pytest.fixture(autouse=True)
def _as_if_on_several_hosts(monkeypatch):
    monkeypatch.setattr(gw, "local_size", lambda: 1)


@pytest.fixture
def sent(monkeypatch):
    """How each reduction has sent the table, if not whole."""
    calls = []

    def note(method):
        original = getattr(rows.Table, method)
        monkeypatch.setattr(rows.Table, method, lambda *a: calls.append(method) or original(*a))

    note("send_touched")
    note("send_corrections")
    return calls


def assert_rows_change_nothing(monkeypatch, factory, run, make=sgd, **options):
    results = []
    for smallest in (bucket._SMALLEST_TABLE_BYTES, 1 << 60):
        monkeypatch.setattr(bucket, "_SMALLEST_TABLE_BYTES", smallest)
        model = built(factory)
        run(model, distributed(model, make, **options))
        results.append([model.state_dict(), [p.grad for p in model.parameters()]])
    assert_same_bits(*results)
    return model


def six_steps(model, optimizer):
    train(model, optimizer, STEPS, loss_of)


@tied_or_not
@pytest.mark.parametrize("overlap", [False, True])
def test_the_weights_are_one_process_s_and_have_the_bits_of_dense(monkeypatch, sent, overlap, tied):
    expected = trained_alone(built(Model, tied), sgd, STEPS, loss_of)
    model = assert_rows_change_nothing(monkeypatch, lambda: Model(tied), six_steps, overlap=overlap)
    assert_close(model, expected)
    assert_same_on_all_ranks(model.state_dict())
    assert sent == ["send_corrections" if tied else "send_touched"] * 5 * (hvd.size() > 1)


@on_few_ranks
def test_inside_one_host_a_table_that_is_only_looked_up_travels_whole(monkeypatch, sent):
    monkeypatch.setattr(gw, "local_size", gw.size)
    model = built(Model, False)
    six_steps(model, distributed(model, sgd))
    assert_close(model, trained_alone(built(Model, False), sgd, STEPS, loss_of))
    assert sent == []


@on_few_ranks
@tied_or_not
@pytest.mark.parametrize(
    "options",
    [
        {"padding_idx": 1},
        {"scale_grad_by_freq": True},
        {"max_norm": 0.5},
        *({"way": way} for way in ("scaled", "twice", "two heads", "decayed")),
        *({"way": way} for way in ("checkpointed", "reentrant head")),
    ],
    ids=str,
)
def test_every_kind_of_lookup_and_head(monkeypatch, sent, options, tied):
    # max_norm rescales only the rows that this rank looks up, so its replicas differ by design.
    alike = "max_norm" not in options
    assert_rows_change_nothing(
        monkeypatch, lambda: Model(tied, **options), six_steps, overlap=True, check_replicas=alike
    )
    assert sent


@on_few_ranks
@tied_or_not
@pytest.mark.parametrize(
    "options",
    [
        {"max_grad_norm": 0.1},
        {"backward_passes_per_step": 2},
        {"op": hvd.Sum},
        {"sparse_as_dense": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("set_to_none", [False, True])
def test_accumulated_and_dropped_passes(monkeypatch, sent, set_to_none, options, tied):
    def run(model, optimizer):
        for step in STEPS:
            if step == 3:
                loss_of(model, 77).backward()
            model.zero_grad(set_to_none)
            loss_of(model, step).backward()
            loss_of(model, step + 9).backward()
            optimizer.step()

    assert_rows_change_nothing(monkeypatch, lambda: Model(tied), run, adam, overlap=True, **options)
    assert sent


@on_few_ranks
@tied_or_not
@pytest.mark.parametrize("way", ["bfloat16", "autocast", "scaler", "compiled"])
def test_half_types_and_compiled_code(monkeypatch, way, tied):
    def run(model, optimizer):
        if way == "compiled":
            model.head.compile(backend="aot_eager")
        for step in STEPS:
            optimizer.zero_grad()
            with torch.autocast("cpu", enabled=way == "autocast"):
                loss = loss_of(model, step)
            if way == "scaler" and (step, hvd.rank()) == (3, 1):
                loss = loss + model.table(torch.tensor(7)).sum() * torch.inf
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

    scaler = torch.amp.GradScaler("cpu", enabled=way == "scaler")
    dtype = torch.bfloat16 if way == "bfloat16" else torch.float32
    model = assert_rows_change_nothing(
        monkeypatch, lambda: Model(tied).to(dtype), run, overlap=True, grad_scaler=scaler
    )
    assert model.table.weight.isfinite().all()


@on_few_ranks
@pytest.mark.parametrize("way", ["term hook", "gradient hook", "raises", "no lookup", "inputs"])
def test_a_tied_head_s_term_is_never_missed(monkeypatch, sent, way):
    def squash(parameter):
        parameter.grad.tanh_()

    def stop(_gradient):
        raise ZeroDivisionError

    def run(model, optimizer):
        train(model, optimizer, range(2), loss_of)
        if way == "term hook":
            model.table.weight.register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3))
        if way == "gradient hook":
            model.table.weight.register_post_accumulate_grad_hook(squash)
        optimizer.zero_grad()
        if way == "raises":
            failing = model.middle.bias.register_hook(stop)
            with pytest.raises(ZeroDivisionError):
                loss_of(model, 7).backward()
            failing.remove()
        if way == "inputs":
            model.head.compile(backend="aot_eager")
            loss_of(model, 7).backward(inputs=list(model.middle.parameters()))
            assert model.table.weight.grad is None
        if way == "no lookup":
            model.head(torch.ones(WIDTH) * hvd.rank()).square().mean().backward()
            optimizer.step()
        train(model, optimizer, range(2, 4), loss_of)

    assert_rows_change_nothing(monkeypatch, lambda: Model(True), run, overlap=True)
    assert sent


@on_few_ranks
@tied_or_not
def test_ranks_that_skip_a_pass_or_join(monkeypatch, sent, tied):
    def run(model, optimizer):
        for step in range(7 if hvd.rank() else 5):
            optimizer.zero_grad()
            if (step, hvd.rank()) != (3, 1):
                loss_of(model, step).backward()
            optimizer.step()
        hvd.join()
        hvd.broadcast_parameters(model.state_dict(), root_rank=1)
        hvd.broadcast_optimizer_state(optimizer, root_rank=1)
        before = len(sent)
        six_steps(model, optimizer)
        counts.append((min(before, 4), len(sent) - before))

    counts = []
    assert_rows_change_nothing(monkeypatch, lambda: Model(tied), run, overlap=True)
    assert counts[0] == (4, 5)


@with_peers
@tied_or_not
def test_one_rank_may_read_the_gradient_while_the_others_do_something_else(sent, tied):
    model = built(Model, tied)
    optimizer = distributed(model, overlap=True)
    train(model, optimizer, range(2), loss_of)
    optimizer.zero_grad()
    for rank in reversed(range(hvd.size())):  # so no backward() can have waited for the ids
        if hvd.rank() == rank:
            loss_of(model, 2).backward()
        hvd.barrier()
    seen = hvd.broadcast_object(model.table.weight.grad.clone() if hvd.rank() == 0 else None)
    assert_same_bits(model.table.weight.grad, seen)
    assert len(sent) == 2


@pytest.mark.skipif("hvd.size() != 2", reason="the ranks take turns in sending early")
def test_a_tied_table_s_head_is_reduced_before_the_pass_reaches_the_lookup(monkeypatch):
    monkeypatch.setattr("gradwire.torch.gradients.reducer._reducing_displaces_training", bool)
    heads, original = [], rows.Table.send_head
    monkeypatch.setattr(
        rows.Table, "send_head", lambda *a, **k: heads.append(original(*a, **k)) or heads[-1]
    )
    model, arrived = built(Model, True), threading.Event()
    optimizer = distributed(model, overlap=True)
    train(model, optimizer, range(2), loss_of)
    heads.clear()

    def wait_for_head(*_):
        if heads and heads[0].handle.wait_for(30):
            arrived.set()

    model.middle.register_full_backward_hook(wait_for_head)
    train(model, optimizer, [2], loss_of)
    assert arrived.is_set()


def bytes_of_a_step(table, ids):
    optimizer = distributed(table, adam)
    for _ in range(4):  # a table that is all touched takes as many to go back to whole
        hvd.barrier()
        before = gw.stats()["bytes_sent"]
        optimizer.zero_grad()
        table(ids).square().sum().backward()
        optimizer.step()
    return gw.stats()["bytes_sent"] - before


@pytest.mark.skipif("hvd.size() != 2", reason="these are two ranks' bytes")
def test_bytes_follow_the_touched_rows_and_never_much_exceed_the_table_s():
    ids = torch.randint(20_000, (512,), generator=seeded(hvd.rank()))
    assert bytes_of_a_step(built(nn.Embedding, 20_000, 64), ids) <= 1.2 * 512 * 64 * 4
    assert bytes_of_a_step(built(nn.Embedding, ROWS, 64), torch.arange(ROWS)) <= 1.05 * ROWS * 256


def test_a_sparse_gradient_that_touches_nearly_every_row_costs_no_more_than_a_dense_one():
    def loss(model, step, rank=None):
        rank = hvd.rank() if rank is None else rank
        return model(torch.arange(1 + rank + step, 20000)).sin().sum()

    sent = {}
    for is_sparse in (False, True):
        model = built(lambda: nn.Embedding(20000, 8, sparse=is_sparse))  # noqa: B023
        expected, optimizer = (
            trained_alone(model, unit_sgd, loss=loss),
            distributed(model, unit_sgd),
        )
        train(model, optimizer, range(3), loss)
        before = gw.stats()["bytes_sent"]
        train(model, optimizer, [3], loss)
        sent[is_sparse] = gw.stats()["bytes_sent"] - before
        assert_close(model, expected)
    assert model.weight.grad.coalesce().indices().tolist() == [list(range(4, 20000))]
    assert sent[True] <= 1.1 * sent[False]
