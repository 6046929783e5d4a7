"""hvd.elastic within one job. A new State on the same folder stands in for a restart."""

import itertools
import json
import os
import shutil
import warnings
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import gradwire as gw
import gradwire.torch as hvd
from gradwire import launched
from gradwire.commits import folder, series

RANKS = (1, 3)


@pytest.fixture
def root(tmp_path, monkeypatch):
    path = hvd.broadcast_object(tmp_path) / "state"
    monkeypatch.setenv(launched.STATE_DIR, str(path))
    monkeypatch.setattr(series, "next_name", lambda: "series-0")
    return path


def on_first_rank(work):
    gw.barrier()
    if gw.rank() == 0:
        work()
    gw.barrier()


@hvd.elastic.run
def count_to(state, last):
    began = state.step
    while state.step < last:
        state.step += 1
        state.values.fill_(state.step)
        state.commit()
    return began


def counter():
    return hvd.elastic.ObjectState(step=0, values=torch.zeros(1000))


def resumed_step():
    state = counter()
    step = count_to(state, 0)
    assert torch.equal(state.values, torch.full((1000,), float(step)))
    return step


def test_with_no_launcher_a_state_is_synced_committed_and_restored():
    torch.manual_seed(gw.rank())
    model = torch.nn.Linear(3, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.1 * (1 + gw.rank()), momentum=0.9)
    state = hvd.elastic.TorchState(model, optimizer, epoch=gw.rank(), seen=[gw.rank()])
    hvd.elastic.run(hvd.elastic.TorchState.commit)(state)
    first = hvd.broadcast_object(model.weight.detach().clone())
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    state.epoch += 1
    state.seen.append(9)
    state.restore()
    assert torch.equal(model.weight, first) and not optimizer.state
    assert (state.epoch, state.seen, optimizer.param_groups[0]["lr"]) == (0, [0], 0.1)


def test_a_state_of_ones_own_is_restored_after_a_restart(root):
    class Own(hvd.elastic.State):
        live = None

        def save(self):
            self.saved = Own.live

        def restore(self):
            Own.live = self.saved

        def sync(self):
            Own.live = hvd.broadcast_object(Own.live)

    Own.live = "committed"
    hvd.elastic.run(Own.commit)(Own())
    Own.live = "fresh"
    assert hvd.elastic.run(lambda _: Own.live)(Own()) == "committed"


@pytest.mark.parametrize("count", [1, 7, 12, 13])
@pytest.mark.parametrize("batch", [1, 2, 4])
def test_every_rank_has_as_many_batches_and_every_sample_counts_once(count, batch):
    sampler, counted = hvd.elastic.ElasticSampler(range(count)), []
    for stop in (1, None):
        batches = list(DataLoader(range(count), batch, sampler=sampler))[:stop]
        assert len(set(hvd.allgather_object(len(batches)))) == 1
        for index in range(len(batches)):
            counted += sampler.get_indices(index, batch)
            sampler.record_batch(index, batch)
        sampler.load_state_dict(sampler.state_dict())
    assert sorted(itertools.chain(*hvd.allgather_object(counted))) == list(range(count))


def test_two_commits_are_kept_for_their_user_alone(root):
    count_to(counter(), 5)
    assert sorted(folder.number_of(each.name) for each in root.glob("*/series-0/*")) == [4, 5]
    assert [path for path in (root, *root.rglob("*")) if path.stat().st_mode & 0o077] == []
    assert resumed_step() == 5


@pytest.mark.filterwarnings("ignore:passing over damaged")
@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: data[:-9] + b"?" * 9])
def test_a_damaged_commit_falls_back_to_the_one_before_and_two_are_an_error(root, damage):
    def spoil(number):
        (path,) = root.glob(f"*/series-0/{number}-*/state@*")
        path.write_bytes(damage(path.read_bytes()))

    count_to(counter(), 3)
    on_first_rank(lambda: spoil(3))
    assert resumed_step() == 2
    on_first_rank(lambda: spoil(2))
    with pytest.raises(gw.CheckpointError, match="no whole one"):
        resumed_step()


def test_going_back_beyond_the_reported_commit_is_said_and_later_ones_outrank_it(root, monkeypatch):
    count_to(counter(), 2)
    monkeypatch.setenv(launched.COMMITS, json.dumps({"series-0": 500}))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert count_to(counter(), 3) == 2
    assert ["going back to commit 2" in str(one.message) for one in caught] == [True][gw.rank() :]
    assert max(folder.number_of(each.name) for each in root.glob("*/series-0/*")) > 501


def test_under_local_steps_a_commit_needs_the_state_of_every_rank_that_is_here(root):
    def start():
        model = torch.nn.Linear(2, 2)
        optimizer = hvd.LocalStepOptimizer(torch.optim.SGD(model.parameters()), model, 4)
        return hvd.elastic.TorchState(model, optimizer, step=0, values=torch.zeros(1))

    count_to(start(), 3)
    on_first_rank(lambda: next(root.glob(f"*/series-0/3-*/state@{gw.size() - 1}@*")).unlink())
    assert count_to(start(), 0) == 2


def test_a_full_disk_fails_the_commit_on_every_rank_and_keeps_the_last(root, monkeypatch):
    state = counter()
    count_to(state, 2)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: Path("/dev/full").write_text("x"))
        with pytest.raises(gw.CheckpointError, match=r"No space left.*Earlier commits are kept"):
            count_to(state, 9)
    assert resumed_step() == 2


@pytest.mark.parametrize(
    ("label", "mode", "message"),
    [
        ({"version": 1, "job": "another"}, 0o700, "a job with another command"),
        ({"version": 2, "job": ""}, 0o700, "has the format 2"),
        ([], 0o700, "is not gradwire's"),
        ({"version": 1, "job": ""}, 0o770, "others can write"),
    ],
)
def test_a_folder_that_is_not_this_jobs_alone_is_refused(root, label, mode, message):
    def prepare():
        root.mkdir()
        root.chmod(mode)
        (root / "job.json").write_text(json.dumps(label))

    on_first_rank(prepare)
    with pytest.raises(gw.CheckpointError, match=message):
        count_to(counter(), 1)


def test_a_commit_in_the_first_format_opens(root):
    def prepare():
        shutil.copytree(Path(__file__).parents[2] / "data" / "commit-1", root)
        root.chmod(0o700)

    on_first_rank(prepare)
    assert resumed_step() == 2
