"""Sends Python objects between ranks, pickled. The ranks of a job trust one another."""

from typing import TypeVar

import torch

from gradwire.torch.horovod.process_sets import ProcessSet, global_process_set
from gradwire.torch.ops import operations
from gradwire.torch.ops.objects import gather_objects, pickled, unpickled

_T = TypeVar("_T")


def broadcast_object(
    obj: _T,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> _T:
    """Returns the object of `root_rank` on every rank."""
    group, root = process_set.group, process_set.position_of(root_rank)
    payload = pickled(obj) if group.rank() == root else None
    length = torch.tensor(0 if payload is None else len(payload), device="cpu")
    operations.broadcast(group, length, length, root, f"{name}.length" if name else "").wait()
    if payload is None:
        payload = torch.empty(int(length), dtype=torch.uint8, device="cpu")
    operations.broadcast(group, payload, payload, root, name or "").wait()
    result: _T = unpickled(payload, root_rank)
    return result


def allgather_object(
    obj: _T, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[_T]:
    """Returns every rank's object, in the order of the ranks."""
    return list(gather_objects(process_set.group, obj, name or "").values())
