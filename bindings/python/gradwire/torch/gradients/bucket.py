"""Reduces the gradients that travel together: one large one in place, or several through a pack."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.amp import GradScaler

import gradwire as gw
from gradwire.handle import Handle, together
from gradwire.torch.gradients import loss_scale, watch
from gradwire.torch.gradients.layout import Slot
from gradwire.torch.gradients.notes import GradientNote
from gradwire.torch.gradients.presence import ABSENT, DENSE, SPARSE
from gradwire.torch.ops import operations, private
from gradwire.torch.ops.tensors import result_on


@dataclass(frozen=True, slots=True)
class Rules:
    """How an optimizer's gradients are reduced."""

    group: gw.Group
    op: str = "average"
    predivide: float = 1.0
    sparse_as_dense: bool = False
    scaler: GradScaler | None = None
    check_replicas: bool = True


class Transfer:
    """One bucket's gradients on their way. Delivering it puts the results into them."""

    def __init__(self, bucket: "Bucket", handle: Handle[object], is_sum: bool) -> None:
        self.slots, self.gradients = bucket.slots, bucket.gradients
        self.watcher: watch.Watcher | None = None
        self._device = bucket.parameters[0].device
        self._handle: Handle[object] | None = handle
        self._is_sum = is_sum
        self._keeps_notes = bucket.keeps_notes or is_sum or self.slots[0].codec.keeps_residual
        self._earlier_sums = [slot.earlier_sum for slot in self.slots] if is_sum else []

    def done(self) -> bool:
        handle = self._handle
        return handle is None or handle.done()

    def wait(self) -> None:
        """Changes nothing, and so may be interrupted."""
        if (handle := self._handle) is not None:
            result_on(self._device, Handle(handle.operations, lambda: None))

    def deliver(self) -> None:
        """Call after wait(), and atomically. Later calls do nothing."""
        if self._handle is None:
            return
        result_on(self._device, self._handle)
        gradients = self.gradients
        self.abandon()
        for gradient, earlier in zip(gradients, self._earlier_sums, strict=False):
            if gradient is not None and earlier is not None:
                gradient.add_(earlier)
        self._earlier_sums = []
        if self._keeps_notes:
            for slot, gradient in zip(self.slots, gradients, strict=True):
                slot.note = GradientNote(gradient, by_values=slot.codec.keeps_residual)
                slot.is_summed = self._is_sum

    def abandon(self) -> None:
        """Lets go of the gradients."""
        if self.watcher is not None:
            for gradient in self.gradients:
                if gradient is not None and watch.watcher_of(gradient) is self.watcher:
                    watch.unmark(gradient)
        self._handle, self.watcher, self.gradients = None, None, []


class Bucket:
    """The gradients of one operation."""

    def __init__(self, prefix: str, slots: Sequence[Slot], rules: Rules) -> None:
        self.slots = slots
        self.parameters = [slot.parameter for slot in slots]
        self.is_pack = len(slots) > 1
        self._prefix, self._rules, self._codec = prefix, rules, slots[0].codec
        others = f" and {len(slots) - 1} more" if self.is_pack else ""
        self._name = f"{prefix}{slots[0].name}{others}"
        #: A pack, or the place for a result that cannot go where its gradient lies.
        self._buffer: Tensor | None = None
        self._views: list[Tensor] = []
        #: The GPU streams that have computed members of a pack since it was last sent.
        self.streams: set[torch.cuda.Stream] = set()

        #: The members whose gradients this pass has completed.
        self.arrivals = 0
        self.priority = 0
        #: Whether to note each result, even with no residual or sum that depends on its fate.
        self.keeps_notes = False
        #: Whether autograd made the gradients. If not, the script may hold other views of them.
        self.is_fresh = False
        self.gradients: list[Tensor | None] = []
        self.kinds = b""
        #: The bounds of each tensor sent, and the most that its reduction can take.
        self.extremes: list[tuple[Tensor, Tensor, float]] | None = None
        self._is_aliased: bool | None = False

    def collect(self) -> None:
        """Takes the members' present gradients as those to send."""
        self.gradients = [parameter.grad for parameter in self.parameters]
        self.kinds = bytes(
            [
                ABSENT if each is None else SPARSE + each.sparse_dim() if each.is_sparse else DENSE
                for each in self.gradients
            ]
        )

    def needs_presence(self) -> bool:
        """Whether what this rank must send depends on what the others have."""
        return ABSENT in self.kinds or (self._rules.sparse_as_dense and max(self.kinds) > DENSE)

    def conform(self, kinds: Sequence[int], *, attach: bool) -> None:
        """Gives the gradients the kinds that the ranks have agreed on: zeros, if there is none."""
        for index, (mine, kind) in enumerate(zip(self.kinds, kinds, strict=True)):
            if mine != kind:
                gradient = self.gradients[index]
                made = _zeros(self.slots[index], kind) if gradient is None else gradient.to_dense()
                self.gradients[index] = made
                if attach:
                    self.parameters[index].grad = made
        self.kinds = bytes(kinds)

    def is_aliased(self) -> bool:
        """Whether the script can reach what was last sent through tensors that nothing watches."""
        if self._is_aliased is None:
            gradients = [p.grad for p in self.parameters]
            self._is_aliased = any(private.aliases(each) for each in gradients if each is not None)
        return self._is_aliased

    def send(self) -> Transfer:
        """Starts reducing the collected gradients, of which there must be one at least."""
        is_sum = self._rules.op == "sum"
        self._is_aliased = False if self.is_fresh else None
        if is_sum:
            self._take_off_earlier_sums()
        if self.extremes is not None:
            self.extremes = []
        handles: list[Handle[object]] = []
        if self.is_pack and DENSE in self.kinds:
            handles.append(self._send_pack())
        if not self.is_pack or max(self.kinds) > DENSE:
            for slot, gradient in zip(self.slots, self.gradients, strict=True):
                if gradient is not None and gradient.is_sparse:
                    handles.append(self._send_sparse(slot, gradient))
                elif gradient is not None and not self.is_pack:
                    handles.append(self._send_dense(slot, gradient))
        transfer = Transfer(self, handles[0] if len(handles) == 1 else together(handles), is_sum)
        self.gradients, self.is_fresh = [], False
        for slot in self.slots if is_sum else ():
            slot.earlier_sum, slot.is_summed = None, False
        return transfer

    def _take_off_earlier_sums(self) -> None:
        for slot, gradient in zip(self.slots, self.gradients, strict=True):
            if gradient is not None and slot.earlier_sum is not None:
                with torch.no_grad():
                    gradient.sub_(slot.earlier_sum)

    def _allreduce(
        self, name: str, tensor: Tensor, out: Tensor, dims: tuple[int, ...] | None
    ) -> Handle[Tensor]:
        rules = self._rules
        self._note_extremes(tensor)
        if dims is not None:
            tensor, out = tensor.permute(dims), out.permute(dims)
        return loss_scale.allreduce_unscaled(
            rules.group, tensor, out, name, rules.op, loss_scale.of(rules.scaler),
            codec=self._codec, priority=self.priority, predivide=rules.predivide,
        )  # fmt: skip

    def _note_extremes(self, values: Tensor) -> None:
        if self.extremes is None or values.numel() == 0:
            return
        size = self._rules.group.size()
        limit = torch.finfo(values.dtype).max / size
        if self._codec.spelling.endswith("fp16"):
            limit = min(limit, torch.finfo(torch.float16).max / size)
        self.extremes.append((*torch.aminmax(values.detach()), limit))

    def _send_dense(self, slot: Slot, gradient: Tensor) -> Handle[object]:
        out, is_shared = gradient, private.aliases(gradient) > 0
        self._is_aliased = is_shared and not self.is_fresh
        # Autograd makes a gradient of whatever view it is handed. That memory may be another
        # parameter's gradient too, or one that the pass has yet to read.
        if is_shared and self.is_fresh and not gradient.requires_grad:
            out = self.gradients[0] = slot.parameter.grad = self._spare_like(gradient)
        return self._allreduce(self._name, gradient, out, slot.dims)

    def _spare_like(self, gradient: Tensor) -> Tensor:
        if gradient.is_cuda:  # whose allocator keeps spares itself
            return torch.empty_like(gradient)
        spare = self._buffer
        if spare is None or private.aliases(spare) or spare.dtype != gradient.dtype:
            spare = self._buffer = torch.empty_like(gradient)
        return spare.detach()

    def _send_sparse(self, slot: Slot, gradient: Tensor) -> Handle[object]:
        rules, name = self._rules, self._prefix + slot.name
        if rules.sparse_as_dense:
            dense = gradient.to_dense()
            reduced = self._allreduce(name, dense, dense, slot.dims)
            return reduced.then(lambda _: gradient.copy_(dense.to_sparse(gradient.sparse_dim())))
        entries = gradient.detach().coalesce()
        self._note_extremes(entries.values())
        total = operations.sparse_allreduce(
            rules.group, entries, name, rules.op, codec=self._codec, priority=self.priority
        )
        return total.then(gradient.copy_)

    def _send_pack(self) -> Handle[object]:
        flat = self._pack_buffer()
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
        reduced = self._allreduce(self._name, flat, flat, None)
        return reduced.then(lambda _: private.foreach_copy_(gradients, views))

    def _pack_buffer(self) -> Tensor:
        flat, device = self._buffer, self.parameters[0].device
        if flat is None or flat.device != device:
            sizes = [parameter.numel() for parameter in self.parameters]
            flat = self._buffer = torch.empty(sum(sizes), dtype=self.slots[0].dtype, device=device)
            parts = zip(flat.split_with_sizes(sizes), self.parameters, strict=True)
            self._views = [part.view(parameter.shape) for part, parameter in parts]
        return flat


def _zeros(slot: Slot, kind: int) -> Tensor:
    parameter = slot.parameter
    if kind == DENSE:
        return torch.zeros_like(parameter, dtype=slot.dtype)
    sparse_dims = kind - SPARSE
    indices = parameter.new_empty((sparse_dims, 0), dtype=torch.int64)
    values = parameter.new_empty((0, *parameter.shape[sparse_dims:]), dtype=slot.dtype)
    return torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=False)
