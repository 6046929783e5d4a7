"""Horovod's asynchronous and in-place collectives. None of them is differentiable.

Ranks match operations by `name`, in any order, and those with no name by call order. Leave a tensor
alone until its handle has been passed to synchronize(). A trailing underscore means in place.
"""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from gradwire import spans
from gradwire.group import integers
from gradwire.handle import Handle, together
from gradwire.torch.horovod.process_sets import ProcessSet, global_process_set
from gradwire.torch.horovod.reduce_op import Average, ReduceOp, op_name
from gradwire.torch.ops import operations, sparse
from gradwire.torch.ops.tensors import is_plain_on_host, result_of


def member_names(name: str | None, tensors: Iterable[Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Pairs each tensor of a grouped operation with a name of its own."""
    for index, tensor in enumerate(tensors):
        yield f"{name}.{index}" if name else "", tensor


def allreduce_async(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Handle[Tensor]:
    """Starts reducing `tensor` over the ranks, by default to their average."""
    return operations.allreduce(
        process_set.group, tensor, None, name or "", op_name(op, average),
        prescale=prescale_factor, postscale=postscale_factor,
    )  # fmt: skip


def allreduce_async_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Handle[Tensor]:
    """Starts reducing `tensor` in place."""
    return operations.allreduce(
        process_set.group, tensor, tensor, name or "", op_name(op, average),
        prescale=prescale_factor, postscale=postscale_factor,
    )  # fmt: skip


def allreduce_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Reduces `tensor` in place, and returns it."""
    factors = prescale_factor, postscale_factor
    if is_plain_on_host(tensor) and not spans.is_recording():
        # A blocking call does the work on this thread, and so wakes no other.
        kind = op_name(op, average)
        process_set.group.native.allreduce(tensor, tensor, name or "", 0, kind, *factors, None)
        return tensor
    return result_of(allreduce_async_(tensor, average, name, op, *factors, process_set))


def grouped_allreduce_async(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Handle[list[Tensor]]:
    """Starts reducing each of `tensors`. The runtime fuses the small ones."""
    rest = op, prescale_factor, postscale_factor, process_set
    return together([allreduce_async(t, average, n, *rest) for n, t in member_names(name, tensors)])


def grouped_allreduce_async_(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Handle[list[Tensor]]:
    """Starts reducing each of `tensors` in place."""
    rest = op, prescale_factor, postscale_factor, process_set
    members = member_names(name, tensors)
    return together([allreduce_async_(t, average, n, *rest) for n, t in members])


def grouped_allreduce_(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    """Reduces each of `tensors` in place, and returns them."""
    factors = prescale_factor, postscale_factor
    return result_of(grouped_allreduce_async_(tensors, average, name, op, *factors, process_set))


def sparse_allreduce_async(
    tensor: Tensor, name: str | None, op: ReduceOp, process_set: ProcessSet = global_process_set
) -> Handle[Tensor]:
    """Starts summing or averaging a sparse tensor. Call the handle, or synchronize() it."""
    return sparse.allreduce(process_set.group, tensor, name or "", op_name(op))


def allgather_async(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Handle[Tensor]:
    """Starts concatenating the ranks' tensors along the first dimension, which may differ."""
    return operations.allgather(process_set.group, tensor, name or "")


def grouped_allgather_async(
    tensors: Sequence[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> Handle[list[Tensor]]:
    """Starts gathering each of `tensors`."""
    return together([allgather_async(t, n, process_set) for n, t in member_names(name, tensors)])


def broadcast_async(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Handle[Tensor]:
    """Starts copying the tensor of `root_rank`, a rank of the whole job, to every rank."""
    root = process_set.position_of(root_rank)
    return operations.broadcast(process_set.group, tensor, None, root, name or "")


def broadcast_async_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Handle[Tensor]:
    """Starts overwriting `tensor` with that of `root_rank`."""
    root = process_set.position_of(root_rank)
    return operations.broadcast(process_set.group, tensor, tensor, root, name or "")


def broadcast_(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Overwrites `tensor` with that of `root_rank`, and returns it."""
    return result_of(broadcast_async_(tensor, root_rank, name, process_set))


def alltoall_async(
    tensor: Tensor,
    splits: Tensor | Sequence[int] | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Handle[tuple[Tensor, Tensor]]:
    """Starts sending the next splits[r] rows to each rank r; by default, equal shares.

    The result is the rows received, and how many came from each rank.
    """
    rows = [] if splits is None else integers("splits", splits)
    handle = operations.alltoall(process_set.group, tensor, rows, name or "")
    received = handle.received_splits
    return handle.then(lambda result: (result, torch.tensor(received(), dtype=torch.int32)))


def reducescatter_async(
    tensor: Tensor,
    name: str | None = None,
    op: ReduceOp = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Handle[Tensor]:
    """Starts reducing `tensor`. Each rank gets its share of the rows, lower ranks the odd ones."""
    return operations.reduce_scatter(
        process_set.group, tensor, name or "", op_name(op),
        prescale=prescale_factor, postscale=postscale_factor,
    )  # fmt: skip


def grouped_reducescatter_async(
    tensors: Sequence[Tensor],
    name: str | None = None,
    op: ReduceOp = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Handle[list[Tensor]]:
    """Starts reducing and scattering each of `tensors`."""
    rest = op, process_set, prescale_factor, postscale_factor
    return together([reducescatter_async(t, n, *rest) for n, t in member_names(name, tensors)])
