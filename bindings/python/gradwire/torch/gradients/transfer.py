"""One bucket's gradients on their way."""

from collections.abc import Sequence

from torch import Tensor

from gradwire.handle import Handle
from gradwire.torch.gradients import watch
from gradwire.torch.gradients.layout import Slot
from gradwire.torch.gradients.notes import GradientNote
from gradwire.torch.gradients.relay import Relay
from gradwire.torch.ops.tensors import result_on


class Transfer:
    """Delivering it puts the results into the gradients."""

    def __init__(
        self,
        slots: Sequence[Slot],
        gradients: list[Tensor | None],
        handle: Handle[object] | Relay,
        op: str,
        *,
        keeps_notes: bool,
        name_in_norm: str | None,
    ) -> None:
        self.slots, self.gradients = slots, gradients
        self.watcher: watch.Watcher | None = None
        self.device = slots[0].parameter.device
        #: The name under which the runtime keeps the squares of its result, if it does.
        self.name_in_norm = name_in_norm
        self.sketch = slots[0].sketch
        self._handle: Handle[object] | Relay | None = handle
        self._op = op
        self._keeps_notes = keeps_notes or op == "sum" or slots[0].codec.keeps_residual
        self._earlier_sums = [slot.earlier_sum for slot in slots] if op == "sum" else []

    def done(self) -> bool:
        handle = self._handle
        return handle is None or handle.done()

    def wait(self) -> None:
        """Changes nothing, and so may be interrupted."""
        if (handle := self._last_handle()) is not None:
            result_on(self.device, Handle(handle.operations, lambda: None))

    def is_untouched(self) -> bool:
        """Whether the parameters' gradients will be just what the runtime returns."""
        if self._handle is None or any(each is not None for each in self._earlier_sums):
            return False
        pairs = zip(self.slots, self.gradients, strict=True)
        return all(slot.parameter.grad is gradient for slot, gradient in pairs)

    def deliver(self) -> None:
        """Call after wait(), and atomically. Later calls do nothing."""
        if (handle := self._last_handle()) is None:
            return
        result_on(self.device, handle)
        gradients = self.gradients
        self.abandon()
        if self.sketch is not None and self.sketch is self.slots[0].sketch:
            self.sketch.note_result(gradients, self._op)
        for gradient, earlier in zip(gradients, self._earlier_sums, strict=False):
            if gradient is not None and earlier is not None:
                gradient.add_(earlier)
        self._earlier_sums = []
        if self._keeps_notes:
            for slot, gradient in zip(self.slots, gradients, strict=True):
                slot.note = GradientNote(gradient, by_values=slot.codec.keeps_residual)
                slot.is_summed = self._op == "sum"

    def abandon(self) -> None:
        """Lets go of the gradients."""
        if self.watcher is not None:
            for gradient in self.gradients:
                if gradient is not None and watch.watcher_of(gradient) is self.watcher:
                    watch.unmark(gradient)
        self._handle, self.watcher, self.gradients = None, None, []

    def _last_handle(self) -> Handle[object] | None:
        handle = self._handle
        return handle.rest() if isinstance(handle, Relay) else handle
