"""Brings a trainer's ranks together, and gives them one model."""

import zlib
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor

import gradwire as gw
from gradwire.torch.distributed import backend
from gradwire.torch.horovod import basics
from gradwire.torch.horovod.state import broadcast_parameters
from gradwire.torch.ops import operations


def join_the_job(*, needs_group: bool) -> None:
    """Collective. Does whatever of init_process_group() the script has not.

    A job of one rank gets a default group only if it `needs_group`.
    """
    basics.init()
    if not dist.is_initialized():
        if needs_group or gw.size() > 1:
            backend.start()
    elif (dist.get_rank(), dist.get_world_size()) != (gw.rank(), gw.size()):
        raise gw.StateError(
            f"torch.distributed calls this rank {dist.get_rank()} of {dist.get_world_size()}, and "
            f"gradwire {gw.rank()} of {gw.size()}: leave init_process_group() to gradwire"
        )


def take_first_ranks(tensors: Iterable[Tensor]) -> None:
    """Collective. Sends only those that differ: a pretrained model is on every host already."""
    listed = [each.detach() for each in tensors] if gw.size() > 1 else []
    if listed:
        sums = operations.gather_numbers(gw.world, list(map(_checksum, listed))).wait()
        pairs = zip(listed, zip(*sums, strict=True), strict=True)
        broadcast_parameters([each for each, ranks in pairs if len(set(ranks)) > 1], root_rank=0)


def _checksum(tensor: Tensor) -> int:
    flat = tensor.to_dense().cpu().contiguous().view(-1)
    return zlib.crc32(flat.view(torch.uint8).numpy().data)
