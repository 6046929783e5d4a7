"""The fixtures that the store's suites share."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest

import gradwire as gw


@pytest.fixture
def kv():
    with gw.KVStore() as store:
        yield store


@pytest.fixture
def folder():
    """A temporary folder with one name on all ranks."""
    name = tempfile.mkdtemp().encode() if gw.rank() == 0 else b""
    path = Path(gw.allgather(np.frombuffer(name, np.uint8)).tobytes().decode())
    yield path
    gw.barrier()
    if gw.rank() == 0:
        shutil.rmtree(path)
