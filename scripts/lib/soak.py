"""The body of scripts/soak, which runs it beside three namespace hosts."""

import collections
import contextlib
import json
import os
import random
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import corpus
import train_gpt

HOSTS = ("host0", "host1", "host2")
DISKS = Path(os.environ["NETLAB_DISKS"])
LISTING, TEXT, REPORT, LOG = (DISKS / name for name in ("hosts", "text", "report.json", "log"))
STEPS_AN_EPOCH, STEPS_A_FAULT, MOST_LOSS_PERCENT, PATIENCE_SECONDS = 200, 24, 2, 180


def write_text() -> None:
    """Cut so that an epoch has as many steps on any number of ranks, the last one short."""
    text = corpus.read_text([]).encode("ascii", "ignore").decode()
    wanted, length = STEPS_AN_EPOCH * train_gpt.ELASTIC_BATCH - 7, train_gpt.CONTEXT + 1
    passages = wanted + wanted // (train_gpt.HELD_OUT - 1)
    TEXT.write_text(text[: passages * length])


class Job:
    def __init__(self, name: str, epochs: int) -> None:
        self.listed, self.cut = set(HOSTS[:2]), set[str]()
        self.list_hosts()
        command = [
            *(sys.executable, "-m", "gradwire.launcher", "-np", "2", "--min-np", "1"),
            *("--max-np", "3", "--host-discovery-script", f"cat {LISTING}"),
            *("--blacklist-cooldown-range", "1", "2", "--state-dir", f"{DISKS}/own/{name}"),
            *(sys.executable, train_gpt.__file__, "--elastic", "--compression", "int4"),
            *("--text", str(TEXT), "--json", str(REPORT), "--steps", str(epochs * STEPS_AN_EPOCH)),
        ]
        with LOG.open("w") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log)

    def list_hosts(self) -> None:
        LISTING.with_suffix(".new").write_text("\n".join(sorted(self.listed)))
        LISTING.with_suffix(".new").rename(LISTING)

    def attempts(self) -> list[str]:
        """What each has printed, from its list of hosts on."""
        return re.split(r"gradwire-run: starting (?:again )?on ", LOG.read_text())[1:]

    def hosts(self) -> list[str]:
        return re.findall(r"host\d", self.attempts()[-1].partition("\n")[0])

    def wait_for(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.process.terminate()
                sys.exit(f"{LOG.read_text()[-6000:]}\nthe job has ended early, or is stuck")
            time.sleep(0.02)

    def wait_for_a_commit(self, attempt: int) -> None:
        self.wait_for(lambda: any("committed" in each for each in self.attempts()[attempt:]))

    def result(self) -> dict[str, float]:
        if self.process.wait(3600) != 0:
            sys.exit(LOG.read_text()[-6000:])
        figures: dict[str, float] = json.loads(REPORT.read_text())[-1]
        return figures


def kill_the_rank_on(host: str) -> None:
    listed = subprocess.run(["ip", "netns", "pids", host], capture_output=True, check=True).stdout
    for process in map(int, listed.split()):
        with contextlib.suppress(OSError):
            if b"OMPI_COMM_WORLD_RANK=" in Path(f"/proc/{process}/environ").read_bytes():
                os.kill(process, signal.SIGKILL)


def disturb(job: Job, chance: random.Random) -> str:
    running = job.hosts()
    absent = sorted(job.cut | set(HOSTS) - job.listed)
    # A lone host has the only copy of the commit.
    kind = chance.choice(["kill", "kill", *["cut"] * (len(running) > 1), *["add"] * len(absent)])
    host = chance.choice(absent if kind == "add" else running)
    if kind == "kill":
        kill_the_rank_on(host)
    elif kind == "cut":
        subprocess.run(["netlab", "cut", host], check=True)
        job.cut.add(host)
    else:
        subprocess.run(["netlab", "mend", host], check=True)
        job.cut.discard(host)
        job.listed.add(host)
        job.list_hosts()
    return kind


def main() -> int:
    faults, chance = int(sys.argv[1]), random.Random(int(sys.argv[2]))
    epochs = 1 + faults * STEPS_A_FAULT // STEPS_AN_EPOCH
    write_text()
    job, kinds, attempt = Job("disturbed", epochs), collections.Counter[str](), 0
    for number in range(faults):
        job.wait_for_a_commit(attempt)
        time.sleep(chance.uniform(0, 0.4))
        job.wait_for_a_commit(len(job.attempts()) - 1)
        attempt = len(job.attempts())
        kinds[kind := disturb(job, chance)] += 1
        print(f"{number + 1}: {kind}, after {job.attempts()[-1].splitlines()[-1]}", flush=True)
    disturbed = job.result()
    for host in job.cut:
        subprocess.run(["netlab", "mend", host], check=True)
    calm = Job("calm", epochs).result()

    uses = disturbed["fewest_uses_of_a_passage"], disturbed["most_uses"]
    percent = 100 * (disturbed["held_out_loss"] / calm["held_out_loss"] - 1)
    print(f"faults: {dict(kinds)}\nin {epochs} epochs, uses of a passage: {uses[0]} to {uses[1]}")
    print(f"held-out loss: {disturbed['held_out_loss']:.4f}, {percent:+.2f}% from a calm run's")
    return 0 if uses == (epochs, epochs) and abs(percent) <= MOST_LOSS_PERCENT else 1


if __name__ == "__main__":
    sys.exit(main())
