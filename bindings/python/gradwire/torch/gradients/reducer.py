"""Reduces one optimizer's gradients: as they arrive where that pays, else at the step's end."""

import enum
import functools
import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

import gradwire as gw
from gradwire.handle import Handle
from gradwire.torch.gradients.bucket import ABSENT, DENSE, Bundle, Rules
from gradwire.torch.gradients.layout import Agreement, Slot, in_canonical_order, plan_bundles
from gradwire.torch.gradients.presence import Census
from gradwire.torch.gradients.residuals import Residuals
from gradwire.torch.gradients.use_order import UseOrder

# A Python hook costs more than sending a small gradient. Packs that come to no more than this go
# without hooks, at step(); beyond it, overlapping them with the backward pass is worth more.
_UNHOOKED_BYTES = 1 << 20

# The reducer that hooks each parameter, by the parameter's id.
_owners: "weakref.WeakValueDictionary[int, Reducer]" = weakref.WeakValueDictionary()


class Phase(enum.Enum):
    OPEN = enum.auto()  # the gradients are this rank's own
    REDUCED = enum.auto()  # they have been reduced, and await step()
    STEPPED = enum.auto()  # step() has used them, and no new one has been seen


class RepeatedBackwardError(gw.StateError, AssertionError):
    """A gradient grew while it was being reduced. Horovod raises AssertionError for this."""


@dataclass(slots=True)
class Round:
    """The operations of one step. Waiting for one puts its results into its `gradients`."""

    census: Census
    parts: list[tuple[Handle[object], Sequence[Tensor], Sequence[Tensor | None]]]

    def finish(self) -> None:
        self.census.wait()
        for handle, _, _ in self.parts:
            handle.wait()


class Reducer:
    """Every rank of the group must build one over the same parameters, and close each step."""

    def __init__(self, rules: Rules, residuals: Residuals, passes_per_step: int) -> None:
        self.rules = rules
        self.residuals = residuals
        #: A rank outside the group reduces nothing, and so trains alone.
        self.is_member = rules.group.rank() >= 0
        self.passes_per_step = passes_per_step
        self.phase = Phase.OPEN
        self.paused = False
        self.order = UseOrder()
        #: Later optimizers that took over some of this one's parameters.
        self.successors: list[Reducer] = []
        self.loss_scale: Callable[[], float] = lambda: 1.0
        #: Called with each gradient's parameter and name as it arrives.
        self.on_gradient: Callable[[Tensor, str], None] | None = None

        self._bundles: list[Bundle] = []
        self._agreements: list[Agreement] = []
        self._adoptions = 0
        self._hooks: dict[Slot, RemovableHandle] = {}
        self.hooks_everything = False
        self._has_unhooked_lazy = False
        self._discards = 0
        self._holds_host_gradients = _reducing_displaces_training()

    def adopt(self, slots: Sequence[Slot]) -> None:
        """Collective, but does not block. Starts reducing these parameters too."""
        if not self.is_member:
            return
        for owner in dict.fromkeys(_owners.get(id(slot.parameter)) for slot in slots):
            if owner is not None:
                owner.hand_over(slots, self)
        _owners.update({id(slot.parameter): self for slot in slots})
        self.order.extend(slot.parameter for slot in slots)
        self.residuals.track((slot.name, slot.parameter) for slot in _with_residuals(slots))

        ordered, prefix = in_canonical_order(slots), self.residuals.prefix
        name = f"{prefix}(parameters {self._adoptions})"
        self._adoptions += 1
        self._agreements.append(Agreement(self.rules.group, name, ordered))
        added = [Bundle(prefix, members, self.rules) for members in plan_bundles(ordered)]
        self._bundles = self._bundles + added
        self._attach_hooks()

    def hook_everything(self) -> None:
        """From now on no backward pass goes unseen, so `phase` is exact between steps too."""
        if not self.hooks_everything:
            self.hooks_everything = True
            self._attach_hooks()

    def in_flight(self) -> bool:
        return any(bundle.is_committed for bundle in self._bundles)

    def synchronize(self) -> None:
        """Collective. Leaves every gradient reduced, unless that has been done already."""
        for successor in self.successors:
            if successor.phase is Phase.OPEN or not successor.hooks_everything:
                successor.synchronize()
                successor.hook_everything()
        if self.phase is not Phase.REDUCED and self.is_member:
            self.close_step().finish()

    def discard(self) -> None:
        """Lets the gradients be dropped. It is collective if any is being reduced."""
        for successor in self.successors:
            successor.discard()
        if self.in_flight():
            self._discards += 1
            self.close_step(checked=False).finish()
        self._reset()
        self.phase = Phase.OPEN

    def close_step(self, *, overflow: bool = False, checked: bool = True) -> Round:
        """Collective. Starts whatever has not been started, and returns all of this step."""
        try:
            self._agree()
            touched = self._collect()
            census = Census(
                self.rules, f"{self.residuals.prefix}(census)", self._bundles, self._discards,
                overflow,
            )  # fmt: skip
            self._send_rest(census)
            parts = [
                (bundle.handle, bundle.parameters, bundle.gradients)
                for bundle in self._bundles
                if bundle.handle is not None
            ]
            closed = Round(census, parts)  # type: ignore[arg-type]
        finally:
            self._reset()
            self._discards = 0
        if touched and checked:
            closed.finish()
            raise gw.StateError(
                f"the gradient of '{touched}' was changed while it was being reduced: call "
                "optimizer.synchronize() before clipping or otherwise touching gradients"
            )
        if self._has_unhooked_lazy:
            self._attach_hooks()
        self.phase = Phase.REDUCED
        return closed

    def _collect(self) -> str | None:
        """Notes each bundle's gradients. Returns the name of one that was touched in flight."""
        touched = None
        for bundle in self._bundles:
            if bundle.is_committed:
                touched = touched or bundle.touched()
            else:
                bundle.collect()
        return touched

    def _send_rest(self, census: Census) -> None:
        incomplete, start = [], 0
        for bundle in self._bundles:
            bundle.release()
            if bundle.handle is None and ABSENT in bundle.kinds:
                incomplete.append((bundle, start))
            elif bundle.handle is None:
                self._send_late(bundle)
            start += len(bundle.slots)
        # Only a rank that lacks a gradient needs to hear from the others before it can send.
        for bundle, start in incomplete:
            bundle.add_zeros(census.kinds(start, len(bundle.slots)))
            if any(bundle.kinds):
                self._send_late(bundle)

    def _send_late(self, bundle: Bundle) -> None:
        priority = 0 if bundle.is_pack else self.order.priority(bundle.parameters[0])
        bundle.send(priority, self.loss_scale())

    def _reset(self) -> None:
        self.order.next_step()
        for bundle in self._bundles:
            bundle.reset()
        for slot in self._hooks:
            slot.passes = 0

    def _agree(self) -> None:
        while self._agreements:
            self._agreements[0].wait()
            del self._agreements[0]

    def _attach_hooks(self) -> None:
        packed = sum(p.nbytes for each in self._bundles if each.is_pack for p in each.parameters)
        hook_packs = self.hooks_everything or packed > _UNHOOKED_BYTES
        self._has_unhooked_lazy = False
        for bundle in self._bundles:
            if bundle.is_pack and not hook_packs and bundle.slots[0].group is None:
                continue
            for slot in bundle.slots:
                if is_lazy(slot.parameter):
                    self._has_unhooked_lazy = True
                elif slot not in self._hooks:
                    hook = functools.partial(self._gradient_arrived, bundle, slot)
                    self._hooks[slot] = _register_hook(slot.parameter, hook)

    def _gradient_arrived(self, bundle: Bundle, slot: Slot, parameter: Tensor) -> None:
        self.phase = Phase.OPEN
        if self.on_gradient is not None:
            self.on_gradient(parameter, slot.name)
        if bundle.is_committed:
            self._start_again(bundle, slot)
        if self.paused:
            return
        slot.passes += 1
        if slot.passes == self.passes_per_step:
            priority = self.order.arrived(parameter)
            bundle.arrivals += 1
            if parameter.is_cuda and bundle.is_pack:
                bundle.streams.add(torch.cuda.current_stream(parameter.device))
            if bundle.arrivals == len(bundle.slots):
                self._agree()
                bundle.collect()
                bundle.note_versions()
                if ABSENT not in bundle.kinds:
                    # A sparse gradient may be refused, which backward() should report.
                    is_dense = max(bundle.kinds) == DENSE
                    holds = self._holds_host_gradients and parameter.is_cpu and is_dense
                    (bundle.hold if holds else bundle.send)(priority, self.loss_scale())

    def _start_again(self, bundle: Bundle, slot: Slot) -> None:
        """Handles a second gradient for a bundle that has been sent.

        That is fine if the first was dropped, as a GAN's discriminator does with model.zero_grad().
        """
        if slot.parameter.grad is bundle.gradients[bundle.slots.index(slot)]:
            raise RepeatedBackwardError(
                f"the gradient of '{slot.name}' was computed more than backward_passes_per_step="
                f"{self.passes_per_step} times before step(): raise that argument, or run the "
                "earlier passes under optimizer.no_sync()"
            )
        bundle.release()
        for operation in bundle.handle.operations if bundle.handle else ():
            operation.wait()
        self._discards += 1
        self.order.next_step()
        bundle.reset()
        for member in bundle.slots:
            member.passes = 0

    def hand_over(self, taken: Iterable[Slot], successor: "Reducer") -> None:
        """Two hooks on a parameter would reduce one gradient twice at once, so the newer wins."""
        self.discard()
        ids = {id(slot.parameter) for slot in taken}
        members = [slot for bundle in self._bundles for slot in bundle.slots]
        self.residuals.untrack(slot.name for slot in members if id(slot.parameter) in ids)
        for hook in self._hooks.values():
            hook.remove()
        self._hooks.clear()
        kept = [slot for slot in members if id(slot.parameter) not in ids]
        self._bundles = [
            Bundle(self.residuals.prefix, slots, self.rules) for slots in plan_bundles(kept)
        ]
        self._attach_hooks()
        self.successors.append(successor)


def _reducing_displaces_training() -> bool:
    """On one host a reduction is processor work. With no core to spare for it, starting it during
    the backward pass gains nothing, and costs that pass its caches and many context switches."""
    threads = torch.get_num_threads() * gw.local_size()
    return gw.local_size() == gw.size() and threads >= len(os.sched_getaffinity(0))


def _with_residuals(slots: Iterable[Slot]) -> list[Slot]:
    return [slot for slot in slots if slot.codec.keeps_residual]


def _register_hook(parameter: Tensor, hook: Callable[[Tensor], None]) -> RemovableHandle:
    # PyTorch refuses a hook on a parameter that is frozen for the moment.
    was_trainable = parameter.requires_grad
    parameter.requires_grad_(True)
    handle: RemovableHandle = parameter.register_post_accumulate_grad_hook(hook)  # type: ignore[no-untyped-call]
    parameter.requires_grad_(was_trainable)
    return handle


def checked_passes(passes: int) -> int:
    if not isinstance(passes, int) or passes < 1:
        raise gw.InvalidArgument(f"backward_passes_per_step must be at least 1, not {passes!r}")
    return passes
