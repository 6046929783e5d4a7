"""What earlier releases stored opens whole. test/data has the files."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from stored_files import CODEC, KEYS, Run, step_store

import gradwire as gw
import gradwire.torch as hvd

RANKS = (2,)
DATA = Path(__file__).parents[2] / "data"
pytestmark = pytest.mark.parametrize("release", ["bb7dea2"])


@pytest.fixture
def process_group():
    hvd.init_process_group()
    yield
    dist.destroy_process_group()


def test_a_stores_checkpoint_goes_on_as_it_did(release):
    with gw.KVStore() as kv, np.load(DATA / release / "store.npz") as expected:
        kv.set_gradient_compression(CODEC)
        kv.load(DATA / release / "store")
        values = [*kv.pull(KEYS), *step_store(kv, 2)]
        for value, wanted in zip(values, expected.values(), strict=True):
            assert value.dtype == wanted.dtype
            np.testing.assert_allclose(value, wanted, rtol=0, atol=1e-6)


@pytest.mark.usefixtures("process_group")
@pytest.mark.parametrize("form", ["rank{}", "gathered"])
@pytest.mark.parametrize("owner", ["optimizer", "hook"])
def test_a_state_dict_goes_on_as_it_did(release, owner, form):
    saved = torch.load(DATA / release / f"{owner}-{form.format(gw.rank())}.pt", weights_only=True)
    run = Run(owner)
    run.layer.load_state_dict(saved["weights"])
    if owner == "hook":
        run.sgd.load_state_dict(saved["sgd"])
    run.owner.load_state_dict(saved["state_dict"])
    torch.testing.assert_close(run.step(2), saved["next_weights"], rtol=0, atol=0)
