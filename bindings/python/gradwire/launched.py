"""A rank's side of gradwire-run. They share no port and no disk, only mpirun's pipes.

A rank reports in marked lines on its standard error. The launcher asks for a restart through rank
0's standard input.
"""

import enum
import fcntl
import functools
import json
import os
import re
import sys
import termios
import traceback
from pathlib import Path
from types import TracebackType

#: The variables that the launcher sets: the mark, and in an elastic job the others.
MARK, STATE_DIR, JOB = "GW_LAUNCH_MARK", "GW_STATE_DIR", "GW_JOB"
RESTARTS, COMMITS = "GW_RESTARTS", "GW_COMMITS"

_PIECE = 320  # with the longest escapes, under a pipe's 4,096 bytes
_CAUSED_ELSEWHERE = re.compile(r"gave no sign of life|rank \d+ failed: |TransportError")


class Report(enum.Enum):
    #: Between these two the ranks watch one another's signs of life.
    STARTED = "started"
    ENDED = "ended"
    #: With its series and its number, once it is known to be whole.
    COMMITTED = "committed"
    #: Every host has the last commit, and the ranks wait to be ended.
    READY_TO_RESTART = "ready"
    #: With the traceback of an error that is the script's own.
    FAILED = "failed"
    #: With what gradwire.run's function has returned.
    RESULT = "result"


def state_dir() -> Path | None:
    """Where commits go, in an elastic job."""
    return Path(os.environ[STATE_DIR]) if STATE_DIR in os.environ else None


def restarts() -> int:
    return int(os.environ.get(RESTARTS, 0))


def last_commit(series: str) -> int:
    """The number of the last one that an earlier attempt has reported, or 0."""
    return int(json.loads(os.environ.get(COMMITS, "{}")).get(series, 0))


def report(kind: Report, text: str = "") -> None:
    """Does nothing without the launcher."""
    # A pipe keeps only a short write apart from what other threads print.
    for start in range(0, len(text) + 1, _PIECE) if MARK in os.environ else ():
        piece = [kind.value, text[start : start + _PIECE], start + _PIECE > len(text)]
        os.write(_standard_error(), f"{os.environ[MARK]}{json.dumps(piece)}\n".encode())


def is_asked_to_restart() -> bool:
    """For rank 0 of an elastic job. It stays true, since nothing is read."""
    return MARK in os.environ and _has_unread(_standard_input())


def _has_unread(pipe: int) -> bool:
    try:
        return any(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)))
    except OSError:  # the command has put something else in the pipe's place
        return False


def on_start(rank: int) -> None:
    """From now on the launcher shows an error once, and hides those that only follow from it."""
    if MARK not in os.environ:
        return
    _standard_input()
    _standard_error()
    if sys.excepthook is sys.__excepthook__:
        sys.excepthook = _report_error
    if rank == 0:
        report(Report.STARTED)


# As they were at the start, whatever the script does with its own later.
@functools.cache
def _standard_input() -> int:
    return os.dup(0)


@functools.cache
def _standard_error() -> int:
    return os.dup(2)


def _report_error(kind: type[BaseException], error: BaseException, _: TracebackType | None) -> None:
    if not _CAUSED_ELSEWHERE.search(f"{kind.__name__}: {error}"):
        report(Report.FAILED, "".join(traceback.format_exception(error)))
