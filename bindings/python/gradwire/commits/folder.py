"""One host's commits on its disk.

    STATE_DIR/job.json                         the format's version, and which job it is
    STATE_DIR/HOST/SERIES/NUMBER-TOKEN/NAME.CRC

A file appears whole, by rename, and its name carries its CRC-32. A host writes only below its own
name, but reads below all, so a shared disk works too.
"""

import contextlib
import json
import os
import re
import secrets
import shutil
import stat
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from gradwire.errors import CheckpointError

VERSION = 1
CHUNK_BYTES = 4 << 20
_COMMIT = re.compile(r"\d+-[0-9a-f]+")


def number_of(commit: str) -> int:
    return int(commit.partition("-")[0])


def chunks_of(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            yield chunk


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _write_new(path: Path, chunks: Iterable[Any]) -> int:
    """Returns the CRC."""
    crc = 0
    path.touch(0o600, exist_ok=False)
    with path.open("wb") as file:
        for chunk in chunks:
            crc = zlib.crc32(chunk, crc)
            file.write(chunk)
        file.flush()
        os.fsync(file.fileno())
    return crc


def claim(root: Path, job: str) -> None:
    """Makes the state folder, or checks that it is this user's and this job's."""
    root.mkdir(0o700, parents=True, exist_ok=True)
    facts = root.stat()
    if facts.st_uid != os.geteuid() or facts.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise CheckpointError(
            f"the state folder {root} is another user's, or others can write to it, and a commit "
            "is unpickled: use one of your own, with `chmod 700`"
        )
    label, draft = root / "job.json", root / f".draft-{secrets.token_hex(4)}"
    if not label.exists():
        _write_new(draft, [json.dumps({"version": VERSION, "job": job}).encode()])
        draft.rename(label)
    try:
        found = json.loads(label.read_text())
        version, owner = found["version"], found["job"]
    except (ValueError, KeyError, TypeError):
        raise CheckpointError(f"{label} is not gradwire's: use another state folder") from None
    if version != VERSION:
        raise CheckpointError(
            f"{root} has the format {version}, and this gradwire reads {VERSION}: upgrade it"
        )
    if owner != job:
        raise CheckpointError(
            f"the state folder {root} belongs to a job with another command: use another folder, "
            f"or delete {label.name} on each host to go on from its commits"
        )


class Folder:
    """The commits of one series, such as one State's."""

    def __init__(self, root: Path, host: str, series: str) -> None:
        self._root, self._series = root, series
        self.own = root / host / series
        for folder in (self.own.parent, self.own):
            folder.mkdir(0o700, exist_ok=True)

    def commits(self) -> set[str]:
        found = self._root.glob(f"*/{self._series}/*")
        return {path.name for path in found if _COMMIT.fullmatch(path.name)}

    def sound_files(self, commit: str) -> tuple[dict[str, str], list[str]]:
        """Reads them all. Returns a path for each name, and the paths that are damaged."""
        sound: dict[str, str] = {}
        damaged = []
        paths = self._root.glob(f"*/{self._series}/{commit}/[!.]*")
        for path in sorted(paths, key=lambda path: not path.is_relative_to(self.own)):
            if path.stem in sound:
                continue
            crc = 0
            with contextlib.suppress(OSError):
                for chunk in chunks_of(path):
                    crc = zlib.crc32(chunk, crc)
            if path.suffix == f".{crc:08x}":
                sound[path.stem] = str(path)
            else:
                damaged.append(str(path))
        return sound, damaged

    def write(self, commit: str, name: str, chunks: Iterable[Any]) -> Path:
        folder = self.own / commit
        folder.mkdir(0o700, exist_ok=True)
        draft = folder / f".draft-{secrets.token_hex(4)}"
        try:
            path = draft.rename(folder / f"{name}.{_write_new(draft, chunks):08x}")
        finally:
            draft.unlink(missing_ok=True)
        _sync(folder)
        _sync(self.own)
        return path

    def room(self, kept: Iterable[str | None]) -> int:
        """The bytes that would be free after prune()."""
        files = [file for path in self._others(kept) for file in path.rglob("*")]
        return shutil.disk_usage(self.own).free + sum(file.lstat().st_size for file in files)

    def prune(self, kept: Iterable[str | None]) -> None:
        """Removes this host's other commits, and their scratch."""
        for path in self._others(kept):
            shutil.rmtree(path)

    def scratch(self, commit: str) -> Path:
        path = self.own / commit / ".scratch"
        path.parent.mkdir(0o700, exist_ok=True)
        path.mkdir(0o700, exist_ok=True)
        return path

    def _others(self, kept: Iterable[str | None]) -> list[Path]:
        names = set(kept)
        return [p for p in self.own.iterdir() if _COMMIT.fullmatch(p.name) and p.name not in names]
