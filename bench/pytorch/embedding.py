"""A large embedding under SGD: sharded over a store, or replicated by DDP with sparse gradients."""

import re
from collections.abc import Callable
from pathlib import Path

import torch
from contest import Contender, Row, run_contest
from entrants import wrap_in_ddp
from torch import nn
from workloads import LEARNING_RATE

import gradwire as gw
import gradwire.torch as hvd

WIDTH, IDS = 64, 4096
WATCHED_STEPS = 10


def _status_bytes(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    return int(found[1]) << 10


def _trainer(table: nn.Module, rows: int) -> Callable[[], None]:
    optimizer = torch.optim.SGD(table.parameters(), LEARNING_RATE)
    chance = torch.Generator().manual_seed(gw.rank())
    wanted = torch.randn(IDS, WIDTH, generator=chance)

    def step() -> None:
        optimizer.zero_grad()
        looked_up = table(torch.randint(rows, (IDS,), generator=chance))
        torch.autograd.backward(nn.functional.mse_loss(looked_up, wanted))
        optimizer.step()

    return step


def measure(rows: int, rounds: int, samples: int) -> Row:
    """A contender's memory is its peak while it trains, over what the rank held before it."""
    _trainer(nn.Embedding(1, WIDTH, sparse=True), 1)()  # PyTorch loads much at its first step
    memory: dict[str, int] = {}

    def enter(name: str, make_table: Callable[[], nn.Module]) -> Contender:
        idle = _status_bytes("VmRSS")
        torch.manual_seed(0)
        # Each row travels at least once, and a rank owns the others' rows with equal chances.
        contender = Contender(name, _trainer(make_table(), rows), least_share=0.5)
        Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
        for _ in range(WATCHED_STEPS):
            contender.step()
        memory[name] = int(gw.allreduce(torch.tensor(_status_bytes("VmHWM") - idle), op="max"))
        return contender

    stores: list[gw.KVStore] = []

    def sharded() -> nn.Module:
        stores.append(kv := gw.KVStore("sync"))
        kv.set_optimizer("sgd", lr=LEARNING_RATE)
        return hvd.ShardedEmbedding(kv, "table", rows, WIDTH)

    contenders = [
        enter("gradwire, ShardedEmbedding", sharded),
        enter("DDP, sparse", lambda: wrap_in_ddp(nn.Embedding(rows, WIDTH, sparse=True), 25)),
    ]
    # The store's step() does not wait for its push. A pull does.
    contenders[0].drain = lambda: stores[0].row_sparse_pull("table", torch.arange(gw.size() * 64))
    run_contest(contenders, rounds, samples)
    stores[0].close()
    batch_bytes = min(rows, IDS) * WIDTH * 4
    results = [c.result(batch_bytes) | {"memory_bytes": memory[c.name]} for c in contenders]
    return {"rows": rows, "contenders": results}
