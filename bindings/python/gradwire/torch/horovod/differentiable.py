"""Horovod's blocking collectives. Each is differentiable, with the gradient that Horovod gives it.

A backward pass through one is itself collective, so every rank must run it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from gradwire import spans
from gradwire.errors import InvalidArgument
from gradwire.handle import together
from gradwire.torch.horovod import asynchronous
from gradwire.torch.horovod.asynchronous import member_names
from gradwire.torch.horovod.process_sets import ProcessSet, global_process_set
from gradwire.torch.horovod.reduce_op import Average, ReduceOp, op_name
from gradwire.torch.ops import operations
from gradwire.torch.ops.compression import AnyCompression, Compression, NoneCompressor, codec_for
from gradwire.torch.ops.tensors import memory_of, result_of

_Map = Callable[[Sequence[Tensor]], Sequence[Tensor]]

# Copying this many costs less than handing the runtime a second tensor.
_FEW_ELEMENTS = 4096


class _Collective(torch.autograd.Function):
    """A linear map between lists of tensors, given with the map for their gradients."""

    @staticmethod
    def forward(ctx: Any, run: _Map, gradient: _Map, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.gradient = gradient
        return tuple(run(tensors))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.gradient(gradients)


def _apply(run: _Map, gradient: _Map, tensors: Sequence[Tensor]) -> list[Tensor]:
    if torch.is_grad_enabled() and any(getattr(t, "requires_grad", False) for t in tensors):
        return list(_Collective.apply(run, gradient, *tensors))
    return list(run(tensors))


def _require_linear(op: str) -> None:
    """Horovod reduces the gradients by the same operator, which is right only for these two."""
    if op not in ("sum", "average"):
        raise InvalidArgument(
            f"a reduction by {op} has no gradient here: detach() its input, or take the {op} of "
            "what allgather() returns"
        )


def _allreduce_all(
    named: Sequence[tuple[str, Tensor]],
    compression: AnyCompression,
    op: str,
    prescale: float,
    postscale: float,
    process_set: ProcessSet,
) -> list[Tensor]:
    def run(_: Sequence[Tensor]) -> list[Tensor]:
        handles = [
            operations.allreduce(
                process_set.group, tensor, None, name, op, prescale=prescale, postscale=postscale,
                codec=codec_for(compression, memory_of(tensor).dtype),
            )
            for name, tensor in named
        ]  # fmt: skip
        return result_of(together(handles))

    def gradient(gradients: Sequence[Tensor]) -> list[Tensor]:
        _require_linear(op)
        unnamed = list(member_names(None, gradients))
        return _allreduce_all(unnamed, None, op, prescale, postscale, process_set)

    return _apply(run, gradient, [tensor for _, tensor in named])


def allreduce(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: AnyCompression = Compression.none,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Returns the reduction of `tensor` over the ranks, by default their average."""
    kind = op_name(op, average)
    plain = type(tensor) is Tensor and tensor.is_cpu and not tensor.requires_grad
    is_few = plain and tensor.is_floating_point() and tensor.numel() <= _FEW_ELEMENTS
    is_few = is_few and compression is NoneCompressor and tensor.layout is torch.strided
    if is_few and not spans.is_recording():
        # A metric is a few bytes, and the general path would cost more than sending them. A copy of
        # our own needs none of the checks that a script's tensor gets.
        result = tensor.clone()
        memory = to_dlpack(result)
        process_set.group.native.allreduce(
            memory, memory, name or "", 0, kind, prescale_factor, postscale_factor, None
        )
        return result
    factors = prescale_factor, postscale_factor
    return _allreduce_all([(name or "", tensor)], compression, kind, *factors, process_set)[0]


def grouped_allreduce(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    compression: AnyCompression = Compression.none,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    """Returns the reduction of each of `tensors`."""
    named = list(member_names(name, tensors))
    factors = prescale_factor, postscale_factor
    return _allreduce_all(named, compression, op_name(op, average), *factors, process_set)


def _allgather_all(named: Sequence[tuple[str, Tensor]], process_set: ProcessSet) -> list[Tensor]:
    group = process_set.group
    shapes: list[torch.Size] = []
    rows: list[list[int]] = []

    def run(_: Sequence[Tensor]) -> list[Tensor]:
        handles = [operations.allgather(group, tensor, name) for name, tensor in named]
        results = result_of(together(handles))
        shapes.extend(tensor.shape for _, tensor in named)
        rows.extend(handle.received_splits() for handle in handles)
        return results

    def gradient(gradients: Sequence[Tensor]) -> list[Tensor]:
        averages = grouped_allreduce(gradients, process_set=process_set)
        return [
            average.split_with_sizes(splits)[group.rank()].reshape(shape)
            for average, splits, shape in zip(averages, rows, shapes, strict=True)
        ]

    return _apply(run, gradient, [tensor for _, tensor in named])


def allgather(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    """Returns the ranks' tensors, concatenated along the first dimension, which may differ."""
    return _allgather_all([(name or "", tensor)], process_set)[0]


def grouped_allgather(
    tensors: Sequence[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Tensor]:
    """Returns the concatenation of each of `tensors`."""
    return _allgather_all(list(member_names(name, tensors)), process_set)


def broadcast(
    tensor: Tensor,
    root_rank: int,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    """Returns the tensor of `root_rank`, a rank of the whole job."""

    def run(_: Sequence[Tensor]) -> list[Tensor]:
        return [result_of(asynchronous.broadcast_async(tensor, root_rank, name, process_set))]

    def gradient(gradients: Sequence[Tensor]) -> list[Tensor]:
        average = allreduce(gradients[0], process_set=process_set)
        is_root = process_set.rank() == process_set.position_of(root_rank)
        return [average if is_root else average * 0]

    return _apply(run, gradient, [tensor])[0]


def alltoall(
    tensor: Tensor,
    splits: Tensor | Sequence[int] | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Sends the next splits[r] rows to each rank r; by default, equal shares.

    Returns the rows received. With `splits`, returns them and how many came from each rank.
    """
    received: list[Tensor] = []

    def run(_: Sequence[Tensor]) -> list[Tensor]:
        rows, counts = result_of(asynchronous.alltoall_async(tensor, splits, name, process_set))
        received.append(counts)
        return [rows]

    def gradient(gradients: Sequence[Tensor]) -> list[Tensor]:
        return [alltoall(gradients[0], received[0], process_set=process_set)[0]]

    rows = _apply(run, gradient, [tensor])[0]
    return rows if splits is None else (rows, received[0].clone())


def _reducescatter_all(
    named: Sequence[tuple[str, Tensor]],
    compression: AnyCompression,
    op: ReduceOp,
    process_set: ProcessSet,
    prescale: float,
    postscale: float,
) -> list[Tensor]:
    compressor = codec_for(compression, torch.float32).in_python("reducescatter")

    def run(tensors: Sequence[Tensor]) -> list[Tensor]:
        packed = [compressor.compress(tensor) for tensor in tensors]
        handles = [
            asynchronous.reducescatter_async(part, name, op, process_set, prescale, postscale)
            for (name, _), (part, _) in zip(named, packed, strict=True)
        ]
        return [
            compressor.decompress(result_of(handle), context)
            for handle, (_, context) in zip(handles, packed, strict=True)
        ]

    def gradient(gradients: Sequence[Tensor]) -> list[Tensor]:
        _require_linear(op_name(op))
        factor = prescale * postscale * (process_set.group.size() if op_name(op) == "sum" else 1)
        return grouped_allgather([part * factor for part in gradients], process_set=process_set)

    return _apply(run, gradient, [tensor for _, tensor in named])


def reducescatter(
    tensor: Tensor,
    name: str | None = None,
    compression: AnyCompression = Compression.none,
    op: ReduceOp = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensor:
    """Reduces `tensor`, and returns this rank's share of the rows. Lower ranks take odd ones."""
    rest = compression, op, process_set, prescale_factor, postscale_factor
    return _reducescatter_all([(name or "", tensor)], *rest)[0]


def grouped_reducescatter(
    tensors: Sequence[Tensor],
    name: str | None = None,
    compression: AnyCompression = Compression.none,
    op: ReduceOp = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Tensor]:
    """Reduces each of `tensors`, and returns this rank's shares."""
    rest = compression, op, process_set, prescale_factor, postscale_factor
    return _reducescatter_all(list(member_names(name, tensors)), *rest)
