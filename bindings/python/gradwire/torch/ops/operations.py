"""Starts the runtime's collectives on torch tensors. Horovod's API and torch.distributed's are
both thin layers over these."""

from collections.abc import Sequence

import torch
from torch import Tensor

import gradwire as gw
from gradwire.handle import Handle
from gradwire.torch.ops.compression import EXACT, Codec
from gradwire.torch.ops.profiling import traced
from gradwire.torch.ops.tensors import bits_of, handle_of, is_lazy_view, memory_of, output_of

#: A priority above every gradient's, for the small operations that their results wait for.
URGENT = 1


def allreduce(
    group: gw.Group,
    tensor: Tensor,
    out: Tensor | None,
    name: str = "",
    op: str = "sum",
    *,
    prescale: float = 1.0,
    postscale: float = 1.0,
    codec: Codec = EXACT,
    priority: int = 0,
    in_norm: bool = False,
) -> Handle[Tensor]:
    """Reduces into `out`, which may be `tensor`, or into a new tensor."""
    source = memory_of(tensor)
    if tensor.is_complex() and op not in ("sum", "average"):
        raise gw.InvalidArgument(f"complex tensors can be summed or averaged, but have no {op}")
    if codec.custom is not None:
        custom = codec.custom
        compressed, context = custom.compress(tensor.detach())
        inner = allreduce(
            group, compressed, None, name, op, prescale=prescale, postscale=postscale,
            priority=priority,
        )  # fmt: skip
        return inner.then(lambda total: _deliver(custom.decompress(total, context), out))
    if _scales_integers(source, op, prescale, postscale):
        scaled, divisor = _scaled(source, prescale), group.size() if op == "average" else 1
        whole = allreduce(group, scaled, None, name, _summing(op), codec=codec, priority=priority)
        return whole.then(lambda total: _deliver(_scaled(total, postscale, divisor), out))
    result = _place_for(tensor, out)
    target = source if result is tensor else memory_of(result)
    operation = group.native.allreduce_async(
        source, target, name, priority, op, prescale, postscale, codec.native, in_norm
    )
    return traced(handle_of(operation, source, lambda: _deliver(result, out)), "allreduce", name)


def squared_norm(
    group: gw.Group, members: Sequence[str], name: str, device: torch.device
) -> Handle[Tensor]:
    """The squares of the results of allreduces that were `in_norm`, as a float64 scalar."""
    out = torch.empty((), dtype=torch.float64, device=device)
    return handle_of(group.native.squared_norm_async(members, name, out), out, lambda: out)


def broadcast(
    group: gw.Group, tensor: Tensor, out: Tensor | None, root: int, name: str = ""
) -> Handle[Tensor]:
    """Copies the tensor of the rank at position `root` into `out`, or into a new tensor."""
    source, result = bits_of(tensor), _place_for(tensor, out)
    target = source if result is tensor else bits_of(result)
    operation = group.native.broadcast_async(source, target, name, 0, root)
    return traced(handle_of(operation, source, lambda: _deliver(result, out)), "broadcast", name)


def allgather(
    group: gw.Group, tensor: Tensor, name: str = "", *, priority: int = 0
) -> Handle[Tensor]:
    """Concatenates along the first dimension. A scalar is one row."""
    source = bits_of(tensor)
    rows = source.unsqueeze(0) if tensor.ndim == 0 else source
    operation = group.native.allgather_async(rows, None, name, priority)
    return traced(
        handle_of(operation, tensor, lambda: output_of(operation, tensor)), "allgather", name
    )


def alltoall(group: gw.Group, tensor: Tensor, splits: list[int], name: str = "") -> Handle[Tensor]:
    """Sends the next splits[r] rows to each rank r; with no splits, equal shares."""
    operation = group.native.alltoall_async(bits_of(tensor), None, name, 0, splits)
    return traced(
        handle_of(operation, tensor, lambda: output_of(operation, tensor)), "alltoall", name
    )


def reduce_scatter(
    group: gw.Group,
    tensor: Tensor,
    name: str = "",
    op: str = "sum",
    *,
    prescale: float = 1.0,
    postscale: float = 1.0,
) -> Handle[Tensor]:
    """Reduces, and leaves each rank its share of the rows."""
    source = memory_of(tensor)
    if _scales_integers(source, op, prescale, postscale):
        divisor = group.size() if op == "average" else 1
        whole = reduce_scatter(group, _scaled(source, prescale), name, _summing(op))
        return whole.then(lambda total: _scaled(total, postscale, divisor))
    operation = group.native.reduce_scatter_async(source, None, name, 0, op, prescale, postscale)
    return traced(
        handle_of(operation, tensor, lambda: output_of(operation, tensor)), "reduce_scatter", name
    )


def send(group: gw.Group, tensor: Tensor, to: int, tag: int) -> Handle[Tensor]:
    operation = group.native.send_async(bits_of(tensor), to, tag, 0)
    return traced(handle_of(operation, tensor, lambda: tensor), "send")


def recv(group: gw.Group, out: Tensor, source: int | None, tag: int) -> Handle[Tensor]:
    """From the rank at position `source`, or from any."""
    result = _place_for(out, out)
    operation = group.native.recv_async(bits_of(result), source, tag)
    return traced(handle_of(operation, out, lambda: _deliver(result, out)), "recv")


def gather_numbers(
    group: gw.Group, numbers: Sequence[int], name: str = "", *, priority: int = 0
) -> Handle[list[list[int]]]:
    """The `numbers` of each rank that has not joined, of which all must give equally many."""
    row = torch.tensor([numbers], dtype=torch.int64, device="cpu")
    return allgather(group, row, name, priority=priority).then(Tensor.tolist)


def require_same(group: gw.Group, name: str, call: str, options: str) -> Handle[None]:
    """The handle raises MismatchError if the ranks gave a `call` different `options`."""

    def check(text: Tensor) -> None:
        lines = bytes(text.tolist()).decode().splitlines()
        if len(set(lines)) > 1:
            ranks = {line: [r for r, each in enumerate(lines) if each == line] for line in lines}
            listed = "; ".join(f"{line} on ranks {who}" for line, who in ranks.items())
            raise gw.MismatchError(f"the ranks' calls of {call} disagree: {listed}")

    line = torch.tensor(list(f"{options}\n".encode()), dtype=torch.uint8, device="cpu")
    return allgather(group, line, name).then(check)


def _scales_integers(source: Tensor, op: str, prescale: float, postscale: float) -> bool:
    """Horovod scales integers and truncates. The runtime scales none, and rounds averages down."""
    if source.is_floating_point():
        return False
    return prescale != 1 or postscale != 1 or (op == "average" and source.dtype != torch.bool)


def _summing(op: str) -> str:
    return "sum" if op == "average" else op


def _scaled(integers: Tensor, factor: float, divisor: int = 1) -> Tensor:
    if factor != 1:
        return (integers.double() * factor / divisor).to(integers.dtype)
    if divisor == 1:
        return integers
    return integers.long().div(divisor, rounding_mode="trunc").to(integers.dtype)


def _place_for(tensor: Tensor, out: Tensor | None) -> Tensor:
    """Where the runtime writes a result like `tensor` that is meant for `out`."""
    return torch.empty_like(tensor) if out is None or is_lazy_view(out) else out


def _deliver(result: Tensor, out: Tensor | None) -> Tensor:
    if out is None:
        return result
    if out is not result:
        out.detach().copy_(result)
    return out
