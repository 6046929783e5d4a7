"""Streams a commit's files from one rank to another, behind all other traffic."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

import gradwire as gw
from gradwire.commits.folder import CHUNK_BYTES, Folder

_LEAST_URGENT = -(2**31)


def send(group: gw.Group, to: int, files: Mapping[str, Path]) -> None:
    sizes = {name: path.stat().st_size for name, path in files.items()}
    listing = json.dumps(sizes).encode()
    group.send(np.array(len(listing)), to)
    group.send(listing, to)
    for path in files.values():
        with path.open("rb") as file:
            while chunk := file.read(CHUNK_BYTES):
                group.send(chunk, to, priority=_LEAST_URGENT)


def receive(group: gw.Group, source: int, folder: Folder, commit: str) -> dict[str, Path]:
    """It takes all that is sent even if the disk is full, and raises only then."""
    listing = bytearray(int(group.recv(np.array(0), source)))
    sizes: dict[str, int] = json.loads(group.recv(listing, source))
    buffer = np.empty(CHUNK_BYTES, np.uint8)

    def chunks(size: int) -> Iterator[np.ndarray]:
        for start in range(0, size, CHUNK_BYTES):
            yield group.recv(buffer[: size - start], source)

    streams = {name: chunks(size) for name, size in sizes.items()}
    try:
        return {name: folder.write(commit, name, stream) for name, stream in streams.items()}
    finally:
        with contextlib.suppress(gw.Error):
            for stream in streams.values():
                for _ in stream:
                    pass
