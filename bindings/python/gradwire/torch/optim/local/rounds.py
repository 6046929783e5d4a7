"""Counts the local steps, and exchanges each fragment in its turn."""

import collections
import contextlib
import itertools
import operator
import weakref
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import gradwire as gw
from gradwire.handle import together
from gradwire.torch.gradients import hooks
from gradwire.torch.gradients.atomic import atomically
from gradwire.torch.gradients.auto import Auto
from gradwire.torch.gradients.starvation import Starvation
from gradwire.torch.ops import operations
from gradwire.torch.ops.compression import AUTO, EXACT, Codec, CompressionChoice
from gradwire.torch.ops.tensors import result_of
from gradwire.torch.optim.local import exchange, fragments
from gradwire.torch.optim.local.exchange import Exchange, Outer
from gradwire.torch.optim.local.fragments import Fragment, Run
from gradwire.torch.optim.local.writes import Writes

_serials: dict[tuple[int, ...], "itertools.count[int]"] = collections.defaultdict(itertools.count)


@dataclass(frozen=True)
class Recipe:
    local_steps: int
    delay_steps: int
    outer: Outer
    compression: CompressionChoice


class Rounds(hooks.Owner):
    """Whatever waits may be interrupted and called again, and the weights change atomically."""

    def __init__(
        self, group: gw.Group, model: nn.Module, recipe: Recipe, *, has_auto: bool
    ) -> None:
        """Only on a member of the group."""
        super().__init__()
        self.group, self.recipe, self._model = group, recipe, model
        # With no slash, since these residuals change in place and so take no second array.
        self.prefix = f"local{next(_serials[tuple(group.ranks())])}: "
        self.steps = 0
        self.fragments: list[Fragment] = []
        self.pending: list[Exchange] = []
        overlaps = recipe.delay_steps > 0
        self.auto = Auto(group, f"{self.prefix}(auto)", overlaps=overlaps) if has_auto else None
        #: Called when this rank joins.
        self.on_join: Callable[[], None] = lambda: None
        self.layout = 0
        self.writes = Writes()
        #: The fragments that have been sent since the last step.
        self.idle: set[int] = set()
        #: Whether a step has been counted, but was interrupted before it returned.
        self.is_in_step = False
        #: From a join until this rank has caught up: a sample of each run as it was then.
        self.at_join: list[Tensor] | None = None
        self._parameters: list[Tensor] = []
        self._is_synchronizing = self._has_begun = False
        self._same_steps: gw.Handle[None] | None = None
        self._starvation = Starvation()
        self._residual_names: list[str] = []
        weakref.finalize(self, _release, group, self._residual_names)

    @property
    def runs(self) -> list[Run]:
        return [run for fragment in self.fragments for run in fragment.runs]

    def before_step(self, parameters: Sequence[Tensor]) -> None:
        """Collective. Takes the parameters that the optimizer trains."""
        self.follow(parameters)
        self._look_at_weights(before_step=True)
        self.apply_due()
        if self.auto is not None:
            self.auto.before_step()

    def count_step(self) -> None:
        """Collective, whether or not this rank has updated its weights. It does not wait."""
        with atomically():
            self.steps += 1
            self.is_in_step, self.idle = True, set()
            step_of_round = (self.steps - 1) % self.recipe.local_steps + 1
            for fragment in self.fragments:
                if fragment.turn == step_of_round:
                    self._send(fragment, self.recipe.delay_steps)
            if self.auto is not None and step_of_round == self.recipe.local_steps:
                self.auto.after_step(1.0)
            self.writes.note(self._parameters)

    def end_step(self, optimizer: Optimizer) -> None:
        self.apply_due()
        self._starvation.count_step(optimizer, self.residuals)
        self.is_in_step = False

    def synchronize(self) -> None:
        """Collective."""
        if not self._is_synchronizing:
            self._look_at_weights(before_step=False)
            self._apply(everything=True)
            with atomically():
                self._is_synchronizing = True
                for fragment in self.fragments:
                    self._send(self._what_may_differ(fragment), 0)
        self._apply(everything=True)
        self._is_synchronizing = False
        handles = [
            exchange.average_of_those_present(self.group, buffer, self.prefix + name)
            if buffer.is_floating_point() or buffer.is_complex()
            else operations.allreduce(self.group, buffer, buffer, self.prefix + name, "max")
            for name, buffer in fragments.saved_buffers(self._model).items()
            if not fragments.takes_turns(buffer)
        ]
        result_of(together(handles))

    def apply_due(self) -> None:
        self._apply(everything=False)

    def take_over(self, parameters: Sequence[Tensor]) -> None:
        """An older optimizer must stop reducing their gradients before the first pass."""
        self.claim(parameters, hooked=False)

    def follow(self, parameters: Sequence[Tensor]) -> None:
        """Collective. At first, and when they are others, their values become the anchors."""
        is_same = len(parameters) == len(self._parameters)
        if not (is_same and all(map(operator.is_, parameters, self._parameters))):
            if self.fragments:
                self.synchronize()
            with atomically():
                self.adopt(parameters, self.cut(parameters))

    def cut(self, parameters: Sequence[Tensor]) -> list[Fragment]:
        entries = fragments.entries_of(self._model, parameters, self.recipe.compression)
        return fragments.cut(entries, self.recipe.local_steps, self.prefix)

    def adopt(self, parameters: Sequence[Tensor], made: list[Fragment]) -> None:
        _release(self.group, self._residual_names)
        self.release(self._parameters)
        self.claim(parameters, hooked=False)
        self._parameters, self.fragments, self.pending = list(parameters), made, []
        self._residual_names[:] = [run.name for run in self.runs]
        self.layout = layout_of(made)
        self.writes, self.idle, self._is_synchronizing = Writes(), set(), False

    def residuals(self) -> dict[str, Tensor]:
        """This rank's, by the names of the runs. It waits for the exchanges in flight."""
        for each in self.pending:
            each.wait()
        held = self.group.compression_state(self._residual_names)
        return {name: torch.from_numpy(residual) for name, residual in held.items()}

    def before_join(self, group: gw.Group) -> None:
        if group is not self.group:
            return
        self.on_join()
        self._note_writes(before_step=False)
        # The others may be due to reanchor only later, after exchanges that need this rank to join.
        for each in self.pending:
            each.wait()
        with atomically():
            for each in itertools.takewhile(lambda each: not each.is_void, self.pending):
                each.apply(self.recipe.outer)
            self.writes.is_untold |= any(each.is_void for each in self.pending)
            self.writes.note(self._parameters)
            self.pending, self._has_begun = [], True
            self.at_join = [run.sample(run.read()).cpu() for run in self.runs]
        if self.auto is not None:
            self.auto.before_join()

    def _what_may_differ(self, fragment: Fragment) -> Fragment:
        """With no step since its last exchange, an outer step must not move its weights again."""
        if fragment.index not in self.idle:
            return fragment
        for run in fragment.runs:
            if not run.is_buffer and not torch.equal(run.read(), run.as_written(run.anchor)):
                self.writes.is_untold = True
        return replace(fragment, runs=[run for run in fragment.runs if run.is_buffer])

    def _send(self, fragment: Fragment, delay: int) -> None:
        self.pending.append(
            exchange.start(
                self.group, fragment, self._codec_of, self.steps, delay, self.layout,
                is_void=self.writes.is_untold,
            )
        )  # fmt: skip
        self.writes.is_untold = False
        self.idle.add(fragment.index)

    def _codec_of(self, run: Run) -> Codec:
        if run.codec is not AUTO:
            return run.codec
        return EXACT if self.auto is None else self.auto.codec

    def _apply(self, *, everything: bool) -> None:
        while self.pending and (everything or self.pending[0].due <= self.steps):
            first = self.pending[0]
            if self._same_steps is not None:  # its error stays, as those ranks can agree on nothing
                self._same_steps.wait()
            try:
                first.wait()
                for each in self.pending if first.is_void else ():
                    each.wait()
            except (
                gw.Error
            ):  # as on every rank. The weights are whole, and the next step starts anew
                self._abandon()
                raise
            with atomically():
                if self.pending and self.pending[0] is first:  # a signal handler may have been here
                    self._conclude(first)

    def _conclude(self, first: Exchange) -> None:
        if first.is_void:
            _release(self.group, self._residual_names)
            self.idle = {fragment.index for fragment in self.fragments}
            self.pending = [exchange.reanchor(self.group, f, self.steps) for f in self.fragments]
            return
        for run, change in zip(first.fragment.runs, first.changes, strict=True):
            if run.codec.may_starve:
                self._starvation.note(run.name, run.codec.spelling, change)
        first.apply(self.recipe.outer)
        del self.pending[0]
        self.writes.note(self._parameters)

    def _abandon(self) -> None:
        for each in self.pending:
            for handle in (*each.handles, *([each.check] if each.check else [])):
                while not handle.wait_for(1):  # their names must be free. The timeout ends them
                    pass
        self.pending, self.fragments, self._is_synchronizing = [], [], False
        self.release(self._parameters)
        self._parameters = []

    def _look_at_weights(self, *, before_step: bool) -> None:
        self._note_writes(before_step=before_step)
        if self.at_join is not None:
            self._catch_up(self.at_join)
        elif not self._has_begun:
            self._same_steps = exchange.compare_steps(
                self.group, f"{self.prefix}(steps)", self.steps
            )
        self._has_begun = True

    def _note_writes(self, *, before_step: bool) -> None:
        if self.writes.look(self._parameters, before_step=before_step):
            for each in self.pending:
                each.is_overtaken = True

    def _catch_up(self, at_join: list[Tensor]) -> None:
        """A rank that has joined early has missed the last exchanges."""
        # By their values, since a broadcast after a join may well go through `.data`.
        for run, sample in zip(self.runs, at_join, strict=False):
            is_same = run.is_buffer or torch.equal(run.sample(run.read()).cpu(), sample)
            self.writes.is_untold |= not is_same
        rows = operations.gather_numbers(self.group, [self.steps], f"{self.prefix}(after join)")
        steps = [each for (each,) in rows.wait()]
        leader = steps.index(max(steps))
        for run in self.runs if min(steps) < max(steps) else ():
            momentum = torch.zeros_like(run.anchor) if run.momentum is None else run.momentum
            state = torch.stack([run.anchor, *([momentum] if self.recipe.outer.momentum else [])])
            result_of(
                operations.broadcast(self.group, state, state, leader, f"{run.name} (anchor)")
            )
            with atomically():
                if self.steps < max(steps) and not (self.writes.is_untold or run.is_buffer):
                    own = run.read()
                    run.write(own.sub_(run.anchor).add_(state[0]))
                run.anchor, run.momentum = state[0], state[1] if len(state) > 1 else None
        self.steps, self.at_join, self.idle = max(steps), None, set()
        self.writes.note(self._parameters)


def layout_of(made: Sequence[Fragment]) -> int:
    described = [(each.turn, [run.describe() for run in each.runs]) for each in made]
    return zlib.crc32(repr(described).encode())


def _release(group: gw.Group, names: list[str]) -> None:
    if names and gw.is_initialized():
        with contextlib.suppress(gw.Error):  # a group that has ended holds none
            group.release_compression_state(names)
