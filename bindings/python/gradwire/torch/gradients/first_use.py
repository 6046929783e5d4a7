"""Finishes a parameter's update just before anything reads or writes the parameter.

A watched tensor is given a subclass whose `__torch_function__` sees every PyTorch call on it, in
or out of its module's `forward`. The first call finishes the update and restores the class, so the
tensor keeps its identity and costs nothing afterwards.
"""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from gradwire.errors import StateError
from gradwire.torch.ops import private

# Each batch has a fixed cost, which is small beside that of updating this many elements. So
# parameters that are ready go along with the one that is needed.
_BATCH_ELEMENTS = 1 << 20

# Calls that do not depend on a tensor's values. zero_grad() needs several of them.
_HARMLESS = {
    *(
        getattr(Tensor, name).__get__
        for name in (
            *("device", "dtype", "grad", "grad_fn", "is_cpu", "is_cuda", "is_leaf", "is_meta"),
            *("is_sparse", "layout", "ndim", "requires_grad", "shape"),
        )
    ),
    *(getattr(Tensor, name).__set__ for name in ("grad", "requires_grad")),
    *(
        getattr(Tensor, name)
        for name in (
            *("__hash__", "__len__", "dim", "element_size", "is_complex", "is_contiguous"),
            *("is_floating_point", "numel", "requires_grad_", "size", "stride"),
        )
    ),
}
_ZEROING = {Tensor.zero_, private.foreach_zero_}
_GRADIENT: Any = Tensor.grad


@dataclass(slots=True, eq=False)
class _Watch:
    owner: "FirstUse"
    parameter: Tensor
    gradient: Tensor | None
    elements: int
    zero_gradient: bool = False


class FirstUse:
    """Holds parameters whose updates are still under way.

    `ready(parameter)` tells, without blocking, whether the update's data has arrived.
    `finish(parameters)` waits for their data and writes their new values. It runs once for each
    watched parameter, with autograd and autocast off, and may touch any tensor freely.
    """

    def __init__(
        self, ready: Callable[[Tensor], bool], finish: Callable[[list[Tensor]], None]
    ) -> None:
        self._ready = ready
        self._finish = finish
        self._watches: dict[int, _Watch] = {}

    def watch(self, parameters: Iterable[Tensor]) -> None:
        """Starts watching parameters, given in their expected order of use.

        Reading `parameter.grad`'s values counts as a use. Dropping it does not, and zeroing it
        takes effect after the update, so zero_grad() never waits.
        """
        for parameter in parameters:
            _finish_tensors([parameter])  # another optimizer may be watching it
            watch = _Watch(self, parameter, parameter.grad, parameter.numel())
            self._watches[id(parameter)] = watch
            _mark(parameter, watch)
            if watch.gradient is not None:
                _mark(watch.gradient, watch)
        if self._watches:
            _module_calls.start(self)

    def finish_all(self) -> None:
        """Finishes every parameter that is still watched."""
        if self._watches:
            self._run(list(self._watches.values()))

    def require_finished(self, parameter: Tensor, name: str) -> None:
        """Call from the gradient hook: a gradient for a watched parameter means a missed use."""
        if id(parameter) in self._watches:
            raise StateError(
                f"the parameter '{name}' was used before its update, by compiled code that "
                "PyTorch does not report; touch it from Python first (pass "
                "`parameter.view_as(parameter)`), or train without overlap"
            )

    def use(self, needed: _Watch) -> None:
        # Time that would be spent waiting goes to the updates that have arrived already.
        while not self._ready(needed.parameter):
            batch = self._ready_batch([], skip_late=True)
            if not batch:
                self._run([needed])
                return
            self._run(batch)
            if id(needed.parameter) not in self._watches:
                return
        self._run(self._ready_batch([needed], skip_late=False))

    def _ready_batch(self, batch: list[_Watch], *, skip_late: bool) -> list[_Watch]:
        elements = sum(watch.elements for watch in batch)
        for watch in self._watches.values():
            if batch and watch is batch[0]:
                continue
            if batch and elements + watch.elements > _BATCH_ELEMENTS:
                break
            if self._ready(watch.parameter):
                batch.append(watch)
                elements += watch.elements
            elif not skip_late:
                break
        return batch

    def _run(self, batch: list[_Watch]) -> None:
        for watch in batch:
            del self._watches[id(watch.parameter)]
            _unmark(watch.parameter)
            if watch.gradient is not None:
                _unmark(watch.gradient)
        if not self._watches:
            _module_calls.stop(self)
        with private.outside_forward():
            self._finish([watch.parameter for watch in batch])
            for watch in batch:
                if watch.zero_gradient and watch.gradient is not None:
                    watch.gradient.zero_()


def _watch_of(tensor: Tensor) -> _Watch | None:
    return cast(_Watch | None, tensor.__dict__.get("_gradwire_watch"))


def _mark(tensor: Tensor, watch: _Watch) -> None:
    tensor.__dict__["_gradwire_watch"] = watch
    tensor.__class__ = _watched_class(type(tensor))


def _unmark(tensor: Tensor) -> None:
    if tensor.__dict__.pop("_gradwire_watch", None) is not None:
        tensor.__class__ = type(tensor).__bases__[0]


def _finish_tensors(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        watch = _watch_of(tensor)
        if watch is not None:
            watch.owner.use(watch)


def _tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors_in(value)


def _zero_later(tensor: Tensor) -> bool:
    watch = _watch_of(tensor)
    if watch is None or tensor is not watch.gradient:
        return False
    watch.zero_gradient = True
    return True


def _intercept(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    kwargs = kwargs or {}
    if func in _HARMLESS:
        with private.no_subclass_dispatch():
            return func(*args, **kwargs)
    if func in _ZEROING:
        for tensor in _tensors_in(args):
            if not _zero_later(tensor):
                _finish_tensors([tensor])
                tensor.zero_()
        return args[0]
    watched = [t for t in _tensors_in((*args, *kwargs.values())) if _watch_of(t) is not None]
    _finish_tensors(watched)
    if not watched:  # the tensor sits where the search does not look, such as in a slice
        _module_calls.finish_everything()
    return func(*args, **kwargs)


def _after_finishing(method: str) -> Callable[..., Any]:
    def call(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        _finish_tensors([self])
        return getattr(self, method)(*args, **kwargs)

    return call


def _get_gradient(tensor: Tensor) -> Any:
    with private.no_subclass_dispatch():
        return _GRADIENT.__get__(tensor)


def _set_gradient(tensor: Tensor, gradient: Tensor | None) -> None:
    with private.no_subclass_dispatch():
        _GRADIENT.__set__(tensor, gradient)


@functools.cache
def _watched_class(base: type[Tensor]) -> type[Tensor]:
    # These three look at the class before they touch the values.
    members: dict[str, Any] = {
        method: _after_finishing(method) for method in ("__deepcopy__", "__reduce_ex__", "__repr__")
    }
    # zero_grad() does this for every parameter, and the way through _intercept is slow.
    members["grad"] = property(_get_gradient, _set_gradient)
    intercept = torch.compiler.disable(_intercept)  # type: ignore[no-untyped-call]
    members["__torch_function__"] = classmethod(intercept)
    return type(base.__name__, (base,), members)


class _ModuleCalls:
    """Finishes a module's parameters before a call in which single uses cannot be awaited.

    TorchScript and torch.compile read parameters from C++. In evaluation, torch.nn's transformers
    choose their kernels by whether any parameter has a `__torch_function__`.
    """

    def __init__(self) -> None:
        self._active: weakref.WeakSet[FirstUse] = weakref.WeakSet()
        self._hook: RemovableHandle | None = None

    def start(self, owner: FirstUse) -> None:
        self._active.add(owner)
        if self._hook is None:
            self._hook = nn.modules.module.register_module_forward_pre_hook(_before_module)

    def stop(self, owner: FirstUse) -> None:
        self._active.discard(owner)
        if not self._active and self._hook is not None:
            self._hook.remove()
            self._hook = None

    def finish_everything(self) -> None:
        for owner in list(self._active):
            owner.finish_all()


def _before_module(module: nn.Module, _inputs: Any) -> None:
    if torch.compiler.is_compiling():
        return
    evaluating = not (module.training or torch.is_grad_enabled())
    if evaluating or isinstance(module, torch.jit.ScriptModule) or private.is_compiled(module):
        _finish_tensors(module.parameters())


_module_calls = _ModuleCalls()
finish_everything = _module_calls.finish_everything
