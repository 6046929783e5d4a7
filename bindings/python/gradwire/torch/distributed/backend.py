"""Registers the backend "gradwire" with torch.distributed, and starts it with no address."""

import datetime
import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

import gradwire as gw
from gradwire import job
from gradwire.torch.distributed.process_group import BACKEND, ProcessGroup
from gradwire.torch.ops import operations, private

# The group that the ProcessGroup now being created is to run on.
_prepared: list[gw.Group] = []
# Gloo would need a store that the ranks share. Scripts ask for it to have a group for the CPU.
_SERVED = (BACKEND, "gloo", "cpu:gloo")
# The groups that new_group() has made, with the runtime they belong to and what PyTorch returned.
_made: list[tuple[object, gw.Group, Any]] = []


def start(timeout: datetime.timedelta | None = None) -> None:
    """Makes gradwire, which must be initialised, torch.distributed's default group."""
    _register()
    # No rank ever reads another's store, so one in this process's memory is enough.
    dist.init_process_group(
        BACKEND, store=private.HashStore(), rank=gw.rank(), world_size=gw.size(), timeout=timeout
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
    private.wrap_barrier_after_init(_without_a_store)


def _create(_store: Any, rank: int, size: int, timeout: datetime.timedelta) -> ProcessGroup:
    if not _prepared or (rank, size) != (_prepared[-1].rank(), _prepared[-1].size()):
        raise gw.InvalidArgument(
            f"torch.distributed calls this rank {rank} of {size}, but MPI does not: start the "
            "backend with gradwire.torch.init_process_group()"
        )
    if timeout is not dist.constants.default_pg_timeout:
        _prepared[-1].set_timeout(timeout.total_seconds())
    return ProcessGroup(_prepared[-1])


def _is_default() -> bool:
    return dist.is_initialized() and isinstance(dist.group.WORLD, ProcessGroup)


def _without_a_store(barrier: Callable[..., None]) -> Callable[..., None]:
    return lambda *args, **kwargs: gw.barrier() if _is_default() else barrier(*args, **kwargs)


def _on_every_rank(create: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the one function that every rank passes through in dist.new_group().

    The whole job creates a gradwire group together, but PyTorch tells a backend only of the groups
    that this rank belongs to.
    """
    signature = inspect.signature(create)

    @functools.wraps(create)
    def create_everywhere(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        given = bound.arguments
        group = _group_for(str(given["backend"]), given["global_ranks_in_group"], given)
        if group is None:
            return create(*args, **kwargs)
        given["backend"] = dist.Backend(BACKEND)
        _prepared.append(group)
        try:
            made, store = create(*bound.args, **bound.kwargs)
        finally:
            _prepared.pop()
        if isinstance(made, ProcessGroup):
            made.devices = [
                torch.device("cpu"),
                *[torch.device("cuda")] * torch.cuda.is_available(),
            ]
        if group is not gw.world:
            _made.append((job.runtime(), group, made))
        return made, store

    return create_everywhere


def _group_for(backend: str, ranks: list[int], given: dict[str, Any]) -> gw.Group | None:
    if _is_default() and backend not in _SERVED:
        raise NotImplementedError(
            f"a group of the backend '{backend}' needs a store that the ranks share, and "
            "gradwire's default group has none: leave new_group()'s backend unset"
        )
    if backend != BACKEND and not _is_default():
        return None
    if not dist.is_initialized():
        return gw.world
    if not str(given["group_name"]).isdigit() and len(ranks) < gw.size():
        raise NotImplementedError(
            "gradwire does not offer use_local_synchronization: call new_group() on every rank"
        )
    if ranks != sorted(ranks):
        raise NotImplementedError("gradwire's groups keep their ranks in ascending order")
    _remove_destroyed_groups()
    return gw.new_group(ranks)


def _remove_destroyed_groups() -> None:
    """Only a group's members destroy it, and removing it takes every rank, as new_group() has."""
    _made[:] = [each for each in _made if each[0] is job.runtime()]
    if not _made:
        return
    in_use = [
        isinstance(made, ProcessGroup) and not private.is_destroyed(made) for *_, made in _made
    ]
    flags = torch.tensor(in_use, device="cpu")
    operations.allreduce(gw.world, flags, flags, "gradwire.groups_in_use", "max").wait()
    for entry, is_used in zip(_made.copy(), flags.tolist(), strict=True):
        if not is_used:
            _made.remove(entry)
            gw.remove_group(entry[1])
