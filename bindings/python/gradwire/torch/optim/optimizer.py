"""What DistributedOptimizer adds to the class of the optimizer that it wraps."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import nn
from torch.optim import Optimizer

from gradwire.torch.gradients import by_rank, limit, loss_scale
from gradwire.torch.gradients.accumulation import checked_passes
from gradwire.torch.gradients.bucket import Rules
from gradwire.torch.gradients.residuals import Residuals, holds_anything
from gradwire.torch.ops import private
from gradwire.torch.optim import checkpoint_form
from gradwire.torch.optim.slots import Slots
from gradwire.torch.optim.stepper import Closure, Stepper
from gradwire.torch.optim.wrapping import Wrapper, wrap

RESIDUALS_KEY = "gradwire_residuals"
AUTO_KEY = "gradwire_auto_level"


class Distributed(Wrapper[Stepper]):
    """An optimizer whose step() uses the gradients of all ranks. See DistributedOptimizer."""

    @property
    def backward_passes_per_step(self) -> int:
        return self._gradwire.helper.reducer.accumulation.passes_per_step

    def set_backward_passes_per_step(self, passes: int) -> None:
        """Changes the number of backward passes after which the gradients are reduced."""
        self._gradwire.helper.reducer.accumulation.passes_per_step = checked_passes(passes)

    def no_sync(self) -> AbstractContextManager[None]:
        """Backward passes in this block only accumulate, and do not count as passes of the step."""
        return self._gradwire.helper.no_sync()

    def skip_synchronize(self) -> AbstractContextManager[None]:
        """Horovod needs this around a step() that follows synchronize(). Here it does nothing."""
        return contextlib.nullcontext()

    def synchronize(self) -> None:
        """Waits for the reduced gradients. It is collective if backward() has left them local."""
        self._gradwire.helper.synchronize(self._real)

    def finish_updates(self) -> None:
        """Applies the updates that overlap_forward has deferred. It is not collective."""
        self._gradwire.helper.finish_updates()

    def grad_norm(self) -> float:
        """The last step's L2 norm of the averaged gradient, before max_grad_norm clipped it."""
        return limit.grad_norm(self._gradwire.helper.reducer.rules.limit)

    def coming_clip(self) -> limit.Clip | None:
        """Collective. What max_grad_norm will do in the next step, for a plugin to tighten."""
        return self._gradwire.helper.coming_clip(self._real)

    def step(self, closure: Closure | None = None, **options: Any) -> Any:
        """Collective. Updates the weights from the reduced gradients."""
        real = self._real
        update = functools.partial(super(Distributed, real).step, **options)
        if by_rank.is_wanted(frames=5):  # it makes the state with a step of rate 0 on zeros
            return update()
        return self._gradwire.helper.step(real, update, closure)

    # The wrapped class runs the step hooks; this stops PyTorch from running them here as well.
    step.hooked = True  # type: ignore[attr-defined]

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        """Resets the gradients. Passes that no step() has used leave no trace."""
        self._gradwire.helper.before_zeroing()
        super(Distributed, self._real).zero_grad(*args, **kwargs)

    def state_dict(self) -> dict[str, Any]:
        """The wrapped optimizer's, with all ranks' residuals. One rank may call it alone."""
        state, residuals = self._own_state_dict(), self._residuals
        if residuals and by_rank.is_wanted():
            auto = self._gradwire.helper.find_auto()
            return checkpoint_form.pack(self, state, residuals, auto.level if auto else None)
        return self._with(state, residuals.state_dict()) if residuals else state

    def gather_state_dict(self) -> dict[str, Any]:
        """Collective. The first rank's has every rank's residuals apart, not summed."""
        state, residuals = self._own_state_dict(), self._residuals
        return self._with(state, residuals.gather_state_dict()) if residuals else state

    @property
    def has_own_share(self) -> bool:
        return bool(self._residuals)

    def own_share(self) -> dict[str, Any]:
        """What only this rank has."""
        return self._residuals.own()

    def state_dict_with(self, shares: Sequence[dict[str, Any]]) -> dict[str, Any]:
        """As gather_state_dict() gives it, from every rank's own_share()."""
        return self._with(self._own_state_dict(), {"gathered": list(shares)})

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Loads what state_dict() or gather_state_dict() gave, on any number of ranks."""
        residuals, saved = self._residuals, state_dict.get(RESIDUALS_KEY)
        level = state_dict.get(AUTO_KEY, 0)
        if checkpoint_form.is_packed(state_dict):
            state_dict, saved, level = checkpoint_form.unpack(self, state_dict, residuals)
        residuals.check(saved)
        self._load_own_state_dict(state_dict)
        residuals.load_state_dict(saved)
        if (auto := self._gradwire.helper.find_auto()) is not None:
            auto.start_over(level, has_residuals=holds_anything(saved))

    def shared_state_dict(self) -> dict[str, Any]:
        """What a broadcast carries: the residuals too, if they have just come from a checkpoint."""
        return self.state_dict() if self._residuals.are_loaded else self._own_state_dict()

    def load_shared_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads what shared_state_dict() gave. Residuals from this rank's own checkpoint stay."""
        if RESIDUALS_KEY in state_dict and not self._residuals.are_loaded:
            self.load_state_dict(state_dict)
        else:
            self._load_own_state_dict(state_dict)
        self._residuals.are_loaded = False

    def release_residuals(self) -> None:
        """Frees this rank's residuals. They start again from zero."""
        self._residuals.release()

    @property
    def _residuals(self) -> Residuals:
        reducer = self._gradwire.helper.reducer
        reducer.refresh()
        return reducer.residuals

    def _with(self, state: dict[str, Any], residuals: dict[str, Any]) -> dict[str, Any]:
        auto = self._gradwire.helper.find_auto()
        return {**state, RESIDUALS_KEY: residuals, **({AUTO_KEY: auto.level} if auto else {})}

    def _own_state_dict(self) -> dict[str, Any]:
        self.finish_updates()
        return super(Distributed, self._real).state_dict()

    def _load_own_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.finish_updates()
        self._load_wrapped_state_dict(state_dict)

    def _unscales_itself(self) -> bool:
        stepper = self._gradwire.helper
        if (scaler := loss_scale.calling_scaler()) is not None:
            stepper.before_scaler_looks(self._real, scaler)
        return bool(getattr(stepper.wrapped, private.UNSCALES_ITSELF, False))


setattr(Distributed, private.UNSCALES_ITSELF, property(vars(Distributed)["_unscales_itself"]))


class _Deferring(Distributed):
    @property
    def state(self) -> Any:
        """The wrapped optimizer's state, with no update outstanding."""
        self.finish_updates()
        return vars(self._real)["state"]

    @state.setter
    def state(self, state: Any) -> None:
        self.finish_updates()
        vars(self._real)["state"] = state


def distribute(
    optimizer: Optimizer, rules: Rules, slots: Slots, passes: int, model: nn.Module | None
) -> Distributed:
    """An optimizer of the same class, with the same state. With a `model`, it overlaps."""
    stepper = Stepper(optimizer, rules, slots, passes, model)
    distributed = wrap(optimizer, _Deferring if stepper.defers else Distributed, stepper)
    slots.follow(distributed)
    stepper.reducer.start()
    stepper.find_auto()
    return distributed
