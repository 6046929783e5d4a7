"""Makes a read of `.grad` under a StoreOptimizer see the average over the ranks.

Only the shards have that average. A loop that never looks pays nothing for it: the gradients are
watched, and the first look fetches them all.
"""

import enum
from collections.abc import Sequence

from torch import Tensor

import gradwire as gw
from gradwire.torch.gradients import watch
from gradwire.torch.gradients.atomic import atomically
from gradwire.torch.ops import private
from gradwire.torch.ops.tensors import result_on
from gradwire.torch.store.dense_key import DenseKey


class Source(enum.Enum):
    NONE = enum.auto()  # `.grad` is this rank's own, as under no_sync()
    OWN = enum.auto()  # so it is in an async store, but a look may edit what was staged
    NEXT_ROUND = enum.auto()
    LAST_ROUND = enum.auto()


class Averages(watch.Watcher):
    def __init__(self, kv: gw.KVStore) -> None:
        super().__init__()
        self._kv = kv
        self.source = Source.NONE
        self._keys: Sequence[DenseKey] = ()
        self._fetching: list[tuple[DenseKey, gw.Handle[Tensor]]] | None = None

    def start(self, keys: Sequence[DenseKey], source: Source) -> None:
        self._keys, self.source = keys, source
        for key in keys:
            if source is Source.NEXT_ROUND:
                key.add_placeholder()
            self.guard(key)

    def guard(self, key: DenseKey) -> None:
        """A gradient whose update is pending has another watcher until then."""
        gradient = key.parameter.grad
        if self.source is Source.NONE or gradient is None or watch.watcher_of(gradient):
            return
        if self.source is not Source.LAST_ROUND or key.has_pushed_gradient():
            watch.mark(gradient, self)

    def stop(self) -> None:
        self.source, self._fetching = Source.NONE, None
        for key in self._keys:
            if (gradient := key.parameter.grad) is not None and watch.watcher_of(gradient) is self:
                watch.unmark(gradient)

    def finish_all(self) -> None:
        """Nothing is pending, and an average that nobody reads is not worth its bytes."""

    def zero_later(self, tensor: Tensor) -> bool:
        watch.unmark(tensor)
        tensor.zero_()
        return True

    def use(self, tensor: Tensor) -> None:
        is_current = any(key.parameter.grad is tensor for key in self._keys)
        if is_current and self.source is Source.OWN:
            for key in self._keys:
                key.unstage()
            self.stop()
        elif is_current and not self._kv.closed and gw.is_initialized():
            self._fetch()
        watch.unmark(tensor)

    def _fetch(self) -> None:
        if self.source is Source.LAST_ROUND:
            watch.finish([key.parameter for key in self._keys])
        with atomically():
            # After an interrupt the same requests go on: the other ranks answer each only once.
            if self._fetching is None and self.source is Source.NEXT_ROUND:
                self._fetching = [(key, key.preview()) for key in self._keys]
            elif self._fetching is None:
                pushed = filter(DenseKey.has_pushed_gradient, self._keys)
                self._fetching = [(key, key.last_average()) for key in pushed]
            fetching = self._fetching
        with private.no_subclass_dispatch():
            averages = [result_on(key.parameter.device, handle) for key, handle in fetching]
        with atomically():
            if self._fetching is fetching:
                self.stop()
                for (key, _), average in zip(fetching, averages, strict=True):
                    key.show(average)
