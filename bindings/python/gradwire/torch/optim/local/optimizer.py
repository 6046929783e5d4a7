"""LocalStepOptimizer, and what it adds to the class of the optimizer that it wraps."""

import functools
import math
import numbers
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

import gradwire as gw
from gradwire.torch.gradients import by_rank, hooks, limit, loss_scale, squares
from gradwire.torch.gradients.limit import GradNormLimit
from gradwire.torch.ops import operations, private
from gradwire.torch.ops.compression import AUTO, codec_of_parameter
from gradwire.torch.optim.local import saving
from gradwire.torch.optim.local.rounds import Recipe, Rounds
from gradwire.torch.optim.slots import is_table, parameters_of
from gradwire.torch.optim.wrapping import Wrapper, wrap
from gradwire.torch.report.meter import Meter

LOCAL_STEPS_KEY = "gradwire_local_steps"
#: Every rank's state_dict, in their order. Each has the version of its local steps.
RANKS_KEY = "gradwire_ranks"


class LocalStepper:
    """Takes this rank's own step. It holds no reference to its optimizer."""

    def __init__(
        self, rounds: Rounds | None, norm_limit: GradNormLimit | None, meter: Meter
    ) -> None:
        """A rank outside the group has no `rounds`, and works alone."""
        self.rounds, self.limit, self.meter = rounds, norm_limit, meter
        self.clipping = "no max_grad_norm" if norm_limit is None else norm_limit.add(self)
        self.optimizer: Callable[[], Optimizer | None] = lambda: None
        self._passes_at_update = -1

    def trained(self) -> list[Tensor]:
        """A parameter that has been frozen since may still hold changes, and so stays."""
        optimizer, rounds = self.optimizer(), self.rounds
        return [
            each
            for each in (parameters_of(optimizer) if optimizer else ())
            if not is_table(each) and (each.requires_grad or (rounds and rounds.owns(each)))
        ]

    def step(
        self, update: Callable[..., Any], closure: Callable[[], Any] | None, *, has_overflowed: bool
    ) -> Any:
        rounds, optimizer = self.rounds, self.optimizer()
        assert optimizer is not None
        if rounds and rounds.is_in_step and self._passes_at_update == hooks.passes_begun():
            rounds.end_step(optimizer)  # an interrupted step is being taken again
            return self.meter.end_step(None, self.trained)
        if rounds:
            rounds.before_step(self.trained())
        loss = None
        if closure is not None:
            loss = update(lambda: self._evaluate(optimizer, closure))
        else:
            self._clip(optimizer)
            if not has_overflowed:
                update()
        if self.limit is not None:
            self.limit.end_turn(self)
        self._passes_at_update = hooks.passes_begun()
        if rounds:
            rounds.count_step()
            rounds.end_step(optimizer)
        self.meter.end_step(None, self.trained)
        return loss

    def squared_norm(self, scaler: GradScaler | None, counted: set[int]) -> Tensor:
        """For the limit."""
        if (optimizer := self.optimizer()) is None:
            return squares.added([])
        listed = {id(p): p for p in parameters_of(optimizer) if id(p) not in counted}
        counted.update(listed)
        is_scaled = scaler is not None and not private.has_unscaled(scaler, optimizer)
        scale = loss_scale.value_of(scaler) if is_scaled else 1.0
        return squares.of_parameters(listed.values()) / scale**2

    def describe(self) -> str:
        return f"the local {type(self.optimizer()).__name__}"

    def _evaluate(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
        loss = closure()
        self._clip(optimizer)
        return loss

    def _clip(self, optimizer: Optimizer) -> None:
        if self.limit is not None:
            self.limit.clip_for(self, loss_scale.calling_scaler()).apply(parameters_of(optimizer))


class Local(Wrapper[LocalStepper]):
    """An optimizer whose rank takes most steps alone. See LocalStepOptimizer."""

    def step(self, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        """Collective. Updates this rank's weights, and exchanges the fragment whose turn it is."""
        has_overflowed = loss_scale.step_is_skipped(self)
        if "found_inf" in vars(self):  # the scaler has unscaled, and only a fused step expects this
            vars(self)["found_inf"] = None
        private.note_step_for_scheduler(self._gradwire.wrapped)
        update = functools.partial(super(Local, self._real).step, **options)
        return self._gradwire.helper.step(update, closure, has_overflowed=has_overflowed)

    # The wrapped class runs the step hooks; this stops PyTorch from running them here as well.
    step.hooked = True  # type: ignore[attr-defined]

    def synchronize(self) -> None:
        """Collective. Exchanges everything now, so that all ranks hold one model."""
        stepper = self._gradwire.helper
        if stepper.rounds is not None:
            stepper.rounds.follow(stepper.trained())
            stepper.rounds.synchronize()

    def grad_norm(self) -> float:
        """The last step's L2 norm of this rank's gradient, before max_grad_norm clipped it."""
        return limit.grad_norm(self._gradwire.helper.limit)

    def state_dict(self) -> dict[str, Any]:
        """The wrapped optimizer's, with this rank's place in the round. It is not collective."""
        if by_rank.is_wanted():
            raise gw.InvalidArgument(
                "torch.distributed.checkpoint takes the ranks' optimizers to be alike, and under "
                "local steps they differ: have each rank torch.save() its state_dict()"
            )
        state, rounds = super(Local, self._real).state_dict(), self._gradwire.helper.rounds
        return state if rounds is None else {**state, LOCAL_STEPS_KEY: saving.save(rounds)}

    has_own_share = True

    def own_share(self) -> dict[str, Any]:
        """What only this rank has."""
        return self.state_dict()

    def state_dict_with(self, shares: Sequence[dict[str, Any]]) -> dict[str, Any]:
        """From every rank's own_share(), taken after synchronize()."""
        return {**shares[0], RANKS_KEY: list(shares)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Loads what state_dict() gave, or a plain optimizer's. The model must be loaded too."""
        stepper, ranks = self._gradwire.helper, state_dict.get(RANKS_KEY, ())
        if stepper.rounds is not None and len(ranks) == stepper.rounds.group.size():
            state_dict = ranks[stepper.rounds.group.rank()]
        saved = state_dict.get(LOCAL_STEPS_KEY)
        load = stepper.rounds and saving.loader(stepper.rounds, stepper.trained(), saved)
        self._load_wrapped_state_dict(state_dict)
        if load:
            load()

    def _unscales_itself(self) -> bool:
        """A scaler then calls step() even after an overflow, which only this rank may have had."""
        if (scaler := loss_scale.calling_scaler()) is None:  # a trainer asks whether to unscale
            return bool(getattr(self._gradwire.wrapped, private.UNSCALES_ITSELF, False))
        if not private.has_unscaled(scaler, self):
            scaler.unscale_(self)
        return True


setattr(Local, private.UNSCALES_ITSELF, property(vars(Local)["_unscales_itself"]))


def take_local_steps(
    optimizer: Optimizer,
    model: nn.Module,
    group: gw.Group,
    recipe: Recipe,
    norm_limit: GradNormLimit | None,
) -> Local:
    """Collective. An optimizer of the same class, with the same state."""
    _check(recipe)
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    codecs = {
        codec_of_parameter(recipe.compression, names.get(id(each), ""), each.dtype, None).spelling
        for each in parameters_of(optimizer)
        if each.requires_grad and not is_table(each)
    }
    has_auto = AUTO.spelling in codecs
    rounds = Rounds(group, model, recipe, has_auto=has_auto) if group.rank() >= 0 else None
    meter = Meter(group, f"{rounds.prefix if rounds else ''}(report)", recipe.local_steps)
    stepper = LocalStepper(rounds, norm_limit, meter)
    if rounds is not None:
        rounds.on_join = meter.before_join
        options = (
            f"local_steps {recipe.local_steps}, delay_steps {recipe.delay_steps}, outer_lr "
            f"{recipe.outer.lr:g}, outer_momentum {recipe.outer.momentum:g}, compression "
            f"{' and '.join(sorted(codecs))}, {stepper.clipping}"
        )
        operations.require_same(
            group, f"{rounds.prefix}(options)", "LocalStepOptimizer", options
        ).wait()
    local = wrap(optimizer, Local, stepper)
    stepper.optimizer = weakref.ref(local)
    if rounds is not None:
        rounds.take_over(stepper.trained())
    return local


def _check(recipe: Recipe) -> None:
    def is_a(kind: type, value: object) -> bool:
        return isinstance(value, kind) and not isinstance(value, bool)

    steps, delay, outer = recipe.local_steps, recipe.delay_steps, recipe.outer
    if not (is_a(int, steps) and steps >= 1):
        raise gw.InvalidArgument(f"local_steps must be a whole number from 1 up, not {steps!r}")
    if not (is_a(int, delay) and 0 <= delay < steps):
        raise gw.InvalidArgument(
            f"delay_steps must be a whole number from 0 to {steps - 1}, less than local_steps, not "
            f"{delay!r}"
        )
    if not (is_a(numbers.Real, outer.lr) and 0 < outer.lr < math.inf):
        raise gw.InvalidArgument(f"outer_lr must be a number above 0, not {outer.lr!r}")
    if not (is_a(numbers.Real, outer.momentum) and 0 <= outer.momentum < 1):
        raise gw.InvalidArgument(
            f"outer_momentum must be from 0 to below 1, not {outer.momentum!r}"
        )
