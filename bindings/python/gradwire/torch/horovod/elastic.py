"""Stands where `horovod.torch.elastic` would be, to say that it is not offered."""

from typing import NoReturn

from gradwire.errors import StateError


def __getattr__(name: str) -> NoReturn:
    if name.startswith("_"):
        raise AttributeError(name)
    raise StateError(
        f"gradwire does not offer elastic mode (elastic.{name}): an MPI job has a fixed set of "
        "ranks. Save checkpoints, and restart on another number of ranks instead"
    )
