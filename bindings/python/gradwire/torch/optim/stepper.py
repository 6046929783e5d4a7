"""The step of a DistributedOptimizer: it has the gradients reduced, and updates now or later."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

import gradwire as gw
from gradwire.torch.gradients import hooks, loss_scale
from gradwire.torch.gradients.bucket import Rules
from gradwire.torch.gradients.reducer import Reducer
from gradwire.torch.gradients.reduction import Reduction
from gradwire.torch.ops import operations, private
from gradwire.torch.ops.tensors import result_on
from gradwire.torch.optim.overlap import DeferredStep, updates_separately
from gradwire.torch.optim.slots import Slots, parameters_of

Closure = Callable[[], Any]


class Stepper:
    """Holds no reference to its optimizer, so that deleting that one ends the hooks at once."""

    def __init__(
        self, wrapped: Optimizer, rules: Rules, slots: Slots, passes: int, model: nn.Module | None
    ) -> None:
        """With a `model`, updates overlap its next forward pass."""
        self.wrapped, self._slots = wrapped, slots
        self.reducer = Reducer(rules, slots.changed, passes)
        self._deferred: DeferredStep | None = None
        self._unscale: tuple[Reduction, Tensor] | None = None
        self._has_just_deferred = False
        if model is not None and not updates_separately(wrapped):
            warnings.warn(
                f"{type(wrapped).__name__} will update in step(), with no overlap. If it treats "
                "each parameter on its own, set its `updates_parameters_separately = True`",
                stacklevel=4,
            )
        elif model is not None and rules.group.rank() >= 0 and rules.group.size() > 1:
            self._deferred = DeferredStep(type(wrapped), model)
            self.reducer.first_use = self._deferred.first_use

    @property
    def defers(self) -> bool:
        return self._deferred is not None

    def finish_updates(self) -> None:
        for reducer in self._reducers():
            if reducer.first_use is not None:
                reducer.first_use.finish_all()

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for reducer in self._reducers():
                stack.enter_context(reducer.accumulation.paused())
            yield

    @private.never_compiled
    def before_zeroing(self) -> None:
        self._has_just_deferred = False
        own, *others = self._reducers()
        own.drop()
        for reducer in others:
            reducer.reopen()

    @private.never_compiled
    def synchronize(self, optimizer: Optimizer) -> None:
        self.finish_updates()
        is_after_step = self._has_just_deferred and not self.reducer.accumulation.is_unused
        if not (is_after_step and any(p.grad is not None for p in parameters_of(optimizer))):
            _finish(self._reduce())

    def step(
        self, optimizer: Optimizer, update: Callable[..., Any], closure: Closure | None
    ) -> Any:
        """`update` is the wrapped class's step(), and the only part that a script can compile."""
        if self._wait_or_defer(optimizer, closure):
            return None
        loss = update() if closure is None else update(lambda: self._evaluate(optimizer, closure))
        self._end_step(optimizer)
        return loss

    @private.never_compiled
    def _wait_or_defer(self, optimizer: Optimizer, closure: Closure | None) -> bool:
        """Returns whether the step is deferred. Nothing changes before the waits are over."""
        self._require_true_units()
        self.finish_updates()
        self._has_just_deferred = False
        private.note_step_for_scheduler(self.wrapped)
        reductions = self._reduce_for_step() if closure is None else []
        self.reducer.check_replicas()
        reduction, unscale = self.reducer.reduction, None
        if self._unscale is not None and self._unscale[0] is reduction:
            unscale = self._unscale[1]
        if reduction is None or (
            unscale is None and (closure is not None or not self._may_defer())
        ):
            _finish(reductions)
            return False
        Optimizer.profile_hook_step(lambda _: self._defer(optimizer, reduction, unscale))(optimizer)
        return True

    def _require_true_units(self) -> None:
        is_untold = self._slots.needs_true_units and self.reducer.rules.scaler is None
        if is_untold and loss_scale.calling_scaler() is not None:
            raise gw.StateError(
                "the codec has met gradients that a GradScaler has scaled: pass that scaler to "
                "DistributedOptimizer as grad_scaler="
            )

    def before_scaler_looks(self, optimizer: Optimizer, scaler: GradScaler) -> None:
        """All ranks must find the same infinities, so the scaler may see only reduced gradients."""
        self._require_true_units()
        self.finish_updates()
        has_unscaled = private.has_unscaled(scaler, optimizer)
        if has_unscaled and self.reducer.accumulation.is_local:
            _finish(self._reduce())
            raise gw.StateError(
                "these gradients were not reduced yet: call optimizer.synchronize() before "
                "scaler.unscale_()"
            )
        reductions = self._reduce_for_step()
        reduction, scale = self.reducer.reduction, loss_scale.of(self.reducer.rules.scaler)
        if self._unscale is not None and self._unscale[0] is reduction:
            return  # an interrupted step is being taken again
        if self.defers and not self.reducer.lost and reduction is not None and scale is not None:
            # These need the unscaled values now.
            hooked = any(not hasattr(h, "gradwire_own") for h in private.step_pre_hooks(optimizer))
            unsure = has_unscaled or hooked or self._slots.has_tables
            name = f"{self.reducer.residuals.prefix}(overflow)"
            if not reduction.may_overflow(name, unsure=unsure):
                self._unscale = reduction, scale.double().reciprocal().float()
                private.declare_unscaled_and_finite(scaler, optimizer)
                return
        _finish(reductions)

    def _reducers(self) -> list[Reducer]:
        """This optimizer's, and those of newer ones that share some of its parameters."""
        owners = dict.fromkeys(hooks.owner_of(s.parameter) for s in self.reducer.lost.values())
        return [self.reducer, *(owner for owner in owners if isinstance(owner, Reducer))]

    def _reduce(self) -> list[Reduction]:
        started = [reducer.reduce() for reducer in self._reducers()]
        return [reduction for reduction in started if reduction is not None]

    def _reduce_for_step(self) -> list[Reduction]:
        for slot in self.reducer.lost.values():
            owner = hooks.owner_of(slot.parameter)
            if owner is not None and not owner.averages_gradients:
                raise gw.StateError(
                    f"a {type(owner).__name__} has taken the parameter '{slot.name}' over from "
                    "this optimizer: step that one, or build a new DistributedOptimizer"
                )
        edited = self.reducer.edited_too_early()
        reductions = self._reduce()
        if edited is not None:
            _finish(reductions)
            raise gw.StateError(
                f"the gradient of '{edited}' was changed before the ranks averaged it, with fewer "
                "passes than backward_passes_per_step: call optimizer.synchronize() first"
            )
        return reductions

    def _evaluate(self, optimizer: Optimizer, closure: Closure) -> Any:
        loss = closure()
        _finish(self._reduce_for_step())
        # The line search of L-BFGS must take the same path on every rank.
        rules = self.reducer.rules
        if isinstance(optimizer, torch.optim.LBFGS) and rules.group.rank() >= 0:
            mine, name = torch.as_tensor(loss).detach(), f"{self.reducer.residuals.prefix}(loss)"
            return result_on(
                mine.device, operations.allreduce(rules.group, mine, None, name, rules.op)
            )
        return loss

    def _may_defer(self) -> bool:
        reduction = self.reducer.reduction
        is_in_flight = reduction is not None and not reduction.is_finished
        return self.defers and is_in_flight and not self.reducer.lost

    def _defer(self, optimizer: Optimizer, reduction: Reduction, unscale: Tensor | None) -> None:
        def commit() -> None:
            self._end_step(optimizer)
            self._has_just_deferred = True

        assert self._deferred is not None
        self._deferred.start(optimizer, reduction, self.reducer.order, unscale, commit)

    @private.never_compiled
    def _end_step(self, optimizer: Optimizer) -> None:
        self._unscale = None
        for reducer in self._reducers():
            reducer.end_step(
                taken=not (reducer.residuals and loss_scale.step_is_skipped(optimizer))
            )


def _finish(reductions: list[Reduction]) -> None:
    for reduction in reductions:
        reduction.finish_all()
