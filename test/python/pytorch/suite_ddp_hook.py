"""ddp_hook's residuals change only with a step that is taken, and survive the usual checkpoint."""

import contextlib
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import gradwire as gw
import gradwire.torch as hvd

RANKS = (2,)


@pytest.fixture(autouse=True)
def process_group():
    hvd.init_process_group()
    yield
    dist.destroy_process_group()


class Weights(nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.v = (nn.Parameter(torch.zeros(3)) for _ in range(2))

    def forward(self, w, v):
        return w * self.w.sum() + (0 if v is None else v * self.v.sum())


class Run:
    """SGD at rate 1 through the hook and `2bit:0.5`."""

    def __init__(self, scaler=None, fused=False, **options):
        self.model = Weights()
        self.ddp = DDP(self.model, **options)
        self.state, hook = hvd.ddp_hook(self.ddp, "2bit:0.5", grad_scaler=scaler)
        self.ddp.register_comm_hook(self.state, hook)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1, fused=fused)

    def train(self, w, v=0.0, *, steps=1, scaler=None, set_to_none=True):
        scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
        for _ in range(steps):
            self.optimizer.zero_grad(set_to_none)
            scaler.scale(self.ddp(w, v)).backward()
            scaler.step(self.optimizer)
            scaler.update()
        return self.model.w[0].item()


@pytest.mark.parametrize("set_to_none", [False, True])
@pytest.mark.parametrize("bucket_views", [False, True])
@pytest.mark.parametrize("steps_before", [0, 2])
def test_a_dropped_pass_leaves_no_residual(set_to_none, bucket_views, steps_before):
    run = Run(gradient_as_bucket_view=bucket_views)
    run.train(0.0, steps=steps_before)
    run.ddp(100.0, 0.0).backward()
    assert run.train(0.0, steps=3, set_to_none=set_to_none) == 0


@pytest.mark.parametrize("synced", [False, True])
@pytest.mark.parametrize("bucket_views", [False, True])
def test_accumulated_passes_all_reach_the_residual(synced, bucket_views):
    run = Run(gradient_as_bucket_view=bucket_views)
    with contextlib.nullcontext() if synced else run.ddp.no_sync():
        run.ddp(0.75, 0.0).backward()
    run.ddp(0.75, 0.0).backward()
    run.optimizer.step()
    assert run.train(0.0, steps=4) == -1.5


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_the_scaler_skips_leaves_no_residual(fused):
    scaler = torch.amp.GradScaler("cpu")
    run = Run(scaler, fused)
    run.train(100.0, math.inf if gw.rank() == 1 else 0.0, scaler=scaler)
    assert run.train(0.0, steps=3, scaler=scaler) == 0
    assert run.train(0.5, steps=10, scaler=scaler) == -5


def test_a_scaler_that_the_hook_was_not_given_is_refused_before_any_update():
    run = Run()
    with pytest.raises(gw.StateError, match="grad_scaler="):
        run.train(0.5, scaler=torch.amp.GradScaler("cpu"))
    assert run.model.w[0] == 0


def test_clipping_keeps_the_residual():
    run = Run()
    run.ddp(1.0, 0.0).backward()
    nn.utils.clip_grad_value_(run.model.parameters(), 0.25)
    run.optimizer.step()
    assert run.train(0.0, steps=2) == -0.75


@pytest.mark.parametrize("set_to_none", [False, True])
def test_a_parameter_that_no_rank_used_keeps_its_residual(set_to_none):
    run = Run(find_unused_parameters=True)
    run.train(0.0, 1.5)
    run.train(0.0, None, steps=2, set_to_none=set_to_none)
    run.train(0.0, 0.0, steps=3)
    assert run.model.v[0] == -1.5


def test_updates_by_hand_keep_the_error_feedback():
    run = Run()
    del run.optimizer
    for _ in range(4):
        run.model.zero_grad()
        run.ddp(0.25, 0.0).backward()
        run.model.w.data -= run.model.w.grad
    assert run.model.w[0] == -1


@pytest.mark.parametrize("in_mid_step", [False, True])
def test_rank_zeros_state_dict_is_a_whole_checkpoint(in_mid_step):
    run = Run()
    run.train(0.3)
    if in_mid_step:
        run.ddp(100.0, 0.0).backward()
    saved = hvd.broadcast_object(run.state.state_dict() if gw.rank() == 0 else None)
    resumed = Run()
    resumed.state.load_state_dict(saved)
    assert resumed.train(0.3) == -0.5


def test_a_rank_that_has_joined_gives_its_residual_once_and_can_still_be_saved():
    run = Run()
    with run.ddp.join():
        run.train(1.0 * (gw.rank() == 1), steps=5 - 4 * gw.rank())
    assert run.model.w[0] == -0.5
    run.train(0.3)
    saved = hvd.broadcast_object(run.state.state_dict() if gw.rank() == 0 else None)
    resumed = Run()
    resumed.state.load_state_dict(saved)
    assert resumed.train(0.3) == -0.5


@pytest.mark.parametrize("form", ["local", "gathered"])
def test_residuals_in_their_first_form_load(form):
    residuals = {"w": torch.full((3,), 0.3)}
    run = Run()
    run.state.load_state_dict(
        {"rank": gw.rank(), "local": residuals}
        if form == "local"
        else {"gathered": [residuals] * 2}
    )
    assert run.train(0.3) == -0.5


def test_a_sharded_table_trains_and_is_clipped_inside_ddp():
    with gw.KVStore() as kv:
        kv.set_optimizer("sgd", lr=1)
        table = hvd.ShardedEmbedding(kv, "table", 2, 1, init="zeros")
        model = nn.Sequential(table, nn.Linear(1, 1, bias=False))
        nn.init.constant_(model[1].weight, 4)
        ddp = DDP(model)
        ddp.register_comm_hook(*hvd.ddp_hook(ddp, "2bit:100,error_feedback=false"))
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        for _ in range(3):
            optimizer.zero_grad()
            ddp(torch.tensor([gw.rank()])).sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1, math.inf)
            optimizer.step()
        torch.testing.assert_close(table(torch.arange(2)), torch.full((2, 1), -3.0))
