"""Applies an optimizer's step a few parameters at a time, each just before it is next used."""

import inspect
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradwire.torch.gradients.first_use import FirstUse
from gradwire.torch.gradients.limit import Clip
from gradwire.torch.gradients.reduction import Reduction
from gradwire.torch.gradients.transfer import Transfer
from gradwire.torch.gradients.use_order import UseOrder


def updates_separately(optimizer: Optimizer) -> bool:
    """Whether step() on some of the parameters does to them just what step() on all would.

    That cannot be seen from outside: another step() may take a norm over all parameters, count its
    calls, step an inner optimizer or run collectives.
    """
    is_stock = _bare_step(type(optimizer)).__module__.startswith("torch.optim.")
    return bool(getattr(optimizer, "updates_parameters_separately", is_stock))


@dataclass(slots=True)
class _Update:
    transfer: Transfer
    gradient: Tensor | None
    group: int
    unscale: Tensor | None


class DeferredStep:
    """Runs the unmodified step() of `base` on stand-ins that hold only some of the parameters."""

    def __init__(self, base: type[Optimizer], model: nn.Module) -> None:
        self._updates = _Updates(base)
        self.first_use = FirstUse(
            model, self._updates.is_ready, self._updates.wait, self._updates.apply
        )

    def start(
        self,
        optimizer: Optimizer,
        reduction: Reduction,
        order: UseOrder,
        unscale: Tensor | None,
        clip: Clip | None,
        commit: Callable[[], None],
    ) -> bool:
        """Defers the step on the reduction's gradients, and their unscaling and clipping.

        Returns whether most of the elements could wait.
        """
        parameters = self._updates.prepare(optimizer, reduction, unscale, clip)
        aliased = [p for each in reduction.transfers if each.is_aliased() for p in each.parameters]
        updated = self.first_use.watch(order.sorted(parameters), commit, aliased)
        return not updated or 2 * sum(each.numel() for each in updated) < sum(
            each.numel() for each in parameters
        )


class _Updates:
    def __init__(self, base: type[Optimizer]) -> None:
        self._base, self._step = base, _bare_step(base)
        self._updates: dict[int, _Update] = {}
        self._reduction: Reduction | None = None
        self._clip: Clip | None = None
        self._attributes: dict[str, Any] = {}
        self._options: list[dict[str, Any]] = []

    def prepare(
        self, optimizer: Optimizer, reduction: Reduction, unscale: Tensor | None, clip: Clip | None
    ) -> list[Tensor]:
        """Notes all that the updates will need, and returns the parameters that have one."""
        self._reduction, self._clip = reduction, clip
        self._attributes = {
            name: OrderedDict() if name.endswith("_hooks") else value
            for name, value in vars(optimizer).items()
            if name not in ("step", "grad_scale", "found_inf", "_gradwire")
        }
        # A scheduler will have changed the learning rate by the time that the update runs.
        self._options = [
            {key: _snapshot(value) for key, value in group.items() if key != "params"}
            for group in optimizer.param_groups
        ]
        groups = {id(p): i for i, each in enumerate(optimizer.param_groups) for p in each["params"]}
        self._updates, parameters = {}, []
        for bucket, transfer in reduction.transfers.items():
            for parameter in bucket.parameters:
                if (gradient := parameter.grad) is not None:
                    key = id(parameter)
                    self._updates[key] = _Update(transfer, gradient, groups[key], unscale)
                    parameters.append(parameter)
        return parameters

    def is_ready(self, parameter: Tensor) -> bool:
        return self._updates[id(parameter)].transfer.done()

    def wait(self, parameters: list[Tensor]) -> None:
        assert self._reduction is not None
        self._reduction.wait(dict.fromkeys(self._updates[id(p)].transfer for p in parameters))

    def apply(self, parameters: list[Tensor]) -> None:
        updates = [self._updates[id(parameter)] for parameter in parameters]
        members: dict[int, list[Tensor]] = {}
        for parameter, update in zip(parameters, updates, strict=True):
            update.transfer.deliver()
            if update.unscale is not None and update.gradient is not None:
                update.gradient.mul_(update.unscale.to(update.gradient.device))
                update.unscale = None
            members.setdefault(update.group, []).append(parameter)
        if not members:
            return
        if self._clip is not None:
            pairs = zip(parameters, updates, strict=True)
            self._clip.multiply(
                [(p, each.gradient) for p, each in pairs if each.gradient is not None]
            )

        stand_in = object.__new__(self._base)
        groups = [{**self._options[index], "params": each} for index, each in members.items()]
        vars(stand_in).update(self._attributes, param_groups=groups)
        since_set = [parameter.grad for parameter in parameters]
        try:
            for parameter, update in zip(parameters, updates, strict=True):
                parameter.grad = update.gradient
            self._step(stand_in)
        finally:
            for parameter, gradient in zip(parameters, since_set, strict=True):
                parameter.grad = gradient
        for update in updates:
            update.gradient = None


def _bare_step(base: type[Optimizer]) -> Callable[[Optimizer], object]:
    """PyTorch wraps step() to run the step hooks, which are due once a step and not per batch."""
    step = inspect.unwrap(base.step, stop=lambda function: not getattr(function, "hooked", False))
    return cast("Callable[[Optimizer], object]", step)


def _snapshot(option: Any) -> Any:
    if isinstance(option, torch.Tensor):
        return option.clone()
    return type(option)(map(_snapshot, option)) if type(option) in (tuple, list) else option
