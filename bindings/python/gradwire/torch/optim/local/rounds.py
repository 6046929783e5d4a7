"""Counts the local steps, and exchanges each fragment in its turn."""

import collections
import contextlib
import itertools
import operator
import weakref
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import gradwire as gw
from gradwire.handle import together
from gradwire.torch.gradients import hooks
from gradwire.torch.gradients.atomic import atomically
from gradwire.torch.gradients.auto import Auto
from gradwire.torch.gradients.starvation import Starvation
from gradwire.torch.ops import operations, private
from gradwire.torch.ops.compression import AUTO, Codec, CompressionChoice
from gradwire.torch.ops.tensors import result_of
from gradwire.torch.optim.local import exchange, fragments
from gradwire.torch.optim.local.exchange import Exchange, Outer
from gradwire.torch.optim.local.fragments import Fragment, Run

_serials: dict[tuple[int, ...], "itertools.count[int]"] = collections.defaultdict(itertools.count)


@dataclass(frozen=True)
class Recipe:
    local_steps: int
    delay_steps: int
    outer: Outer
    compression: CompressionChoice


class Rounds(hooks.Owner):
    """Whatever waits may be interrupted and called again, and the weights change atomically."""

    def __init__(self, group: gw.Group, model: nn.Module, recipe: Recipe) -> None:
        """Only on a member of the group."""
        super().__init__()
        self.group, self.recipe, self._model = group, recipe, model
        # With no slash, since these residuals change in place and so take no second array.
        self.prefix = f"local{next(_serials[tuple(group.ranks())])}: "
        self.steps = 0
        self.fragments: list[Fragment] = []
        self.pending: list[Exchange] = []
        self.auto: Auto | None = None
        self.layout = 0
        #: Whether the next exchange must tell the others that the script has written the weights.
        self.was_rewritten = False
        self._parameters: list[Tensor] = []
        self._versions: list[int] | None = None
        self._is_always_written = self._has_joined = self._is_synchronizing = False
        self._starvation = Starvation()
        self._residual_names: list[str] = []
        weakref.finalize(self, _release, group, self._residual_names)

    @property
    def runs(self) -> list[Run]:
        return [run for fragment in self.fragments for run in fragment.runs]

    @property
    def is_overdue(self) -> bool:
        return bool(self.pending) and self.pending[0].due <= self.steps

    def before_step(self, parameters: Sequence[Tensor]) -> None:
        """Collective. Takes the parameters that the optimizer trains."""
        self.apply_due()
        self.follow(parameters)
        self._look_at_weights()
        if self.auto is not None:
            self.auto.before_step()

    def after_step(self, optimizer: Optimizer) -> None:
        """Collective, whether or not this rank has updated its weights."""
        with atomically():
            self.steps += 1
            step_of_round = (self.steps - 1) % self.recipe.local_steps + 1
            for fragment in self.fragments:
                if fragment.turn == step_of_round:
                    self._send(fragment, self.recipe.delay_steps)
            if self.auto is not None and step_of_round == self.recipe.local_steps:
                self.auto.after_step(1.0)
            self._note_versions()
        self.apply_due()
        self._starvation.count_step(optimizer, self.residuals)

    def synchronize(self) -> None:
        """Collective."""
        if not self._is_synchronizing:
            self._look_at_weights()
            self._apply(everything=True)
            with atomically():
                self._is_synchronizing = True
                for fragment in self.fragments:
                    self._send(fragment, 0)
        self._apply(everything=True)
        self._is_synchronizing = False
        handles = []
        for name, buffer in fragments.saved_buffers(self._model).items():
            op = "average" if buffer.is_floating_point() or buffer.is_complex() else "max"
            if not fragments.takes_turns(buffer):
                handles.append(
                    operations.allreduce(self.group, buffer, buffer, self.prefix + name, op)
                )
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
        self._versions, self.was_rewritten, self._is_synchronizing = None, False, False
        if self.auto is None and any(run.codec is AUTO for run in self.runs):
            overlaps = self.recipe.delay_steps > 0
            self.auto = Auto(self.group, f"{self.prefix}(auto)", overlaps=overlaps)

    def residuals(self) -> dict[str, Tensor]:
        """This rank's, by the names of the runs. It waits for the exchanges in flight."""
        for each in self.pending:
            each.wait()
        held = self.group.compression_state(self._residual_names)
        return {name: torch.from_numpy(residual) for name, residual in held.items()}

    def before_join(self, group: gw.Group) -> None:
        if group is not self.group:
            return
        # The others may be due to reanchor only later, after exchanges that need this rank to join.
        for each in self.pending:
            each.wait()
        with atomically():
            for each in itertools.takewhile(lambda each: not each.is_void, self.pending):
                each.apply(self.recipe.outer)
            self.was_rewritten |= any(each.is_void for each in self.pending)
            self.pending, self._has_joined = [], True
            self._note_versions()
        if self.auto is not None:
            self.auto.start_over()

    def _send(self, fragment: Fragment, delay: int) -> None:
        self.pending.append(
            exchange.start(
                self.group, fragment, self._codec_of, self.steps, delay, self.layout,
                is_void=self.was_rewritten,
            )
        )  # fmt: skip
        self.was_rewritten = False

    def _codec_of(self, run: Run) -> Codec:
        return self.auto.codec if self.auto is not None and run.codec is AUTO else run.codec

    def _apply(self, *, everything: bool) -> None:
        while self.pending and (everything or self.is_overdue):
            first = self.pending[0]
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
            self.pending = [exchange.reanchor(self.group, f, self.steps) for f in self.fragments]
            return
        for run, change in zip(first.fragment.runs, first.changes, strict=True):
            if run.codec.may_starve:
                self._starvation.note(run.name, run.codec.spelling, change)
        first.apply(self.recipe.outer)
        del self.pending[0]
        self._note_versions()

    def _abandon(self) -> None:
        for each in self.pending:
            for handle in (*each.handles, *([each.check] if each.check else [])):
                while not handle.wait_for(1):  # their names must be free. The timeout ends them
                    pass
        self.pending, self.fragments, self._is_synchronizing = [], [], False
        self.release(self._parameters)
        self._parameters = []

    def _note_versions(self) -> None:
        self._versions = list(map(private.version, self._parameters))

    def _look_at_weights(self) -> None:
        """A load would pass for a change, which a codec rounds and an outer step magnifies. A
        script that writes the weights after every step, as in clamping them, is only training."""
        before = self._versions
        self._note_versions()
        is_written = before is not None and before != self._versions
        if self._has_joined:
            self._catch_up(keeps_weights=is_written)
        else:
            self.was_rewritten |= is_written and not self._is_always_written
        self._is_always_written = is_written

    def _catch_up(self, *, keeps_weights: bool) -> None:
        """A rank that has joined early has missed the last exchanges."""
        name = f"{self.prefix}(steps)"
        steps = [
            each for (each,) in operations.gather_numbers(self.group, [self.steps], name).wait()
        ]
        leader = steps.index(max(steps))
        for run in self.runs if min(steps) < max(steps) else ():
            momentum = torch.zeros_like(run.anchor) if run.momentum is None else run.momentum
            rows = torch.stack([run.anchor, *([momentum] if self.recipe.outer.momentum else [])])
            result_of(operations.broadcast(self.group, rows, rows, leader, f"{run.name} (anchor)"))
            with atomically():
                if self.steps < max(steps) and not keeps_weights:
                    own = run.read()
                    run.write(run.subtract(own, run.anchor, out=own).add_(rows[0]))
                run.anchor, run.momentum = rows[0], rows[1] if len(rows) > 1 else None
        self.steps, self._has_joined = max(steps), False
        self._note_versions()


def layout_of(made: Sequence[Fragment]) -> int:
    described = [(each.turn, [run.describe() for run in each.runs]) for each in made]
    return zlib.crc32(repr(described).encode())


def _release(group: gw.Group, names: list[str]) -> None:
    if names and gw.is_initialized():
        with contextlib.suppress(gw.Error):  # a group that has ended holds none
            group.release_compression_state(names)
