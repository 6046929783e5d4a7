"""This process's membership of the job: start-up, shutdown, and what happens at exit."""

import atexit
import contextlib
import copy
import functools
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NoReturn, cast

from gradwire import _core, launched, listeners, mpi4py_link
from gradwire.errors import StateError
from gradwire.group import Group, integers


class _Absent:
    """Stands where the runtime would be, so that no call pays for a check of its own."""

    def __init__(self, reason: str, answers: Mapping[str, Any]) -> None:
        self.reason = reason
        for query, answer in answers.items():
            setattr(self, query, functools.partial(copy.copy, answer))

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise StateError(self.reason)


def _absent(reason: str, **answers: Any) -> _core.Runtime:
    return cast(_core.Runtime, _Absent(reason, answers))


_FORKED = "gradwire cannot be used in a process forked from a rank"
# A data loader's worker asks these, to choose its share of the data or its seed.
_QUERIES = ("rank", "size", "ranks", "local_rank", "local_size", "cross_rank", "cross_size")
# By these a launcher tells MPI which rank a process is. A child inherits them, and this note.
_LAUNCHER_VARIABLES = ("PMIX_NAMESPACE", "PMIX_RANK", "PMI_RANK", "PMI_FD")
_RANK_TAKEN = "GW_RANK_TAKEN"

#: The group of all ranks. It is the same object before init() and after shutdown().
world = Group(_absent("gradwire is not initialised: call gradwire.init() first"))

_lock = threading.RLock()
_callback_thread: threading.Thread | None = None
_mpi_started = False
_forked = False
#: The arguments of the init() that started the job, as text.
_asked: dict[str, str] = {}
#: The answers to _QUERIES between init() and shutdown(), kept for a forked child.
_place: dict[str, Any] = {}


def runtime() -> _core.Runtime:
    """The extension's runtime. Raises StateError outside init() and shutdown()."""
    if isinstance(world.native, _Absent):
        raise StateError(world.native.reason)
    return _answering()


def _answering() -> _core.Runtime:
    """The runtime, or what stands in for it and answers _QUERIES in a forked child."""
    return cast(_core.Runtime, world.native)


def init(comm: Any = None, **settings: str | float | bool | os.PathLike[str] | None) -> None:
    """Collective. Joins the job; with no launcher, a job of one rank.

    `comm` is an mpi4py communicator, by default all ranks. The settings are the GRADWIRE_*
    variables in lower case, which they override: `init(slice_bytes="256K", timeout_seconds=60)`.
    A second call does nothing, or raises StateError if it asks for other ranks or settings.
    """
    global _asked, _callback_thread, _mpi_started
    if _forked:
        raise StateError(_FORKED)
    with _lock:
        texts = {name: _as_text(value) for name, value in settings.items() if value is not None}
        mpi4py_link.loaded()  # which raises if its MPI is another
        handle = None if comm is None else mpi4py_link.fortran_handle(comm)
        asked = texts if comm is None else texts | {"comm": str(mpi4py_link.members(comm))}
        if is_initialized():
            _require_no_change(asked)
            return
        if not _mpi_started:
            _refuse_a_spawned_child()
        with _ended_by_ctrl_c():
            world.native = _core.Runtime(texts, handle)
        _asked = {"comm": str(world.ranks())} | asked
        _mpi_started = True
        os.environ[_RANK_TAKEN] = f"{os.getpid()} {_launched_as()}"
        _place.update({query: getattr(world.native, query)() for query in _QUERIES})
        _callback_thread = threading.Thread(
            target=_core.serve_callbacks, name="gradwire-callbacks", daemon=True
        )
        _callback_thread.start()
        launched.on_start(world.rank())


def is_initialized() -> bool:
    """Whether init() has been called, and shutdown() has not since, here or before a fork."""
    return bool(_place)


def shutdown() -> None:
    """Leaves the job, and blocks until the other ranks have too. Exit does this unasked."""
    global _callback_thread
    with _lock:
        if _forked or not is_initialized():
            return
        listeners.before_shutdown.call()
        is_first = _place["rank"] == 0
        _place.clear()
        leaving, callbacks, _callback_thread = runtime(), _callback_thread, None
        world.native = _absent("gradwire has been shut down: call gradwire.init() to start again")
        try:
            leaving.shutdown()
        except BaseException as interruption:
            leaving.abort(f"{type(interruption).__name__} during shutdown")
            raise
        finally:
            _core.stop_callbacks()
        if is_first:
            launched.report(launched.Report.ENDED)
    if callbacks is not None and callbacks is not threading.current_thread():
        callbacks.join()


def abort(reason: str) -> None:
    """Ends the job: every pending and later call fails on every rank, with `reason`."""
    runtime().abort(reason)


def local_rank() -> int:
    """This rank's position on its host."""
    return _answering().local_rank()


def local_size() -> int:
    """The number of ranks on this host."""
    return _answering().local_size()


def cross_rank() -> int:
    """This rank's position among those, one on each host, that share its local_rank()."""
    return _answering().cross_rank()


def cross_size() -> int:
    """The number of ranks that share this one's local_rank()."""
    return _answering().cross_size()


def new_group(ranks: Iterable[int]) -> Group:
    """Collective over the whole job, with the same `ranks` everywhere."""
    return Group(runtime().new_group(integers("ranks", ranks, bits=32)))


def remove_group(group: Group) -> None:
    """Collective over the whole job. Waits for the group's pending operations, then frees it."""
    runtime().remove_group(group.native)


def stats() -> dict[str, Any]:
    """This rank's counters since init(), such as "bytes_sent" and "seconds_blocked"."""
    return runtime().stats()


def info() -> dict[str, Any]:
    """What the job runs on: "version", "mpi_library", "simd", "hosts", "backends", "settings"."""
    return runtime().info()


def start_timeline(path: str | os.PathLike[str]) -> None:
    """Collective. Rank 0 writes a trace of every rank's operations to `path`, for Perfetto."""
    runtime().start_timeline(os.fspath(path))


def stop_timeline() -> None:
    """Collective. The trace is complete when this returns on rank 0."""
    runtime().stop_timeline()


@contextlib.contextmanager
def _ended_by_ctrl_c() -> Iterator[None]:
    """Python cannot raise inside MPI_Init, and at exit nothing would catch what it raised."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def _require_no_change(asked: Mapping[str, str]) -> None:
    in_force = info()["settings"]
    for name, text in asked.items():
        if text not in (_asked.get(name), in_force.get(name)):
            raise StateError(
                f"init() was called before, and not with {name}={text}: give that to the first "
                "call, or call shutdown() in between"
            )


def _launched_as() -> str:
    return " ".join(os.environ.get(variable, "") for variable in _LAUNCHER_VARIABLES).strip()


def _refuse_a_spawned_child() -> None:
    """MPI would take it for its parent, and end the whole job."""
    process, _, rank = os.environ.get(_RANK_TAKEN, "").partition(" ")
    if rank and rank == _launched_as() and process != str(os.getpid()):
        raise StateError(
            f"init() was called in a child of the process {process}, which is this rank already. A "
            "spawned worker, such as a data loader's, imports the main module again: call init() "
            'under `if __name__ == "__main__":`, and pass the rank to the worker'
        )


def _as_text(value: object) -> str:
    if isinstance(value, bool):
        return "true" if value else "false"
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def _uncaught_exception() -> str | None:
    """Describes the exception that is ending the interpreter, if one is."""
    # Prompts, debuggers and test runners also set these, for exceptions that they caught.
    trace = getattr(sys, "last_traceback", None)
    if trace is None or trace.tb_frame.f_back is not None or hasattr(sys, "ps1"):
        return None
    return "".join(traceback.format_exception_only(sys.last_value)).strip()


# Registered on import, so that it runs after the exit handlers of whatever is built on gradwire.
# mpi4py finalises MPI later still, when the interpreter is gone.
@atexit.register
def _leave_at_exit() -> None:
    exception = _uncaught_exception()
    if exception is not None and is_initialized() and not _forked:
        abort(f"uncaught {exception}")
    with _ended_by_ctrl_c():
        shutdown()


def _disown_in_child() -> None:
    global _forked, _lock
    _lock = threading.RLock()
    if _mpi_started:
        _forked = True
        _core.leak(world.native)  # its threads, locks and MPI state belong to the parent
        world.native = _absent(_FORKED, **_place)


os.register_at_fork(after_in_child=_disown_in_child)
