"""Stops a trainer in which each rank of a job would train alone, at its optimizer's first step."""

import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

import gradwire as gw
from gradwire.torch.gradients import hooks
from gradwire.torch.optim.slots import parameters_of
from gradwire.torch.optim.wrapping import Wrapper

_ACCELERATE = (
    "import Accelerator from gradwire.accelerate, or Trainer from gradwire.transformers",
    lambda wrapper: wrapper.accelerator_state.num_processes,
)
_LIGHTNING = (
    "pass strategy=gradwire.lightning.GradwireStrategy() to the Trainer",
    lambda strategy: strategy.world_size,
)
#: The classes through which trainers step, each with its cure and the ranks that it knows of.
_STEPPERS: dict[tuple[str, str], tuple[str, Callable[[Any], int]]] = {
    ("accelerate.optimizer", "AcceleratedOptimizer"): _ACCELERATE,
    ("lightning.pytorch.strategies", "Strategy"): _LIGHTNING,
    ("pytorch_lightning.strategies", "Strategy"): _LIGHTNING,
}

_seen: weakref.WeakSet[Optimizer] = weakref.WeakSet()
#: Models that a plugin has taken in DDP's place, so that only gradwire's optimizers average them.
without_ddp: weakref.WeakSet[nn.Module] = weakref.WeakSet()
#: The plain optimizers in whose place a plugin has put gradwire's.
replaced: weakref.WeakSet[Optimizer] = weakref.WeakSet()


@functools.cache
def watch_steps() -> None:
    _before_step.gradwire_own = True  # type: ignore[attr-defined]
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: Optimizer, *_: object) -> None:
    if torch.compiler.is_compiling() or optimizer in _seen or not gw.is_initialized():
        return
    if gw.size() > 1 and not isinstance(optimizer, Wrapper):
        _require_company(optimizer)
    _seen.add(optimizer)


def _require_company(optimizer: Optimizer) -> None:
    trained = [each for each in parameters_of(optimizer) if each.requires_grad]
    if optimizer not in replaced and any(map(hooks.owner_of, trained)):
        return
    unaveraged = {id(each) for model in without_ddp for each in model.parameters()}
    if optimizer in replaced or not unaveraged.isdisjoint(map(id, trained)):
        raise gw.StateError(
            f"this {type(optimizer).__name__} would train each rank alone, as gradwire averages "
            "gradients through the optimizer: step the one that the trainer has prepared"
        )
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if not frame.f_code.co_name.endswith("step"):
            continue  # to read a frame's variables is to keep their values alive
        for (module, name), (cure, count_ranks) in _STEPPERS.items():
            caller, kind = frame.f_locals.get("self"), getattr(sys.modules.get(module), name, ())
            if isinstance(caller, kind) and count_ranks(caller) == 1:
                raise gw.StateError(
                    f"this trainer knows of no other rank, so each of the job's {gw.size()} would "
                    f"train alone: {cure}"
                )
