"""What DistributedOptimizer adds to the class of the optimizer that it wraps."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

import gradwire as gw
from gradwire.torch.gradients.layout import Slot
from gradwire.torch.gradients.reducer import Phase, Reducer, checked_passes
from gradwire.torch.ops import operations, private
from gradwire.torch.optim import scaling
from gradwire.torch.optim.overlap import DeferredStep
from gradwire.torch.store.table import is_anchor

RESIDUALS_KEY = "gradwire_residuals"
_Closure = Callable[[], Any]


class Distributed(Optimizer):
    """An optimizer whose step() uses the gradients of all ranks. See DistributedOptimizer."""

    def distribute(
        self,
        wrapped: Optimizer,
        reducer: Reducer,
        make_slot: Callable[[Tensor], Slot],
        deferred: DeferredStep | None,
        scaler: GradScaler | None,
    ) -> None:
        self._wrapped, self._reducer, self._make_slot = wrapped, reducer, make_slot
        self._deferred, self._scaler = deferred, scaler
        self._slots: dict[int, Slot] = {}
        self._parameter_count = 0
        self._frozen: list[Tensor] = []
        self._skipping = False
        self._adopt_parameters()

    @property
    def backward_passes_per_step(self) -> int:
        return self._reducer.passes_per_step

    def set_backward_passes_per_step(self, passes: int) -> None:
        """Changes the number of backward passes after which a gradient is sent."""
        self._reducer.passes_per_step = checked_passes(passes)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes in this block only accumulate, and do not count as passes of the step."""
        reducers = [self._reducer, *self._reducer.successors]
        before = [reducer.paused for reducer in reducers]
        for reducer in reducers:
            reducer.paused = True
        try:
            yield
        finally:
            for reducer, paused in zip(reducers, before, strict=True):
                reducer.paused = paused

    @contextlib.contextmanager
    def skip_synchronize(self) -> Iterator[None]:
        """step() in this block starts no reduction. After synchronize() it would not anyway."""
        before, self._skipping = self._skipping, True
        try:
            yield
        finally:
            self._skipping = before

    def synchronize(self) -> None:
        """Collective. Waits until the gradients are reduced, so they can be read or changed."""
        self.finish_updates()
        reducer = self._reducer
        if self._deferred is None or reducer.phase is not Phase.STEPPED or not self._any_gradient():
            self._reduce()
        reducer.hook_everything()

    def finish_updates(self) -> None:
        """Applies the updates that overlap_forward has deferred. It is not collective."""
        if self._deferred is not None:
            self._deferred.first_use.finish_all()

    def step(self, closure: _Closure | None = None) -> Any:
        """Collective. Reduces the gradients, unless synchronize() has, and updates the weights."""
        self.finish_updates()
        private.note_step_for_scheduler(self._wrapped)
        loss: Any
        if closure is not None:
            loss = super().step(lambda: self._evaluate(closure))
        elif self._deferred is not None and self._can_defer():
            loss = Optimizer.profile_hook_step(Distributed.defer)(self)
        else:
            if not self._skipping or self._reducer.in_flight():
                self._reduce()
            loss = super().step()
        self._reducer.phase = Phase.STEPPED
        return loss

    # The wrapped class runs the step hooks; this stops PyTorch from running them here as well.
    step.hooked = True  # type: ignore[attr-defined]

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        """Resets the gradients, after waiting for any that no step() has claimed."""
        self._reducer.discard()
        super().zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Collective, but does not block."""
        super().add_param_group(param_group)
        self._adopt_parameters()

    @property
    def state(self) -> Any:
        """The wrapped optimizer's state, with no update outstanding."""
        self.finish_updates()
        return vars(self)["state"]

    @state.setter
    def state(self, state: Any) -> None:
        self.finish_updates()
        vars(self)["state"] = state

    def state_dict(self) -> dict[str, Any]:
        """The wrapped optimizer's state_dict, and this rank's residuals if a codec keeps any."""
        residuals = self._reducer.residuals
        state = self.shared_state_dict()
        return {**state, RESIDUALS_KEY: residuals.state_dict()} if residuals else state

    def gather_state_dict(self) -> dict[str, Any]:
        """Collective. A state_dict with every rank's residuals, for a checkpoint in one file."""
        residuals = self._reducer.residuals
        state = self.shared_state_dict()
        return {**state, RESIDUALS_KEY: residuals.gather_state_dict()} if residuals else state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Loads what state_dict() or gather_state_dict() gave, on any number of ranks."""
        residuals, saved = self._reducer.residuals, state_dict.get(RESIDUALS_KEY)
        residuals.check(saved)
        self.load_shared_state_dict({k: v for k, v in state_dict.items() if k != RESIDUALS_KEY})
        residuals.load_state_dict(saved)

    def shared_state_dict(self) -> dict[str, Any]:
        """The state that is the same on every rank: all but the residuals."""
        self.finish_updates()
        return super().state_dict()

    def load_shared_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads what shared_state_dict() gave, and leaves the residuals alone."""
        self.finish_updates()
        super().load_state_dict(state_dict)
        # A scheduler that was built before the wrapping holds the wrapped optimizer.
        self._wrapped.state, self._wrapped.param_groups = self.state, self.param_groups

    def release_residuals(self) -> None:
        """Frees this rank's residuals. They start again from zero."""
        self.finish_updates()
        self._reducer.residuals.release()

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TypeError("a DistributedOptimizer cannot be copied or pickled: save its state_dict()")

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """GradScaler.step() asks this just before it looks for infinities in the gradients.

        That is the only chance to reduce them first, and so to have every rank decide alike.
        """
        reducer, scaler = self._reducer, self._scaler
        if reducer.phase is not Phase.REDUCED and (scaler is not None or self._any_gradient()):
            if scaler is not None and scaling.has_unscaled(scaler, self):
                raise gw.StateError("call optimizer.synchronize() before scaler.unscale_()")
            if scaler is not None and self._deferred is not None and self._can_defer():
                self.finish_updates()
                return True
            self.synchronize()
        if scaler is None and reducer.residuals:
            warnings.warn(
                "thresholds and residuals are in scaled units: pass grad_scaler= to "
                "DistributedOptimizer",
                stacklevel=3,
            )
        return bool(vars(self).get("_step_supports_amp_scaling", False))

    def _any_gradient(self) -> bool:
        return any(slot.parameter.grad is not None for slot in self._slots.values())

    def _reduce(self) -> None:
        self._adopt_parameters()
        self._reducer.synchronize()

    def _evaluate(self, closure: _Closure) -> Any:
        self._reducer.discard()
        loss = closure()
        self._reduce()
        # The line search of L-BFGS must take the same path on every rank.
        if isinstance(self, torch.optim.LBFGS) and self._reducer.is_member:
            rules, mine = self._reducer.rules, torch.as_tensor(loss).detach()
            name = f"{self._reducer.residuals.prefix}(loss)"
            return operations.allreduce(rules.group, mine, None, name, rules.op).wait()
        return loss

    def _can_defer(self) -> bool:
        # A step pre-hook may change the gradients, so it must see them reduced.
        hooked = private.has_step_pre_hooks(self)
        reducer = self._reducer
        return not (
            hooked or self._skipping or reducer.successors or reducer.phase is Phase.REDUCED
        )

    def defer(self) -> None:
        assert self._deferred is not None
        self._adopt_parameters()
        reducer, scaler = self._reducer, self._scaler
        if scaler is None or "found_inf" not in vars(self):  # which scaler.step() sets
            self._deferred.start(self, reducer.close_step(), None)
            return
        gradients = [
            (slot.parameter.grad, slot.codec.spelling.endswith("fp16"))
            for slot in self._slots.values()
            if slot.parameter.grad is not None
        ]
        overflow = scaling.would_overflow(gradients, reducer.rules.op, reducer.rules.group.size())
        closed = reducer.close_step(overflow=overflow)
        scaling.record_overflow(scaler, self, closed.census.overflowed())
        if closed.census.overflowed():
            closed.finish()
        else:
            self._deferred.start(self, closed, scaling.inverse_scale(scaler.get_scale()))

    def _adopt_parameters(self) -> None:
        """Starts reducing the parameters that have been added or unfrozen."""
        count = sum(len(group["params"]) for group in self.param_groups)
        if count == self._parameter_count and not any(map(_is_trainable, self._frozen)):
            return
        parameters = {id(p): p for group in self.param_groups for p in group["params"]}
        unknown = [p for key, p in parameters.items() if key not in self._slots]
        slots = [self._make_slot(parameter) for parameter in unknown if _is_trainable(parameter)]
        if slots:
            self._reducer.adopt(slots)
        self._slots.update({id(slot.parameter): slot for slot in slots})
        self._frozen = [parameter for parameter in unknown if not _is_trainable(parameter)]
        self._parameter_count = count


def _is_trainable(parameter: Tensor) -> bool:
    # A sharded table is trained by its store, and reads this rank's own gradient of its anchor.
    return (parameter.requires_grad or parameter.grad is not None) and not is_anchor(parameter)
