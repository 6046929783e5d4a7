"""Runs gradwire-run, alone or beside namespace hosts that each have a disk of their own."""

import json
import re
import sys
from pathlib import Path

import pytest

from launch import is_mpich, on_hosts, run_program

GRADWIRE_RUN = [sys.executable, "-m", "gradwire.launcher"]
HERE = Path(__file__).parent
needs_open_mpi = pytest.mark.skipif(is_mpich(), reason="gradwire-run needs Open MPI")


def gradwire_run(*arguments, **options):
    return run_program(None, *GRADWIRE_RUN, *arguments, **options)


def run_elastic(folder, *command, hosts=3, listed=None, least=1, flags=(), **options):
    """The discovery script prints `folder`/hosts, which names the first `listed` of them."""
    listed = listed or hosts
    (folder / "hosts").write_text("".join(f"host{index}\n" for index in range(listed)))
    return gradwire_run(
        *("-np", listed, "--min-np", least, "--max-np", hosts, *flags),
        *(
            "--host-discovery-script",
            f"cat {folder}/hosts",
            "--state-dir",
            folder / "own" / "state",
        ),
        *(sys.executable, *command),
        under=on_hosts([1] * hosts),
        env={"NETLAB_DISKS": folder, "GRADWIRE_PEER_TIMEOUT_SECONDS": 3},
        timeout=400,
        **options,
    )


def starts(job):
    """The hosts of each attempt, by their numbers: "012" for all three."""
    lists = re.findall(r"gradwire-run: starting (?:again )?on (.*)", job.stderr)
    return ["".join(re.findall(r"host(\d)", each)) for each in lists]


def told(job):
    """What rank 0 has printed as JSON."""
    return [json.loads(line) for line in re.findall(r"\[1,0\]<stdout>:(\{.*)", job.stdout)]
