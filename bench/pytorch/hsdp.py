"""The GPT, sharded within each host and replicated across them: on Gloo, and with fsdp_hook."""

import functools

import language
import torch.distributed as dist
from contest import Row, hosts
from entrants import Entrant
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.optim import Optimizer

import gradwire as gw
import gradwire.torch as hvd


def _shard(
    codec: str | None, model: nn.Module, optimizer: Optimizer, max_norm: float | None
) -> tuple[nn.Module, Optimizer]:
    if codec is not None:
        dist.destroy_process_group()
        hvd.init_process_group()
    shape = (hosts(), gw.local_size())
    fully_shard(model, mesh=init_device_mesh("cpu", shape, mesh_dim_names=("hosts", "ranks")))
    if codec is not None:
        hvd.fsdp_hook(model, codec)
    (group,) = optimizer.param_groups
    group.update(params=list(model.parameters()), fused=None)
    return model, optimizer


def measure(steps: int, seed: int) -> Row:
    entrants = [
        Entrant("HSDP on Gloo", functools.partial(_shard, None)),
        Entrant("HSDP, fsdp_hook with int8", functools.partial(_shard, "int8")),
    ]
    row = language.measure(language.gpt(), entrants, steps, seed)
    dense, ours = row["contenders"]
    return row | {
        "fewer_bytes": dense["link_bytes"] / ours["link_bytes"],
        "loss_percent": 100 * (ours["curve"][-1][1] / dense["curve"][-1][1] - 1),
    }
