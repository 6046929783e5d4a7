"""Reads a data set in MNIST's format: four IDX files in a folder, plain or gzipped."""

import gzip
import math
import re
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from bad_data import DataError

_UNSIGNED_BYTES = 0x08


@dataclass
class Split:
    images: NDArray[np.uint8]
    labels: NDArray[np.uint8]


def load(folder: Path) -> tuple[Split, Split]:
    """Returns the training set and the test set. Raises DataError with the file and the cause."""
    if not folder.is_dir():
        raise DataError(
            f"{folder} is not a folder. Name an MNIST-format folder with --data, or get the "
            "default one: apt install dataset-fashion-mnist"
        )
    train, test = _load_split(folder, "train"), _load_split(folder, "t10k|test")
    if train.images.shape[1:] != test.images.shape[1:]:
        raise DataError(
            f"the training images in {folder} are {train.images.shape[1:]} pixels, "
            f"but the test images are {test.images.shape[1:]}"
        )
    return train, test


def _load_split(folder: Path, prefixes: str) -> Split:
    images_file = _find(folder, prefixes, "images", dimensions=3)
    labels_file = _find(folder, prefixes, "labels", dimensions=1)
    split = Split(_read_idx(images_file, dimensions=3), _read_idx(labels_file, dimensions=1))
    if len(split.images) != len(split.labels):
        raise DataError(
            f"{images_file} holds {len(split.images)} images, "
            f"but {labels_file} holds {len(split.labels)} labels"
        )
    if split.images.size == 0:
        raise DataError(f"{images_file} holds no images")
    return split


def _find(folder: Path, prefixes: str, kind: str, dimensions: int) -> Path:
    # Mirrors differ: train-images.idx3-ubyte, emnist-digits-test-labels-idx1-ubyte.gz.
    pattern = re.compile(rf"([^.].*[-_])?({prefixes})[-_]{kind}[-_.]idx\d[-_]ubyte(\.gz)?", re.I)
    found = sorted(p for p in folder.iterdir() if p.is_file() and pattern.fullmatch(p.name))
    if not found:
        usual = f"{prefixes.split('|')[0]}-{kind}-idx{dimensions}-ubyte"
        raise DataError(f"{folder} has neither {usual} nor {usual}.gz")
    if len({re.sub(r"\.gz$|[-_.]", "", path.name.lower()) for path in found}) > 1:
        names = ", ".join(path.name for path in found)
        raise DataError(f"{folder} holds several data sets ({names}): give each its own folder")
    return found[0]


def _read_idx(path: Path, dimensions: int) -> NDArray[np.uint8]:
    try:
        content = path.read_bytes()
        if content.startswith(b"\x1f\x8b"):  # not by name: browsers unpack a file and keep its .gz
            content = gzip.decompress(content)
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"cannot read {path}: {error}") from error

    header = struct.Struct(f">4s{dimensions}I")
    magic = bytes([0, 0, _UNSIGNED_BYTES, dimensions])
    if len(content) < header.size or not content.startswith(magic):
        raise DataError(
            f"{path} is not an IDX file of {dimensions}-dimensional unsigned bytes: its header "
            f"should be {header.size} bytes that start with {magic.hex()}, "
            f"but is '{content[: header.size].hex()}'"
        )
    _, *shape = header.unpack_from(content)
    if len(content) - header.size != math.prod(shape):
        raise DataError(
            f"{path} is truncated or damaged: the shape {shape} needs {math.prod(shape)} bytes, "
            f"but it holds {len(content) - header.size}"
        )
    return np.frombuffer(content, np.uint8, offset=header.size).reshape(shape)
