"""Follows the step() of every torch.optim optimizer, for those who do not own the optimizer.

A table and ddp_hook work under any optimizer, yet must know when a step is taken. Whether one is
under way is read from the call stack: a flag would stay set after a step that raises.
"""

import functools
import gc
import inspect
import weakref
from collections.abc import Callable, Collection, Iterator
from types import FrameType
from typing import Any, Protocol

from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from gradwire.torch.gradients import loss_scale

# Every optimizer's step() is wrapped in this one function, which runs the hooks.
_HOOKED_STEP = Optimizer.profile_hook_step(lambda: None).__code__


class Step:
    """One call of an optimizer's step()."""

    def __init__(self, optimizer: Optimizer, scaler: GradScaler | None) -> None:
        self.optimizer = optimizer
        #: The scaler whose step() made the call.
        self.scaler = scaler

    @functools.cached_property
    def parameter_ids(self) -> set[int]:
        return ids_in(self.optimizer)

    def is_skipped(self) -> bool:
        """A scaler calls a fused or deferring optimizer even after an overflow, and tells it so."""
        return self.scaler is not None and loss_scale.step_is_skipped(self.optimizer)

    def remaining_scale(self) -> float:
        """The loss scale that is still on the gradients, for such an optimizer to take off."""
        scale = None if self.scaler is None else getattr(self.optimizer, "grad_scale", None)
        return 1.0 if scale is None else float(scale)


class Follower(Protocol):
    def before_step(self, step: Step) -> None:
        """May raise, and then nothing is updated."""

    def before_update(self, step: Step) -> None:
        """The gradients are those that the update will read: its closure, if any, has run."""

    def after_step(self, step: Step) -> None: ...


# A dictionary, so that all ranks tell their followers in one order.
_followers: "weakref.WeakKeyDictionary[Follower, None]" = weakref.WeakKeyDictionary()


def follow(follower: Follower) -> None:
    """Tells `follower` of every step while it lives. A step inside another one is not told."""
    _register_hooks()
    _followers[follower] = None


def optimizers_holding(parameter_ids: Collection[int]) -> list[Optimizer]:
    """Searches the whole heap, since PyTorch lists its optimizers nowhere. Ask only once."""
    return [
        each
        for each in gc.get_objects()
        if issubclass(type(each), Optimizer) and not ids_in(each).isdisjoint(parameter_ids)
    ]


def is_updating() -> bool:
    """Whether the caller is an optimizer's own update, and not its closure or a hook."""
    below_step = False
    for frame in _callers():
        if frame.f_code is _run_closure.__code__:
            return False
        if frame.f_code is _HOOKED_STEP:
            return below_step
        below_step |= frame.f_code.co_name == "step"
    return False


def ids_in(optimizer: Optimizer) -> set[int]:
    groups = getattr(optimizer, "param_groups", ())
    return {id(parameter) for group in groups for parameter in group["params"]}


def _callers() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None and (frame := frame.f_back) is not None:
        yield frame


def _outermost_step(optimizer: Optimizer) -> Step | None:
    depth = sum(frame.f_code is _HOOKED_STEP for frame in _callers())
    return Step(optimizer, loss_scale.calling_scaler()) if depth <= 1 else None


def _run_closure(step: Step, closure: Callable[[], Any]) -> Any:
    """Its frame marks where the update hands over to the user's code."""
    loss = closure()
    for follower in list(_followers):
        follower.before_update(step)
    return loss


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not _followers or (step := _outermost_step(optimizer)) is None:
        return None
    for follower in list(_followers):
        follower.before_step(step)
    if callable(closure := kwargs.get("closure")):
        return args, {**kwargs, "closure": functools.partial(_run_closure, step, closure)}
    if len(args) > 1 and callable(args[1]):
        return (args[0], functools.partial(_run_closure, step, args[1]), *args[2:]), kwargs
    for follower in list(_followers):
        follower.before_update(step)
    return None


# It leaves the gradients alone, so a step may be deferred in spite of it.
_before_step.gradwire_own = True  # type: ignore[attr-defined]


def _after_step(optimizer: Optimizer, *_: object) -> None:
    if _followers and (step := _outermost_step(optimizer)) is not None:
        for follower in list(_followers):
            follower.after_step(step)


@functools.cache
def _register_hooks() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
