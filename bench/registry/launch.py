"""Starts a measuring job under mpirun, on this host or on namespace hosts."""

import argparse
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = ROOT / "build" / "bin" / "gradwire-bench"
NETLAB_SKIPPED = 77
# Beyond this, the pauses that a hypervisor imposes move a median.
CALM_PERCENT = 4.0
PROCESSOR_TIMES = Path("/proc/stat")

Job = subprocess.CompletedProcess[str]


@dataclass(frozen=True)
class Setting:
    hosts: int
    ranks_a_host: int = 1
    #: In netlab's spelling. With none, the ranks run on this host itself.
    link: str | None = None
    round_trip_ms: int = 0
    loss_percent: float = 0

    @property
    def name(self) -> str:
        ranks = f"x{self.ranks_a_host}" if self.ranks_a_host > 1 else ""
        link = "unlimited" if self.link == "none" else self.link
        trip = f"-{self.round_trip_ms}ms" if self.round_trip_ms else ""
        return f"{self.hosts}{ranks}-{link}{trip}" if link else "one-host"

    def __str__(self) -> str:
        if self.link is None:
            return f"One host, {self.ranks_a_host} ranks"
        ranks = f" of {self.ranks_a_host} ranks" if self.ranks_a_host > 1 else ""
        rate = self.link.replace("mbit", " Mbit").replace("gbit", " Gbit")
        trip = f", {self.round_trip_ms} ms" if self.round_trip_ms else ""
        return f"{self.hosts} hosts{ranks}, {rate.replace('none', 'unlimited')}{trip}"

    def launcher(self) -> list[str]:
        ranks = str(self.hosts * self.ranks_a_host)
        return [*self.lab(), "mpirun", "-n", ranks, "--bind-to", "none"]

    def lab(self) -> list[str]:
        slots = ["env", f"NETLAB_SLOTS={self.ranks_a_host}"] if self.ranks_a_host > 1 else []
        trip = ["env", f"NETLAB_RTT_MS={self.round_trip_ms}"] if self.round_trip_ms else []
        trip += [f"NETLAB_LOSS_PERCENT={self.loss_percent:g}"] if self.loss_percent else []
        netlab = str(ROOT / "scripts" / "netlab")
        return [*slots, *trip, netlab, str(self.hosts), self.link] if self.link else []


def python(environment: str = "venv") -> Path:
    """The interpreter of an environment that the scripts keep, or failing that this one."""
    caches = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    cache = Path(os.environ.get("GW_CACHE", caches / "gradwire"))
    chosen = os.environ.get("GW_VENV") if environment == "venv" else None
    kept = Path(chosen or cache / environment) / "bin" / "python"
    return kept if kept.exists() else Path(sys.executable)


def script_command(script: str, program: Path, environment: str) -> list[str]:
    """Runs a Python program under bench/, on the package that is staged beside `program`."""
    staged = f"PYTHONPATH={program.parents[1] / 'python'}"
    return ["env", staged, str(python(environment)), str(ROOT / "bench" / script)]


def declare_tries(parser: argparse.ArgumentParser) -> None:
    text = f"repeat a job while the hypervisor takes over {CALM_PERCENT:g}%% of its time"
    parser.add_argument("--tries", type=int, choices=range(1, 10), default=1, help=text)


def run(command: list[str], result_file: Path, seconds: int, tries: int) -> Job:
    """Keeps the try that the hypervisor disturbed least, whatever its figures. A failure ends it.

    The result file gains `stolen_percent` and `processor`. `stdout` has the job's errors too.
    """
    tried = []
    for _ in range(tries):
        before = _ticks()
        job = _run_once(command, result_file, seconds)
        if job.returncode != 0:
            return job
        spent = [now - then for now, then in zip(_ticks(), before, strict=True)]
        tried.append((100 * spent[-1] / max(sum(spent), 1), job, result_file.read_text()))
        if tried[-1][0] <= CALM_PERCENT:
            break
    stolen, job, report = min(tried, key=lambda each: each[0])
    facts = {"stolen_percent": stolen, "processor": _processor()}
    result_file.write_text(json.dumps(json.loads(report) | facts) + "\n")
    return job


def _processor() -> str:
    """A virtual machine may give only the maker's name. Then the numbers tell the rest."""
    listed = subprocess.run(
        ["lscpu", "--json"], env={**os.environ, "LC_ALL": "C"}, capture_output=True, check=True
    )
    facts = {each["field"]: each["data"] for each in json.loads(listed.stdout)["lscpu"]}
    family = f"family {facts.get('CPU family:')}, model {facts.get('Model:')}"
    return f"{facts.get('Model name:')} ({family}), {len(os.sched_getaffinity(0))} cores"


def _ticks() -> list[int]:
    """How all cores have spent their time. The last entry is what the hypervisor has stolen."""
    return [int(ticks) for ticks in PROCESSOR_TIMES.read_text().split()[1:9]]


def _run_once(command: list[str], result_file: Path, seconds: int) -> Job:
    environment = {
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",  # or each model's loading spends 23 s on a hub that no host reaches
        "RUST_LOG": "error",  # torchft logs a dozen lines for each exchange
        **os.environ,
    }
    return subprocess.run(
        ["timeout", "--foreground", str(seconds), *command, "--json", str(result_file)],
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
