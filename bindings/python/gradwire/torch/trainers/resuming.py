"""Under gradwire-run, keeps each of a trainer's checkpoints on every host, for a restart."""

import contextlib
import shutil
import zipfile
from collections.abc import Iterator
from pathlib import Path

import gradwire as gw
from gradwire import launched
from gradwire.commits import series
from gradwire.commits.folder import chunks_of


class Resuming:
    """For one run of a trainer. Its commit is the checkpoint's folder, as one zip file a host."""

    def __init__(self, root: Path) -> None:
        self._series = series.Series(root, series.next_name())
        self._last_bytes = 0

    @classmethod
    def if_elastic(cls) -> "Resuming | None":
        """Collective."""
        root = launched.state_dir()
        return None if root is None else cls(root)

    def last_checkpoint(self) -> Path | None:
        """Collective. A folder on this rank's host, which outlasts the next checkpoint."""
        found = next((each for each in self._series.newest_first() if each.names()), None)
        if found is None:
            self._series.require_none()
            return None
        self._series.go_on_from(found)
        paths = self._series.fetch(
            found, lambda leader: [] if found.paths[leader] else found.names()[:1]
        )
        folder = self._series.scratch(found.commit) / "loading"
        if gw.local_rank() == 0:
            with zipfile.ZipFile(paths.get(self._name()) or min(paths.values())) as archive:
                archive.extractall(folder)
        gw.barrier()
        return folder

    @contextlib.contextmanager
    def committing(self) -> Iterator[Path]:
        """Collective. Each host's ranks write a whole checkpoint into the folder that it gives."""
        restarts = self._series.begin(2 * self._last_bytes)
        scratch = self._series.scratch()
        (folder := scratch / "saving").mkdir(exist_ok=True)
        yield folder
        gw.barrier()
        is_first = gw.local_rank() == 0
        if is_first:
            self._last_bytes = sum(file.stat().st_size for file in folder.rglob("*"))
        kept = {self._name(): _zipped(folder)} if is_first else {}
        self._series.write(kept, {}, has_copies=False, then_remove=scratch if is_first else None)
        if restarts:
            self._series.restart()

    def _name(self) -> str:
        return f"checkpoint@{self._series.place.host}"


def _zipped(folder: Path) -> Iterator[bytes]:
    path = folder.with_suffix(".zip")
    with zipfile.ZipFile(path, "w") as archive:
        for file in folder.rglob("*"):
            archive.write(file, file.relative_to(folder))
    shutil.rmtree(folder)
    yield from chunks_of(path)
