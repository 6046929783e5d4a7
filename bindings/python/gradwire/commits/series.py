"""A series of commits, as all ranks make it together. They are written behind the training."""

import concurrent.futures
import functools
import itertools
import json
import os
import secrets
import shutil
import sys
import time
import urllib.parse
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import gradwire as gw
from gradwire import launched, listeners
from gradwire.commits import folder, transfer
from gradwire.launched import Report

#: Each file's bytes, in chunks that are read behind the training.
Files = Mapping[str, Iterable[Any]]

_RESTART_SECONDS = 60
_numbers = itertools.count()


@dataclass(frozen=True)
class Place:
    host: str
    local_rank: int
    #: The first rank of its host.
    leader: int


@dataclass(frozen=True)
class Found:
    """A commit on the disks, with only its sound files."""

    commit: str
    #: For each host's first rank, their paths by name.
    paths: dict[int, dict[str, str]]

    def names(self, prefix: str = "") -> list[str]:
        return sorted(
            {name for held in self.paths.values() for name in held if name.startswith(prefix)}
        )


def next_name() -> str:
    """The ranks make their series in the same order, and so does each attempt."""
    return f"series-{next(_numbers)}"


class Series:
    def __init__(self, root: Path, name: str) -> None:
        """Collective."""
        # A group of its own lets the copies go on while a rank has joined.
        self._group = gw.new_group(range(gw.size()))
        self._name, self._reported = name, launched.last_commit(name)
        host = urllib.parse.quote(gw.info()["hosts"][gw.rank()], safe="").replace(".", "%2E")
        self.places: list[Place] = []
        for rank, (its_host, local_rank) in enumerate(self._gather([host, gw.local_rank()])):
            self.places.append(Place(its_host, local_rank, rank - local_rank))
        self.place = self.places[gw.rank()]
        self._leads = gw.local_rank() == 0

        def open_folder() -> list[str]:
            folder.claim(root, os.environ.get(launched.JOB, ""))
            self._folder = folder.Folder(root, host, name)
            return sorted(self._folder.commits())

        known = self._together(open_folder)
        self._known = sorted(
            {*itertools.chain(*known)}, key=lambda each: (folder.number_of(each), each)
        )
        self._newest = folder.number_of(self._known[-1]) if self._known else 0
        # A host that returns may have later commits than these hosts, which must then lose to ours.
        self._number = max(self._newest, self._reported + 2 if self._reported else 0)
        self._token = self._gather(secrets.token_hex(4))[0]
        self._whole: str | None = None
        self._commit: str | None = None
        self._threads = ThreadPoolExecutor(2, "gradwire-commit")
        self._writing: list[Future[None]] = []
        listeners.before_shutdown.add(self._wait)

    def newest_first(self) -> Iterator[Found]:
        """Collective. The caller chooses one with go_on_from(), or calls require_none()."""
        self.settle()

        def check(commit: str) -> object:
            return self._folder.sound_files(commit) if self._leads else None

        for commit in reversed(self._known):
            listed = self._together(functools.partial(check, commit))
            held = {rank: each for rank, each in enumerate(listed) if each is not None}
            if gw.rank() == 0 and (
                damaged := [path for _, paths in held.values() for path in paths]
            ):
                warnings.warn(f"passing over damaged files of a commit: {damaged}", stacklevel=2)
            yield Found(commit, {rank: sound for rank, (sound, _) in held.items()})

    def go_on_from(self, found: Found) -> None:
        """It is kept until the next is whole."""
        self._note_whole(found.commit)
        if gw.rank() == 0 and folder.number_of(found.commit) < self._reported:
            warnings.warn(
                f"going back to commit {folder.number_of(found.commit)}: these hosts lack a whole "
                f"copy of commit {self._reported}, so the work since then is done again",
                stacklevel=2,
            )

    def require_none(self) -> None:
        """No commit is whole. The first may have been cut short, and only then nothing is lost."""
        if self._newest > 1 or self._reported:
            raise gw.CheckpointError(
                "the job has made commits, but these hosts have no whole one in "
                f"{self._folder.own.parents[1]}: bring back a host that had ranks, or use another "
                "--state-dir to start from nothing"
            )

    def fetch(self, found: Found, wanted: Callable[[int], Iterable[str]]) -> dict[str, Path]:
        """Collective. Gives each host the files that `wanted` names for its first rank.

        Returns all that this host then has.
        """
        paths = {name: Path(path) for name, path in found.paths[self.place.leader].items()}
        routes: dict[tuple[int, int], list[str]] = {}
        for index, (leader, held) in enumerate(found.paths.items()):
            for name in sorted(set(wanted(leader)) - held.keys()):
                holders = [rank for rank, its in found.paths.items() if name in its]
                routes.setdefault((holders[index % len(holders)], leader), []).append(name)
        if not routes:
            return paths

        def send_all() -> None:
            for (source, to), names in routes.items():
                if source == gw.rank():
                    transfer.send(self._group, to, {name: paths[name] for name in names})

        sources = [source for source, to in routes if to == gw.rank()]
        sending = self._threads.submit(send_all)
        received = self._together(lambda: self._receive(sources, found.commit))[self.place.leader]
        sending.result()
        return paths | {name: Path(path) for name, path in received.items()}

    def is_asked_to_restart(self) -> bool:
        """Collective."""
        return bool(self._gather(gw.rank() == 0 and launched.is_asked_to_restart())[0])

    def wait_for_own_files(self) -> None:
        """Until the memory that they are written from may change. Their errors come later."""
        concurrent.futures.wait(self._writing)

    def begin(self, needed_bytes: int) -> bool:
        """Collective. Waits for the last commit. Returns whether the launcher wants a restart."""
        error = self._wait()
        is_last_whole = error is None
        if is_last_whole and self._leads:
            room = self._folder.room([self._commit or self._whole])
            if room < needed_bytes:
                error = (
                    f"{self._folder.own} has {room} bytes free, and a commit needs {needed_bytes}"
                )
        asked = gw.rank() == 0 and launched.is_asked_to_restart()
        answers = self._gather([is_last_whole, error, asked])
        self._conclude(all(answer[0] for answer in answers))
        self._raise_any([answer[1] for answer in answers])
        self._number += 1
        self._commit = f"{self._number}-{self._token}"
        return bool(answers[0][2])

    def scratch(self, commit: str | None = None) -> Path:
        """A folder that this host's ranks share, and that goes with the commit that has begun."""
        return self._folder.scratch(commit or self._commit or "")

    def write(
        self, kept: Files, copied: Files, *, has_copies: bool, then_remove: Path | None = None
    ) -> None:
        """Writes the commit that has begun. `copied` also goes to another host.

        All ranks must agree on `has_copies`.
        """
        commit, whole = self._commit or "", self._whole
        has_copies &= len({place.leader for place in self.places}) > 1
        keepers = [self._keeper_for(rank) for rank in range(gw.size())] if has_copies else []
        if has_copies or self._leads or kept or copied:
            self._writing = [
                self._threads.submit(self._write, commit, whole, kept, copied, keepers, then_remove)
            ]
        if sources := [rank for rank, keeper in enumerate(keepers) if keeper == gw.rank()]:
            self._writing.append(self._threads.submit(self._receive, sources, commit))  # type: ignore[arg-type]

    def settle(self) -> None:
        """Collective. Waits until the last commit is whole on every host."""
        if self._commit is not None:
            errors = self._gather(self._wait())
            self._conclude(not any(errors))
            self._raise_any(errors)

    def restart(self) -> NoReturn:
        """Collective. Lets the launcher end this attempt, with nothing lost."""
        sys.stdout.flush()
        sys.stderr.flush()
        self.settle()
        if gw.rank() == 0:
            launched.report(Report.READY_TO_RESTART)
        time.sleep(_RESTART_SECONDS)
        raise gw.StateError("gradwire-run has asked for a restart, and has not carried it out")

    def _write(
        self,
        commit: str,
        whole: str | None,
        kept: Files,
        copied: Files,
        keepers: list[int],
        then_remove: Path | None,
    ) -> None:
        paths = {}
        try:
            if self._leads:
                self._folder.prune([whole, commit])
            paths = {
                name: self._folder.write(commit, name, chunks) for name, chunks in copied.items()
            }
        finally:
            if keepers:  # which waits for a list, if only an empty one
                transfer.send(self._group, keepers[gw.rank()], paths)
        # Last, since a commit counts as there once one of these is.
        for name, chunks in kept.items():
            self._folder.write(commit, name, chunks)
        if then_remove is not None:
            shutil.rmtree(then_remove)

    def _receive(self, sources: list[int], commit: str) -> dict[str, str]:
        paths: dict[str, str] = {}
        errors = []
        for source in sources:
            try:
                received = transfer.receive(self._group, source, self._folder, commit)
                paths |= {name: str(path) for name, path in received.items()}
            except OSError as error:
                errors.append(error)
        if errors:
            raise errors[0]
        return paths

    def _keeper_for(self, rank: int) -> int:
        """A rank on the next host."""
        place = self.places[rank]
        leaders = sorted({each.leader for each in self.places})
        leader = leaders[(leaders.index(place.leader) + 1) % len(leaders)]
        return leader + place.local_rank % sum(each.leader == leader for each in self.places)

    def _wait(self) -> Any:
        """Returns what went wrong on the disk, or None."""
        writing, self._writing = self._writing, []
        errors = [error for future in writing if (error := future.exception()) is not None]
        for error in errors:
            if not isinstance(error, OSError):
                raise error
        return f"{self._folder.own}: {errors[0]}" if errors else None

    def _conclude(self, is_whole: bool) -> None:
        commit, self._commit = self._commit, None
        if commit is None or not is_whole:
            return
        self._known = [*filter(None, [self._whole]), commit]
        self._note_whole(commit)

    def _note_whole(self, commit: str) -> None:
        self._whole = commit
        if gw.rank() == 0:
            launched.report(Report.COMMITTED, f"{self._name} {folder.number_of(commit)}")

    def _gather(self, value: Any) -> list[Any]:
        text = gw.allgather(
            json.dumps(value).encode() + b"\n", "a commit, which every rank must make"
        )
        values = list(map(json.loads, text.splitlines()))
        if len(values) < gw.size():
            raise gw.StateError("a commit needs every rank, and one has called join()")
        return values

    def _together(self, work: Callable[[], Any]) -> list[Any]:
        """Every rank's result. If one fails, all raise."""
        result = error = None
        try:
            result = work()
        except (OSError, gw.CheckpointError) as failure:
            error = str(failure)
        answers = self._gather([result, error])
        self._raise_any([error for _, error in answers])
        return [result for result, _ in answers]

    def _raise_any(self, errors: list[str | None]) -> None:
        for place, error in zip(self.places, errors, strict=True):
            if error:
                raise gw.CheckpointError(
                    f"on {urllib.parse.unquote(place.host)}: {error}. Earlier commits are kept"
                )
