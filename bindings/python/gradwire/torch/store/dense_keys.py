"""Keeps a key for each of a model's trainable parameters, and stages their gradients."""

import functools
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.nn.parameter import is_lazy

import gradwire as gw
from gradwire.handle import together
from gradwire.store import KeyDescription
from gradwire.torch.gradients import hooks, watch
from gradwire.torch.gradients.atomic import atomically
from gradwire.torch.gradients.first_use import FirstUse
from gradwire.torch.gradients.use_order import UseOrder
from gradwire.torch.ops import operations, private
from gradwire.torch.ops.tensors import result_on
from gradwire.torch.store import pushes
from gradwire.torch.store.anchor import Anchor
from gradwire.torch.store.averages import Averages, Source
from gradwire.torch.store.dense_key import DenseKey


class DenseKeys(hooks.Owner):
    def __init__(self, kv: gw.KVStore, model: nn.Module, prefix: str, passes_per_step: int) -> None:
        super().__init__()
        self._kv, self._model, self._prefix = kv, model, prefix
        self._passes_per_step = passes_per_step
        #: The passes of this step, without those under no_sync().
        self.passes = 0
        self.is_paused = False
        #: Whether the last pass ran under no_sync(), so that `.grad` stays this rank's own.
        self.is_local = False
        #: Those of the keys whose parameters no newer optimizer has taken over.
        self.active: list[DenseKey] = []
        self.anchors: list[Anchor] = []
        self.order = UseOrder()
        self.averages = Averages(kv)
        #: The keys whose `.grad` is an average that the script has edited.
        self.edited: set[DenseKey] = set()
        self._by_name: dict[str, DenseKey] = {}
        self._by_parameter: dict[int, DenseKey] = {}
        self._arrived: set[int] = set()
        self._source_before_pass = Source.NONE
        # Pending updates outlive a deleted optimizer, and must not keep its hooks alive.
        updates = _Updates(self._by_parameter, self.averages)
        self.first_use = FirstUse(model, updates.is_ready, updates.wait, updates.apply)
        weakref.finalize(self, self.averages.stop)

    def start(self) -> None:
        """Collective. Every rank takes the store's weights, or else rank 0's."""
        known = self._kv.keys()
        pushes.require_in_checkpoint(
            self._kv, [name for name, p in self._named() if p.requires_grad and name not in known]
        )
        self.pull_all()
        frozen = [p.detach() for _, p in self._named() if id(p) not in self._by_parameter]
        together([operations.broadcast(gw.world, each, each, 0) for each in frozen]).wait()

    def pull_all(self) -> None:
        """A frozen parameter too takes the value of its key, if the store has one."""
        self._match_keys(with_frozen=True)
        self.pull(self.active)

    def follow_model(self) -> None:
        """Follows parameters that were replaced, added or unfrozen. A new key is collective."""
        self.pull(self._match_keys(with_frozen=False))

    def has_lost_all(self) -> bool:
        return bool(self._by_name) and not self.active

    def pull(self, keys: Sequence[DenseKey]) -> None:
        if not keys:
            return
        watch.finish([key.parameter for key in keys])
        pulled = self._kv.pull([key.name for key in keys], [key.new_buffer() for key in keys])
        with atomically():
            for key, weights in zip(keys, pulled, strict=True):
                key.take(weights)

    def send_writes(self) -> None:
        """Tells the store what the script has written to the weights since their last update."""
        with private.outside_forward():
            written = list(filter(DenseKey.was_written, self.active))
        if written and self._kv.mode == "async" and self._kv.size > 1:
            raise gw.StateError(
                f"the parameter '{written[0].name}' was written, but in an async store that would "
                "undo other workers' updates: set the weights before making the StoreOptimizer, or "
                "with kv.load"
            )
        with atomically():
            for key in written:
                key.overwrite(self.order.priority(key.parameter))

    def restore_gradients(self) -> None:
        """Ends the watch, and undoes what it has put into `.grad`."""
        self.averages.stop()
        with private.outside_forward():
            self.edited.update(filter(DenseKey.restore, self.active))

    def watch_gradients(self) -> None:
        self.is_local = False
        if self._kv.size > 1:
            is_sync = self._kv.mode == "sync"
            self.averages.start(self.active, Source.NEXT_ROUND if is_sync else Source.OWN)

    def before_pass(self, roots: Sequence[Node]) -> None:
        if self._kv.closed or not gw.is_initialized():
            return
        self._source_before_pass = self.averages.source
        self.restore_gradients()
        self.follow_model()
        self.order.next_step()
        self._arrived.clear()

    def on_gradient(self, parameter: Tensor) -> None:
        key = self._by_parameter[id(parameter)]
        self.first_use.require_finished(parameter, key.name)
        if id(parameter) not in self._arrived:
            self._arrived.add(id(parameter))
            self.order.arrived(parameter)
        is_last_pass = not self.is_paused and self.passes + 1 >= self._passes_per_step
        if not is_last_pass or self._kv.size == 1 or self._kv.closed:
            return
        # A codec's residual must wait for the step, and a hook of the script's may edit unseen.
        if not self._kv.native.compresses(key.name) and private.gradient_hooks(parameter) == 1:
            with private.no_subclass_dispatch(), torch.no_grad():
                key.stage(self.order.priority(parameter))

    def end_pass(self) -> None:
        source, self._source_before_pass = self._source_before_pass, Source.NONE
        if not self.in_pass:
            self.averages.start(self.active, source)
            return
        self.edited.clear()
        if self.is_paused:
            self.is_local = True
            for key in self.active:
                key.unstage()
        else:
            self.passes += 1
            self.watch_gradients()

    def give_up(self, parameters: list[Tensor]) -> None:
        watch.finish(parameters)
        self.restore_gradients()
        self.active = [key for key in self.active if self.owns(key.parameter)]

    def _match_keys(self, *, with_frozen: bool) -> list[DenseKey]:
        """Returns the keys that the store had before their parameters came."""
        active, found = [], []
        known = functools.cache(self._kv.keys)
        for name, parameter in self._named():
            key = self._by_parameter.get(id(parameter))
            if key is not None and hooks.owner_of(parameter) not in (None, self):
                continue
            if key is None and name in self._by_name:
                key = self._replace(self._by_name[name], parameter)
            elif key is None and (with_frozen or parameter.requires_grad):
                key = self._adopt(name, parameter, known().get(name))
                found += [key] if key and name in known() else []
            if key is not None:
                key.check(parameter)
                active.append(key)
        self.active = active
        if unclaimed := [key.parameter for key in active if not self.owns(key.parameter)]:
            self.claim(unclaimed)
            self.order = UseOrder(key.parameter for key in active)
        return found

    def _named(self) -> list[tuple[str, Tensor]]:
        named = [(self._prefix + name, each) for name, each in self._model.named_parameters()]
        self.anchors = [each for _, each in named if isinstance(each, Anchor)]
        return [(name, p) for name, p in named if not (isinstance(p, Anchor) or is_lazy(p))]

    def _adopt(self, name: str, parameter: Tensor, found: KeyDescription | None) -> DenseKey | None:
        if found is None and not parameter.requires_grad:
            return None
        dtype = parameter.dtype if found is None else getattr(torch, found.dtype)
        key = DenseKey(self._kv, name, parameter, dtype)
        if found is None:
            self._kv.init(name, parameter.detach())
        else:
            key.check(parameter, found.shape)
        self._by_name[name] = self._by_parameter[id(parameter)] = key
        return key

    def _replace(self, key: DenseKey, parameter: Tensor) -> DenseKey:
        """The new parameter's values count as a write."""
        key.check(parameter)
        watch.finish([key.parameter])
        self.release([key.parameter])
        del self._by_parameter[id(key.parameter)]
        self._by_parameter[id(parameter)], key.parameter = key, parameter
        return key


class _Updates:
    """What FirstUse asks about the weights that are on their way from the store."""

    def __init__(self, keys: dict[int, DenseKey], averages: Averages) -> None:
        self._keys, self._averages = keys, averages

    def is_ready(self, parameter: Tensor) -> bool:
        update = self._keys[id(parameter)].update
        return update is None or update.done()

    def wait(self, parameters: list[Tensor]) -> None:
        for parameter in parameters:
            if (update := self._keys[id(parameter)].update) is not None:
                result_on(parameter.device, update)

    def apply(self, parameters: list[Tensor]) -> None:
        for parameter in parameters:
            key = self._keys[id(parameter)]
            if key.update is not None:
                key.take(result_on(parameter.device, key.update))
            self._averages.guard(key)
