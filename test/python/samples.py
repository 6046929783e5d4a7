"""Test data that differs by rank and by position, and that any rank can rebuild for any other."""

import os

import numpy as np

import gradwire as gw


def sample(rank, shape, dtype=np.float32):
    """Small integers, so that sums and products are exact in every type."""
    values = np.random.default_rng(rank).integers(0 if dtype == np.bool_ else 1, 4, shape)
    return np.asarray(values).astype(dtype)


def mine(shape, dtype=np.float32):
    return sample(gw.rank(), shape, dtype)


def everyones(shape, dtype=np.float32, ranks=None):
    return np.stack([sample(rank, shape, dtype) for rank in ranks or range(gw.size())])


def total(shape, dtype=np.float32, ranks=None):
    return everyones(shape, dtype, ranks).sum(axis=0).astype(dtype)


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


def assert_still_works():
    assert_same(gw.allreduce(mine(5), name="still works"), total(5))


def launcher_rank():
    """This process's rank, before init."""
    return int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["PMI_RANK"])
