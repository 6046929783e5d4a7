"""A quick, fixed set of the made-up training loops. scripts/train-loops runs thousands."""

import pytest
import torch.distributed as dist
from loops.generator import make_up
from loops.runner import Runner

import gradwire.torch as hvd

RANKS = (2, 3)


@pytest.fixture(autouse=True)
def _process_group():
    hvd.init_process_group()
    yield
    dist.destroy_process_group()


def test_made_up_loops_equal_the_reference(tmp_path):
    runner = Runner(tmp_path)
    for seed in range(160) if hvd.size() == 2 else range(160, 200):
        report = runner.report(seed)
        assert report is None, report
    if hvd.size() == 2:  # the fixed seeds must go on reaching every call and every refusal
        calls = {call.method for seed in range(2000) for call in make_up(seed).calls()}
        cures = ("broadcast_parameters", "clip_norm", "max_grad_norm")
        refusals = {f"an error that names {each}" for each in cures}
        assert calls | refusals <= set(runner.seen)
