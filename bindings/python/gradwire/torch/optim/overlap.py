"""Applies an optimizer's step a few parameters at a time, each just before it is next used."""

import inspect
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

import gradwire as gw
from gradwire.handle import Handle
from gradwire.torch.gradients.first_use import FirstUse
from gradwire.torch.gradients.reducer import Round
from gradwire.torch.gradients.use_order import UseOrder


@dataclass(slots=True)
class _Update:
    handle: Handle[object]
    gradient: Tensor
    group: int


class DeferredStep:
    """Runs the unmodified step() of `base` on stand-ins that hold only some of the parameters."""

    def __init__(self, base: type[Optimizer], order: UseOrder) -> None:
        self._base, self._order = base, order
        # PyTorch wraps step() to run the step hooks, which are due once a step and not per batch.
        self._step: Callable[[Optimizer], object] = inspect.unwrap(
            base.step, stop=lambda function: not getattr(function, "hooked", False)
        )
        self.first_use = FirstUse(self._is_ready, self._apply)
        self._updates: dict[int, _Update] = {}
        self._round: Round | None = None
        self._attributes: dict[str, Any] = {}
        self._options: list[dict[str, Any]] = []
        self._unscale: Tensor | None = None

    def start(self, optimizer: Optimizer, closed: Round, unscale: Tensor | None) -> None:
        """Defers the step that `closed` holds the gradients of, to be multiplied by `unscale`."""
        self._round, self._unscale = closed, unscale
        self._attributes = {
            name: OrderedDict() if name.endswith("_hooks") else value
            for name, value in vars(optimizer).items()
            if name not in ("step", "grad_scale", "found_inf")
        }
        # A scheduler will have changed the learning rate by the time that the update runs.
        self._options = [
            {key: _snapshot(value) for key, value in group.items() if key != "params"}
            for group in optimizer.param_groups
        ]
        groups = {id(p): i for i, each in enumerate(optimizer.param_groups) for p in each["params"]}
        pending = []
        for handle, parameters, gradients in closed.parts:
            for parameter, gradient in zip(parameters, gradients, strict=True):
                if gradient is not None and id(parameter) in groups:
                    self._updates[id(parameter)] = _Update(handle, gradient, groups[id(parameter)])
                    pending.append(parameter)
        self.first_use.watch(self._order.sorted(pending))

    def _is_ready(self, parameter: Tensor) -> bool:
        return self._updates[id(parameter)].handle.done()

    def _apply(self, parameters: list[Tensor]) -> None:
        updates = [self._updates.pop(id(parameter)) for parameter in parameters]
        closed = self._round
        if not self._updates:
            self._round = None
        if closed is not None:
            closed.census.wait()
        members: dict[int, list[Tensor]] = {}
        for parameter, update in zip(parameters, updates, strict=True):
            update.handle.wait()
            if self._unscale is not None:
                update.gradient.mul_(self._unscale)
            members.setdefault(update.group, []).append(parameter)

        since_set = [parameter.grad for parameter in parameters]
        try:
            for parameter, update in zip(parameters, updates, strict=True):
                parameter.grad = update.gradient
            self._step_on(members)
        finally:
            for parameter, gradient in zip(parameters, since_set, strict=True):
                parameter.grad = gradient

    def _step_on(self, members: dict[int, list[Tensor]]) -> None:
        groups = [{**self._options[index], "params": each} for index, each in members.items()]
        stand_in = object.__new__(self._base)
        vars(stand_in).update(self._attributes, param_groups=groups)
        self._step(stand_in)

        kept = [(self._options[index], group) for index, group in zip(members, groups, strict=True)]
        for before, after in [(self._attributes, vars(stand_in)), *kept]:
            for key, value in after.items():
                is_ours = key in ("params", "param_groups") or key.startswith("_warned")
                if not is_ours and before.get(key) is not value:
                    raise gw.StateError(
                        f"{self._base.__name__}.step() keeps '{key}' across parameters, so it "
                        "cannot update them one by one: train it without overlap_forward"
                    )


def _snapshot(option: Any) -> Any:
    if isinstance(option, torch.Tensor):
        return option.clone()
    return type(option)(map(_snapshot, option)) if type(option) in (tuple, list) else option
