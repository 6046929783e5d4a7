"""StoreOptimizer in the loops that people write: each gives one process's result, or an error."""

import _thread
import copy
import threading
import time

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.testing import assert_close

import gradwire as gw
import gradwire.torch as hvd

RANKS = (1, 2)
pytest_plugins = ["store_fixtures"]


class Vectors(nn.Module):
    """Parameters that start as zeros, and whose average gradients the caller chooses."""

    def __init__(self, **sizes):
        super().__init__()
        for name, size in (sizes or {"w": 2}).items():
            setattr(self, name, nn.Parameter(torch.zeros(size)))

    def forward(self, **averages):
        spread = 2 * gw.rank() + 1 - gw.size()  # which sums to zero over the ranks
        return sum(
            (getattr(self, name) * (torch.tensor(average) + spread)).sum()
            for name, average in averages.items()
        )


def start(kv, model=None, **options):
    kv.set_optimizer("sgd", lr=1)
    model = Vectors() if model is None else model
    return model, hvd.StoreOptimizer(kv, model, **options)


def train(model, optimizer, **averages):
    optimizer.zero_grad()
    model(**averages).backward()
    optimizer.step()


def expect(tensor, values):
    assert_close(tensor.detach().float(), torch.tensor(values, dtype=torch.float32))


def needs_peers():
    if gw.size() == 1:
        pytest.skip("needs other ranks")


VALUES = torch.tensor([10.0, 20.0])


def load_on_rank_zero_and_broadcast(model):
    if gw.rank() == 0:
        model.load_state_dict({"w": VALUES})
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)


WRITES = {
    "load_state_dict": lambda model: model.load_state_dict({"w": VALUES}),
    "assign": lambda model: model.load_state_dict({"w": VALUES.clone()}, assign=True),
    "data": lambda model: model.w.data.copy_(VALUES),
    "new data": lambda model: setattr(model.w, "data", VALUES.clone()),
    "new parameter": lambda model: setattr(model, "w", nn.Parameter(VALUES.clone())),
    "broadcast": load_on_rank_zero_and_broadcast,
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("steps_before", [0, 1])
def test_a_write_to_the_weights_takes_effect(kv, write, steps_before):
    model, optimizer = start(kv)
    for _ in range(steps_before):
        train(model, optimizer, w=[5.0, 6.0])
    WRITES[write](model)
    train(model, optimizer, w=[1.0, 1.0])
    expect(model.w, [9, 19])


def test_a_write_in_every_step_is_applied_once_and_keeps_the_momentum(kv):
    kv.set_optimizer("sgd", lr=1, momentum=0.5, weight_decay=0.125)
    model, alone = Vectors(w=50_000), torch.zeros(50_000, requires_grad=True)
    optimizer = hvd.StoreOptimizer(kv, model)
    plain = torch.optim.SGD([alone], lr=1, momentum=0.5, weight_decay=0.125)
    gradient = torch.arange(50_000.0) % 7
    for _ in range(5):
        train(model, optimizer, w=gradient.tolist())
        alone.grad = gradient.clone()
        plain.step()
        for weights in model.w, alone:
            weights.data.mul_(0.5)
    assert_close(model.w, alone)


def test_a_checkpoint_has_the_writes_since_the_last_step(kv, folder):
    model, optimizer = start(kv)
    model.load_state_dict({"w": VALUES})
    kv.save(folder)
    train(model, optimizer, w=[1.0, 1.0])
    kv.load(folder)
    expect(model.w, [10, 20])


def test_a_write_under_an_async_store_is_refused_by_name():
    needs_peers()
    with gw.KVStore("async") as kv:
        model, optimizer = start(kv)
        model.load_state_dict({"w": VALUES})
        with pytest.raises(gw.StateError, match=r"'w' was written.*kv\.load"):
            train(model, optimizer, w=[1.0, 1.0])


def test_an_async_store_applies_each_workers_own_edited_gradient():
    with gw.KVStore("async") as kv:
        model, optimizer = start(kv)
        gw.barrier()
        (model.w.sum() * (gw.rank() + 1)).backward()
        expect(model.w.grad, [gw.rank() + 1] * 2)
        model.w.grad.data.mul_(gw.size())
        optimizer.step()
        hvd.join()
        expect(model.w, [-sum(range(gw.size() + 1))] * 2)


def test_clipping_sees_and_changes_the_average(kv):
    model, optimizer = start(kv)
    for step in (1, 2):
        optimizer.zero_grad()
        model(w=[30.0, 40.0]).backward()
        expect(clip_grad_norm_(model.parameters(), 1), 50)
        optimizer.step()
        expect(model.w, [-0.6 * step, -0.8 * step])


def test_clipping_counts_a_parameter_that_only_another_rank_used(kv):
    model, optimizer = start(kv, Vectors(w=1, rare=1, never=1))
    is_last = gw.rank() == gw.size() - 1
    (model(w=[30.0]) + (40 * gw.size() * model.rare.sum() if is_last else 0)).backward()
    expect(clip_grad_norm_(model.parameters(), 1), 50)
    optimizer.step()
    expect(torch.cat([model.w, model.rare]), [-0.6, -0.8])
    assert model.never.grad is None


def test_an_edit_through_data_acts_on_the_average(kv):
    model, optimizer = start(kv)
    model(w=[0.5, 7.0]).backward()
    model.w.grad.data.clamp_(-1, 1)
    optimizer.step()
    expect(model.w, [-0.5, -1])


@pytest.mark.parametrize("when", ["before step", "after step"])
@pytest.mark.parametrize("compression", [None, "fp16"])
def test_one_rank_alone_may_log_the_average(kv, when, compression):
    kv.set_gradient_compression(compression)
    model, optimizer = start(kv)
    logged = []
    for _ in range(2):  # with no zero_grad(), so that the gradients add up
        model(w=[3.0, 4.0]).backward()
        if when == "before step" and gw.rank() == 0:
            logged.append(float(model.w.grad.norm()))
        optimizer.step()
        if when == "after step" and gw.rank() == 0:
            logged.append(float(model.w.grad.norm()))
    expect(model.w, [-9, -12])
    assert logged == ([5, 10] if gw.rank() == 0 else [])


def test_an_edit_of_an_average_that_lacks_a_pass_is_noticed(kv):
    needs_peers()
    model, optimizer = start(kv)
    model(w=[3.0, 4.0]).backward()
    if gw.rank() == 0:
        model.w.grad.norm()  # which meets the other ranks' look after their second pass
    model(w=[3.0, 4.0]).backward()
    if gw.rank() == 0:
        with pytest.raises(gw.MismatchError, match="after the same passes"):
            clip_grad_norm_(model.parameters(), 1)
    else:
        clip_grad_norm_(model.parameters(), 1)
        optimizer.step()


def test_an_edit_under_a_codec_names_clip_norm_and_applies_nothing(kv):
    needs_peers()
    kv.set_gradient_compression("2bit:0.5")
    model, optimizer = start(kv)
    model(w=[30.0, 40.0]).backward()
    clip_grad_norm_(model.parameters(), 1)
    with pytest.raises(gw.StateError, match="clip_norm"):
        optimizer.step()
    expect(kv.pull("w"), [0, 0])


DROPS = {
    "optimizer": lambda model, optimizer: optimizer.zero_grad(),
    "model": lambda model, optimizer: model.zero_grad(),
    "in place": lambda model, optimizer: model.zero_grad(set_to_none=False),
    "data": lambda model, optimizer: [p.grad.data.zero_() for p in model.parameters()],
    "after a look": lambda model, optimizer: (model.w.grad.sum(), optimizer.zero_grad()),
}


@pytest.mark.parametrize("drop", DROPS)
@pytest.mark.parametrize("compression", [None, "2bit:0.5"])
def test_a_dropped_pass_leaves_no_trace(kv, drop, compression):
    kv.set_gradient_compression(compression)
    model, optimizer = start(kv, Vectors(w=2, only_dropped=1))
    for _ in range(3):
        model(w=[100.0, 200.0], only_dropped=[100.0]).backward()
        DROPS[drop](model, optimizer)
        (0 * model.w.sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
    expect(torch.cat([model.w, model.only_dropped]), [0, 0, 0])


@pytest.mark.parametrize("passes_per_step", [1, 2, 4])
def test_passes_add_up_however_many_were_announced(kv, passes_per_step):
    model, optimizer = start(kv, backward_passes_per_step=passes_per_step)
    for index in range(3):
        model(w=[1.0, 2.0]).backward()
        if index == 1:
            expect(model.w.grad, [2, 4])
    torch.autograd.grad(model(w=[50.0, 50.0]), model.w)
    optimizer.step()
    expect(model.w, [-3, -6])


def test_a_layer_used_twice_under_reentrant_checkpointing(kv):
    model, optimizer = start(kv)
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    parts = [
        torch.utils.checkpoint.checkpoint(lambda x: (x * model.w).sum(), x, use_reentrant=True)
        for _ in range(2)
    ]
    sum(parts).backward()
    optimizer.step()
    expect(model.w, [-2, -4])


def test_a_gradient_leaves_during_the_backward_pass(kv):
    needs_peers()
    model, optimizer = start(kv, Vectors(w=1 << 18))
    gw.barrier()  # after which no shard still answers the first pull
    before = gw.stats()["bytes_sent"]
    share = 0.9 * (4 << 18) / gw.size()  # the parts are only nearly equal
    model.w.sum().backward()
    deadline = time.monotonic() + 60
    while gw.stats()["bytes_sent"] - before < share:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    optimizer.step()
    optimizer.synchronize()
    gw.barrier()
    assert gw.stats()["bytes_sent"] - before < 2.5 * share, "it was sent again"


def test_adamw_counts_no_step_for_a_parameter_that_no_rank_used(kv):
    kv.set_optimizer("adamw", lr=0.1, weight_decay=0.1)
    model = Vectors(w=2, rare=2)
    optimizer = hvd.StoreOptimizer(kv, model)
    rare = nn.Parameter(torch.zeros(2))
    plain = torch.optim.AdamW([rare], lr=0.1, weight_decay=0.1)
    for gradient in (None, [1.0, 2.0], None, None, [-3.0, 1.0]):
        train(model, optimizer, w=[1.0, 1.0], **({"rare": gradient} if gradient else {}))
        rare.grad = gradient and torch.tensor(gradient)
        plain.step()
    optimizer.synchronize()
    assert_close(model.rare, rare)


def test_a_rate_that_is_set_after_backward_holds_for_that_step(kv):
    model, optimizer = start(kv)
    model(w=[1.0, 2.0]).backward()
    kv.set_learning_rate(3)
    optimizer.step()
    expect(model.w, [-3, -6])


def test_a_grad_scaler_unscales_and_skips_on_all_ranks(kv):
    model, optimizer = start(kv)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    for overflows in (False, True, False):
        optimizer.zero_grad()
        factor = float("inf") if overflows and gw.rank() == gw.size() - 1 else 1
        scaler.scale(model(w=[1.5, 2.5]) * factor).backward()
        if gw.rank() == 0:
            assert model.w.grad.isfinite().all() != overflows
        scaler.step(optimizer)
        scaler.update()
    expect(model.w, [-3, -5])
    assert scaler.get_scale() == 512


def test_parameters_may_be_unfrozen_and_frozen(kv):
    model = Vectors(w=1, late=1)
    model.late.requires_grad_(False).fill_(10 + gw.rank())
    model, optimizer = start(kv, model)
    expect(model.late, [10])
    train(model, optimizer, w=[1.0], late=[2.0])
    model.late.requires_grad_(True)
    model.w.requires_grad_(False)
    train(model, optimizer, w=[1.0], late=[2.0])
    expect(torch.cat([model.w, model.late]), [-1, 8])


@pytest.mark.parametrize("load_first", [False, True])
def test_a_frozen_parameter_takes_its_saved_value(kv, folder, load_first):
    train(*start(kv, Vectors(w=1, v=1)), w=[1.0], v=[2.0])
    kv.save(folder)
    model = Vectors(w=1, v=1)
    model.v.requires_grad_(False)
    with gw.KVStore() as resumed:
        if load_first:
            resumed.load(folder)
        _, optimizer = start(resumed, model)
        if not load_first:
            resumed.load(folder)
        optimizer.synchronize()
        expect(model.v, [-2])


def test_a_cast_down_trains_and_a_cast_up_is_refused(kv):
    model, optimizer = start(kv)
    train(model, optimizer, w=[1.0, 2.0])
    train(model.to(torch.bfloat16), optimizer, w=[1.0, 2.0])
    assert model.w.dtype == torch.bfloat16
    expect(model.w, [-2, -4])
    with pytest.raises(gw.StateError, match=r"'w' was cast to torch\.float64"):
        train(model.double(), optimizer, w=[1.0, 2.0])


def test_the_newest_optimizer_takes_over(kv):
    model = Vectors(w=10_000)
    older = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 1))
    train(model, older, w=[5.0] * 10_000)
    del older
    _, optimizer = start(kv, model)
    train(model, optimizer, w=[10.0] * 10_000)
    expect(model.w, [-15] * 10_000)
    newer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 1))
    train(model, newer, w=[1.0] * 10_000)
    expect(model.w, [-16] * 10_000)
    with pytest.raises(gw.StateError, match="newer optimizer"):
        optimizer.step()


def test_after_a_join_every_rank_has_the_last_weights(kv):
    model, optimizer = start(kv)
    for _ in range(gw.rank() + 1):
        optimizer.zero_grad()
        (model.w.sum() * gw.size()).backward()
        optimizer.step()
    hvd.join()
    expect(model.w, [-sum(range(gw.size() + 1))] * 2)


@pytest.mark.parametrize("where", ["forward", "step"])
def test_an_interrupt_loses_no_update(kv, where):
    needs_peers()
    model, optimizer = start(kv)
    if gw.rank() == 0:
        train(model, optimizer, w=[1.0, 2.0])
        threading.Timer(0.2, _thread.interrupt_main).start()
        with pytest.raises(KeyboardInterrupt):
            model(w=[0.0, 0.0]) if where == "forward" else optimizer.step()
    gw.barrier()
    if gw.rank() != 0:
        train(model, optimizer, w=[1.0, 2.0])
    train(model, optimizer, w=[1.0, 2.0])
    expect(model.w, [-2, -4])


def test_an_earlier_alias_of_the_weights_is_up_to_date(kv):
    model, optimizer = start(kv)
    alias = model.state_dict()["w"]
    for step in (1, 2):
        train(model, optimizer, w=[1.0, 2.0])
        expect(alias, [-step, -2 * step])


def test_the_model_can_be_copied_in_mid_step(kv):
    model, optimizer = start(kv)
    model(w=[1.0, 2.0]).backward()
    before = copy.deepcopy(model)
    optimizer.step()
    expect(torch.cat([before.w, copy.deepcopy(model).w]), [0, 0, -1, -2])


@pytest.mark.parametrize("load_first", [False, True])
def test_a_checkpoint_under_another_prefix_is_refused(kv, folder, load_first):
    start(kv, prefix="old.")
    kv.save(folder)
    with gw.KVStore() as resumed, pytest.raises(gw.CheckpointError, match=r"'new\.w'"):
        if load_first:
            resumed.load(folder)
        start(resumed, prefix="new.")
        resumed.load(folder)


def test_a_lenient_load_lets_new_parameters_start_afresh(kv, folder):
    train(*start(kv), w=[1.0, 2.0])
    kv.save(folder)
    with gw.KVStore() as resumed:
        resumed.load(folder, strict=False)
        model, _ = start(resumed, Vectors(w=2, head=1))
        expect(torch.cat([model.w, model.head]), [-1, -2, 0])
