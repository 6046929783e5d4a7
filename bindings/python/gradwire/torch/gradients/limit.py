"""A limit on the global norm, and the turns of the optimizers that share it."""

import math
import numbers
import weakref
from collections.abc import Iterable, Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch.amp import GradScaler

import gradwire as gw
from gradwire.torch.gradients import hooks, squares
from gradwire.torch.gradients.atomic import atomically
from gradwire.torch.ops import private

_EPSILON = 1e-6  # as in torch.nn.utils.clip_grad_norm_


class Member(Protocol):
    """An optimizer or a DDP hook."""

    def squared_norm(self, scaler: GradScaler | None, counted: set[int]) -> Tensor:
        """Collective. In unscaled units, of its parameters not in `counted`, whose ids it adds."""

    def describe(self) -> str: ...


class Clip:
    """What the limit does to one step's gradients."""

    def __init__(self, norm: Tensor, max_norm: float, scaler: GradScaler | None) -> None:
        self.norm = norm
        #: A scaler skips only the optimizer that has the infinity, but all share its norm.
        self.skips_step = scaler is not None and not norm.isfinite()
        self._factor: Tensor | None = None
        self._factors: dict[tuple[torch.device, torch.dtype], Tensor] = {}
        self._clipped: set[int] = set()
        self.tighten(max_norm, norm)

    def clipped_norm(self) -> Tensor:
        return self.norm if self._factor is None else self.norm * self._factor

    def tighten(self, max_norm: float, norm: Tensor) -> None:
        """Call before the step. `norm` is that of these gradients as clipped so far, or of more."""
        factor = (max_norm / (norm + _EPSILON)).clamp(max=1)
        if not (math.isinf(max_norm) or (factor.is_cpu and factor == 1)):
            self._factor = factor if self._factor is None else self._factor * factor

    def weight(self) -> float:
        """The share of the gradient that counts, for the residuals."""
        return 1.0 if self._factor is None else self._factor.nan_to_num().item()

    def apply(self, parameters: Iterable[Tensor]) -> None:
        """Clips gradients that have been delivered, or drops them if the step is skipped."""
        if self.skips_step:
            for parameter in parameters:
                parameter.grad = None
        elif self._factor is not None:
            found = [(p, gradient) for p in parameters if (gradient := p.grad) is not None]
            # A table's `.grad` turns into its rows in a call such as this.
            pairs = [(p, each if each.is_sparse else each.detach()) for p, each in found]
            with atomically():
                self.multiply(pairs)

    def multiply(self, gradients: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Call atomically, with parameters and their gradients. Each is clipped only once."""
        if self._factor is None:
            return
        groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
        for parameter, gradient in gradients:
            if id(parameter) not in self._clipped:
                self._clipped.add(id(parameter))
                groups.setdefault((gradient.device, gradient.dtype), []).append(gradient)
        for kind, alike in groups.items():
            if kind not in self._factors:  # under overlap this runs for one layer at a time
                wide = torch.promote_types(kind[1].to_real(), torch.float32)
                self._factors[kind] = self._factor.to(kind[0], wide)
            private.foreach_mul_(alike, self._factors[kind])


class GradNormLimit:
    """One limit on the L2 norm of several optimizers' gradients: give it to each as max_grad_norm.

    They must all step after the same backward pass. The first to step takes the norm for all.
    """

    def __init__(self, max_norm: float) -> None:
        is_number = isinstance(max_norm, numbers.Real) and not isinstance(max_norm, bool)
        if not (is_number and max_norm > 0):
            raise gw.InvalidArgument(
                f"max_grad_norm must be a number above 0, not {max_norm!r}. None turns clipping "
                "off, and math.inf only measures the norm"
            )
        self._max_norm = float(max_norm)
        self._members: weakref.WeakKeyDictionary[Member, None] = weakref.WeakKeyDictionary()
        self._added = 0
        self._clip: Clip | None = None
        #: The members that may still use that clip, each with whether it has asked for it.
        self._turns: weakref.WeakKeyDictionary[Member, bool] = weakref.WeakKeyDictionary()
        self._passes = 0

    @property
    def max_norm(self) -> float:
        return self._max_norm

    def grad_norm(self) -> float:
        """The last step's L2 norm of the averaged gradient, before clipping. Not collective."""
        if self._clip is None:
            raise gw.StateError("grad_norm() is the norm of the last step: call it after step()")
        return self._clip.norm.item()

    def add(self, member: Member) -> str:
        """Returns what the ranks must have in common about this member's limit."""
        self._members[member] = None
        self._added += 1
        sharing = f", as number {self._added} under its GradNormLimit" if self._added > 1 else ""
        return f"max_grad_norm {self._max_norm!r}{sharing}"

    def clip_for(self, member: Member, scaler: GradScaler | None) -> Clip:
        """Collective. It gives the same clip until end_turn(), or another backward pass."""
        clip = self._clip
        if clip is None or member not in self._turns or self._passes != hooks.passes_begun():
            self._require_all_to_have_stepped()
            # The newest reduces a parameter that several hold.
            members, counted = list(self._members)[::-1], set[int]()
            total = squares.added([each.squared_norm(scaler, counted) for each in members])
            clip = Clip(total.sqrt(), self._max_norm, scaler)
            turns = weakref.WeakKeyDictionary(dict.fromkeys(members, False))
            self._clip, self._turns, self._passes = clip, turns, hooks.passes_begun()
        self._turns[member] = True
        return clip

    def end_turn(self, member: Member) -> None:
        """Its gradients have been used or dropped."""
        if self._turns.get(member):
            del self._turns[member]

    def _require_all_to_have_stepped(self) -> None:
        idle = [member.describe() for member, has_asked in self._turns.items() if not has_asked]
        self._turns.clear()
        if idle and self._clip is not None and not self._clip.skips_step:
            raise gw.StateError(
                f"{idle[0]} did not step with the others that share its GradNormLimit, and their "
                "norm counted its gradients: step them all after the same backward pass, or give "
                "it a limit of its own"
            )


def limit_of(max_grad_norm: "float | GradNormLimit | None") -> GradNormLimit | None:
    if max_grad_norm is None or isinstance(max_grad_norm, GradNormLimit):
        return max_grad_norm
    return GradNormLimit(max_grad_norm)


def grad_norm(limit: GradNormLimit | None) -> float:
    if limit is None:
        raise gw.StateError("grad_norm() needs max_grad_norm=; math.inf measures without clipping")
    return limit.grad_norm()


def refuse_clipping_after_a_codec(name: str, where: str) -> None:
    """For a script's own clipping of a gradient whose codec keeps a residual."""
    raise gw.StateError(
        f"clip_grad_norm_ sees only what the codec let through of '{name}', and the rest has "
        f"entered the residual unclipped: pass max_grad_norm= to {where}, and log grad_norm()"
    )
