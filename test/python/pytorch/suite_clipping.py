"""max_grad_norm gives the weights of one process that calls clip_grad_norm_."""

import contextlib
import copy
import math
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_
from toy_training import (
    LARGE,
    Branches,
    Transformer,
    Weights,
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
    take_step,
    train,
    unit_sgd,
)

import gradwire as gw
import gradwire.torch as hvd

RANKS = (1, 2, 3, 5)

LIMIT = 0.25
with_and_without_overlap = pytest.mark.parametrize("overlap", [False, True])
on_few_ranks = pytest.mark.skipif("hvd.size() not in (2, 3)", reason="other sizes add nothing")


def clipped_alone(model, make=sgd, loss=loss_of, ranks=lambda step: range(hvd.size()), steps=4):
    """A copy that one process has trained, and its norms."""
    alone, norms = copy.deepcopy(model), []
    optimizer = make(alone.parameters())
    for step in range(steps):
        optimizer.zero_grad()
        (sum(loss(alone, step, rank) for rank in ranks(step)) / hvd.size()).backward()
        for parameter in alone.parameters():
            if parameter.grad is not None:
                parameter.grad = parameter.grad.to_dense()
        norms.append(clip_grad_norm_(alone.parameters(), LIMIT).item())
        optimizer.step()
    assert max(norms) > LIMIT
    return alone, norms


def norms_of_training(model, optimizer, loss=loss_of):
    norms = []
    for step in range(4):
        train(model, optimizer, [step], loss)
        norms.append(optimizer.grad_norm())
    return norms


def some_branches(model, step, rank=None):
    rank = hvd.rank() if rank is None else rank
    return loss_of(
        model, step, rank, use=[(), ("small",), ("large",)][(step + rank) % 3 * step % 3]
    )


def with_sparse_table():
    return nn.Sequential(nn.Embedding(700, 8, sparse=True), nn.Embedding(5, 8, sparse=True), mlp())


def lookup_loss(model, step, rank=None):
    ids = (inputs(step, rank)[:, 0].abs() * 9).long()
    return (model[2](model[0](ids) + model[1](ids % 5)) - 0.5).square().mean()


CASES = {
    "mlp": (mlp, sgd, loss_of),
    "tied transformer": (Transformer, lambda p: torch.optim.AdamW(p, eps=1e-3), loss_of),
    "unused parameters": (Branches, sgd, some_branches),
    "sparse parameters": (with_sparse_table, lambda p: torch.optim.SGD(p, 0.1), lookup_loss),
}


@pytest.mark.parametrize("case", CASES)
def test_weights_and_norms_are_one_process_s_with_the_same_bits_everywhere(case):
    factory, make, loss = CASES[case]
    expected, expected_norms = clipped_alone(built(factory), make, loss)
    results = []
    for overlap in (False, True):
        model = built(factory)
        optimizer = distributed(model, make, overlap=overlap, max_grad_norm=LIMIT)
        norms = norms_of_training(model, optimizer, loss)
        assert norms == pytest.approx(expected_norms, rel=1e-4)
        assert_close(model, expected)
        results.append([model.state_dict(), norms])
    assert_same_bits(*results)
    assert_same_on_all_ranks(results[0])


@on_few_ranks
def test_step_leaves_the_updates_pending_and_the_gradients_clipped():
    model = Weights(LARGE, 4)
    optimizer = distributed(model, unit_sgd, overlap=True, max_grad_norm=1)
    for _ in range(2):
        take_step(model, optimizer, hvd.rank() + 1.0)
    assert type(model.all[0]) is not nn.Parameter
    assert optimizer.grad_norm() == pytest.approx((hvd.size() + 1) / 2 * (LARGE + 4) ** 0.5)
    assert type(model.all[0]) is not nn.Parameter
    assert torch.cat([each.grad for each in model.all]).norm() == pytest.approx(1, rel=1e-4)


@with_and_without_overlap
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_a_rank_that_alone_reads_its_gradients_keeps_the_others_bits(dtype, overlap):
    model = built(mlp).to(dtype)
    optimizer = distributed(model, overlap=overlap, max_grad_norm=LIMIT)
    for step in range(3):
        optimizer.zero_grad()
        (model(inputs(step).to(dtype)) - 0.5).square().mean().backward()
        if hvd.rank() == 0:
            seen = torch.cat([p.grad.double().flatten() for p in model.parameters()]).norm()
        optimizer.step()
        assert hvd.rank() > 0 or optimizer.grad_norm() == pytest.approx(seen.item(), rel=1e-12)
        assert_same_on_all_ranks(optimizer.grad_norm())
    assert_same_on_all_ranks(model.state_dict())


@on_few_ranks
@with_and_without_overlap
@pytest.mark.parametrize("compression", [None, "bf16", "int4"])
@pytest.mark.parametrize("edit", ["halve", "replace", "drop", "divide all", "mend"])
def test_the_norm_is_of_the_gradients_as_the_script_leaves_them(edit, compression, overlap):
    model = Weights(LARGE, LARGE)
    optimizer = distributed(model, overlap=overlap, compression=compression, max_grad_norm=1)
    model({"divide all": 8193.0, "mend": math.inf}.get(edit, 2.0)).backward()
    if edit == "halve":
        model.all[0].grad.data.mul_(0.5)
    elif edit in ("replace", "drop"):
        model.all[0].grad = torch.ones(LARGE) if edit == "replace" else None
    else:
        for each in model.all:
            each.grad.div_(8193).nan_to_num_(1, 1, 1)
    optimizer.step()
    expected = (LARGE * {"halve": 5, "replace": 5, "drop": 4}.get(edit, 2)) ** 0.5
    assert optimizer.grad_norm() == pytest.approx(expected, rel=0.05 if compression else 1e-9)


@on_few_ranks
@with_and_without_overlap
@pytest.mark.parametrize("way", ["counted", "no_sync", "each reduced", "summed", "closure"])
def test_accumulated_passes_are_clipped_once(way, overlap):
    def both(model, step, rank=None):
        return loss_of(model, step, rank) + loss_of(model, step + 9, rank)

    model = built(mlp)
    expected, norms = clipped_alone(model, loss=both)
    options = {"backward_passes_per_step": 2 if way == "counted" else 1}
    options["op"], share = (hvd.Sum, hvd.size()) if way == "summed" else (hvd.Average, 1)
    optimizer = distributed(model, overlap=overlap, max_grad_norm=LIMIT, **options)
    for step in range(4):
        optimizer.zero_grad()
        with optimizer.no_sync() if way == "no_sync" else contextlib.nullcontext():
            (loss_of(model, step) / share).backward()
        second = (loss_of(model, step + 9) / share).backward
        optimizer.step(second) if way == "closure" else (second(), optimizer.step())
        assert optimizer.grad_norm() == pytest.approx(norms[step], rel=1e-4)
    assert_close(model, expected)


@with_and_without_overlap
@pytest.mark.parametrize("way", ["told", "untold", "unscaled first", "fused"])
def test_a_scaler_s_units_come_off_and_an_overflow_on_one_rank_skips_the_step(way, overlap):
    def make(parameters):
        return torch.optim.SGD(parameters, 0.05, momentum=0.9, fused=way == "fused")

    model, scaler = built(mlp), torch.amp.GradScaler("cpu", 1024)
    expected, norms = clipped_alone(model, make)
    told = None if way == "untold" else scaler
    optimizer = distributed(model, make, overlap=overlap, max_grad_norm=LIMIT, grad_scaler=told)
    for step in (0, 1, None, 2, 3):
        optimizer.zero_grad()
        blow = math.inf if step is None and hvd.rank() == hvd.size() - 1 else 1
        scaler.scale(loss_of(model, step or 0) * blow).backward()
        if way == "unscaled first":
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        norm = optimizer.grad_norm()
        assert not math.isfinite(norm) if step is None else norm == pytest.approx(norms[step], 1e-4)
    assert scaler.get_scale() == 512
    assert_close(model, expected)


@on_few_ranks
@pytest.mark.parametrize("compression", [None, "bf16", "int8"])
def test_a_skipped_pass_that_the_model_drops_leaves_nothing_even_on_a_rank_with_no_next(
    compression,
):
    model, scaler = Weights(LARGE), torch.amp.GradScaler("cpu", 4)
    options = {"compression": compression, "max_grad_norm": 999, "grad_scaler": scaler}
    optimizer = distributed(model, unit_sgd, **options)
    for gradient in (math.inf, float(hvd.size())):
        model.zero_grad()
        if math.isinf(gradient) or hvd.rank() == 0:
            scaler.scale(model(gradient)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert model.values() == [-1]


def two_optimizers(model, limit, **options):
    names = list(model.named_parameters())
    return [
        hvd.DistributedOptimizer(sgd([p for _, p in part]), part, max_grad_norm=limit, **options)
        for part in (names[:3], names[3:])
    ]


@with_and_without_overlap
@pytest.mark.parametrize("scaled", [False, True])
def test_optimizers_under_one_limit_share_a_norm_and_a_skipped_step(scaled, overlap):
    model, limit = built(mlp), hvd.GradNormLimit(LIMIT)
    expected, norms = clipped_alone(model)
    scaler = torch.amp.GradScaler("cpu", 1024, enabled=scaled)
    options = {"overlap_forward": model if overlap else None, "grad_scaler": scaler}
    optimizers = two_optimizers(model, limit, **options)
    for step in [0, *["0.bias", "4.bias"] * scaled, 1, 2, 3]:
        model.zero_grad()
        is_blown = isinstance(step, str)
        blow = model.get_parameter(step).sum() * math.inf if is_blown else 0
        scaler.scale(loss_of(model, 0 if is_blown else step) + blow).backward()
        for optimizer in optimizers:
            scaler.step(optimizer)
            assert is_blown or optimizer.grad_norm() == pytest.approx(norms[step], rel=1e-4)
        scaler.update()
    assert_close(model, expected)


def test_an_optimizer_that_never_steps_under_a_shared_limit_is_named():
    model = built(mlp)
    first, second = two_optimizers(model, hvd.GradNormLimit(LIMIT), overlap_forward=model)
    train(model, first, [0])
    with pytest.raises(gw.StateError, match=r"SGD of '2.bias' did not step.*GradNormLimit"):
        train(model, first, [1])
    first.step()
    second.step()
    assert_same_on_all_ranks(model.state_dict())


@pytest.mark.parametrize("limit", [0, -1.0, math.nan, "1", True, torch.ones(())])
def test_a_limit_that_is_no_positive_number_is_refused(limit):
    with pytest.raises(gw.InvalidArgument, match="max_grad_norm must be a number above 0"):
        distributed(mlp(), max_grad_norm=limit)


def test_an_infinite_limit_only_measures_and_a_norm_needs_a_limit_and_a_step():
    model = Weights(4)
    with pytest.raises(gw.StateError, match="needs max_grad_norm"):
        distributed(model).grad_norm()
    optimizer = distributed(model, unit_sgd, max_grad_norm=math.inf)
    with pytest.raises(gw.StateError, match="after step"):
        optimizer.grad_norm()
    take_step(model, optimizer, 3.0)
    assert (optimizer.grad_norm(), model.values()) == (6, [-3])


@on_few_ranks
@pytest.mark.parametrize("others", [None, 2.0])
def test_limits_that_differ_between_ranks_are_named(others):
    model = built(mlp)
    optimizer = distributed(model, overlap=True, max_grad_norm=others if hvd.rank() else 1.0)
    with pytest.raises(gw.MismatchError, match=r"max_grad_norm 1.0 on ranks \[0\]"):
        train(model, optimizer)


@on_few_ranks
@with_and_without_overlap
def test_a_rank_that_has_joined_still_owns_its_part_of_the_norm(overlap):
    model = built(mlp)
    expected, _ = clipped_alone(model, ranks=lambda step: range(step >= 2, hvd.size()))
    optimizer = distributed(model, overlap=overlap, max_grad_norm=LIMIT)
    train(model, optimizer, range(4 if hvd.rank() else 2))
    hvd.broadcast_parameters(model.state_dict(), root_rank=max(hvd.join(), 1))
    assert_close(model, expected)


@pytest.mark.skipif("hvd.size() != 3", reason="it needs a rank outside the set")
def test_a_process_set_has_its_own_norm_and_a_rank_outside_clips_alone():
    pair, model = hvd.add_process_set([0, 2]), Weights(LARGE)
    optimizer = distributed(model, unit_sgd, overlap=True, max_grad_norm=1, process_set=pair)
    take_step(model, optimizer, [1.0, 7.0, 5.0][hvd.rank()])
    assert optimizer.grad_norm() == pytest.approx([3, 7, 3][hvd.rank()] * LARGE**0.5)
    assert model.values() == pytest.approx([-(LARGE**-0.5)])
    hvd.remove_process_set(pair)


@with_and_without_overlap
def test_a_sharded_table_is_in_the_norm_and_is_clipped(overlap):
    with contextlib.closing(gw.KVStore("sync")) as kv:
        kv.set_optimizer("sgd", lr=1)
        table = hvd.ShardedEmbedding(kv, "table", 10, 2, init="zeros")
        model = nn.ModuleList([table, Weights(2)])
        optimizer = distributed(model, unit_sgd, overlap=overlap, max_grad_norm=1)
        both = table(torch.tensor([3]))[0] + model[1].all[0]
        (both * torch.tensor([30.0, 40.0])).sum().backward()
        optimizer.step()
        assert optimizer.grad_norm() == pytest.approx(50 * 2**0.5)
        for moved in (table(torch.tensor([3]))[0], model[1].all[0]):
            assert moved.tolist() == pytest.approx([-0.6 / 2**0.5, -0.8 / 2**0.5])


@on_few_ranks
def test_a_script_s_own_clipping_stays_right_and_is_told_once_about_the_overlap():
    model = built(mlp)
    expected, _ = clipped_alone(model)
    optimizer = distributed(model, overlap=True)
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        for step in range(4):
            optimizer.zero_grad()
            loss_of(model, step).backward()
            clip_grad_norm_(model.parameters(), LIMIT)
            optimizer.step()
    assert ["max_grad_norm" in str(each.message) for each in told] == [True]
    assert_close(model, expected)


# Codecs, and ddp_hook


@pytest.fixture
def _process_group():
    hvd.init_process_group()
    yield
    dist.destroy_process_group()


def start(through, model, make, **options):
    """What to call, what to step, and what to ask for the norm."""
    if through != "ddp_hook":
        optimizer = distributed(model, make, overlap=through == "overlap", **options)
        return model, optimizer, optimizer
    ddp = DistributedDataParallel(model)
    state, hook = hvd.ddp_hook(ddp, **options)
    ddp.register_comm_hook(state, hook)
    return ddp, make(model.parameters()), state


through_each = pytest.mark.parametrize("through", ["optimizer", "overlap", "ddp_hook"])
uses_ddp = pytest.mark.usefixtures("_process_group")


@uses_ddp
@through_each
@pytest.mark.parametrize("compression", ["topk:0.01", "2bit:0.5", "fp16"])
@pytest.mark.parametrize("passes", [1, 2])
def test_under_a_codec_the_norm_is_the_true_gradient_s(passes, compression, through):
    def loss(model, step, rank=None):
        return sum(loss_of(model, step + each, rank) for each in range(passes))

    _, norms = clipped_alone(built(Transformer), loss=loss, steps=1)
    scaler = torch.amp.GradScaler("cpu", 64)
    options = {"compression": compression, "max_grad_norm": LIMIT, "grad_scaler": scaler}
    model, optimizer, owner = start(through, built(Transformer), sgd, **options)
    scaler.scale(9 * loss_of(model, 7)).backward()
    model.zero_grad()
    for each in range(passes):
        scaler.scale(loss_of(model, each)).backward()
    scaler.step(optimizer)
    assert owner.grad_norm() == pytest.approx(norms[0], rel=0.05)
    assert_same_on_all_ranks([owner.grad_norm(), model.state_dict()])


@uses_ddp
@through_each
def test_a_residual_takes_only_the_clipped_gradient(through):
    options = {"compression": "threshold:1", "max_grad_norm": 5}
    weights = Weights(100)
    model, optimizer, _ = start(through, weights, unit_sgd, **options)
    # Clipped to 0.5 and all sent; clipped to 0.5 and all held back; let through with that half.
    for gradient, weight in [(100.0, -0.5), (0.9, -0.5), (0.4, -0.5), (0.2, -1.6)]:
        take_step(model, optimizer, gradient)
        assert weights.values() == pytest.approx([weight], rel=0.01)


@on_few_ranks
@uses_ddp
@pytest.mark.parametrize("through", ["overlap", "ddp_hook"])
def test_one_wild_batch_does_not_live_on_in_the_residual(through):
    def final_loss(wild):
        options = {"compression": "2bit:0.005", "max_grad_norm": 1}
        model, optimizer, _ = start(
            through, built(nn.Linear, 100, 100), lambda p: torch.optim.AdamW(p, 2e-3), **options
        )
        for step in range(300):
            x = torch.randn(64, 100, generator=seeded(step * 9 + hvd.rank()))
            target = torch.full_like(x, 1000) if wild and step == 20 else x.roll(1, 1) / 5
            optimizer.zero_grad()
            (loss := (model(x) - target).square().mean()).backward()
            optimizer.step()
        return loss.item()

    assert final_loss(wild=True) < 2 * final_loss(wild=False) < 0.02


@uses_ddp
@through_each
def test_a_script_s_own_clipping_after_a_residual_names_the_cure(through):
    model, _optimizer, _ = start(through, built(mlp), sgd, compression="2bit:0.005")
    loss_of(model, 0).backward()
    if hasattr(nn.utils, "get_total_norm"):  # which only reads
        assert nn.utils.get_total_norm([p.grad for p in model.parameters()]) > 0
    with pytest.raises(gw.StateError, match="pass max_grad_norm="):
        clip_grad_norm_(model.parameters(), 1)


@uses_ddp
@pytest.mark.parametrize("way", ["step", "closure", "two optimizers", "scaler", "by hand"])
def test_ddp_hook_clips_as_one_process_does(way):
    def make(parameters):
        return torch.optim.SGD(parameters, 0.05)

    model, scaler = built(mlp), torch.amp.GradScaler("cpu", 1024, enabled=way == "scaler")
    expected, norms = clipped_alone(model, make)
    ddp, _, state = start("ddp_hook", model, lambda _: None, max_grad_norm=LIMIT)
    listed = list(model.parameters())
    parts = {"step": [listed], "closure": [listed], "by hand": []}.get(
        way, [listed[:3], listed[3:]]
    )
    optimizers = list(map(make, parts))
    for step in range(4):
        model.zero_grad()
        backward = scaler.scale(loss_of(ddp, step)).backward
        if way == "closure":
            optimizers[0].step(backward)
        else:
            backward()
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
        for parameter in listed if way == "by hand" else ():
            parameter.data -= 0.05 * parameter.grad
        assert state.grad_norm() == pytest.approx(norms[step], rel=1e-4)
    assert_close(model, expected)


@uses_ddp
def test_under_ddp_hook_an_overflow_in_one_optimizer_skips_both():
    model, scaler = Weights(4, 4), torch.amp.GradScaler("cpu", 4)
    ddp, _, _ = start("ddp_hook", model, lambda _: None, max_grad_norm=1)
    optimizers = [unit_sgd([each]) for each in model.all]
    scaler.scale(ddp(1.0) + model.all[1].sum() * math.inf).backward()
    for optimizer in optimizers:
        scaler.step(optimizer)
    scaler.update()
    assert (model.values(), scaler.get_scale()) == ([0, 0], 2)


@on_few_ranks
@uses_ddp
def test_ddp_hooks_whose_limits_differ_are_named():
    ddp, optimizer, _ = start("ddp_hook", built(mlp), adam, max_grad_norm=hvd.rank() or None)
    with pytest.raises(
        gw.MismatchError, match=r"no max_grad_norm on ranks \[0\]; max_grad_norm 1\.0"
    ):
        train(ddp, optimizer)
