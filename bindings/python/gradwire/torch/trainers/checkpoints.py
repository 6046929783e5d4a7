"""Puts what each rank has of its own into the one optimizer state that a trainer saves."""

import io
from typing import Any

import torch

import gradwire as gw
from gradwire.torch.ops import operations
from gradwire.torch.optim.local.optimizer import Local
from gradwire.torch.trainers.optimizers import Ours


def whole_state_dict(optimizer: Ours, *, saves: bool) -> dict[str, Any]:
    """Collective. For a rank that `saves`, a state from which all resume with the same bits.

    Any other gets an empty one.
    """
    # If some rank never comes, the report of the stall quotes this name.
    name = "a checkpoint, which every rank must ask for under a codec or local steps"
    savers = operations.gather_numbers(gw.world, [saves], name).wait()
    if isinstance(optimizer, Local):
        optimizer.synchronize()
    with io.BytesIO() as file:
        torch.save(optimizer.own_share(), file)
        share = torch.frombuffer(bytearray(file.getbuffer()), dtype=torch.uint8)
    splits = [len(share) * is_saver for (is_saver,) in savers]
    sent = operations.alltoall(gw.world, share.repeat(sum(splits) // len(share)), splits)
    parts = sent.wait().split_with_sizes(sent.received_splits())
    if not saves:
        return {}
    files = [io.BytesIO(part.numpy().data) for part in parts]
    return optimizer.state_dict_with([torch.load(f, "cpu", weights_only=True) for f in files])
