"""The small training runs behind test/data. As a program, it writes their files into a folder."""

import copy
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradwire as gw
import gradwire.torch as hvd

CODEC = "2bit:0.5"
KEYS = ["w", 7, "table"]


def sixteenths(shape, step):
    """Exact in every sum, and different by rank, step and position."""
    positions = np.arange(np.prod(shape)).reshape(shape)
    return (((5 * positions + 3 * step + 7 * gw.rank()) % 13 - 5) / 16).astype(np.float32)


def step_store(kv, step):
    kv.push(["w", 7], [sixteenths((20, 15), step), sixteenths(5, step).astype(np.float16)])
    kv.row_sparse_push("table", [gw.rank(), 3 + step], sixteenths((2, 4), step))
    return kv.pull(KEYS)


class Run:
    """A layer under SGD with momentum, whose residuals are an "optimizer"'s or a "hook"'s."""

    def __init__(self, owner):
        self.layer = self.model = nn.Linear(6, 3)
        for parameter in self.layer.parameters():
            nn.init.ones_(parameter)
        self.sgd = self.optimizer = torch.optim.SGD(self.layer.parameters(), 1, momentum=0.5)
        if owner == "optimizer":
            named = self.layer.named_parameters()
            self.owner = self.optimizer = hvd.DistributedOptimizer(self.sgd, named, CODEC)
        else:
            self.model = DistributedDataParallel(self.layer)
            self.owner, hook = hvd.ddp_hook(self.model, CODEC)
            self.model.register_comm_hook(self.owner, hook)

    def step(self, step):
        self.optimizer.zero_grad()
        outputs = self.model(torch.from_numpy(4 * sixteenths((1, 6), step)))
        (outputs * torch.from_numpy(sixteenths((1, 3), step))).sum().backward()
        self.optimizer.step()
        return {name: value.clone() for name, value in self.layer.state_dict().items()}


def write_store(folder):
    with gw.KVStore() as kv:
        kv.init(["w", 7], [sixteenths((20, 15), 9), sixteenths(5, 9).astype(np.float16)])
        kv.init_rows("table", 9, 4, "uniform:1")
        kv.set_optimizer("adam", lr=0.1, schedule={"type": "cosine", "decay_steps": 6})
        kv.set_multipliers("table", lr=0.5)
        kv.set_gradient_compression(CODEC)
        step_store(kv, 0)
        saved = step_store(kv, 1)
        kv.save(folder / "store")
        after = step_store(kv, 2)
    if gw.rank() == 0:
        np.savez(folder / "store.npz", *saved, *after)


def write_state_dicts(folder, owner):
    run = Run(owner)
    run.step(0)
    common = {"weights": run.step(1)}
    states = {f"rank{gw.rank()}": run.owner.state_dict(), "gathered": run.owner.gather_state_dict()}
    if owner == "hook":
        common["sgd"] = run.sgd.state_dict()
    common, states = copy.deepcopy((common, states))
    common["next_weights"] = run.step(2)
    for form, state in states.items():
        if form != "gathered" or gw.rank() == 0:
            torch.save({"state_dict": state, **common}, folder / f"{owner}-{form}.pt")


if __name__ == "__main__":
    gw.init(slice_bytes=512)  # so that a dense key spans both shards
    hvd.init_process_group()
    write_store(Path(sys.argv[1]))
    for kind in ("optimizer", "hook"):
        write_state_dicts(Path(sys.argv[1]), kind)
