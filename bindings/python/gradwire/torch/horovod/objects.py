"""Sends Python objects between ranks, pickled. The ranks of a job trust one another."""

import importlib
import importlib.util
import pickle
from typing import Any, TypeVar

import torch
from torch import Tensor

import gradwire as gw
from gradwire.torch.horovod.process_sets import ProcessSet, global_process_set
from gradwire.torch.ops import operations

_T = TypeVar("_T")


def broadcast_object(
    obj: _T,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> _T:
    """Returns the object of `root_rank` on every rank."""
    group, root = process_set.group, process_set.position_of(root_rank)
    payload = _pickled(obj) if group.rank() == root else None
    length = torch.tensor(0 if payload is None else len(payload), device="cpu")
    operations.broadcast(group, length, length, root, f"{name}.length" if name else "").wait()
    if payload is None:
        payload = torch.empty(int(length), dtype=torch.uint8, device="cpu")
    operations.broadcast(group, payload, payload, root, name or "").wait()
    result: _T = _unpickled(payload, root_rank)
    return result


def allgather_object(
    obj: _T, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[_T]:
    """Returns the object of every rank that has not joined, in the order of the ranks."""
    handle = operations.allgather(process_set.group, _pickled(obj), name or "")
    parts = handle.wait().split_with_sizes(handle.received_splits())
    ranked = zip(process_set.group.ranks(), parts, strict=True)
    return [_unpickled(part, rank) for rank, part in ranked if len(part)]


class _Unpicklable(str):
    """Travels in place of an object that pickle refused, so that every rank gets the error."""


def _pickled(obj: object) -> Tensor:
    # Horovod uses cloudpickle, which also takes lambdas and local classes.
    has_cloudpickle = importlib.util.find_spec("cloudpickle") is not None
    pickler = importlib.import_module("cloudpickle") if has_cloudpickle else pickle
    try:
        data = pickler.dumps(obj)
    except Exception as error:
        data = pickle.dumps(_Unpicklable(f"{type(error).__name__}: {error}"))
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _unpickled(payload: Tensor, rank: int) -> Any:
    obj = pickle.loads(payload.numpy().data)
    if isinstance(obj, _Unpicklable):
        raise gw.InvalidArgument(f"the object of rank {rank} cannot be pickled ({obj})")
    return obj
