"""torchft's LocalSGD and DiLoCo on Gloo, with each rank as a replica group of its own."""

import socket
from datetime import timedelta
from typing import Any

from contest import hosts
from rounds import Rounds
from torch import nn, optim
from torch._C._distributed_c10d import TCPStore
from torchft import Manager, ProcessGroupGloo
from torchft.coordination import LighthouseServer
from torchft.local_sgd import DiLoCo, LocalSGD

import gradwire as gw
import gradwire.torch as hvd

TIMEOUT = timedelta(seconds=120)
#: The share of its own weights that a rank keeps when a delayed average arrives.
OWN_SHARE = 0.5
MOST_FRAGMENTS = 4
#: Servers and stores, which stop when they are collected.
_running: list[object] = []


def _manager() -> Any:
    host = "127.0.0.1" if hosts() == 1 else socket.gethostname()
    address = None
    if gw.rank() == 0:
        lighthouse = LighthouseServer("0.0.0.0:0", gw.size(), quorum_tick_ms=100)
        address = f"http://{host}:{lighthouse.address().rpartition(':')[2]}"
        _running.append(lighthouse)
    store = TCPStore(host, 0, is_master=True, wait_for_workers=False)
    manager = Manager(
        ProcessGroupGloo(TIMEOUT),
        load_state_dict=None,
        state_dict=None,
        min_replica_size=gw.size(),
        use_async_quorum=False,
        timeout=TIMEOUT,
        quorum_timeout=TIMEOUT,
        rank=0,
        world_size=1,
        store_addr=host,
        store_port=store.port,
        lighthouse_addr=hvd.broadcast_object(address),
        replica_id=f"rank{gw.rank()}",
        hostname=host,
        init_sync=False,
    )
    _running.extend([store, manager])
    return manager


def start_local_sgd(model: nn.Module, optimizer: optim.Optimizer, steps: int) -> None:
    LocalSGD(_manager(), model, optimizer, steps).__enter__()


def _fragments(model: nn.Module, rounds: Rounds) -> list[nn.ParameterList]:
    """Streaming DiLoCo's, of about equal size. torchft has one of them in flight at a time."""
    fitting = [n for n in range(2, MOST_FRAGMENTS + 1) if rounds.steps % n == 0]
    count = max((n for n in fitting if 0 < rounds.delay < rounds.steps // n), default=1)
    groups: list[list[nn.Parameter]] = [[] for _ in range(count)]
    for parameter in sorted(model.parameters(), key=lambda each: -each.numel()):
        min(groups, key=lambda group: sum(each.numel() for each in group)).append(parameter)
    return [nn.ParameterList(group) for group in groups]


def start_diloco(model: nn.Module, optimizer: optim.Optimizer, rounds: Rounds) -> None:
    fragments, momentum = _fragments(model, rounds), rounds.outer_momentum
    DiLoCo(
        _manager(),
        fragments,
        optimizer,
        [
            optim.SGD(each.parameters(), rounds.outer_rate, momentum, nesterov=momentum > 0)
            for each in fragments
        ],
        rounds.steps,
        pin_memory=False,
        use_bucketization=True,
        fragment_sync_delay=rounds.delay,
        fragment_update_alpha=OWN_SHARE if rounds.delay else 0,
    ).__enter__()
