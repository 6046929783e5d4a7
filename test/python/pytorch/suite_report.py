"""opt.report(), and gradwire's spans in torch.profiler. bench/targets has its predictions."""

import time

import numpy as np
import pytest
import torch
from torch import nn

import gradwire as gw
import gradwire.torch as hvd
from gradwire.torch.report.report import make_report
from gradwire.torch.report.steps import Setup, Steps

RANKS = (2,)


def train(model, optimizer, steps, before_step=lambda step: None):
    for step in range(steps):
        optimizer.zero_grad()
        model(torch.full((2, 100), gw.rank() + 1.0)).sum().backward()
        before_step(step)
        optimizer.step()


def start(overlaps=True, kind=torch.optim.SGD):
    torch.manual_seed(0)
    model = nn.Linear(100, 100)
    overlap = model if overlaps else None
    plain = kind(model.parameters(), lr=0.01)
    return model, hvd.DistributedOptimizer(plain, model.named_parameters(), overlap_forward=overlap)


def test_every_rank_gets_one_report_that_names_the_slow_rank_and_skips_a_pause():
    model, optimizer = start()
    with pytest.raises(gw.StateError, match="3 steps"):
        optimizer.report()
    train(model, optimizer, 12, lambda step: time.sleep(2 if step == 6 else 0.1 * gw.rank()))
    report = optimizer.report()
    assert hvd.allgather_object(report) == [report, report]
    assert (report.cause, report.late_rank, report.steps, report.overlap_off) == (
        "slow rank",
        1,
        8,
        None,
    )
    assert report.bytes_sent == pytest.approx(4 * 10100, rel=0.2)
    parts = report.compute_seconds, report.link_wait_seconds, report.late_wait_seconds
    assert sum(parts) + report.codec_seconds == pytest.approx(report.step_seconds)
    assert "waiting for rank 1" in str(report) and "Rank 1 computes" in str(report).splitlines()[-1]


class Whole(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "cause", ["not given", "clip_grad_norm_", "Whole cannot", "share the memory"]
)
def test_it_says_what_turned_the_overlap_off(cause):
    model, optimizer = start(cause != "not given", Whole if "Whole" in cause else torch.optim.SGD)
    _kept = model.state_dict() if "memory" in cause else None
    clipped = [*model.parameters()] if "clip" in cause else []
    train(model, optimizer, 4, lambda _: nn.utils.clip_grad_norm_(clipped, 1))
    assert cause in optimizer.report().overlap_off


def test_local_steps_have_a_report_and_a_join_starts_it_over():
    model = nn.Linear(100, 100)
    optimizer = hvd.LocalStepOptimizer(torch.optim.SGD(model.parameters(), lr=0.01), model, 2)
    train(model, optimizer, 4 + 4 * gw.rank())
    hvd.join()
    train(model, optimizer, 4)
    assert optimizer.report().steps == 2


@pytest.mark.parametrize(
    ("changes", "cause", "settings"),
    [
        ({}, "none", {}),
        ({"wait": 0.3, "link": 0.39}, "slow link", {"compression": "int4"}),
        ({"wait": 9, "link": 9}, "slow link", {"local_steps": 5}),
        ({"wait": 0.25, "trip": 0.15}, "long link", {"local_steps": 5, "delay_steps": 2}),
        ({"wait": 0.03, "link": 0.09, "overlap_off": "why"}, "no overlap", {}),
        ({"compute": [[0.1, 0.1], [0.2, 0.2]]}, "slow rank", {}),
        ({"compute": [[0.1, 0.2], [0.2, 0.1]]}, "uneven batches", {}),
        ({"wait": 0.1, "link": 0.001, "codec": 0.1}, "codec", {"compression": None}),
        ({"wait": 0.1, "link": 0.1, "hosts": 1}, "none", {}),
    ],
)
def test_the_advice_follows_the_cause(changes, cause, settings):
    compute, link = np.array(changes.get("compute", [[0.1, 0.1]] * 2)), changes.get("link", 0.01)
    seconds = np.tile(compute.max(axis=0) + changes.get("wait", 0), (2, 1))
    codec, trip = changes.get("codec", 0), changes.get("trip", 0)
    saved = 3e6 if codec else 0
    sent = 4e6 - saved
    steps = Steps(
        seconds,
        seconds - compute,
        0.03,
        link + codec + trip,
        codec,
        sent,
        sent,
        saved,
        sent / link,
        trip,
    )
    setup = Setup(
        changes.get("hosts", 2), 10**6, 4 * 10**6, 0, overlap_off=changes.get("overlap_off")
    )
    report = make_report(steps, setup, [3, 7])
    assert report.cause == cause and report.settings.items() >= settings.items()
    assert (report.predicted_step_seconds < 0.9 * report.step_seconds) == (cause != "none")
    assert report.late_rank == (7 if cause == "slow rank" else None)


def test_the_profiler_shows_waits_and_transfers():
    model, optimizer = start(overlaps=False)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        gw.barrier()
        time.sleep(0.3 * gw.rank())
        hvd.allreduce(torch.ones(3), name="late")
        train(model, optimizer, 2)
    spans = [(each.name, each.time_range.elapsed_us()) for each in profile.events()]
    assert any(name.startswith("gradwire allreduce") and "weight" in name for name, _ in spans)
    for wanted in ("gradwire wait", "gradwire allreduce late") if gw.rank() == 0 else ():
        assert max(us for name, us in spans if name == wanted) > 100_000


def test_a_span_ends_with_its_profiler():
    def start_it():
        return hvd.allreduce_async(torch.ones(3), name="unfinished")

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        handle = start_it() if gw.rank() == 0 else None
        time.sleep(0.05)
    gw.barrier()
    assert hvd.synchronize(handle or start_it()).tolist() == [1, 1, 1]
    lengths = [e.time_range.elapsed_us() for e in profile.events() if "unfinished" in e.name]
    assert [50_000 <= us < 60_000_000 for us in lengths] == [True] * (gw.rank() == 0)
