"""Residuals in the form that torch.distributed.checkpoint needs.

It keeps one rank's copy of a plain tensor, and loads only what a new optimizer's state_dict lists
already. So each residual is listed from the start, as a DTensor with a row for each rank.
"""

import functools
import importlib
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gradwire.torch.ops import private

_PACKAGE = "torch.distributed.checkpoint"
# On a row that is being loaded: all ranks' rows, if they were saved by another number of ranks.
_SAVED_ROWS = "gradwire_saved_rows"


def is_wanted(frames: int | None = None) -> bool:
    """Whether torch.distributed.checkpoint is among the callers, or among the nearest `frames`."""
    return private.is_called_from(_PACKAGE, frames)


def as_row(own: Tensor, mesh: Any) -> Tensor:
    """The DTensor that has this rank's flat tensor at its place in the device mesh."""
    _load_leniently()
    tensors = private.dtensor_module()
    local = own.to(mesh.device_type).view(*[1] * mesh.ndim, -1)
    row: Tensor = tensors.DTensor.from_local(
        local, mesh, list(map(tensors.Shard, range(mesh.ndim)))
    )
    return row


def own_part(row: Any) -> Tensor:
    part: Tensor = row.to_local().reshape(-1)
    return part


def saved_rows(row: Tensor) -> Tensor | None:
    """What the checkpoint has in the place of a row that it could not fill."""
    return getattr(row, _SAVED_ROWS, None)


@functools.cache
def _load_leniently() -> None:
    """A checkpoint from before there was a codec, or from other ranks, must still open."""
    planner: Any = importlib.import_module(f"{_PACKAGE}.default_planner")
    plan = planner.create_default_local_load_plan

    @functools.wraps(plan)
    def plan_leniently(state: dict[str, Any], metadata: Any, *args: Any, **kwargs: Any) -> Any:
        saved: Mapping[str, Any] = metadata.state_dict_metadata
        skipped = []
        for key, row in [entry for entry in state.items() if "gradwire_" in entry[0]]:
            shape = getattr(saved.get(key), "size", None)
            if key in saved and shape == getattr(row, "shape", None):
                continue
            if shape is not None and len(shape) == row.ndim == 2 and shape[1] == row.shape[1]:
                state[key] = torch.empty(shape, device="cpu")
                setattr(row, _SAVED_ROWS, state[key])
            else:
                skipped.append(key)
        if skipped:
            warnings.warn(
                f"the checkpoint has nothing that fits {len(skipped)} of gradwire's entries, such "
                f"as '{skipped[0]}': they stay as they are, which in a new run is zero",
                stacklevel=2,
            )
        wanted = {key: value for key, value in state.items() if key not in skipped}
        return plan(wanted, metadata, *args, **kwargs)

    planner.create_default_local_load_plan = plan_leniently
