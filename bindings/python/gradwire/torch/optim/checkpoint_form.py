"""An optimizer's state_dict for torch.distributed.checkpoint, which drops all but its two parts.

A residual goes into its parameter's state, and the level of `auto` into the first group.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

import gradwire as gw
from gradwire.torch.gradients import by_rank
from gradwire.torch.gradients.residuals import Residuals

_RESIDUAL, _LEVEL = "gradwire_residual", "gradwire_auto_level"


def pack(
    optimizer: Optimizer, state: Mapping[str, Any], residuals: Residuals, level: int | None
) -> dict[str, Any]:
    if not dist.is_initialized() or dist.get_world_size() != residuals.group.size():
        raise gw.StateError(
            "torch.distributed.checkpoint can hold residuals only of an optimizer over all of its "
            "ranks: call hvd.init_process_group(), or save the state_dict() with torch.save()"
        )
    own, names = residuals.own(), residuals.names_by_id()
    parameters = _parameters(optimizer)
    mesh = DeviceMesh.from_group(dist.group.WORLD, parameters[0].device.type)  # type: ignore[arg-type]
    states = {index: dict(state["state"].get(index, {})) for index in range(len(parameters))}
    for index, parameter in enumerate(parameters):
        if (name := names.get(id(parameter))) is not None:
            flat = own[name] if name in own else torch.zeros(parameter.numel(), dtype=torch.float32)
            states[index][_RESIDUAL] = by_rank.as_row(flat, mesh)
    groups = [dict(group) for group in state["param_groups"]]
    if level is not None:
        groups[0][_LEVEL] = level
    return {**state, "state": states, "param_groups": groups}


def is_packed(state: Mapping[str, Any]) -> bool:
    return any(
        isinstance(each, dict) and _RESIDUAL in each for each in state.get("state", {}).values()
    )


def unpack(
    optimizer: Optimizer, state: Mapping[str, Any], residuals: Residuals
) -> tuple[dict[str, Any], dict[str, Any], int]:
    """Returns the wrapped optimizer's state_dict, that of the residuals, and the level."""
    groups = [dict(group) for group in state["param_groups"]]
    states = {key: dict(each) for key, each in state["state"].items()}
    keys = [key for group in groups for key in group["params"]]
    names = residuals.names_by_id()
    rows = {
        names.get(id(parameter), str(key)): states[key].pop(_RESIDUAL)
        for key, parameter in zip(keys, _parameters(optimizer), strict=False)
        if _RESIDUAL in states.get(key, ())
    }
    # One that was saved whole is a plain tensor.
    is_plain = {name: not hasattr(row, "to_local") for name, row in rows.items()}
    wholes = {
        name: row if is_plain[name] else by_rank.saved_rows(row) for name, row in rows.items()
    }
    gathered = {name: whole for name, whole in wholes.items() if whole is not None}
    if gathered:
        ranks = zip(*gathered.values(), strict=True)
        saved = {"gathered": [dict(zip(gathered, each, strict=True)) for each in ranks]}
    else:
        saved = residuals.own_state_dict(
            {name: by_rank.own_part(row) for name, row in rows.items()}
        )
    level = groups[0].pop(_LEVEL, 0)
    states = {key: each for key, each in states.items() if each}
    return {**state, "state": states, "param_groups": groups}, saved, level


def _parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
