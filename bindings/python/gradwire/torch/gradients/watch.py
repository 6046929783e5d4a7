"""Runs a watcher just before anything reads or writes a tensor whose values are not ready.

A watched tensor is given a subclass whose `__torch_function__` sees every PyTorch call on it. The
watcher makes the values ready and restores the class, so the tensor keeps its identity and costs
nothing afterwards.
"""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor

from gradwire.torch.ops import private

_KEY = "_gradwire_watcher"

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


class Watcher:
    """Makes the tensors that it has marked ready, and unmarks them."""

    def __init__(self) -> None:
        _watchers.add(self)

    def finish_all(self) -> None:
        raise NotImplementedError

    def use(self, tensor: Tensor) -> None:
        """Finishes `tensor` at least."""
        self.finish_all()

    def zero_later(self, tensor: Tensor) -> bool:
        """Whether this watcher will zero the tensor itself, so that zero_() need not wait."""
        return False


_watchers: weakref.WeakSet[Watcher] = weakref.WeakSet()


def mark(tensor: Tensor, watcher: Watcher) -> None:
    """`watcher` takes the place of any other."""
    was_marked = _KEY in tensor.__dict__
    tensor.__dict__[_KEY] = watcher
    if not was_marked:
        tensor.__class__ = _watched_class(type(tensor))


def unmark(tensor: Tensor) -> None:
    if tensor.__dict__.pop(_KEY, None) is not None:
        tensor.__class__ = type(tensor).__bases__[0]


def watcher_of(tensor: Tensor) -> Watcher | None:
    return tensor.__dict__.get(_KEY)


def finish(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        if (watcher := tensor.__dict__.get(_KEY)) is not None:
            watcher.use(tensor)


def finish_everything() -> None:
    for watcher in list(_watchers):
        watcher.finish_all()


def _tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors_in(value)


@private.never_compiled
def _intercept(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    kwargs = kwargs or {}
    if func in _HARMLESS:
        with private.no_subclass_dispatch():
            return func(*args, **kwargs)
    if func in _ZEROING:
        for tensor in _tensors_in(args):
            watcher = watcher_of(tensor)
            if watcher is None or not watcher.zero_later(tensor):
                finish([tensor])
                tensor.zero_()
        return args[0]
    watched = [t for t in _tensors_in((*args, *kwargs.values())) if _KEY in t.__dict__]
    finish(watched)
    if not watched:  # the tensor sits where the search does not look, such as in a slice
        finish_everything()
    return func(*args, **kwargs)


def _after_finishing(method: str) -> Callable[..., Any]:
    def call(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        finish([self])
        return getattr(self, method)(*args, **kwargs)

    return call


def _get_gradient(tensor: Any) -> Any:
    # An attribute, not a call: after a call Python may run a signal handler, here unwatched.
    with private.no_subclass_dispatch():
        return tensor.unwatched_grad if _KEY in tensor.__dict__ else tensor.grad


def _set_gradient(tensor: Any, gradient: Tensor | None) -> None:
    with private.no_subclass_dispatch():
        if _KEY in tensor.__dict__:  # a signal handler may have finished it since this call began
            tensor.unwatched_grad = gradient
        else:
            tensor.grad = gradient


@functools.cache
def _watched_class(base: type[Tensor]) -> type[Tensor]:
    # These three look at the class before they touch the values.
    members: dict[str, Any] = {
        method: _after_finishing(method) for method in ("__deepcopy__", "__reduce_ex__", "__repr__")
    }
    # zero_grad() does this for every parameter, and the way through _intercept is slow.
    members["grad"] = property(_get_gradient, _set_gradient)
    members["unwatched_grad"] = Tensor.grad
    members["__torch_function__"] = classmethod(_intercept)
    return type(base.__name__, (base,), members)
