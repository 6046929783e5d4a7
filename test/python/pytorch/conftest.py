import os
from unittest import mock

import pytest

import launch


@pytest.fixture(autouse=True)
def _odd_ranks_hold_their_gradients(monkeypatch):
    """Whether a rank sends during the backward pass depends on its cores. This tries both ways."""
    if launch.in_job():
        import gradwire as gw

        choice = "gradwire.torch.gradients.reducer._reducing_displaces_training"
        monkeypatch.setattr(choice, lambda: gw.rank() % 2 == 1)


@pytest.fixture
def no_trainer_before():
    """Trainers keep what they have found out about the job in globals and in the environment."""
    import torch.distributed as dist
    from accelerate.state import AcceleratorState, GradientState

    with mock.patch.dict(os.environ):
        yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.fixture
def shared_folder(tmp_path):
    import gradwire.torch as hvd

    return hvd.broadcast_object(tmp_path)
