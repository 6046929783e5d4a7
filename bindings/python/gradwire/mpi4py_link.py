"""mpi4py beside gradwire. Its communicators mean something only if both use one MPI library."""

import ctypes
import sys
from typing import Any

from gradwire import _core
from gradwire.errors import InvalidArgument, StateError


def loaded() -> Any:
    """mpi4py.MPI, or None if the program has not imported it."""
    mpi: Any = sys.modules.get("mpi4py.MPI")
    if mpi is not None and _mpi_of(mpi) != _mpi_of(_core):
        raise StateError(
            f"mpi4py has loaded {mpi.get_vendor()[0]}, which is not the MPI library that gradwire "
            "was built with: set MPI4PY_LIBMPI to the path of that one's libmpi.so"
        )
    return mpi


def is_communicator(given: Any) -> bool:
    mpi = loaded()
    return mpi is not None and isinstance(given, mpi.Comm)


def fortran_handle(comm: Any) -> int:
    if not is_communicator(comm):
        raise InvalidArgument(f"comm must be an mpi4py communicator, not {comm!r}")
    if comm == loaded().COMM_NULL or comm.Is_inter():
        raise InvalidArgument("comm must be an intracommunicator that this rank belongs to")
    return int(comm.py2f())


def members(comm: Any) -> list[int]:
    """As ranks of MPI_COMM_WORLD."""
    mpi = loaded()
    return list(mpi.Group.Translate_ranks(comm.group, range(comm.size), mpi.COMM_WORLD.group))


def _mpi_of(extension: Any) -> int | None:
    return ctypes.cast(ctypes.CDLL(extension.__file__).MPI_Init, ctypes.c_void_p).value
