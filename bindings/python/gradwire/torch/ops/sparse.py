"""Reduces sparse COO tensors: by gathering every rank's entries, or whole where that is cheaper."""

import math
import weakref

import torch
from torch import Tensor

import gradwire as gw
from gradwire.handle import Handle, together
from gradwire.torch.ops import operations
from gradwire.torch.ops.compression import EXACT, Codec

# By group and name: the group's joins at the last call, and how many entries each rank had in it.
_Counts = tuple[int, Handle[list[list[int]]]]
_last: "weakref.WeakKeyDictionary[gw.Group, dict[str, _Counts]]" = weakref.WeakKeyDictionary()


def allreduce(
    group: gw.Group,
    tensor: Tensor,
    name: str = "",
    op: str = "sum",
    *,
    codec: Codec = EXACT,
    priority: int = 0,
    recurs: bool = False,
) -> Handle[Tensor]:
    """The result is coalesced. One that `recurs` under its name goes as would have suited the last.

    No rank knows the others' entries beforehand, and asking would cost a round trip.
    """
    what = f"the sparse tensor '{name}'" if name else "a sparse tensor"
    if not isinstance(tensor, Tensor) or not tensor.is_sparse:
        raise gw.InvalidArgument("a sparse allreduce takes a torch.sparse_coo tensor")
    if op not in ("sum", "average"):
        raise gw.InvalidArgument(f"{what} can be summed or averaged, but has no {op}")
    entries = tensor.detach().coalesce()
    if not recurs or codec is not EXACT:
        return _gathered(group, entries, name, op, codec, priority, what)
    known = _last.setdefault(group, {})
    joins, counts = known.get(name, (None, None))
    # A rank that had joined has missed the calls in between.
    is_full = counts is not None and joins == group.joins and _is_full(entries, counts.wait())
    mine = [len(entries.values())]
    counts = operations.gather_numbers(group, mine, f"{name}.count", priority=operations.URGENT)
    known[name] = group.joins, counts
    if is_full:
        return _whole(group, entries, name, op, priority)
    return _gathered(group, entries, name, op, codec, priority, what)


def _is_full(entries: Tensor, counts: list[list[int]]) -> bool:
    """A gathered byte crosses each link once, and a reduced one twice."""
    dims = entries.sparse_dim()
    row_bytes = math.prod(entries.shape[dims:]) * entries.element_size()
    gathered = sum(count for (count,) in counts) * (row_bytes + 8 * dims)
    return gathered > 2 * math.prod(entries.shape[:dims]) * (row_bytes + 1)


def _whole(group: gw.Group, entries: Tensor, name: str, op: str, priority: int) -> Handle[Tensor]:
    dense = entries.to_dense()
    marks = dense.new_zeros(entries.shape[: entries.sparse_dim()], dtype=torch.bool)
    marks[tuple(entries.indices())] = True
    handles = [
        operations.allreduce(group, marks, marks, f"{name}.marks", "max", priority=priority),
        operations.allreduce(group, dense, dense, f"{name}.whole", op, priority=priority),
    ]
    return together(handles).then(
        lambda _: torch.sparse_coo_tensor(
            marks.nonzero().t(),
            dense[marks],
            dense.shape,
            check_invariants=False,
            is_coalesced=True,
        )
    )


def _gathered(
    group: gw.Group, entries: Tensor, name: str, op: str, codec: Codec, priority: int, what: str
) -> Handle[Tensor]:
    compressor = codec.in_python(what)
    compressed, context = compressor.compress(entries.values())
    # An empty tensor costs no bytes, and has the runtime check that the ranks' shapes agree.
    outline = compressed.new_empty((0, *entries.shape))
    shape, indices, values = (
        operations.allgather(group, part, name and f"{name}.{suffix}", priority=priority)
        for part, suffix in (
            (outline, "shape"),
            (entries.indices().t().clone(memory_format=torch.contiguous_format), "indices"),
            (compressed.clone(), "values"),
        )
    )

    def assemble(parts: list[Tensor]) -> Tensor:
        _, all_indices, all_values = parts
        gathered = compressor.decompress(all_values, context)
        total = torch.sparse_coo_tensor(
            all_indices.t(), gathered, entries.shape, check_invariants=False
        ).coalesce()
        if op == "average":
            rounding = None if gathered.is_floating_point() or gathered.is_complex() else "trunc"
            total.values().div_(group.size(), rounding_mode=rounding)
        return total

    return together([shape, indices, values]).then(assemble)
