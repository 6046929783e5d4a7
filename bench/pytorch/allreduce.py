"""An allreduce of float32 from Python, by gradwire and by each peer."""

import itertools
import math
import statistics
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from contest import Contender, Row, in_turn
from guest import Guest, Twin
from mpi4py import MPI

import gradwire as gw
import gradwire.torch as hvd

SAMPLE_SECONDS = 0.01
SIZE_SECONDS = 1.5
FEWEST_ROUNDS, MOST_ROUNDS = 3, 25
LARGEST_WARMED = 4 << 20  # beyond it a warm-up is dear, and the median drops a slow first sample
# A link's shaper lets a burst through at once, which a short sample would take for speed.
BURSTY, STEADY = 128 << 10, 2 << 20


def _contenders(elements: int, twin: Twin | None) -> list[Contender]:
    tensor, name = torch.ones(elements), f"{elements}"
    buffer, world = [tensor.numpy(), MPI.FLOAT], MPI.COMM_WORLD
    return [
        Contender("gradwire", lambda: hvd.allreduce_(tensor, name=name, op=hvd.Sum)),
        Contender("MPI", lambda: world.Allreduce(MPI.IN_PLACE, buffer)),
        Contender("Gloo", lambda: dist.all_reduce(tensor)),
        *([Guest(twin, "allreduce", elements)] if twin else []),
    ]


def measure(size_bytes: int, rounds: int | None, twin: Twin | None) -> Row:
    """In place."""
    return _play(_contenders(size_bytes // 4, twin), size_bytes, rounds)


def measure_arrays(sizes: list[int], rounds: int | None) -> Iterator[Row]:
    """Each library's own memory, in place and into a second array, beside MPI on the same."""
    for library, in_place, size_bytes in itertools.product((np, torch), (True, False), sizes):
        source = library.zeros(size_bytes // 4, dtype=library.float32) + 0
        target = source if in_place else source + 0
        row = _play(_beside_mpi(source, target), size_bytes, rounds)
        ours, plain = (statistics.median(each["seconds"]) for each in row["contenders"])
        yield {"library": library.__name__, "in_place": in_place, "speedup": plain / ours} | row


def _beside_mpi(source: Any, target: Any) -> list[Contender]:
    given = MPI.IN_PLACE if source is target else [np.asarray(source), MPI.FLOAT]
    result, name = [np.asarray(target), MPI.FLOAT], str(len(source))
    return [
        Contender("gradwire", lambda: gw.allreduce(source, name, out=target)),
        Contender("MPI", lambda: MPI.COMM_WORLD.Allreduce(given, result)),
    ]


def _play(contenders: list[Contender], size_bytes: int, rounds: int | None) -> Row:
    """With no `rounds`, as many as fit in a second or two."""
    for contender in contenders if size_bytes <= LARGEST_WARMED else []:
        contender.warmups = 3 if size_bytes < STEADY // 2 else 1
        fewest = STEADY // size_bytes if size_bytes >= BURSTY else 1
        contender.calls = max(math.ceil(SAMPLE_SECONDS / contender.warm_up()), fewest)
    for number in range(rounds or MOST_ROUNDS):
        spent = sum(sum(each.seconds) * each.calls for each in contenders)
        if rounds is None and number >= FEWEST_ROUNDS and spent > SIZE_SECONDS:
            break
        for contender in in_turn(contenders, number):
            contender.take_turn(1)
    return {"size_bytes": size_bytes, "contenders": [c.result(size_bytes) for c in contenders]}
