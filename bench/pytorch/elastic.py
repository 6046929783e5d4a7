"""Times what an elastic job pays for a lost host, a commit and its signs of life.

It runs inside `scripts/netlab 3 RATE`, and starts two ranks at a time, which run this file too.
"""

import argparse
import json
import os
import re
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

ROUNDS, COMMITS, IDLE_SECONDS, PEER_TIMEOUT_SECONDS = 5, 15, 10, 5
STATE_VALUES, FAULT_STEP = 25_000_000, 3

GRADWIRE_RUN = [sys.executable, "-m", "gradwire.launcher", "-np", "2", "--min-np", "2"]
HOSTS = ["-H", "host0,host1,host2"]


def tell(name: str, value: float) -> None:
    print(f"{name}={value}", flush=True)


def seconds_for(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def be_a_rank(task: str) -> None:
    import torch  # the launching process would disturb the ranks with it

    import gradwire.torch as hvd
    from gradwire import launched

    hvd.init()
    model = torch.nn.Linear(1000, 1000)
    optimizer = hvd.DistributedOptimizer(
        torch.optim.AdamW(model.parameters()), model.named_parameters()
    )

    def train(state: hvd.elastic.TorchState) -> None:
        for index in range(FAULT_STEP):
            optimizer.zero_grad()
            model(torch.randn(8, 1000)).sum().backward()
            optimizer.step()
            if index == 0 and hvd.rank() == 0:
                tell("first_step", time.time())
            if task == "cold" or launched.restarts() > 0:
                return
            state.commit()
        if hvd.rank() == 1:
            tell("fault", time.time())
            time.sleep(0.01)  # for the line to get out
            if task == "cut":
                subprocess.run(["netlab", "cut", "host1"], check=True)
            else:
                os.kill(os.getpid(), signal.SIGKILL)
        while True:
            state.commit()

    def commit(state: hvd.elastic.ObjectState) -> None:
        copy = state.values.clone()
        for _ in range(COMMITS):
            time.sleep(1)  # in which the last commit is written
            hvd.barrier()
            tell("memcpy", seconds_for(lambda: copy.copy_(state.values)))
            hvd.barrier()
            tell("commit", seconds_for(state.commit))

    if task == "commit":
        hvd.elastic.run(commit)(hvd.elastic.ObjectState(values=torch.randn(STATE_VALUES)))
        time.sleep(1)
        before = time.process_time()
        time.sleep(IDLE_SECONDS)
        tell("idle_percent", 100 * (time.process_time() - before) / IDLE_SECONDS)
    else:
        hvd.elastic.run(train)(hvd.elastic.TorchState(model, optimizer))


def run(launcher: list[str], task: str) -> dict[str, list[float]]:
    told = {"launch": [time.time()]}
    command = [*launcher, sys.executable, __file__, "--task", task]
    job = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    if job.returncode != 0:
        sys.exit(f"{task} has failed:\n{job.stdout}{job.stderr}")
    for name, value in re.findall(r"(\w+)=(\S+)", job.stdout):
        told.setdefault(name, []).append(float(value))
    return told


def measure() -> dict[str, float]:
    seconds: dict[str, list[float]] = {"cold": [], "kill": [], "cut": []}
    for _ in range(ROUNDS):
        told = run(["mpirun", "-n", "2"], "cold")
        seconds["cold"].append(told["first_step"][0] - told["launch"][0])
        for fault in ("kill", "cut"):
            told = run(GRADWIRE_RUN + HOSTS, fault)
            seconds[fault].append(told["first_step"][1] - told["fault"][0])
        subprocess.run(["netlab", "mend", "host1"], check=True)
    told = run(GRADWIRE_RUN + HOSTS, "commit")
    median = {name: statistics.median(values) for name, values in (seconds | told).items()}
    return {
        "cold_start": median["cold"],
        "kill": median["kill"] - median["cold"],
        "cut": median["cut"] - median["cold"] - PEER_TIMEOUT_SECONDS,
        "commit_ms": 1e3 * median["commit"],
        "commit_ratio": median["commit"] / median["memcpy"],
        "idle_percent": max(told["idle_percent"]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path)
    parser.add_argument("--task", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.task:
        be_a_rank(options.task)
        return
    figures = measure()
    print(*(f"{name}: {value:.3f}" for name, value in figures.items()), sep="\n")
    if options.json:
        options.json.write_text(json.dumps({"results": [figures]}) + "\n")


if __name__ == "__main__":
    main()
