"""The one place where gradwire hears of backward passes and gradients.

A parameter has one owner at a time, and the newest takes over: two would each send its gradient.

Autograd has no hook for the start or the end of a pass, so its engine's call is wrapped. Inferring
them from gradient hooks would need one on every parameter, which costs more than reducing a small
gradient does, and would miss a pass that raises and a parameter that is new.
"""

import contextlib
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node
from torch.utils.hooks import RemovableHandle

import gradwire as gw
from gradwire.listeners import Listeners
from gradwire.torch.gradients import watch
from gradwire.torch.ops import private

_serials = itertools.count()
# In the order of their making, which is the same on all ranks.
_owners: "weakref.WeakValueDictionary[int, Owner]" = weakref.WeakValueDictionary()
_owner_by_parameter: "weakref.WeakValueDictionary[int, Owner]" = weakref.WeakValueDictionary()


class Owner:
    """Whatever sends the gradients of some parameters. Its claims end when it is deleted.

    Every owner hears of every pass. A pass within a pass, as in reentrant checkpointing, is part
    of the outer one, and torch.autograd.grad() is no pass.
    """

    #: Whether an optimizer may step on the `.grad` that this owner leaves.
    averages_gradients = False

    def __init__(self) -> None:
        #: Whether one of this owner's hooks has run since the pass began.
        self.in_pass = False
        self._claims: dict[int, Tensor] = {}
        self._hooks: dict[int, RemovableHandle] = {}
        weakref.finalize(self, _remove_all, self._hooks)
        _owners[next(_serials)] = self
        _follow_passes()

    def claim(self, parameters: Iterable[Tensor], *, hooked: bool = True) -> None:
        """Takes parameters over. on_gradient() is called for those that are `hooked`."""
        wanted = list(parameters)
        taken: dict[Owner, list[Tensor]] = {}
        for parameter in wanted:
            if (owner := owner_of(parameter)) not in (None, self):
                taken.setdefault(owner, []).append(parameter)
        for owner, lost in taken.items():
            owner.release(lost)
            owner.give_up(lost)
        self.release(wanted)
        for parameter in wanted:
            self._claims[id(parameter)] = parameter
            _owner_by_parameter[id(parameter)] = self
            if hooked:
                self._hooks[id(parameter)] = _attach(self, parameter)

    def release(self, parameters: Iterable[Tensor]) -> None:
        for key in map(id, parameters):
            if self._claims.pop(key, None) is not None:
                del _owner_by_parameter[key]
            if (hook := self._hooks.pop(key, None)) is not None:
                hook.remove()

    def owns(self, parameter: Tensor) -> bool:
        return id(parameter) in self._claims

    def before_pass(self, roots: Sequence[Node]) -> None:
        """A backward pass is about to start. It may not reach this owner's parameters."""

    def on_gradient(self, parameter: Tensor) -> None:
        """The pass has added to `parameter.grad`. A nested pass may add to it again."""

    def end_pass(self) -> None:
        """The pass has ended, or raised. Submit here, and do not wait: others may not have yet."""

    def after_pass(self) -> None:
        """Every owner has submitted, and backward() returns after this."""

    def before_clipping(self, gradient_ids: set[int]) -> None:
        """The script has called clip_grad_norm_ on these, which may be another owner's."""

    def give_up(self, parameters: list[Tensor]) -> None:
        """A newer owner is taking these over."""

    def before_join(self, group: gw.Group) -> None:
        """This rank is out of data, and will have taken fewer steps than some others."""


def owner_of(parameter: Tensor) -> Owner | None:
    return _owner_by_parameter.get(id(parameter))


def passes_begun() -> int:
    return _passes.begun


def prepare_to_join(group: gw.Group) -> None:
    watch.finish_everything()
    for owner in list(_owners.values()):
        owner.before_join(group)


def _attach(owner: Owner, parameter: Tensor) -> RemovableHandle:
    alive = weakref.ref(owner)

    def hook(parameter: Tensor) -> None:
        if (owner := alive()) is not None:
            owner.in_pass = True
            owner.on_gradient(parameter)

    # PyTorch refuses a hook on a parameter that is frozen for the moment, or still lazy.
    with private.no_subclass_dispatch():
        was_trainable = parameter.requires_grad
        parameter.requires_grad_(True)
        handle: RemovableHandle = parameter.register_post_accumulate_grad_hook(hook)  # type: ignore[no-untyped-call]
        private.reconnect_gradient_hooks(parameter)
        parameter.requires_grad_(was_trainable)
    return handle


def _remove_all(hooks: dict[int, RemovableHandle]) -> None:
    for hook in hooks.values():
        hook.remove()


class _Passes:
    """Counts the passes under way, on all threads: a nested one may run on a device's thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: set[object] = set()
        self.begun = 0

    def around(self, run: Callable[[], Any], roots: Sequence[Node]) -> Any:
        # Held weakly: most collections of garbage happen within a pass, and would free no owner.
        told: list[weakref.ref[Owner]] = []
        try:
            with self._lock:
                is_first = not self._running
                self._running.add(run)
            if is_first:
                self.begun += 1
                _begin(roots, told)
            return run()
        finally:
            self._running.discard(run)
            if told:
                _end(told)


_passes = _Passes()


def _living(owners: Iterable[weakref.ref[Owner]]) -> Iterator[Owner]:
    return (owner for each in owners if (owner := each()) is not None)


def _begin(roots: Sequence[Node], told: list[weakref.ref[Owner]]) -> None:
    for owner in _living(_owners.valuerefs()):
        owner.in_pass = False
        owner.before_pass(roots)
        told.append(weakref.ref(owner))


def _end(told: list[weakref.ref[Owner]]) -> None:
    def end_pass(each: weakref.ref[Owner]) -> None:
        if (owner := each()) is not None:
            owner.end_pass()

    # One owner's error must not keep another from submitting what the other ranks wait for.
    with contextlib.ExitStack() as stack:
        for each in reversed(told):
            stack.callback(end_pass, each)
    for owner in _living(told):
        owner.after_pass()


_clipping = Listeners()


def _before_clipping(gradients: list[Tensor]) -> None:
    _clipping.call()
    ids = set(map(id, gradients))
    for owner in list(_owners.values()):
        owner.before_clipping(ids)


def follow_clipping(method: Callable[[], None]) -> None:
    """Calls the bound method whenever torch.nn.utils is about to clip any gradients."""
    _follow_passes()
    _clipping.add(method)


@functools.cache
def _follow_passes() -> None:
    private.wrap_backward(_passes.around)
    private.report_clipping(_before_clipping)
