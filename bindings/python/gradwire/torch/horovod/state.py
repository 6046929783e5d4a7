"""Makes every rank start from one rank's weights and optimizer state."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import gradwire as gw
from gradwire.handle import together
from gradwire.torch.horovod.asynchronous import broadcast_async_
from gradwire.torch.horovod.objects import broadcast_object
from gradwire.torch.horovod.process_sets import ProcessSet, global_process_set
from gradwire.torch.ops import private
from gradwire.torch.optim.optimizer import Distributed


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
    named = [entry if isinstance(entry, tuple) else (None, entry) for entry in entries]
    for name, tensor in named:
        if not isinstance(tensor, Tensor):
            raise gw.InvalidArgument(
                f"{'an entry' if name is None else repr(name)} is a {type(tensor).__name__}, not a "
                "tensor: send it with broadcast_object()"
            )
    handles = [
        broadcast_async_(tensor, root_rank, name and f"broadcast/{name}", process_set)
        for name, tensor in named
    ]
    together(handles).wait()


@dataclass(frozen=True)
class _Outline:
    """Stands for a tensor in the pickled state, so that its values can travel without a copy."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device_type: str


def broadcast_optimizer_state(
    optimizer: Optimizer,
    root_rank: int,
    model: nn.Module | None = None,
    process_set: ProcessSet = global_process_set,
) -> None:
    """Gives every rank the optimizer state and options of `root_rank`, whatever it had before.

    Residuals belong to their rank, and are left alone. `model` is accepted as in Horovod, which
    needs it to find sparse parameters; here it has no use.
    """
    is_root = gw.rank() == root_rank
    if isinstance(optimizer, Distributed):
        save, load = optimizer.shared_state_dict, optimizer.load_shared_state_dict
    else:
        save, load = optimizer.state_dict, optimizer.load_state_dict
    tensors: list[Tensor] = []

    def outline(tensor: Tensor) -> Tensor | _Outline:
        if tensor.layout is not torch.strided:
            return tensor
        tensors.append(tensor)
        return _Outline(tuple(tensor.shape), tensor.dtype, tensor.device.type)

    def allocate(entry: _Outline) -> Tensor:
        tensors.append(torch.empty(entry.shape, dtype=entry.dtype, device=entry.device_type))
        return tensors[-1]

    outlined = private.tree_map_only(Tensor, outline, save()) if is_root else None
    outlined = broadcast_object(outlined, root_rank, "optimizer state", process_set)
    state = {} if is_root else private.tree_map_only(_Outline, allocate, outlined)
    broadcast_parameters(tensors, root_rank, process_set)
    if not is_root:
        load(state)
        _match_memory_formats(optimizer)


def _match_memory_formats(optimizer: Optimizer) -> None:
    """Optimizers create state with their parameter's strides, and the fused ones rely on that."""
    for parameter, state in optimizer.state.items():
        if not isinstance(parameter, Tensor) or parameter.is_contiguous():
            continue
        for key, value in state.items():
            if isinstance(value, Tensor) and value.shape == parameter.shape and not value.is_sparse:
                state[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
