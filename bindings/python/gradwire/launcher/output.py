"""Sorts what mpirun prints into each rank's lines, and passes them on."""

import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

# Open MPI 5 may name the job before the comma, and puts a space after the colon.
_TAG = re.compile(rb"\[[^\[\]\s]*,(\d+)\]<std(?:out|err)>:")
_PIECE = re.compile(rb"[^\r\n]*(?:\r\n|[\r\n])|[^\r\n]+")


def say(text: str) -> None:
    print(f"gradwire-run: {text}", file=sys.stderr, flush=True)


def lines_by_rank(pipe: IO[bytes], *, has_space: bool) -> Iterator[tuple[int | None, bytes]]:
    """Whole lines, with None for mpirun's own. A progress bar's carriage return ends one too.

    mpirun tags each piece that it has read, so a line may come in several, between other ranks'.
    """
    unfinished: dict[int | None, bytes] = {}
    rank, held = None, b""
    while chunk := pipe.read(1 << 16):
        text = held + chunk
        # A tag may be cut in two.
        start = text.rfind(b"[", -100)
        may_be_tag = start >= 0 and not re.search(rb"[\s:]", text[start:].rstrip(b":"))
        text, held = (text[:start], text[start:]) if may_be_tag else (text, b"")
        for index, part in enumerate(_TAG.split(text)):
            if index % 2:
                rank = int(part)
                continue
            for piece in _PIECE.findall(part.removeprefix(b" ") if has_space and index else part):
                line = unfinished.pop(rank, b"") + piece
                if not piece.endswith((b"\r", b"\n")):
                    unfinished[rank] = line
                    continue
                yield rank, line
                rank = None if piece.endswith(b"\n") else rank
    unfinished[rank] = unfinished.get(rank, b"") + held
    yield from ((rank, line + b"\n") for rank, line in unfinished.items() if line)


def show(
    stream: str, rank: int | None, line: bytes, folder: Path | None, *, is_dated: bool
) -> None:
    """As horovodrun does: tagged on the launcher's own "stdout" or "stderr", and plain in files."""
    tag = "" if rank is None else f"{time.ctime() * is_dated}[1,{rank}]<{stream}>:"
    screen = getattr(sys, stream)
    screen.write(tag + line.decode(errors="replace"))
    screen.flush()
    if folder is not None and rank is not None:
        (folder / f"rank.{rank}").mkdir(parents=True, exist_ok=True)
        with (folder / f"rank.{rank}" / stream).open("ab") as file:
            file.write(line)
