"""Makes every rank start from one rank's weights and optimizer state."""

from collections.abc import Hashable, Iterable, Mapping

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import gradwire as gw
from gradwire.handle import together
from gradwire.torch.horovod.asynchronous import broadcast_async_
from gradwire.torch.horovod.process_sets import ProcessSet, global_process_set
from gradwire.torch.ops import operations, outline
from gradwire.torch.ops.tensors import is_lazy_view, memory_of
from gradwire.torch.optim.local.optimizer import Local
from gradwire.torch.optim.optimizer import Distributed

_Entry = tuple[str | None, Tensor]


def broadcast_parameters(
    params: Mapping[str, Tensor] | Iterable[Tensor | tuple[str, Tensor]],
    root_rank: int,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Overwrites tensors with those of `root_rank`.

    `params` is `model.state_dict()`, `model.named_parameters()` or `model.parameters()`.
    """
    if isinstance(params, Tensor) or not isinstance(params, Iterable):
        raise gw.InvalidArgument(
            f"expected a model's state_dict() or parameters(), not {type(params).__name__}"
        )
    entries = params.items() if isinstance(params, Mapping) else params
    named: list[_Entry] = [each if isinstance(each, tuple) else (None, each) for each in entries]
    for name, tensor in named:
        if not isinstance(tensor, Tensor):
            raise gw.InvalidArgument(
                f"{'an entry' if name is None else repr(name)} is a {type(tensor).__name__}, not a "
                "tensor: send it with broadcast_object()"
            )
    process_set.position_of(root_rank)  # refuses a bad root before anything is sent
    handles = [
        broadcast_async_(tensor, root_rank, name and f"broadcast/{name}", process_set)
        for name, tensor in _without_ties(process_set.group, named)
    ]
    together(handles).wait()
    for _, tensor in named:  # as any write in place does, which LocalStepOptimizer looks for
        torch.autograd.graph.increment_version(tensor)


def _without_ties(group: gw.Group, named: list[_Entry]) -> list[_Entry]:
    """Leaves out each entry that on every rank is the same memory as one earlier entry."""
    named = sorted(named, key=lambda entry: entry[0] or "")
    seen: dict[Hashable, int] = {}
    firsts = [seen.setdefault(_address(tensor), index) for index, (_, tensor) in enumerate(named)]
    ranks = operations.gather_numbers(group, firsts, "broadcast/(one number a tensor)").wait()
    return [
        entry
        for index, (entry, *first) in enumerate(zip(named, *ranks, strict=True))
        if first[0] == index or len(set(first)) > 1
    ]


def _address(tensor: Tensor) -> Hashable:
    memory = memory_of(tensor)
    if memory.layout is not torch.strided or is_lazy_view(tensor):
        return id(tensor)
    return memory.device, memory.data_ptr(), tensor.dtype, memory.shape, memory.stride()


def broadcast_optimizer_state(
    optimizer: Optimizer,
    root_rank: int,
    model: nn.Module | None = None,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Gives every rank the optimizer state and options of `root_rank`, whatever it had before.

    Residuals stay with their rank, unless the root alone has just loaded them from a checkpoint.
    `model` is accepted as in Horovod, which needs it to find sparse parameters; here it has no use.
    """
    is_root = gw.rank() == root_rank
    if isinstance(optimizer, Distributed):
        save, load = optimizer.shared_state_dict, optimizer.load_shared_state_dict
    else:
        save, load = optimizer.state_dict, optimizer.load_state_dict
    group, root = process_set.group, process_set.position_of(root_rank)
    text, tensors = outline.describe(save()) if is_root else ("", [])
    # The others add no bytes, so this is a broadcast whose length they need not know.
    text = group.allgather(text.encode(), "optimizer state").decode()
    if not is_root or not tensors:  # with none, the root too learns whether it was refused
        tensors = outline.allocate(text)
    together([operations.broadcast(group, tensor, tensor, root) for tensor in tensors]).wait()
    if not is_root or isinstance(optimizer, Local):  # whose ranks must all start over alike
        load(outline.rebuild(text, tensors))
        match_memory_formats(optimizer)


def match_memory_formats(optimizer: Optimizer) -> None:
    """Optimizers create state with their parameter's strides, and the fused ones rely on that."""
    for parameter, state in optimizer.state.items():
        if not isinstance(parameter, Tensor) or parameter.is_contiguous():
            continue
        for key, value in state.items():
            if isinstance(value, Tensor) and value.shape == parameter.shape and not value.is_sparse:
                state[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
