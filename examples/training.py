"""What the training examples share: their options, threads, progress bar and report."""

import argparse
import json
import os
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TypeVar

import torch
from tqdm import tqdm

import gradwire as gw

_T = TypeVar("_T")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, not {text}")
    return int(text)


def _codec(text: str) -> str:
    try:
        gw.parse_compression(None if text == "auto" else text)
    except gw.InvalidArgument as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def output_file(text: str) -> Path:
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a file name in an existing folder")
    return path


def argument_parser(description: str | None, **length: int) -> argparse.ArgumentParser:
    """`length` is the default number of `epochs` or of `steps`."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for unit, count in length.items():
        parser.add_argument(f"--{unit}", type=positive, default=count, help="default: %(default)s")
    parser.add_argument(
        "--compression",
        type=_codec,
        default="none",
        metavar="CODEC",
        help="none (default), auto, int8, int4, int2, fp16, bf16, 2bit:T, threshold:T or topk:R",
    )
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    parser.add_argument("--json", type=output_file, help="also write the reported figures here")
    return parser


def share_the_cores() -> None:
    """By default every rank's PyTorch would start a thread for each core of the host."""
    if "OMP_NUM_THREADS" not in os.environ:
        fair_share = (os.cpu_count() or 1) // gw.local_size()
        torch.set_num_threads(max(1, min(fair_share, len(os.sched_getaffinity(0)))))


def progress(steps: Sequence[_T], label: str) -> Iterable[_T]:
    # mpirun's ranks never write to a terminal, so a bar that redraws seldom suits a log file too.
    bar: Iterable[_T] = tqdm(
        steps, label, leave=False, mininterval=1, unit="step", disable=gw.rank() != 0
    )
    return bar


class Report:
    """Rank 0 prints a line for each period, with its time and the bytes that this rank sent."""

    def __init__(self, json_file: Path | None) -> None:
        self._json_file = json_file
        self._periods: list[dict[str, float]] = []
        self._start = time.monotonic()
        self._bytes_sent: int = gw.stats()["bytes_sent"]

    def end_period(self, label: str, **figures: float) -> None:
        now, total_bytes = time.monotonic(), gw.stats()["bytes_sent"]
        seconds, bytes_sent = now - self._start, total_bytes - self._bytes_sent
        self._start, self._bytes_sent = now, total_bytes
        self._periods.append({**figures, "bytes_sent": bytes_sent, "seconds": seconds})
        if gw.rank() != 0:
            return
        columns = [
            f"{name} {value:.2%}" if name == "accuracy" else f"{name.replace('_', ' ')} {value:.4g}"
            for name, value in figures.items()
        ]
        columns += [f"sent {tqdm.format_sizeof(bytes_sent, 'B')} a rank", f"{seconds:.1f} s"]
        print(f"{label}: {', '.join(columns)}", flush=True)
        if self._json_file is not None:
            self._json_file.write_text(json.dumps(self._periods, indent=2) + "\n")
