"""Puts a parameter's update off until just before anything reads or writes the parameter."""

import threading
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torch import Tensor, nn

import gradwire as gw
from gradwire.torch.gradients import watch
from gradwire.torch.gradients.atomic import atomically
from gradwire.torch.gradients.unseen import UnseenUses
from gradwire.torch.ops import private

# Each batch has a fixed cost, which is small beside that of updating this many elements. So
# parameters that are ready go along with the one that is needed.
_BATCH_ELEMENTS = 1 << 20


@dataclass(slots=True, eq=False)
class _Update:
    parameter: Tensor
    gradient: Tensor | None
    elements: int
    zero_gradient: bool = False


class FirstUse(watch.Watcher):
    """Holds a model's pending updates. Each stays pending until it has been applied.

    - `ready(parameter)` tells, without blocking, whether the update's data has arrived.
    - `wait(parameters)` blocks until it has. An exception or a signal handler may cut in, so it
      changes nothing. A gradwire error says that the data will never come, and ends all updates.
    - `apply(parameters)` then writes the new values, atomically, and may touch any tensor.
    """

    def __init__(
        self,
        model: nn.Module,
        ready: Callable[[Tensor], bool],
        wait: Callable[[list[Tensor]], None],
        apply: Callable[[list[Tensor]], None],
    ) -> None:
        super().__init__()
        self._ready, self._wait, self._apply = ready, wait, apply
        self._pending: dict[int, _Update] = {}
        self._by_gradient: dict[int, _Update] = {}
        self._unseen = UnseenUses(model, self._pending)
        self._stepping_thread = 0
        _all.add(self)

    def watch(
        self,
        parameters: Iterable[Tensor],
        commit: Callable[[], None],
        at_once: Iterable[Tensor] = (),
    ) -> list[Tensor]:
        """Makes updates pending, given in their expected order of use, and runs `commit`.

        If this is interrupted, neither has happened. Reading the values of `parameter.grad` counts
        as a use. Dropping it does not, and zeroing it takes effect after the update, so
        zero_grad() never waits. Those that cannot be watched, or are in `at_once`, are updated now
        and returned.
        """
        listed = list(parameters)
        watch.finish(listed)  # another optimizer may have stepped them
        exposed = self._unseen.exposed(listed, at_once)
        if exposed:
            self._wait(exposed)
        with atomically():
            commit()
            self._stepping_thread = threading.get_ident()
            for parameter in listed:
                self._add(_Update(parameter, parameter.grad, parameter.numel()))
            if exposed:
                self._update([self._pending[id(parameter)] for parameter in exposed])
        return exposed

    def finish_all(self) -> None:
        if self._pending:
            self._run(list(self._pending.values()))

    def require_finished(self, parameter: Tensor, name: str) -> None:
        """Call from the gradient hook: a gradient for a pending parameter means a missed use."""
        if id(parameter) in self._pending:
            self._unseen.expose(parameter)
            raise gw.StateError(
                f"the parameter '{name}' was used before its update, by compiled code outside the "
                "module that holds it: pass that code `parameter.view_as(parameter)`, or train "
                "without overlap"
            )

    def zero_later(self, tensor: Tensor) -> bool:
        update = self._by_gradient.get(id(tensor))
        if update is not None:
            update.zero_gradient = True
        return update is not None

    def use(self, tensor: Tensor) -> None:
        needed = self._pending.get(id(tensor)) or self._by_gradient.get(id(tensor))
        # Time that would be spent waiting goes to the updates that have arrived already.
        while needed is not None and id(needed.parameter) in self._pending:
            if self._ready(needed.parameter):
                self._run(self._ready_batch([needed], skip_late=False))
            else:
                self._run(self._ready_batch([], skip_late=True) or [needed])

    def run_ready_until(self, is_over: Callable[[], bool]) -> None:
        """On another thread, or on a GPU's other stream, an update would race with its use."""
        while self._pending and self._stepping_thread == threading.get_ident() and not is_over():
            batch = self._ready_batch([], skip_late=True)
            if not batch or not all(update.parameter.is_cpu for update in batch):
                return
            self._run(batch)

    def _ready_batch(self, batch: list[_Update], *, skip_late: bool) -> list[_Update]:
        elements = sum(update.elements for update in batch)
        for update in list(self._pending.values()):
            if batch and update is batch[0]:
                continue
            if batch and elements + update.elements > _BATCH_ELEMENTS:
                break
            if self._ready(update.parameter):
                batch.append(update)
                elements += update.elements
            elif not skip_late:
                break
        return batch

    @private.never_compiled
    def _run(self, batch: list[_Update]) -> None:
        try:
            self._wait([update.parameter for update in batch])
        except gw.Error:
            for update in list(self._pending.values()):
                self._remove(update)
            raise
        with atomically():
            # A signal handler or another thread may have applied some during the wait.
            self._update([each for each in batch if self._pending.get(id(each.parameter)) is each])

    def _update(self, batch: list[_Update]) -> None:
        parameters = [update.parameter for update in batch]
        versions = list(map(private.version, parameters))
        # Optimizers choose their kernels by the parameters' classes.
        for update in batch:
            self._remove(update)
        try:
            self._apply(parameters)
        except BaseException:
            for update, version in zip(batch, versions, strict=True):
                if private.version(update.parameter) == version:
                    self._add(update)
            raise
        finally:
            for update in batch:
                is_applied = update.zero_gradient and id(update.parameter) not in self._pending
                if is_applied and update.gradient is not None:
                    update.gradient.zero_()

    def _add(self, update: _Update) -> None:
        self._pending[id(update.parameter)] = update
        watch.mark(update.parameter, self)
        if update.gradient is not None:
            self._by_gradient[id(update.gradient)] = update
            watch.mark(update.gradient, self)

    def _remove(self, update: _Update) -> None:
        del self._pending[id(update.parameter)]
        watch.unmark(update.parameter)
        if update.gradient is not None:
            self._by_gradient.pop(id(update.gradient), None)
            watch.unmark(update.gradient)


_all: weakref.WeakSet[FirstUse] = weakref.WeakSet()


@private.never_compiled
def update_while_waiting(is_over: Callable[[], bool]) -> None:
    """Call before a wait in a forward pass: its time goes to the updates that have arrived."""
    for each in list(_all):
        each.run_ready_until(is_over)
