"""Registers the backend "gradwire" with torch.distributed, and starts it with no address."""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

import gradwire as gw
from gradwire.torch.distributed.process_group import BACKEND, ProcessGroup
from gradwire.torch.ops import private

# The group that the ProcessGroup now being created is to run on.
_prepared: list[gw.Group] = []


def start() -> None:
    """Makes gradwire, which must be initialised, torch.distributed's default group."""
    _register()
    # No rank ever reads another's store, so one in this process's memory is enough.
    dist.init_process_group(
        BACKEND, store=private.HashStore(), rank=gw.rank(), world_size=gw.size()
    )
    # As torchrun leaves them. Scripts and trainers look here first, even with a group at hand.
    os.environ.update(
        RANK=str(gw.rank()),
        WORLD_SIZE=str(gw.size()),
        LOCAL_RANK=str(gw.local_rank()),
        LOCAL_WORLD_SIZE=str(gw.local_size()),
    )
    os.environ.setdefault("MASTER_ADDR", gw.info()["hosts"][0])


@functools.cache
def _register() -> None:
    dist.Backend.register_backend(BACKEND, _create, devices=["cpu", "cuda"])
    private.wrap_new_process_group(_on_every_rank)


def _create(_store: Any, rank: int, size: int, _timeout: Any) -> ProcessGroup:
    if not _prepared or (rank, size) != (_prepared[-1].rank(), _prepared[-1].size()):
        raise gw.InvalidArgument(
            f"torch.distributed calls this rank {rank} of {size}, but MPI does not: start the "
            "backend with gradwire.torch.init_process_group()"
        )
    return ProcessGroup(_prepared[-1])


def _on_every_rank(create: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the one function that every rank passes through in dist.new_group().

    The whole job creates a gradwire group together, but PyTorch tells a backend only of the groups
    that this rank belongs to.
    """
    signature = inspect.signature(create)

    @functools.wraps(create)
    def create_everywhere(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        group = _group_for(str(given["backend"]), given["global_ranks_in_group"], given)
        if group is None:
            return create(*args, **kwargs)
        _prepared.append(group)
        try:
            return create(*args, **kwargs)
        finally:
            _prepared.pop()

    return create_everywhere


def _group_for(backend: str, ranks: list[int], given: dict[str, Any]) -> gw.Group | None:
    if backend != BACKEND:
        if dist.is_initialized() and isinstance(dist.group.WORLD, ProcessGroup):
            raise NotImplementedError(
                f"a group of the backend '{backend}' needs a store that the ranks share, and "
                "gradwire's default group has none: leave new_group()'s backend unset"
            )
        return None
    if not dist.is_initialized():
        return gw.world
    if not str(given["group_name"]).isdigit() and len(ranks) < gw.size():
        raise NotImplementedError(
            "gradwire does not offer use_local_synchronization: call new_group() on every rank"
        )
    if ranks != sorted(ranks):
        raise NotImplementedError("gradwire's groups keep their ranks in ascending order")
    return gw.new_group(ranks)
