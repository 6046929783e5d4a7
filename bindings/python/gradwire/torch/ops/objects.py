"""Turns Python objects into tensors that can travel. The ranks of a job trust one another."""

import importlib
import importlib.util
import pickle
from typing import Any, TypeVar

import torch
from torch import Tensor

import gradwire as gw
from gradwire.torch.ops import operations

_T = TypeVar("_T")


def gather_objects(group: gw.Group, obj: _T, name: str = "") -> dict[int, _T]:
    """The object of each rank that has not joined, by its rank in the job."""
    handle = operations.allgather(group, pickled(obj), name)
    parts = handle.wait().split_with_sizes(handle.received_splits())
    ranked = zip(group.ranks(), parts, strict=True)
    return {rank: unpickled(part, rank) for rank, part in ranked if len(part)}


class _Unpicklable(str):
    """Travels in place of an object that pickle refused, so that every rank gets the error."""


def pickled(obj: object) -> Tensor:
    # Horovod uses cloudpickle, which also takes lambdas and local classes.
    has_cloudpickle = importlib.util.find_spec("cloudpickle") is not None
    pickler = importlib.import_module("cloudpickle") if has_cloudpickle else pickle
    try:
        data = pickler.dumps(obj)
    except Exception as error:
        data = pickle.dumps(_Unpicklable(f"{type(error).__name__}: {error}"))
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def unpickled(payload: Tensor, rank: int) -> Any:
    obj = pickle.loads(payload.numpy().data)
    if isinstance(obj, _Unpicklable):
        raise gw.InvalidArgument(f"the object of rank {rank} cannot be pickled ({obj})")
    return obj
