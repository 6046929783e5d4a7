"""Reduces the gradients that travel together: one large one in place, or several through a pack."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

import gradwire as gw
from gradwire.handle import Handle, together
from gradwire.torch.gradients.layout import Slot
from gradwire.torch.ops import operations, private

# What a rank has for a parameter. A sparse gradient is SPARSE plus its sparse dimensions.
ABSENT, DENSE, SPARSE = 0, 1, 2


@dataclass(slots=True)
class Rules:
    """How an optimizer's gradients are reduced."""

    group: gw.Group
    op: str
    predivide: float
    sparse_as_dense: bool
    #: Whether a local gradient must stay as it is until its result is collected.
    spare_gradients: bool = False


class Bundle:
    """The gradients of one operation. Its result always lands in the tensors that were sent."""

    def __init__(self, prefix: str, slots: Sequence[Slot], rules: Rules) -> None:
        self.slots = slots
        self.parameters = [slot.parameter for slot in slots]
        self.is_pack = len(slots) > 1
        self._prefix, self._rules, self._codec = prefix, rules, slots[0].codec
        others = f" and {len(slots) - 1} more" if self.is_pack else ""
        self._name = f"{prefix}{slots[0].name}{others}"
        self._flat: Tensor | None = None
        #: The GPU streams that have computed members of a pack since it was last sent.
        self.streams: set[torch.cuda.Stream] = set()
        self._views: list[Tensor] = []

        #: The members whose gradients are complete in this step.
        self.arrivals = 0
        #: The operation of this step, once it has been started.
        self.handle: Handle[object] | None = None
        self._held: tuple[int, float] | None = None
        self.gradients: list[Tensor | None] = []
        self.kinds = b""
        self._versions: list[int] = []

    def reset(self) -> None:
        """Forgets this step."""
        self.arrivals, self.handle, self.gradients, self._versions = 0, None, [], []
        self._held = None

    @property
    def is_committed(self) -> bool:
        """Whether this step's gradients have been sent, or are held to be."""
        return self.handle is not None or self._held is not None

    def hold(self, priority: int, loss_scale: float) -> None:
        """Like send(), but the operation starts only at release()."""
        self._held = priority, loss_scale

    def release(self) -> None:
        held, self._held = self._held, None
        if held is not None:
            self.send(*held)

    def collect(self) -> None:
        """Takes the members' present gradients as those to send."""
        self.gradients = [parameter.grad for parameter in self.parameters]
        self.kinds = bytes(
            [
                ABSENT if each is None else SPARSE + each.sparse_dim() if each.is_sparse else DENSE
                for each in self.gradients
            ]
        )

    def add_zeros(self, kinds: Sequence[int]) -> None:
        """Gives a zero gradient to each member that has none here, but one on another rank."""
        for parameter, mine, kind in zip(self.parameters, self.kinds, kinds, strict=True):
            if mine == ABSENT and kind != ABSENT:
                parameter.grad = _zeros(parameter, kind)
        self.collect()

    def note_versions(self) -> None:
        """Remembers the gradients' state, for touched()."""
        self._versions = [0 if each is None else private.version(each) for each in self.gradients]

    def touched(self) -> str | None:
        """The name of a member whose gradient was replaced or written since note_versions()."""
        for slot, sent, version in zip(self.slots, self.gradients, self._versions, strict=False):
            if slot.parameter.grad is not sent or (
                sent is not None and private.version(sent) != version
            ):
                return slot.name
        return None

    def send(self, priority: int, loss_scale: float) -> None:
        """Starts reducing the collected gradients, of which there must be one at least."""
        handles: list[Handle[object]] = []
        if self.is_pack and DENSE in self.kinds:
            handles.append(self._send_pack(priority))
        if not self.is_pack or max(self.kinds) > DENSE:
            for slot, gradient in zip(self.slots, self.gradients, strict=True):
                if gradient is not None and gradient.is_sparse:
                    handles.append(self._send_sparse(slot, gradient, priority, loss_scale))
                elif gradient is not None and not self.is_pack:
                    handles.append(self._send_dense(slot, gradient, priority, loss_scale))
        self.handle = handles[0] if len(handles) == 1 else together(handles)

    def _allreduce(
        self, name: str, tensor: Tensor, out: Tensor | None, priority: int, loss_scale: float = 1
    ) -> Handle[Tensor]:
        rules, codec = self._rules, self._codec
        divisor = rules.predivide * (loss_scale if codec.needs_true_units else 1)
        return operations.allreduce(
            rules.group, tensor, out, name, rules.op,
            prescale=1 / divisor, postscale=divisor, codec=codec, priority=priority,
        )  # fmt: skip

    def _send_dense(
        self, slot: Slot, gradient: Tensor, priority: int, loss_scale: float
    ) -> Handle[object]:
        wire = gradient if slot.dims is None else gradient.permute(slot.dims)
        if not self._rules.spare_gradients:
            return self._allreduce(self._name, wire, wire, priority, loss_scale)
        reduced = self._allreduce(self._name, wire, None, priority, loss_scale)
        return Handle(reduced.operations, lambda: wire.detach().copy_(reduced.wait()))

    def _send_sparse(
        self, slot: Slot, gradient: Tensor, priority: int, loss_scale: float
    ) -> Handle[object]:
        rules, name = self._rules, self._prefix + slot.name
        if not rules.sparse_as_dense:
            total = operations.sparse_allreduce(
                rules.group, gradient, name, rules.op, codec=self._codec, priority=priority
            )
            return Handle(total.operations, lambda: gradient.copy_(total.wait()))
        dense = gradient.to_dense()
        wire = dense if slot.dims is None else dense.permute(slot.dims)
        reduced = self._allreduce(name, wire, wire, priority, loss_scale)

        def deliver() -> None:
            reduced.wait()
            gradient.copy_(dense.to_sparse(gradient.sparse_dim()))

        return Handle(reduced.operations, deliver)

    def _send_pack(self, priority: int) -> Handle[object]:
        flat = self._buffer()
        while self.streams:
            torch.cuda.current_stream(flat.device).wait_stream(self.streams.pop())
        gradients: list[Tensor] = self.gradients  # type: ignore[assignment]
        views = self._views
        if self.kinds.count(DENSE) < len(views):
            flat.zero_()
            present = [index for index, kind in enumerate(self.kinds) if kind == DENSE]
            views, gradients = [views[i] for i in present], [gradients[i] for i in present]
        with torch.no_grad():
            private.foreach_copy_(views, gradients)
        reduced = self._allreduce(self._name, flat, flat, priority)

        def unpack() -> None:
            with torch.no_grad():
                private.foreach_copy_(gradients, views)

        return Handle(reduced.operations, unpack)

    def _buffer(self) -> Tensor:
        # The model may have been moved or cast since the last step.
        flat, like = self._flat, self.parameters[0]
        if flat is None or flat.dtype != like.dtype or flat.device != like.device:
            sizes = [parameter.numel() for parameter in self.parameters]
            flat = self._flat = torch.empty(sum(sizes), dtype=like.dtype, device=like.device)
            parts = zip(flat.split_with_sizes(sizes), self.parameters, strict=True)
            self._views = [part.view(parameter.shape) for part, parameter in parts]
        return flat


def _zeros(parameter: Tensor, kind: int) -> Tensor:
    if kind == DENSE:
        return torch.zeros_like(parameter)
    sparse_dims = kind - SPARSE
    indices = parameter.new_empty((sparse_dims, 0), dtype=torch.int64)
    values = parameter.new_empty((0, *parameter.shape[sparse_dims:]))
    return torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=False)
