"""Runs loops on this job's ranks, holds them to the reference, and shrinks one that fails."""

import argparse
import collections
import contextlib
import itertools
import json
import shutil
import sys
import tempfile
import traceback
import warnings
import zlib
from pathlib import Path

import torch
import torch.distributed as dist

import gradwire as gw
import gradwire.torch as hvd
from loops import distributed
from loops.generator import Loop, make_up, simpler
from loops.reference import Reference, Refusal


class Runner:
    """Collective, as all its methods are. torch.distributed must run on gradwire."""

    def __init__(self, folder: Path):
        self.folder = Path(hvd.broadcast_object(folder))
        # Ranks that a fault has put out of step in the whole job still meet here.
        self.meeting = gw.new_group(range(gw.size()))
        self.runs = itertools.count()
        #: How many loops have made each call, and how many ended in each predicted error.
        self.seen = collections.Counter()

    def report(self, seed: int, shrink: bool = True) -> str | None:
        """None if the loop of `seed` passes. Or else the simplest like it that fails, and how."""
        loop = make_up(seed)
        fault = self._fault_of(loop, seed)
        while fault and shrink:
            faults = ((each, self._fault_of(each, seed)) for each in simpler(loop))
            smaller = next(((each, its) for each, its in faults if _alike(its, fault)), None)
            if smaller is None:
                break
            loop, fault = smaller
        return fault and f"Seed {seed} fails on {gw.size()} ranks:\n{loop}\n{fault}\n"

    def _fault_of(self, loop: Loop, seed: int) -> str | None:
        folder = self.folder / str(next(self.runs))
        fault, weights = self._run(loop, folder)
        digests = {name: zlib.crc32(each.double().numpy()) for name, each in weights.items()}
        try:
            lines = self.meeting.allgather(json.dumps([fault, digests]).encode() + b"\n")
        except gw.Error:
            print(f"Seed {seed} ended the job:\n{loop}\n{fault}", file=sys.stderr)
            raise
        shutil.rmtree(folder, ignore_errors=True)
        faults, everyones = zip(*map(json.loads, lines.splitlines()), strict=True)
        if any(faults):
            return next(f"On rank {rank}, {text}" for rank, text in enumerate(faults) if text)
        if any(theirs != digests for theirs in everyones):
            return f"In the end the ranks' weights differ in some bits: {everyones}"
        return None

    def _run(self, loop: Loop, folder: Path):
        """Returns this rank's first fault, if any, and its last weights.

        A wrong value does not end the loop, since the other ranks may not have seen it.
        """
        calls, expected, refusal = loop.calls(), [], None
        reference = Reference(loop.setup, gw.rank(), gw.size())
        try:
            for call in calls:
                expected.append(getattr(reference, call.method)(**call.arguments))
        except Refusal as predicted:
            refusal = str(predicted)
            expected.append(None)
        self.seen.update({call.method for call in calls[: len(expected)]})

        fault, place = None, "start()"
        try:
            with contextlib.closing(distributed.start(loop.setup, folder)) as training:
                for line, (call, wanted) in enumerate(zip(calls, expected, strict=False), start=2):
                    place = f"line {line}, {call},"
                    actual = getattr(training, call.method)(**call.arguments)
                    if wanted is not None and (difference := _difference(actual, wanted)):
                        fault = fault or f"{place} {difference}"
                if refusal is not None:
                    training.read_weights()  # a step that does not wait reports at the next use
                    return fault or f"{place} raised no error that names {refusal}", {}
        except Exception as error:
            if isinstance(error, gw.Error) and refusal is not None and refusal in str(error):
                self.seen[f"an error that names {refusal}"] += 1
                return fault, {}
            return fault or f"{place} raised\n{traceback.format_exc(limit=-3)}", {}
        return fault, actual if expected[-1] else {}


def _alike(fault: str | None, other: str) -> bool:
    """Keeps shrinking from trading a wrong value for an error, or an error for a missing one."""
    signs = ("raised\n", "raised no error")
    return fault is not None and all((sign in fault) == (sign in other) for sign in signs)


def _difference(actual, wanted) -> str | None:
    if actual.keys() != wanted.keys():
        return f"has {list(actual)}, where the reference has {list(wanted)}"
    for name in wanted:
        ours, theirs = actual[name].double().flatten(), wanted[name].double().flatten()
        # The store's optimizers round otherwise than PyTorch's. A fault is a thousand times that.
        wrong = ~torch.isclose(ours, theirs, rtol=1e-4, atol=1e-4)
        if wrong.any():
            shown = [[round(x, 5) for x in each[wrong][:4].tolist()] for each in (ours, theirs)]
            return f"has {shown[0]} in {name}, where the reference has {shown[1]}"
    return None


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/train-loops")
    parser.add_argument("count", type=int)
    parser.add_argument("first", type=int, nargs="?", default=0)
    parser.add_argument("--shrink", type=int, default=3, help="failures to shrink and show")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", module=r"torch\.")  # its advice on speed
    hvd.init_process_group()
    failed = []
    with tempfile.TemporaryDirectory() as folder:
        runner = Runner(Path(folder))
        for seed in range(options.first, options.first + options.count):
            shown = len(failed) < options.shrink
            if report := runner.report(seed, shrink=shown):
                failed.append(seed)
                if gw.rank() == 0 and shown:
                    print(report, flush=True)
    if gw.rank() == 0:
        seen = runner.seen | collections.Counter(interrupts=distributed.OnRanks.interrupts)
        print("Seen:", ", ".join(f"{what} {count}" for what, count in sorted(seen.items())))
        print(f"{len(failed)} of {options.count} loops failed", *failed[:50], flush=True)
    gw.barrier()
    dist.destroy_process_group()
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
