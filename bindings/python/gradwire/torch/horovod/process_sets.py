"""Horovod's process sets, each backed by a group of ranks in the runtime."""

import itertools
import json
from collections.abc import Iterable
from typing import Any

import gradwire as gw
from gradwire import mpi4py_link
from gradwire.group import integers


class ProcessSet:
    """Some of the job's ranks, given as a list or as an mpi4py communicator.

    It is usable once it has been passed to init() or add_process_set().
    """

    def __init__(self, ranks_or_comm: Any) -> None:
        is_comm = mpi4py_link.is_communicator(ranks_or_comm)
        self.mpi_comm: Any = ranks_or_comm if is_comm else None
        self.ranks = None if is_comm else sorted(integers("ranks", ranks_or_comm))
        self.process_set_id: int | None = None
        self.registered_group: gw.Group | None = None

    @property
    def group(self) -> gw.Group:
        """The runtime's group."""
        if self.registered_group is None:
            raise gw.InvalidArgument(
                f"{self} is not registered: pass it to init() or add_process_set() on every rank"
            )
        return self.registered_group

    def size(self) -> int | None:
        """The number of ranks, or None if the set is not registered."""
        return self.group.size() if self._is_usable() else None

    def rank(self) -> int | None:
        """This process's position in the set, -1 outside it, or None if it is not registered."""
        return self.group.rank() if self._is_usable() else None

    def included(self) -> bool | None:
        """Whether this process is in the set, or None if it is not registered."""
        return self.group.rank() >= 0 if self._is_usable() else None

    def position_of(self, rank: int) -> int:
        """The position in the set of a rank of the job, which is how Horovod names a root."""
        ranks = self.group.ranks()
        if rank not in ranks:
            raise gw.InvalidArgument(f"the root rank {rank!r} is not among the ranks {ranks}")
        return ranks.index(rank)

    def _is_usable(self) -> bool:
        return self.registered_group is not None and gw.is_initialized()

    def __repr__(self) -> str:
        return f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks})"


global_process_set = ProcessSet([])
global_process_set.process_set_id = 0
global_process_set.registered_group = gw.world

_registered: dict[int, ProcessSet] = {}


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Collective over the whole job. Registers a process set, and returns it."""
    added = process_set if isinstance(process_set, ProcessSet) else ProcessSet(process_set)
    if added.ranks is not None:
        return _register(added, added.ranks)
    # A split gives each rank one of several communicators, and every rank must create them all.
    mine = sorted(added.mpi_comm.allgather(gw.rank()))
    listed = gw.allgather(f"{mine}\n".encode()).decode().splitlines()
    for ranks in sorted(json.loads(text) for text in set(listed)):
        _register(added if ranks == mine else ProcessSet(ranks), ranks)
    return added


def remove_process_set(process_set: ProcessSet) -> bool:
    """Collective over the whole job. Returns False for the global set or an unregistered one."""
    if process_set.process_set_id not in _registered:
        return False
    gw.remove_group(process_set.group)
    _forget(process_set)
    return True


def forget_process_sets() -> None:
    """Unregisters every set, since groups end with their runtime."""
    for process_set in list(_registered.values()):
        _forget(process_set)


def _register(process_set: ProcessSet, ranks: list[int]) -> ProcessSet:
    taken = [gw.world.ranks(), *(other.ranks for other in _registered.values())]
    if ranks in taken:
        raise gw.InvalidArgument(f"a process set of the ranks {ranks} exists already")
    process_set.registered_group = gw.new_group(ranks)
    process_set.ranks = ranks
    process_set.process_set_id = next(i for i in itertools.count(1) if i not in _registered)
    _registered[process_set.process_set_id] = process_set
    return process_set


def _forget(process_set: ProcessSet) -> None:
    if process_set.process_set_id is not None:
        del _registered[process_set.process_set_id]
    process_set.process_set_id = None
    process_set.registered_group = None
