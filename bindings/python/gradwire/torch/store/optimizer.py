"""Trains a model through a store: the shards hold the weights and run the optimizer."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

import gradwire as gw
from gradwire.store import KeyDescription
from gradwire.torch.gradients.accumulation import checked_passes
from gradwire.torch.gradients.first_use import FirstUse
from gradwire.torch.gradients.use_order import UseOrder
from gradwire.torch.store import table as store_table


@dataclass(slots=True, eq=False)
class _Slot:
    key: str
    parameter: Tensor
    # The gradient leaves from here and the new weights arrive here, so that neither the parameter
    # nor its .grad is in the store's hands while the trainer goes on.
    buffer: Tensor
    passes: int = 0
    pushed: bool = False
    handle: gw.Handle[Any] | None = None


class StoreOptimizer:
    """Pushes each gradient, averaged, as soon as it is complete, and by its layer's priority.

    step() does not wait: a parameter takes its new value just before its next use. The update
    rule, its schedule and any clipping are the store's; see KVStore.set_optimizer.
    """

    def __init__(
        self,
        kv: gw.KVStore,
        model: nn.Module,
        *,
        prefix: str = "",
        backward_passes_per_step: int = 1,
    ) -> None:
        """Collective. Each trainable parameter becomes the key `prefix` + its name.

        It takes the store's value if the key exists, and otherwise rank 0's.
        """
        self._kv = kv
        self._passes_per_step = checked_passes(backward_passes_per_step)
        self._parameters = list(model.parameters())
        self._slots: dict[int, _Slot] = {}
        self._frozen: dict[str, Tensor] = {}
        known = kv.keys()
        for name, parameter in model.named_parameters():
            if store_table.is_anchor(parameter):
                continue
            if parameter.requires_grad:
                self._adopt(prefix + name, parameter, known.get(prefix + name))
            else:
                self._frozen[name] = parameter
        self._order = UseOrder(slot.parameter for slot in self._slots.values())
        self._first_use = FirstUse(model, self._is_ready, self._wait, self._finish)
        self._paused = False
        self._one_call: bool | None = None
        kv.call_after_load(self.pull)
        self.pull()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Pushes what the hooks have not: a parameter with no gradient adds nothing."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for name, parameter in self._frozen.items():
            if parameter.requires_grad:
                raise gw.StateError(
                    f"the parameter '{name}' was frozen when this StoreOptimizer was made: make "
                    "a new one, which keeps the store's values and state"
                )
        store_table.require_optimizer(self._kv)
        self.synchronize()
        self._push([slot for slot in self._slots.values() if not slot.pushed])
        store_table.step_tables({id(parameter) for parameter in self._parameters})
        for slot in self._slots.values():
            slot.passes, slot.pushed = 0, False
        self._one_call = None
        self._order.next_step()
        parameters = self._order.sorted(slot.parameter for slot in self._slots.values())
        self._first_use.watch(parameters, lambda: None)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        for slot in self._slots.values():
            if slot.pushed:
                raise gw.StateError(
                    f"the gradient of '{slot.key}' is in the store already, and cannot be taken "
                    "back: call step(), or run a backward pass that may be dropped under no_sync()"
                )
            slot.passes = 0
        for parameter in self._parameters:
            if set_to_none or store_table.is_anchor(parameter):
                parameter.grad = None
            elif parameter.grad is not None:
                parameter.grad.zero_()

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes in this block only accumulate. Until step(), .grad may be changed."""
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def synchronize(self) -> None:
        """Waits until every parameter holds the last step's result. It is not collective."""
        self._first_use.finish_all()

    def pull(self) -> None:
        """Sets the parameters to the store's values. KVStore.load does this unasked."""
        self.synchronize()
        slots = [slot for slot in self._slots.values() if not slot.pushed]
        self._kv.pull([slot.key for slot in slots], [slot.buffer for slot in slots])
        with torch.no_grad():
            for slot in slots:
                slot.parameter.copy_(slot.buffer)

    def _adopt(self, key: str, parameter: Tensor, found: KeyDescription | None) -> None:
        if found is None:
            self._kv.init(key, parameter.detach())
        buffer = torch.empty(parameter.shape, dtype=parameter.dtype, device=parameter.device)
        self._slots[id(parameter)] = _Slot(key, parameter, buffer)
        if parameter in _hooks:
            _hooks[parameter].remove()  # the newest optimizer of a parameter takes over
        _hooks[parameter] = parameter.register_post_accumulate_grad_hook(  # type: ignore[no-untyped-call]
            functools.partial(_call_if_alive, weakref.WeakMethod(self._on_gradient))
        )

    def _on_gradient(self, parameter: Tensor) -> None:
        slot = self._slots[id(parameter)]
        self._first_use.require_finished(parameter, slot.key)
        if slot.pushed:
            raise gw.StateError(
                f"the gradient of '{slot.key}' was computed again before step(): accumulate under "
                "no_sync(), or raise backward_passes_per_step"
            )
        slot.passes += not self._paused
        if self._paused or slot.passes < self._passes_per_step:
            return
        self._order.arrived(parameter)
        if self._one_call is None:
            store_table.require_optimizer(self._kv)
            # clip_norm spans one push call, so under it every gradient waits for step().
            self._one_call = (self._kv.optimizer() or {})["clip_norm"] is not None
        if not self._one_call:
            self._push([slot])

    @torch.no_grad()
    def _push(self, slots: list[_Slot]) -> None:
        handles = self._kv.pushpull_async(
            [slot.key for slot in slots],
            [self._share_of_average(slot) for slot in slots],
            [slot.buffer for slot in slots],
            [self._order.priority(slot.parameter) for slot in slots],
        )
        for slot, handle in zip(slots, handles.parts, strict=True):
            slot.handle, slot.pushed = handle, True

    def _share_of_average(self, slot: _Slot) -> Tensor | None:
        gradient = slot.parameter.grad
        if gradient is None:
            return None
        return torch.div(gradient.to_dense(), self._kv.size, out=slot.buffer)

    def _is_ready(self, parameter: Tensor) -> bool:
        handle = self._slots[id(parameter)].handle
        return handle is None or handle.done()

    def _wait(self, parameters: list[Tensor]) -> None:
        for parameter in parameters:
            if (handle := self._slots[id(parameter)].handle) is not None:
                handle.wait()

    def _finish(self, parameters: list[Tensor]) -> None:
        for parameter in parameters:
            slot = self._slots[id(parameter)]
            handle, slot.handle = slot.handle, None
            if handle is not None:
                parameter.copy_(handle.wait())


_hooks = WeakIdKeyDictionary()


def _call_if_alive(method: "weakref.WeakMethod[Callable[[Tensor], None]]", tensor: Tensor) -> None:
    if (alive := method()) is not None:
        alive(tensor)
