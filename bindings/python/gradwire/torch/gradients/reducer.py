"""Reduces one optimizer's gradients, so that after backward() they are those of all ranks."""

import contextlib
import itertools
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import Node

import gradwire as gw
from gradwire.torch.gradients import hooks, limit, watch
from gradwire.torch.gradients.accumulation import Accumulation
from gradwire.torch.gradients.bucket import Bucket, Rules
from gradwire.torch.gradients.embeddings import Embeddings
from gradwire.torch.gradients.first_use import FirstUse
from gradwire.torch.gradients.layout import Layout, Slot
from gradwire.torch.gradients.presence import Presence
from gradwire.torch.gradients.reduction import Reduction
from gradwire.torch.gradients.replicas import Replicas
from gradwire.torch.gradients.residuals import Residuals
from gradwire.torch.gradients.transfer import Transfer
from gradwire.torch.gradients.use_order import UseOrder
from gradwire.torch.ops import private
from gradwire.torch.ops.compression import EXACT

# A Python hook costs more than sending a small gradient. Packs that come to no more than this go
# without hooks, at the end of the pass; beyond it, overlapping them with the pass is worth more.
_UNHOOKED_BYTES = 1 << 20

# How long backward() waits for the others to reach the same reduction, before it leaves the wait
# to whatever touches a gradient. A rank with no pass of its own gets there only in step().
_PATIENCE_SECONDS = 0.1


class Reducer(hooks.Owner):
    """Every rank of the group must build one over the same parameters."""

    averages_gradients = True

    def __init__(
        self,
        rules: Rules,
        changed_slots: Callable[[bool], Sequence[Slot] | None],
        passes_per_step: int,
        clipping: str,
    ) -> None:
        """`changed_slots(forms)` gives all parameters, or None if they are as at its last call.

        It looks at their types, shapes and devices only if `forms` is true. `clipping`
        describes the limit on their norm, for the ranks to compare.
        """
        super().__init__()
        self.rules = rules
        self.residuals = Residuals(rules.group, "optimizer")
        self.accumulation = Accumulation(self.residuals, passes_per_step, rules.op == "sum")
        self.order = UseOrder()
        #: The updates that the optimizer puts off. With it, backward() does not wait for results.
        self.first_use: FirstUse | None = None
        #: The optimizer's parameters that a newer owner has taken over.
        self.lost: dict[int, Slot] = {}
        #: The reduction of the gradients as they are, until a step uses it.
        self.reduction: Reduction | None = None

        #: Called when this rank joins, and as a backward pass begins.
        self.on_join: list[Callable[[], None]] = []
        self.on_pass: Callable[[], None] = lambda: None
        #: An edit of the reduced gradients that has been left to the step, if that comes first.
        self.before_next_pass: Callable[[], None] | None = None

        self._changed_slots, self._clipping = changed_slots, clipping
        self._has_advised_on_clipping = False
        self._is_member, self._size = rules.group.rank() >= 0, rules.group.size()
        self._holds_host_gradients = _reducing_displaces_training()
        self._embeddings = Embeddings(self._holds_host_gradients)
        self._slots: dict[int, Slot] = {}
        self._layout = Layout(())
        self._buckets: list[Bucket] = []
        self._unhooked: list[Bucket] = []
        self._places: dict[int, tuple[Slot, Bucket]] = {}
        self._agreement: Presence | None = None
        self._replicas: Replicas | None = None
        self._is_outdated = False

        self._last: Reduction | None = None
        self._sampled: tuple[Presence, Replicas] | None = None
        self._last_stepped: tuple[Presence, Replicas] | None = None
        self._reductions_in_step = 0
        self._adopted: list[Tensor] = []
        self._sent: dict[Bucket, Transfer] = {}
        self._before_pass: list[tuple[int, int]] | None = None
        self._sends_early = self._was_reduced_in_pass = False

    def start(self) -> None:
        """Claims the parameters, and starts comparing them with the other ranks'."""
        self.refresh()
        if self._buckets:
            name = f"{self.residuals.prefix}(parameters)"
            self._agreement = Presence(self.rules.group, name, self._layout)

    # What the optimizer calls

    def refresh(self, *, forms: bool = True) -> None:
        """Follows parameters that have been added, replaced, unfrozen, cast or given back."""
        changed = self._changed_slots(forms)
        orphaned = any(hooks.owner_of(slot.parameter) is None for slot in self.lost.values())
        if changed is not None or orphaned or self._is_outdated:
            self._plan(list(self._slots.values()) if changed is None else changed)

    def reduce(self) -> Reduction | None:
        """Collective. Starts reducing the gradients, unless the last backward pass has."""
        self.refresh(forms=self.reduction is None)
        if not self._buckets:
            return None
        reduction = self.reduction
        if reduction is not None and not reduction.has_failed and not self._sent:
            reduction.send_rest()
            unreduced = (*reduction.unreached, *self._adopted)
            if not (any(p.grad is not None for p in unreduced) or reduction.was_dropped()):
                return reduction
        self._before_pass = None  # step() may be running inside a hook
        if not self._sent:
            self.refresh()
            self._settle()
            self.accumulation.review(self._layout.slots)
            self._look_at_buckets()
        reduction = self._submit()
        reduction.send_rest()
        return reduction

    def check_replicas(self) -> None:
        """Collective. Raises MismatchError if the weights have differed since the last step."""
        if self._last_stepped is not None:
            presence, replicas = self._last_stepped
            replicas.check(presence)

    def end_step(self, *, taken: bool, weight: float = 1.0) -> None:
        """The optimizer has used `weight` of the gradients, or a GradScaler has skipped them."""
        for bucket in self._buckets if self._clipping else ():
            bucket.slots[0].sketch = None
        self.reduction = None
        self._last_stepped, self._sampled = self._sampled, None
        self._reductions_in_step = 0
        self.accumulation.end_step(taken=taken, weight=weight)

    def edited_too_early(self) -> str | None:
        """The name of a gradient that was edited while it still awaited more passes."""
        return self.accumulation.first_edited(self._layout.slots)

    def drop(self) -> None:
        """Call before all gradients are zeroed."""
        self.reopen()
        self.accumulation.drop(self._layout.slots)

    def reopen(self) -> None:
        """Call before some gradients are zeroed. They all count as this rank's own again."""
        if self._sent:
            self._submit()
        self._settle()
        self.reduction = None

    # What the hooks call

    def before_pass(self, roots: Sequence[Node]) -> None:
        self._before_pass, self._sends_early, self._was_reduced_in_pass = None, False, False
        if not gw.is_initialized():
            return
        self.on_pass()
        if edit := self.before_next_pass:
            self.before_next_pass = None
            edit()
        self.refresh()
        if not self._buckets:
            return
        if self._sent:
            self._submit()
        self._settle()
        self.accumulation.review(self._layout.slots)
        self.order.next_step()
        empty = self._look_at_buckets()
        self._before_pass = list(_versions(each for each in self._unhooked if each not in empty))
        is_agreed = self._layout.formats_agree is not None
        self._sends_early = is_agreed and self.accumulation.is_last_pass()
        if self.accumulation.is_last_pass():
            self._embeddings.before_pass(roots, self._send_head)

    def on_gradient(self, parameter: Tensor) -> None:
        if self._before_pass is None:
            return
        slot, bucket = self._places[id(parameter)]
        slot.arrivals += 1
        if self.first_use is not None:
            self.first_use.require_finished(parameter, slot.name)
        if bucket in self._sent:
            raise gw.StateError(
                f"the gradient of '{slot.name}' grew after it was sent, because reentrant "
                "checkpointing reached it more often than in any earlier pass: call checkpoint() "
                "with use_reentrant=False"
            )
        if slot.arrivals == 1:
            bucket.priority = self.order.arrived(parameter)
        # A nested pass may bring more, so only experience tells when a gradient is complete. And
        # a hook of the script's own must not meet it in flight.
        if not self._sends_early or slot.arrivals != slot.most_arrivals:
            return
        if private.gradient_hooks(parameter) > 1:
            return
        if parameter.is_cuda and bucket.is_pack:
            bucket.streams.add(torch.cuda.current_stream(parameter.device))
        bucket.arrivals += 1
        if bucket.arrivals == len(bucket.slots):
            self._send_early(bucket)

    def end_pass(self) -> None:
        before, self._before_pass = self._before_pass, None
        self._embeddings.end_pass()
        for slot, _ in self._places.values() if self.in_pass else ():
            slot.arrivals, slot.most_arrivals = 0, max(slot.most_arrivals, slot.arrivals)
        if before is None:
            return
        pairs = itertools.zip_longest(before, _versions(self._unhooked))
        if not self.in_pass and all(then == now for then, now in pairs):
            return
        self.reduction = None
        if self.accumulation.count_pass(self._layout.slots):
            self._submit()
            self._was_reduced_in_pass = True

    def after_pass(self) -> None:
        reduction = self.reduction
        if reduction is None or not self._was_reduced_in_pass:
            return
        try:
            reduction.send_rest()
            if self.first_use is None and reduction.presence.handle.wait_for(_PATIENCE_SECONDS):
                reduction.finish_all()
            else:
                reduction.finish_aliased()
        finally:
            if not reduction.is_finished:
                reduction.guard()

    def before_clipping(self, gradient_ids: set[int]) -> None:
        if self.reduction is None:  # they are still this rank's own, or have been used
            return
        slots = [slot for slot in self._layout.slots if id(slot.parameter.grad) in gradient_ids]
        if coded := next((slot for slot in slots if slot.may_have_residual), None):
            limit.refuse_clipping_after_a_codec(coded.name, "DistributedOptimizer")
        if slots and self.first_use is not None and not self._has_advised_on_clipping:
            self._has_advised_on_clipping = True
            warnings.warn(
                "clip_grad_norm_ waits for every gradient, and so ends the overlap with the next "
                "forward pass. DistributedOptimizer's max_grad_norm= in its place would keep it",
                stacklevel=1,
            )

    def give_up(self, parameters: list[Tensor]) -> None:
        self.lost.update({key: self._slots[key] for key in map(id, parameters)})
        self._is_outdated = True
        if gw.is_initialized():
            self.reopen()
            watch.finish(parameters)
            self._track_residuals()

    def before_join(self, group: gw.Group) -> None:
        if group is self.rules.group:
            self._embeddings.start_over()
            for listener in self.on_join:
                listener()
        self._reductions_in_step, self._last_stepped = 0, None
        if self._replicas is not None:
            self._replicas.start_over()

    # The reductions

    def _look_at_buckets(self) -> set[Bucket]:
        """Readies them for more gradients, and returns those that have none."""
        empty = set()
        for bucket in self._buckets:
            if not [p for p in bucket.parameters if p.grad is not None]:
                empty.add(bucket)
            bucket.arrivals = 0
            bucket.is_fresh = bucket in empty or (bucket.is_fresh and self.accumulation.is_local)
            bucket.keeps_notes = self.accumulation.passes_per_step > 1
        return empty

    def _send_early(self, bucket: Bucket) -> None:
        if self._is_held(bucket):
            return
        self._free(bucket)
        bucket.collect()
        if not bucket.needs_presence():
            self._sent[bucket] = bucket.send()

    def _is_held(self, bucket: Bucket) -> bool:
        return self._holds_host_gradients and bucket.parameters[0].is_cpu

    def _send_head(self, bucket: Bucket, term: Tensor, may_take: bool) -> bool:
        if self._before_pass is None or not self._sends_early or bucket in self._sent:
            return False
        self.in_pass = True
        self._free(bucket)
        return bucket.send_head(term, may_take=may_take)

    def _free(self, bucket: Bucket) -> None:
        """Readies a bucket to be sent while the last reduction's others may still be in flight."""
        if self._last is not None and self._last.is_using(bucket):
            self._finish_last()
        if bucket.may_be_table:
            self._embeddings.agree()

    def _submit(self) -> Reduction:
        self._finish_last()
        self._embeddings.agree()
        self.accumulation.before_reduction(self._layout.slots)
        for bucket in self._buckets:
            if bucket not in self._sent:
                bucket.collect()
        presence = Presence(
            self.rules.group,
            f"{self.residuals.prefix}(presence)",
            self._layout,
            b"".join([bucket.kinds for bucket in self._buckets]),
            None if self._replicas is None else self._replicas.sample(),
            self._reductions_in_step,
            self._embeddings.wishes(),
        )
        self._sampled = None if self._replicas is None else (presence, self._replicas)
        sent, self._sent, self._adopted = self._sent, {}, []
        self._reductions_in_step += 1
        reduction = Reduction(self.rules, self.residuals.prefix, presence, self._buckets, sent)
        self.reduction = self._last = reduction
        self._embeddings.ask(presence)
        # Ranks that disagree must find that out before they send what would never be matched.
        is_agreed = self._layout.formats_agree is not None
        reduction.start(None if is_agreed else self._agreement or presence)
        return reduction

    def _settle(self) -> None:
        """Finishes a reduction that no step has used, so that the gradients may change."""
        reduction = self.reduction
        if reduction is not None and not reduction.is_finished:
            reduction.send_rest(attach=not reduction.was_dropped())
            reduction.finish_all()

    def _finish_last(self) -> None:
        """The next reduction has the same names and buffers."""
        if self.first_use is not None:
            self.first_use.finish_all()
        if self._last is None:
            return
        self._last.finish_all()
        if self._last.has_failed:
            self._reductions_in_step, self._last_stepped = 0, None
            with contextlib.suppress(gw.MismatchError):
                self._last.presence.handle.wait()
        self._last = None

    # The buckets

    def _plan(self, slots: Sequence[Slot]) -> None:
        self._settle()
        self._finish_last()
        known, self._slots = self._slots, {id(slot.parameter): slot for slot in slots}
        self.release(slot.parameter for slot in known.values())
        self.lost = {
            key: slot
            for key, slot in self.lost.items()
            if key in self._slots and hooks.owner_of(slot.parameter) is not None
        }
        mine = [slot for key, slot in self._slots.items() if key not in self.lost]
        self._adopted += [slot.parameter for slot in mine if id(slot.parameter) not in known]
        # The average of one rank's gradient is that gradient.
        sent = [s for s in mine if self._is_member and (self._size > 1 or s.codec is not EXACT)]
        prefix = self.residuals.prefix
        self._layout, self._agreement = Layout(sent, self._clipping), None
        self._buckets = [Bucket(prefix, members, self.rules) for members in self._layout.buckets]
        self._embeddings.follow(self._buckets)
        self.order = UseOrder(slot.parameter for slot in sent)
        self._replicas = None
        if self.rules.check_replicas and self._size > 1 and sent:
            self._replicas = Replicas(self.rules.group, f"{prefix}(replicas)", self._layout.slots)
        self.claim((slot.parameter for slot in mine), hooked=False)
        self._attach_hooks()
        self._track_residuals()
        self._is_outdated = False

    def _attach_hooks(self) -> None:
        packed = sum(p.nbytes for each in self._buckets if each.is_pack for p in each.parameters)
        self._places, self._unhooked = {}, []
        for bucket in self._buckets:
            if self.first_use is not None and self.rules.scaler is not None:
                bucket.extremes = []
            is_minor = (
                bucket.is_pack and packed <= _UNHOOKED_BYTES and bucket.slots[0].group is None
            )
            if self.first_use is None and (is_minor or self._is_held(bucket)):
                self._unhooked.append(bucket)
            else:
                bucket.priority = max(map(self.order.priority, bucket.parameters))
                self._places.update({id(slot.parameter): (slot, bucket) for slot in bucket.slots})
        self.claim(slot.parameter for slot, _ in self._places.values())

    def _track_residuals(self) -> None:
        slots = [slot for slot in self._layout.slots if self.owns(slot.parameter)]
        self.residuals.track({s.name: s.parameter for s in slots if s.may_have_residual})


def _versions(buckets: Iterable[Bucket]) -> Iterator[tuple[int, int]]:
    """Any gradient that a pass makes or adds to changes these."""
    for bucket in buckets:
        for parameter in bucket.parameters:
            if (gradient := parameter.grad) is not None:
                yield id(gradient), private.version(gradient)


def _reducing_displaces_training() -> bool:
    """On one host a reduction is processor work. With no core to spare for it, starting it during
    the backward pass gains nothing, and costs that pass its caches and many context switches."""
    threads = torch.get_num_threads() * gw.local_size()
    return gw.local_size() == gw.size() and threads >= len(os.sched_getaffinity(0))
