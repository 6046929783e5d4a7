import pytest

import launch


@pytest.fixture(autouse=True)
def _odd_ranks_hold_their_gradients(monkeypatch):
    """Whether a rank sends during the backward pass depends on its cores. This tries both ways."""
    if launch.in_job():
        import gradwire as gw

        choice = "gradwire.torch.gradients.reducer._reducing_displaces_training"
        monkeypatch.setattr(choice, lambda: gw.rank() % 2 == 1)
