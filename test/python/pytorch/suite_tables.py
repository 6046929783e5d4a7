"""A sharded table is a parameter like any other: clipped, scaled, dropped, cast and saved."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.testing import assert_close

import gradwire as gw
import gradwire.torch as hvd

RANKS = (1, 2)
pytest_plugins = ["store_fixtures"]

OPTIMIZERS = ["store", "allreduce", "overlap"]


class Model(nn.Module):
    def __init__(self, kv):
        super().__init__()
        self.table = hvd.ShardedEmbedding(kv, "table", 4, 2, init="zeros")
        self.w = nn.Parameter(torch.zeros(2))

    def forward(self, row=(0, 0), w=(0, 0)):
        """The loss whose average gradients are `row`, for row 1, and `w`. They differ by rank."""
        spread = 2 * gw.rank() + 1 - gw.size()
        looked_up = self.table(torch.tensor([1, 1]))
        return (looked_up * (torch.tensor(row) + spread)).sum() / 2 + (
            self.w * torch.tensor(w)
        ).sum()

    def weights(self):
        with torch.no_grad():
            return torch.cat([self.table(torch.tensor(1)), self.w]).float()


def start(kv, kind="allreduce", **options):
    kv.set_optimizer("sgd", lr=1)
    model = Model(kv)
    if kind == "store":
        return model, hvd.StoreOptimizer(kv, model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1, fused=kind == "fused")
    if kind in ("plain", "fused"):
        return model, optimizer
    overlap = model if kind == "overlap" else None
    return model, hvd.DistributedOptimizer(
        optimizer, model.named_parameters(), overlap_forward=overlap, **options
    )


def expect(tensor, values):
    assert_close(tensor.detach().float(), torch.tensor(values, dtype=torch.float32))


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize(("norm_type", "norm"), [(2, 50 * math.sqrt(2)), (math.inf, 40)])
@pytest.mark.parametrize("foreach", [None, True])
def test_a_table_counts_in_the_norm_and_is_clipped(kv, kind, norm_type, norm, foreach):
    model, optimizer = start(kv, kind)
    for step in (1, 2):
        optimizer.zero_grad()
        model(row=(30, 40), w=(30, 40)).backward()
        expect(clip_grad_norm_(model.parameters(), 1, norm_type, foreach=foreach), norm)
        optimizer.step()
        expect(model.weights(), [-30 * step / norm, -40 * step / norm] * 2)


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_rank_that_made_no_lookup_clips_alike(kv, kind):
    model, optimizer = start(kv, kind)
    loss = 30 * model.w[0]
    if gw.rank() == gw.size() - 1:
        loss = loss + 40 * gw.size() * model.table(torch.tensor(1))[0]
    loss.backward()
    expect(clip_grad_norm_(model.parameters(), 1), 50)
    optimizer.step()
    expect(model.weights(), [-0.8, 0, -0.6, 0])


def test_clipping_in_a_closure_or_a_step_hook_reaches_the_table(kv):
    model, optimizer = start(kv, "plain")

    def closure():
        model(row=(3, 4)).backward()
        clip_grad_norm_(model.parameters(), 1)

    optimizer.step(closure)
    optimizer.register_step_pre_hook(lambda *_: clip_grad_value_(model.parameters(), 1))
    model(row=(0.5, 4)).backward()
    optimizer.step()
    expect(model.weights(), [-1.1, -1.8, 0, 0])


def test_passes_after_a_look_at_the_gradient_still_add_up(kv):
    model, optimizer = start(kv)
    for passes in (1, 2):
        model(row=(3, 4)).backward()
        expect(model.table.anchor.grad.norm(), 5 * passes)
    model(row=(3, 4)).backward()
    optimizer.step()
    expect(model.weights(), [-9, -12, 0, 0])


def test_the_stores_clip_norm_spans_tables_and_dense_keys(kv):
    model, optimizer = start(kv, "store")
    kv.set_optimizer("sgd", lr=1, clip_norm=1)
    model(row=(30, 0), w=(0, 40)).backward()
    optimizer.step()
    expect(model.weights(), [-0.6, 0, 0, -0.8])


def test_a_cast_model_trains(kv):
    model, optimizer = start(kv)
    model.to(torch.bfloat16)
    assert model.table(torch.tensor(1)).dtype == torch.bfloat16
    model(row=(1, 2), w=(3, 4)).backward()
    optimizer.step()
    expect(model.weights(), [-1, -2, -3, -4])


def test_autograd_grad_moves_no_row_unless_its_result_is_assigned(kv):
    model, optimizer = start(kv)
    torch.autograd.grad(model(row=(5, 5)), list(model.parameters()))
    model(row=(1, 2)).backward()
    torch.autograd.grad(model(row=(5, 5)), list(model.parameters()))
    optimizer.step()
    expect(model.weights(), [-1, -2, 0, 0])
    (model.table.anchor.grad,) = torch.autograd.grad(model(row=(1, 2)), model.table.anchor)
    optimizer.step()
    expect(model.weights(), [-2, -4, 0, 0])


@pytest.mark.parametrize("kind", [*OPTIMIZERS, "plain"])
@pytest.mark.parametrize("set_to_none", [False, True])
def test_a_dropped_pass_is_not_applied(kv, kind, set_to_none):
    model, optimizer = start(kv, kind)
    for dropper in model, optimizer:
        model(row=(100, 100)).backward()
        dropper.zero_grad(set_to_none=set_to_none)
        model(row=(1, 2)).backward()
        optimizer.step()
    expect(model.weights(), [-2, -4, 0, 0])


@pytest.mark.parametrize("kind", [*OPTIMIZERS, "plain", "fused"])
def test_a_grad_scaler_unscales_the_rows_and_their_overflow_skips_the_step(kv, kind):
    scaler = torch.amp.GradScaler("cpu")
    model, optimizer = start(kv, kind, **({"grad_scaler": scaler} if kind != "store" else {}))
    for overflows in (False, True, False):
        optimizer.zero_grad()
        first = math.inf if overflows and gw.rank() == gw.size() - 1 else 0.5
        scaler.scale(model(row=(first, 1), w=(1, 2))).backward()
        scaler.step(optimizer)
        scaler.update()
    expect(model.weights(), [-1, -2, -2, -4])
    assert scaler.get_scale() == 32768


def test_a_grad_scaler_refuses_a_table_that_no_optimizer_holds(kv):
    kv.set_optimizer("sgd", lr=1)
    model, scaler = Model(kv), torch.amp.GradScaler("cpu")
    scaler.scale(model(row=(1, 1), w=(1, 1))).backward()
    with pytest.raises(gw.StateError, match="no optimizer holds it"):
        scaler.step(torch.optim.SGD([model.w], lr=1))
    expect(model.weights(), [0, 0, 0, 0])


def test_a_table_goes_with_its_own_optimizer_once_a_step(kv):
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, inner):
            super().__init__(inner.param_groups, {})
            self.inner = inner

        def step(self):
            self.inner.step()

    kv.set_optimizer("sgd", lr=1, schedule={"warmup_steps": 10})
    model = Model(kv)
    other = torch.optim.SGD([model.w], lr=1)
    own = Wrapper(torch.optim.SGD(model.table.parameters(), lr=1))
    model(row=(10, 20)).backward()
    other.step()
    expect(model.weights(), [0, 0, 0, 0])
    own.step()
    expect(model.weights(), [-1, -2, 0, 0])
    assert kv.learning_rate("table") == pytest.approx(0.2)


@pytest.mark.parametrize("source", ["init", "push"])
def test_a_pretrained_padding_row_is_looked_up_and_stays(kv, source):
    rows = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    if source == "init":
        kv.init("table", rows)
    table = hvd.ShardedEmbedding(kv, "table", 2, 2, padding_idx=0)
    if source == "push":
        kv.push("table", rows if gw.rank() == 0 else None)
    kv.set_optimizer("sgd", lr=1)
    table(torch.tensor([0, 1])).sum().backward()
    table.step()
    expect(table(torch.tensor([0, 1])), [[1, 2], [2, 3]])


def test_a_padding_row_that_nobody_set_is_zero(kv):
    fresh = hvd.ShardedEmbedding(kv, "fresh", 5, 3, padding_idx=-2)
    zero_rows = (torch.from_numpy(kv.pull("fresh")) == 0).all(dim=1)
    assert zero_rows.tolist() == [False, False, False, True, False]
    kv.init_rows("saved", 5, 3, "normal:1", seed=7, dtype="bfloat16")
    saved = hvd.ShardedEmbedding(kv, "saved", 5, 3, seed=7, dtype=torch.bfloat16, padding_idx=3)
    for table in fresh, saved:
        assert table(torch.tensor([2, 3])).count_nonzero(dim=1).tolist() == [3, 0]


def test_copying_the_model_says_what_to_do(kv):
    with pytest.raises(gw.StateError, match=r"kv\.save.*to_module"):
        copy.deepcopy(Model(kv))


@pytest.mark.parametrize("load_store", ["first", "last"])
@pytest.mark.parametrize("has_steps", [False, True])
def test_a_resume_needs_the_stores_checkpoint_too(kv, folder, load_store, has_steps):
    model, optimizer = start(kv)
    model.load_state_dict(model.state_dict())
    model(row=(1, 2), w=(3, 4)).backward()
    optimizer.step()
    state = copy.deepcopy(model.state_dict())
    if not has_steps:
        state.pop("table.steps", None)
    kv.save(folder)
    with gw.KVStore() as other:
        if load_store == "first":
            other.load(folder)
        resumed = Model(other)
        resumed.load_state_dict(state, assign=True)
        if load_store == "last":
            with pytest.raises(gw.StateError, match=r"call kv\.load"):
                resumed.weights()
            other.load(folder)
        resumed(row=(1, 2)).backward()
        torch.optim.SGD(resumed.parameters(), lr=1).step()
        expect(resumed.weights(), [-2, -4, -3, -4])


def test_a_table_under_another_key_than_the_checkpoints_is_refused(kv, folder):
    Model(kv)
    kv.save(folder)
    with gw.KVStore() as other:
        other.load(folder)
        with pytest.raises(gw.CheckpointError, match=r"lacks 'words'; it has 'table'"):
            hvd.ShardedEmbedding(other, "words", 4, 2)


def test_a_prefetch_does_not_outlive_a_join(kv):
    model, optimizer = start(kv, "store")
    for _ in range(gw.rank() + 1):
        optimizer.zero_grad()
        (model.table(torch.tensor(1)).sum() * gw.size()).backward()
        model.table.prefetch(torch.tensor(1))
        optimizer.step()
    hvd.join()
    expect(model.weights()[:2], [-sum(range(gw.size() + 1))] * 2)


def test_a_rank_that_reads_the_gradient_alone_is_told_so(kv):
    if gw.size() == 1:
        pytest.skip("needs other ranks")
    model, optimizer = start(kv, "plain")
    model(row=(3, 4)).backward()
    if gw.rank() == 0:
        with pytest.raises(gw.StateError, match="only some ranks read"):
            model.table.anchor.grad.norm()
    optimizer.step()
    expect(model.weights(), [-3, -4, 0, 0])
    if gw.rank() != 0:  # ends the exchange that rank 0 began
        gw.allgather(torch.tensor([-1]), name="gradient of the table 'table' (ids)")
    gw.barrier()
