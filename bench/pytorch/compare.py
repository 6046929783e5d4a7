"""Compares gradwire with DDP on Gloo, interleaved in one job. Start it with mpirun."""

import argparse
import functools
import json
import os
import socket
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import workloads
from contest import Contender, run_contest
from torch import nn
from torch._C._distributed_c10d import TCPStore
from torch.nn.parallel import DistributedDataParallel

import gradwire as gw
import gradwire.torch as hvd

BUCKET_MIB = (1, 4, 25)
LEARNING_RATE = 1e-4
GLOO = "DDP on Gloo"

# Each case's model, and its default rounds and steps a turn.
CASES: dict[str, tuple[Callable[[], nn.Module] | None, int, int]] = {
    "four-bytes": (None, 20, 5),
    "tiny-tensors": (workloads.tiny_tensors, 60, 1),
    "cnn": (workloads.cnn, 40, 2),
    "transformer": (workloads.transformer, 30, 1),
    **{
        f"{kind}-{profile}": (functools.partial(workloads.Replay, profile, device), 3, 2)
        for kind, device in (("replay", workloads.Stream), ("host-replay", workloads.Host))
        for profile in ("vgg19", "resnet50", "gpt2")
    },
}


def start_gloo() -> None:
    """Brings up torch.distributed on Gloo, with rank 0 as its meeting point."""
    on_one_host = gw.local_size() == gw.size()
    if on_one_host:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    host = hvd.broadcast_object("127.0.0.1" if on_one_host else socket.gethostname())
    serves = gw.rank() == 0
    store = TCPStore(host, 0, is_master=True, wait_for_workers=False) if serves else None
    port = hvd.broadcast_object(store.port if store is not None else 0)
    store = store or TCPStore(host, port)
    dist.init_process_group("gloo", store=store, rank=gw.rank(), world_size=gw.size())


def training_step(model: nn.Module, optimizer: torch.optim.Optimizer) -> Callable[[], None]:
    def step() -> None:
        optimizer.zero_grad()
        model().backward()
        optimizer.step()

    return step


def trainers(make_model: Callable[[], nn.Module], *, with_local: bool) -> list[Contender]:
    def fresh() -> tuple[nn.Module, torch.optim.Optimizer]:
        torch.manual_seed(gw.rank())
        model = make_model()
        hvd.broadcast_parameters(model.state_dict(), root_rank=0)
        return model, torch.optim.SGD(model.parameters(), LEARNING_RATE)

    contenders = [Contender("no communication", training_step(*fresh()))] if with_local else []
    for bucket in BUCKET_MIB:
        model, optimizer = fresh()
        ddp = DistributedDataParallel(model, bucket_cap_mb=bucket, gradient_as_bucket_view=True)
        contenders.append(Contender(f"{GLOO}, {bucket} MiB", training_step(ddp, optimizer)))

    model, optimizer = fresh()
    plain = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    contenders.append(Contender("gradwire", training_step(model, plain)))
    model, optimizer = fresh()
    ahead = hvd.DistributedOptimizer(optimizer, model.named_parameters(), overlap_forward=model)
    step = training_step(model, ahead)
    return [*contenders, Contender("gradwire, overlap", step, ahead.finish_updates)]


def four_byte_reducers() -> list[Contender]:
    value = torch.zeros(1)
    return [
        Contender(f"{GLOO}: all_reduce", lambda: dist.all_reduce(value)),
        Contender("gradwire", lambda: hvd.allreduce(value, name="value", op=hvd.Sum)),
    ]


def summary(case: str, contenders: list[Contender]) -> dict[str, Any]:
    """The medians, and gradwire's standing against Gloo at its best.

    A machine's speed drifts, so each figure is a median over samples of the same round.
    """
    samples = {contender.name: np.array(contender.seconds) for contender in contenders}
    ours = samples["gradwire"]
    peers = [seconds for name, seconds in samples.items() if name.startswith(GLOO)]
    gloo = min(peers, key=lambda seconds: float(np.median(seconds / ours)))
    row: dict[str, Any] = {"case": case, "speedup": float(np.median(gloo / ours))}
    if (ahead := samples.get("gradwire, overlap")) is not None:
        row["overlap_speedup"] = min(float(np.median(seconds / ahead)) for seconds in peers)
    if (local := samples.get("no communication")) is not None:
        added = float(np.median(gloo - local))  # not above 0 only where noise swamps it
        row["added_time_ratio"] = float(np.median(ours - local)) / added if added > 0 else None
    row["contenders"] = [
        {
            "name": contender.name,
            "median_ms": 1e3 * contender.median_seconds(),
            "quartiles_ms": [1e3 * q for q in statistics.quantiles(contender.seconds)[::2]],
            "link_mb": statistics.median(contender.link_bytes) / 1e6,
        }
        for contender in contenders
    ]
    return row


def print_summary(row: dict[str, Any]) -> None:
    hosts = len(set(gw.info()["hosts"]))
    print(f"{row['case']}: {gw.size()} ranks on {hosts} hosts, PyTorch {torch.__version__}")
    print(f"{'':<26}{'median ms':>12}{'quartiles':>24}{'MB a step on the link':>24}")
    for each in row["contenders"]:
        spread = "{:.4g} to {:.4g}".format(*each["quartiles_ms"])
        print(f"{each['name']:<26}{each['median_ms']:>12.4g}{spread:>24}{each['link_mb']:>24.2f}")
    print(", ".join(f"{key} {value:.3f}" for key, value in row.items() if isinstance(value, float)))


def at_least_two(text: str) -> int:
    if int(text) < 2:
        raise argparse.ArgumentTypeError("quartiles need 2 at least")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--rounds", type=at_least_two, help="turns that each contender takes")
    parser.add_argument("--threads", type=int, default=1, help="PyTorch's threads on each rank")
    parser.add_argument("--json", type=Path, metavar="FILE")
    options = parser.parse_args()

    torch.set_num_threads(options.threads)
    hvd.init()
    start_gloo()
    rows = []
    for case in options.cases:
        make_model, rounds, steps = CASES[case]
        if make_model is None:
            contenders, calls = four_byte_reducers(), 100
        else:
            contenders, calls = trainers(make_model, with_local="replay" not in case), 1
        run_contest(contenders, options.rounds or rounds, steps, calls)
        rows.append(summary(case, contenders))
        if gw.rank() == 0:
            print_summary(rows[-1])
    if options.json and gw.rank() == 0:
        options.json.write_text(json.dumps({"results": rows}, indent=2) + "\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
