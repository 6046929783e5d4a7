"""The step of a DistributedOptimizer: it has the gradients reduced, and updates now or later."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

import gradwire as gw
from gradwire.torch.gradients import hooks, loss_scale, squares
from gradwire.torch.gradients.auto import Auto
from gradwire.torch.gradients.bucket import Rules
from gradwire.torch.gradients.limit import Clip
from gradwire.torch.gradients.reducer import Reducer
from gradwire.torch.gradients.reduction import Reduction
from gradwire.torch.ops import operations, private
from gradwire.torch.ops.tensors import result_on
from gradwire.torch.optim.overlap import DeferredStep, updates_separately
from gradwire.torch.optim.slots import Slots, is_table, parameters_of
from gradwire.torch.report.meter import Meter

Closure = Callable[[], Any]

_HOOKED = "a hook before the optimizer's step may read the gradients"


class Stepper:
    """Holds no reference to its optimizer, so that deleting that one ends the hooks at once."""

    def __init__(
        self, wrapped: Optimizer, rules: Rules, slots: Slots, passes: int, model: nn.Module | None
    ) -> None:
        """With a `model`, updates overlap its next forward pass."""
        self.wrapped, self._slots = wrapped, slots
        clipping = "" if rules.limit is None else rules.limit.add(self)
        self.reducer = Reducer(rules, slots.changed, passes, clipping)
        self._clip: Clip | None = None
        self._clipped: Reduction | None = None
        self._deferred: DeferredStep | None = None
        self._unscale: tuple[Reduction, Tensor] | None = None
        self._has_just_deferred = self._is_promised = False
        self._overlap_off: str | None = None
        self.meter = Meter(rules.group, f"{self.reducer.residuals.prefix}(report)")
        self.reducer.on_pass = self.meter.before_pass
        self.reducer.on_join.append(self.meter.before_join)
        self._never_defers = "overlap_forward was not given" if model is None else None
        if model is not None and not updates_separately(wrapped):
            self._never_defers = (
                f"{type(wrapped).__name__} cannot update a few parameters at a time"
            )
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

    def find_auto(self) -> Auto | None:
        """It is made when a parameter first asks for it, which one that is unfrozen may do late."""
        slots, rules = self._slots, self.reducer.rules
        if slots.auto is None and slots.has_auto and rules.group.rank() >= 0:
            name = f"{self.reducer.residuals.prefix}(auto)"
            slots.auto = Auto(rules.group, name, overlaps=self.defers)
            self.reducer.on_join.append(slots.auto.before_join)
        return slots.auto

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
        self._end_turn()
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
        if closure is not None and self.defers and not _is_hooked(optimizer):
            with torch.enable_grad():  # such an optimizer would call it once, and first
                loss = closure()
            self.step(optimizer, update, None)
            return loss
        loss = None
        if not self._wait_or_defer(optimizer, closure):
            loss = (
                update() if closure is None else update(lambda: self._evaluate(optimizer, closure))
            )
            self._end_step(optimizer)
        self._time_step(optimizer)
        return loss

    @private.never_compiled
    def _time_step(self, optimizer: Optimizer) -> None:
        self.meter.end_step(self._overlap_off, lambda: parameters_of(optimizer))

    @private.never_compiled
    def _wait_or_defer(self, optimizer: Optimizer, closure: Closure | None) -> bool:
        """Returns whether the step is deferred. Nothing changes before the waits are over."""
        self._require_true_units()
        self.finish_updates()
        self._has_just_deferred = False
        private.note_step_for_scheduler(self.wrapped)
        reductions = self._reduce_for_step() if closure is None else []
        self.reducer.check_replicas()
        self.reducer.rules.starvation.count_step(optimizer, self.reducer.residuals.own)
        if (auto := self.find_auto()) is not None:
            auto.before_step()
        if closure is not None:
            self._overlap_off = self._never_defers or _HOOKED
            return False
        clip = self._find_clip(loss_scale.calling_scaler())
        reduction, unscale = self.reducer.reduction, None
        if self._unscale is not None and self._unscale[0] is reduction:
            unscale = self._unscale[1]
        self._overlap_off = self._obstacle(optimizer) if unscale is None else None
        if reduction is None or not self.defers or self._overlap_off:
            _finish(reductions)
            if clip is not None:
                clip.apply(parameters_of(optimizer))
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
        clip = self._find_clip(scaler)
        reduction, scale = self.reducer.reduction, loss_scale.of(self.reducer.rules.scaler)
        if self._unscale is not None and self._unscale[0] is reduction:
            return  # an interrupted step is being taken again
        if self.defers and not self.reducer.lost and reduction is not None and scale is not None:
            # These need the unscaled values now.
            unsure = has_unscaled or _is_hooked(optimizer) or self._slots.has_tables
            if not reduction.may_overflow(unsure=unsure or (clip is not None and clip.skips_step)):
                self._unscale = reduction, scale.double().reciprocal().float()
                private.declare_unscaled_and_finite(scaler, optimizer)
                return
        _finish(reductions)

    def squared_norm(self, scaler: GradScaler | None, counted: set[int]) -> Tensor:
        """For the limit, which may ask at the step of another optimizer."""
        if (optimizer := self._slots.optimizer) is None:
            return squares.added([])
        self.finish_updates()
        reductions, own = self._reduce_for_step(), self.reducer.reduction
        listed = {id(p): p for p in parameters_of(optimizer) if id(p) not in counted}
        counted.update(listed)
        scale = remaining = loss_scale.value_of(scaler)
        if scaler is not None and private.has_unscaled(scaler, optimizer):
            remaining = 1.0
        terms = []
        if own is not None:
            terms.append(own.squared_norm(scale, remaining))
            for bucket in own.transfers:
                for parameter in bucket.parameters:
                    listed.pop(id(parameter), None)
        if listed:  # tables, what a newer optimizer reduces, and all on a rank that works alone
            _finish([each for each in reductions if each is not own])
            terms.append(squares.of_parameters(listed.values()) / remaining**2)
        return squares.added(terms)

    def describe(self) -> str:
        return f"the {type(self.wrapped).__name__} of '{self._slots.first_name()}'"

    def coming_clip(self, optimizer: Optimizer) -> Clip | None:
        """It waits only for the norm. The step applies the clip, or else the next backward pass."""
        self.finish_updates()
        self._reduce_for_step()
        if self.reducer.reduction is None or (clip := self._find_clip(None)) is None:
            return None
        self._is_promised = True
        if not clip.skips_step:  # or the scaler must still find the infinity
            self.reducer.before_next_pass = functools.partial(clip.apply, parameters_of(optimizer))
        return clip

    def _find_clip(self, scaler: GradScaler | None) -> Clip | None:
        rules = self.reducer.rules
        if self._is_promised and self._clipped is self.reducer.reduction:
            return self._clip
        if rules.limit is not None:
            if self._clipped is not self.reducer.reduction:  # a scaler has skipped that step
                self._end_turn()
            self._clip = rules.limit.clip_for(self, scaler or rules.scaler)
            self._clipped = self.reducer.reduction
        return self._clip

    def _end_turn(self) -> None:
        self._clip = self._clipped = self.reducer.before_next_pass = None
        self._is_promised = False
        if (limit := self.reducer.rules.limit) is not None:
            limit.end_turn(self)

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
        if (clip := self._find_clip(None)) is not None:
            clip.apply(parameters_of(optimizer))
        # The line search of L-BFGS must take the same path on every rank.
        rules = self.reducer.rules
        if isinstance(optimizer, torch.optim.LBFGS) and rules.group.rank() >= 0:
            mine, name = torch.as_tensor(loss).detach(), f"{self.reducer.residuals.prefix}(loss)"
            return result_on(
                mine.device, operations.allreduce(rules.group, mine, None, name, rules.op)
            )
        return loss

    def _obstacle(self, optimizer: Optimizer) -> str | None:
        """Why this step cannot be deferred."""
        reduction, clip = self.reducer.reduction, self._clip
        if not self.defers or reduction is None:
            return self._never_defers
        if self.reducer.lost:
            return "a newer optimizer has taken some of its parameters"
        if reduction.is_finished:
            return (
                "the gradients were read before step(), as by clip_grad_norm_, synchronize() or a "
                "GradScaler; max_grad_norm= and grad_scaler= keep it"
            )
        if clip is not None and clip.skips_step:
            return "the gradients were not finite"
        return _HOOKED if clip is not None and _is_hooked(optimizer) else None

    def _defer(self, optimizer: Optimizer, reduction: Reduction, unscale: Tensor | None) -> None:
        def commit() -> None:
            self._end_step(optimizer)
            self._has_just_deferred = True

        assert self._deferred is not None
        if self._clip is not None and self._slots.has_tables:  # their store updates them now
            self._clip.apply(filter(is_table, parameters_of(optimizer)))
        order = self.reducer.order
        if not self._deferred.start(optimizer, reduction, order, unscale, self._clip, commit):
            self._overlap_off = (
                "other tensors share the memory of most weights or gradients, as a kept "
                "state_dict() does, or compiled code takes them from outside their modules"
            )

    @private.never_compiled
    def _end_step(self, optimizer: Optimizer) -> None:
        self._unscale = None
        reducers, weight = self._reducers(), 1.0
        # Each of these waits for a GPU, and matters only to residuals.
        has_residuals = any(reducer.residuals for reducer in reducers)
        taken = not (has_residuals and loss_scale.step_is_skipped(optimizer))
        if has_residuals and self._clip is not None:
            weight = self._clip.weight()
        for reducer in reducers:
            reducer.end_step(taken=taken, weight=weight)
        if self._slots.auto is not None:
            self._slots.auto.after_step(weight * taken)
        self._end_turn()


def _is_hooked(optimizer: Optimizer) -> bool:
    """Whether a hook of the script's own may look at the gradients as the update would."""
    return any(not hasattr(hook, "gradwire_own") for hook in private.step_pre_hooks(optimizer))


def _finish(reductions: list[Reduction]) -> None:
    for reduction in reductions:
        reduction.finish_all()
