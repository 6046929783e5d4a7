"""Runs one case, and keeps its results if it ends well."""

import argparse
import shlex
import statistics
import time
from dataclasses import replace
from pathlib import Path

from registry import launch
from registry.case import Case, Row
from registry.results import read

TIMEOUT_SECONDS = 1800


def run_case(case: Case, file: Path, options: argparse.Namespace) -> bool:
    """Returns whether it ran to its end. Otherwise it leaves no results, not even older ones."""
    file.unlink(missing_ok=True)
    unfinished, start = file.with_suffix(".part"), time.monotonic()
    command = case.command(options.program, options.horovod)
    job = launch.run(command, unfinished, TIMEOUT_SECONDS, options.tries)
    if options.verbose or job.returncode != 0:
        print(f"$ {shlex.join(command)}\n{job.stdout}", end="")
    report = read(unfinished) if job.returncode == 0 else None
    if report is None:
        is_skipped = job.returncode == launch.NETLAB_SKIPPED
        outcome = "COULD NOT RUN here" if is_skipped else f"FAILED with status {job.returncode}"
    elif case.then_balanced:
        setting = replace(case.setting, link=_balanced_link(report["results"][0], case))
        second = replace(case, setting=setting, arguments=case.then_balanced, then_balanced=None)
        return run_case(second, file, options)
    elif _skips_the_link(case, report["results"]):
        outcome = "FAILED: too few bytes crossed the links"
    else:
        unfinished.replace(file)
        outcome = f"{time.monotonic() - start:.0f} s, {report['stolen_percent']:.1f}% stolen"
    unfinished.unlink(missing_ok=True)
    print(f"{case.name:<31} {outcome}", flush=True)
    return file.exists()


def _balanced_link(first_job: Row, case: Case) -> str:
    """A link that takes as long for a dense step as this machine's compute does."""
    dense, alone = first_job["contenders"]
    megabits_a_host = 8e-6 * dense["link_bytes"] / case.setting.hosts
    return f"{megabits_a_host / statistics.median(alone['seconds']):.0f}mbit"


def _skips_the_link(case: Case, rows: list[Row]) -> bool:
    """bench/pytorch/job.py checks its own contenders. This is for gradwire-bench's replays."""
    share = 1 / 16 if "--compression" in case.arguments else 1
    least = 2 * (case.setting.hosts - 1) * 4 * share
    return case.rung is not None and any(
        row["link_bytes"] < least * row["elements"] for row in rows
    )
