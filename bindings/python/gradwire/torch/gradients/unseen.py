"""Deals with the uses of a parameter that a watch does not see.

Where such a use lies inside a module, the module's call finishes the parameter first. Where it may
come at any time, the parameter is exposed, and its update is never put off.
"""

import collections
import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from gradwire.torch.gradients import watch
from gradwire.torch.ops import private

# The parameters that compiled code takes, each with whether that code has met it unfinished.
_compiled: Any = WeakIdKeyDictionary()
_unfinished_at_compiling: set[int] = set()
# Of each model that lives. Every module's call looks here, so it is a plain list.
_unfinished: list[dict[int, Any]] = []


class UnseenUses:
    """Looks after one model, for as long as it lives."""

    def __init__(self, model: nn.Module, unfinished: dict[int, Any]) -> None:
        """`unfinished` always holds the ids of the parameters whose updates are pending."""
        self._model = model
        self._guarded: set[int] = set()
        self._known_compiled = -1
        self._caught: set[int] = set()
        self._module_hook = _ModuleHook.shared()
        _unfinished.append(unfinished)
        weakref.finalize(self, _forget, unfinished)
        _follow_compiler()
        private.call_before_compiling(_before_compiling)

    def expose(self, parameter: Tensor) -> None:
        """The parameter has been caught in a use that nothing saw."""
        self._caught.add(id(parameter))

    def exposed(self, parameters: Sequence[Tensor], known: Iterable[Tensor]) -> list[Tensor]:
        """Those that may be read with no warning before the next step, and the `known`."""
        found = {*self._caught, *_aliased(parameters), *map(id, known)}
        private.call_before_compiling(_before_compiling)
        self._guard_compiled_modules()
        if _compiled:
            found.update(
                id(parameter)
                for parameter in parameters
                if parameter in _compiled
                and (_compiled[parameter] or id(parameter) not in self._guarded)
            )
        return [parameter for parameter in parameters if id(parameter) in found] if found else []

    def _guard_compiled_modules(self) -> None:
        if len(_compiled) == self._known_compiled:
            return
        self._known_compiled = len(_compiled)
        for module in self._model.modules():
            call = private.compiled_call(module)
            # After module.compile() even the hooks are compiled, and so cannot wait.
            if call is not None and getattr(call, "func", None) is not _call_compiled:
                private.set_compiled_call(module, functools.partial(_call_compiled, module, call))
            if call is not None or private.is_compiled(module):
                self._guarded.update(map(id, module.parameters()))


def _forget(unfinished: dict[int, Any]) -> None:
    _unfinished[:] = [each for each in _unfinished if each is not unfinished]


def _aliased(parameters: Sequence[Tensor]) -> set[int]:
    """Those whose memory another tensor shows too, such as `p.data` or an old state_dict()."""
    shared = [(p, count) for p in parameters if (count := private.aliases(p))]
    # Recurrent layers on a GPU keep their parameters in one block.
    blocks = collections.Counter(p.untyped_storage().data_ptr() for p, _ in shared)
    return {id(p) for p, count in shared if count >= blocks[p.untyped_storage().data_ptr()]}


class _ModuleHook:
    """One hook on all modules. It stays between steps, or compiled code would be compiled anew."""

    _current: "Callable[[], _ModuleHook | None]" = staticmethod(lambda: None)

    def __init__(self) -> None:
        handle: RemovableHandle = nn.modules.module.register_module_forward_pre_hook(_before_module)
        weakref.finalize(self, handle.remove)

    @classmethod
    def shared(cls) -> "_ModuleHook":
        hook = cls._current() or cls()
        cls._current = weakref.ref(hook)
        return hook


def _before_module(module: nn.Module, _inputs: Any) -> None:
    if torch.compiler.is_compiling() or not any(_unfinished):
        return
    # TorchScript and torch.compile read parameters from C++. In evaluation, torch.nn's
    # transformers choose their kernels by whether any parameter has a `__torch_function__`.
    evaluating = not (module.training or torch.is_grad_enabled())
    if evaluating or isinstance(module, torch.jit.ScriptModule) or private.is_compiled(module):
        watch.finish(module.parameters())
    else:
        watch.finish(private.own_parameters(module))  # it may hand them to a C++ extension


def _call_compiled(
    module: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if not torch.compiler.is_compiling():
        watch.finish(module.parameters())
    return call(*args, **kwargs)


def _before_compiling(*_: object) -> None:
    """The compiler must meet plain parameters: it would trace the watch, and the update in it."""
    _unfinished_at_compiling.clear()
    _unfinished_at_compiling.update(*_unfinished)
    if _unfinished_at_compiling:
        with private.outside_compiler():
            watch.finish_everything()


def _note_traced(tensor: Tensor) -> None:
    if isinstance(tensor, nn.Parameter):
        _compiled[tensor] = _compiled.get(tensor) or id(tensor) in _unfinished_at_compiling


@functools.cache
def _follow_compiler() -> None:
    private.report_traced_tensors(_note_traced)
