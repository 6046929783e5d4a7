"""Horovod's calls that concern the job as a whole: start-up, shutdown, join, and what is built."""

import collections
import datetime
import importlib
import os
from collections.abc import Sequence
from typing import Any

import gradwire as gw
from gradwire import _core, mpi4py_link
from gradwire.group import integers
from gradwire.torch.distributed import backend
from gradwire.torch.gradients import hooks, watch
from gradwire.torch.horovod import loners
from gradwire.torch.horovod.process_sets import (
    ProcessSet,
    add_process_set,
    forget_process_sets,
    global_process_set,
)


def init(
    comm: Any = None,
    process_sets: Sequence[ProcessSet] | str | None = None,
    **settings: str | float | bool | os.PathLike[str] | None,
) -> None:
    """Collective. Joins the job, and registers `process_sets`. A second call does nothing more.

    `comm` is an mpi4py communicator, or a list of ranks of MPI_COMM_WORLD that includes this one.
    Process sets can always be added later, so "dynamic" is accepted but not needed. The settings
    are those of gradwire.init().
    """
    wanted = [] if process_sets in (None, "dynamic") else list(process_sets or ())
    if not all(isinstance(process_set, ProcessSet) for process_set in wanted):
        raise gw.InvalidArgument('process_sets must be a list of ProcessSet, or "dynamic"')
    if not gw.is_initialized():
        forget_process_sets()
    gw.init(_communicator(comm), **settings)
    loners.watch_steps()
    global_process_set.ranks = gw.world.ranks()
    for process_set in wanted:
        if isinstance(process_set, ProcessSet) and process_set.process_set_id is None:
            add_process_set(process_set)


def init_process_group(timeout: datetime.timedelta | None = None, **settings: Any) -> None:
    """Collective. Calls init(**settings), and makes gradwire torch.distributed's default group.

    Until shutdown(), `timeout` takes the place of the job's for the operations of all ranks.
    """
    init(**settings)
    backend.start(timeout)


def shutdown() -> None:
    """Applies any deferred updates, leaves the job, and blocks until the other ranks have too."""
    try:
        watch.finish_everything()
    finally:
        forget_process_sets()
        gw.shutdown()


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Blocks until every rank of the set has called it."""
    process_set.group.barrier()


def join(device: int = -1, process_set: ProcessSet = global_process_set) -> int:
    """Declares this rank out of data, blocks until every rank has, and returns the last one.

    Meanwhile this rank adds nothing to the others' reductions and its weights stand still, so
    broadcast them from the returned rank afterwards. `device` is accepted as in Horovod, which
    allocates zeros there; here none are needed.
    """
    group = process_set.group
    hooks.prepare_to_join(group)
    return group.ranks()[group.join()]


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Collective. Rank 0 writes a trace of every rank's operations until stop_timeline().

    `mark_cycles` is accepted as in Horovod; gradwire negotiates on demand, and has no cycles.
    """
    gw.start_timeline(file_path)


def is_homogeneous() -> bool:
    """Whether every host has the same number of ranks."""
    return len(set(collections.Counter(gw.info()["hosts"]).values())) == 1


def mpi_threads_supported() -> bool:
    """Whether the program may call MPI itself, through mpi4py, beside gradwire."""
    gw.size()  # raises before init(), as Horovod does
    try:
        importlib.import_module("mpi4py.MPI")
    except ImportError:
        return False
    mpi = mpi4py_link.loaded()
    return bool(mpi.Query_thread() == mpi.THREAD_MULTIPLE)


def mpi_built() -> bool:
    """gradwire always runs on MPI."""
    return True


def gloo_built() -> bool:
    """gradwire has no such back end."""
    return False


mpi_enabled = mpi_built
gloo_enabled = ddl_built = ccl_built = rocm_built = gloo_built


def cuda_built() -> bool:
    return _core.cuda_built()


def nccl_built() -> int:
    """The version code of the NCCL that gradwire was built with, or 0."""
    return _core.nccl_built()


def _communicator(comm: Any) -> Any:
    if not isinstance(comm, list | tuple | range):
        return comm
    ranks = integers("comm", comm)
    if not ranks:
        return None
    try:
        importlib.import_module("mpi4py.MPI")
    except ImportError:
        raise gw.InvalidArgument("a list of ranks as comm needs mpi4py: install it") from None
    world = mpi4py_link.loaded().COMM_WORLD
    valid = len(set(ranks)) == len(ranks) and all(0 <= rank < world.size for rank in ranks)
    if not valid or world.rank not in ranks:
        raise gw.InvalidArgument(
            f"comm must list distinct ranks below {world.size}, among them this one "
            f"({world.rank}), not {ranks}"
        )
    return world.Create_group(world.group.Incl(ranks))
