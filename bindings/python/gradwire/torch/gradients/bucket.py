"""Reduces the gradients that travel together: one large one in place, or several through a pack."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.amp import GradScaler

import gradwire as gw
from gradwire.handle import Handle, together
from gradwire.torch.gradients import loss_scale
from gradwire.torch.gradients.layout import GRADIENT_DTYPE, Sending, Slot
from gradwire.torch.gradients.limit import GradNormLimit
from gradwire.torch.gradients.presence import ABSENT, DENSE, SPARSE
from gradwire.torch.gradients.relay import Relay
from gradwire.torch.gradients.rows import Head, Table
from gradwire.torch.gradients.sketch import Sketch
from gradwire.torch.gradients.starvation import Starvation
from gradwire.torch.gradients.transfer import Transfer
from gradwire.torch.ops import private, sparse
from gradwire.torch.ops.compression import EXACT

# Below this size, finding a table's rows and exchanging their ids costs more than it can save.
_SMALLEST_TABLE_BYTES = 256 << 10


@dataclass(frozen=True, slots=True)
class Rules:
    """How an optimizer's gradients are reduced."""

    group: gw.Group
    op: str = "average"
    predivide: float = 1.0
    sparse_as_dense: bool = False
    scaler: GradScaler | None = None
    check_replicas: bool = True
    limit: GradNormLimit | None = None
    starvation: Starvation = field(default_factory=Starvation)


class Bucket:
    """The gradients of one operation."""

    def __init__(self, prefix: str, slots: Sequence[Slot], rules: Rules) -> None:
        self.slots = slots
        self.parameters = [slot.parameter for slot in slots]
        self.is_pack = len(slots) > 1
        self._prefix, self._rules, self._codec = prefix, rules, slots[0].codec
        others = f" and {len(slots) - 1} more" if self.is_pack else ""
        self._name = f"{prefix}{slots[0].name}{others}"
        #: Whether its gradient could go by rows, if it turns out to be an embedding's.
        self.may_be_table = not self.is_pack and _may_be_table(slots[0], rules)
        self._head: Head | None = None
        self._in_norm = False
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
        if self._head is not None:  # even if the pass has raised since, the others wait for more
            self.conform([DENSE], attach=True)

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

    def send_head(self, term: Tensor, *, may_take: bool) -> bool:
        """Starts reducing a tied table's gradient as it would be if only `term` were added.

        Returns whether it has taken the term, which autograd must then leave out. That saves it a
        pass over the table, and memory for another.
        """
        slot, present = self.slots[0], self.parameters[0].grad
        if self._sending() is not Sending.HEAD_FIRST or slot.earlier_sum is not None:
            return False
        takes = may_take and present is None and term.dtype == slot.dtype
        part = term.to(slot.dtype) if present is None else term + present.detach()
        self._head = self._table().send_head(part, self._spare(slot.dtype), is_apart=takes)
        return takes

    def send(self) -> Transfer:
        """Starts reducing the collected gradients, of which there must be one at least."""
        rules, is_dense = self._rules, max(self.kinds) == DENSE
        self._is_aliased = False if self.is_fresh else None
        if rules.op == "sum":
            self._take_off_earlier_sums()
        if self.extremes is not None:
            self.extremes = []
        if rules.limit is not None:
            self._prepare_for_norm(is_dense=is_dense)
        handle: Handle[object] | Relay
        if is_dense and self.is_pack:
            handle = self._send_pack()
        elif is_dense:
            handle = self._send_dense(self.slots[0])
        else:
            handle = self._send_with_sparse()
        transfer = Transfer(
            self.slots, self.gradients, handle, rules.op,
            keeps_notes=self.keeps_notes, name_in_norm=self._name if self._in_norm else None,
        )  # fmt: skip
        self.gradients, self.is_fresh = [], False
        for slot in self.slots if rules.op == "sum" else ():
            slot.earlier_sum, slot.is_summed = None, False
        return transfer

    def _sending(self) -> Sending:
        return self.slots[0].sending if self.may_be_table else Sending.WHOLE

    def _table(self) -> Table:
        return Table(self._rules.group, self._rules.op, self._name, self.slots[0], self.priority)

    def _prepare_for_norm(self, *, is_dense: bool) -> None:
        self._in_norm = is_dense and self._codec is EXACT and self._sending() is Sending.WHOLE
        first = self.slots[0]
        earlier = first.sketch if self._codec.keeps_residual else None
        first.sketch = None
        if self._codec.native is not None and (is_dense or self._rules.sparse_as_dense):
            names = [slot.name for slot in self.slots]
            first.sketch = Sketch(self._rules.group, names, self.gradients, earlier)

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
            in_norm=self._in_norm,
        )  # fmt: skip

    def _note_extremes(self, values: Tensor) -> None:
        if self.extremes is None or values.numel() == 0:
            return
        size = self._rules.group.size() * (2 if self.may_be_table else 1)  # a head, and the rest
        limit = torch.finfo(values.dtype).max / size
        if self._codec.spelling.endswith("fp16"):
            limit = min(limit, torch.finfo(torch.float16).max / size)
        self.extremes.append((*torch.aminmax(values.detach()), limit))

    def _send_dense(self, slot: Slot) -> Handle[object] | Relay:
        gradient, sending = self.gradients[0], self._sending()
        assert gradient is not None
        out, is_shared = gradient, private.aliases(gradient) > 0
        self._is_aliased = is_shared and not self.is_fresh
        may_move = self.is_fresh and not gradient.requires_grad
        if sending is Sending.HEAD_FIRST:
            return self._send_after_head(gradient, may_move=may_move)
        # Autograd makes a gradient of whatever view it is handed. That memory may be another
        # parameter's gradient too, or one that the pass has yet to read.
        if is_shared and may_move:
            out = self.gradients[0] = slot.parameter.grad = self._spare(gradient.dtype)
        if sending is Sending.WHOLE:
            return self._watched(self._allreduce(self._name, gradient, out, slot.dims))
        self._note_extremes(gradient)
        return self._table().send_touched(
            (out if out is gradient else out.copy_(gradient)).detach()
        )

    def _watched(self, handle: Handle[Tensor]) -> Handle[object]:
        starvation, codec, name = self._rules.starvation, self._codec, self.slots[0].name
        if not (starvation.is_watching and codec.may_starve):
            return handle
        return handle.then(lambda result: starvation.note(name, codec.spelling, result))

    def _send_after_head(self, gradient: Tensor, *, may_move: bool) -> Relay:
        table, whole = self._table(), gradient.detach()
        head, self._head = self._head or table.send_head(whole, self._spare(whole.dtype)), None
        self._note_extremes(whole)
        if head.is_apart:
            self._note_extremes(head.part)
        if may_move:
            self.gradients[0] = self.parameters[0].grad = head.total
        return table.send_corrections(whole, head, head.total if may_move else whole)

    def _spare(self, dtype: torch.dtype) -> Tensor:
        spare = self._buffer
        if spare is None or private.aliases(spare) or spare.dtype != dtype:
            with private.no_subclass_dispatch():
                spare = torch.empty_like(self.parameters[0], dtype=dtype)
            self._buffer = None if spare.is_cuda else spare  # whose allocator keeps spares itself
        return spare.detach()

    def _send_with_sparse(self) -> Handle[object]:
        handles = [self._send_pack()] if DENSE in self.kinds else []
        for slot, gradient in zip(self.slots, self.gradients, strict=True):
            if gradient is not None and gradient.is_sparse:
                handles.append(self._send_sparse(slot, gradient))
        return together(handles)

    def _send_sparse(self, slot: Slot, gradient: Tensor) -> Handle[object]:
        rules, name = self._rules, self._prefix + slot.name
        if rules.sparse_as_dense:
            dense = gradient.to_dense()
            reduced = self._allreduce(name, dense, dense, slot.dims)
            return reduced.then(lambda _: gradient.copy_(dense.to_sparse(gradient.sparse_dim())))
        entries = gradient.detach().coalesce()
        self._note_extremes(entries.values())
        codec = EXACT if slot.is_auto else self._codec
        total = sparse.allreduce(
            rules.group, entries, name, rules.op, codec=codec, priority=self.priority, recurs=True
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


def _may_be_table(slot: Slot, rules: Rules) -> bool:
    parameter = slot.parameter
    if slot.is_lazy or slot.codec is not EXACT or getattr(parameter, GRADIENT_DTYPE) is None:
        return False
    adds_plainly = rules.op in ("sum", "average") and rules.predivide == 1
    is_matrix = parameter.ndim == 2 and parameter.is_floating_point() and len(parameter) < 1 << 31
    is_large = parameter.numel() * slot.dtype.itemsize >= _SMALLEST_TABLE_BYTES
    return adds_plainly and is_matrix and is_large


def _zeros(slot: Slot, kind: int) -> Tensor:
    parameter = slot.parameter
    if kind == DENSE:
        return torch.zeros_like(parameter, dtype=slot.dtype)
    sparse_dims = kind - SPARSE
    indices = parameter.new_empty((sparse_dims, 0), dtype=torch.int64)
    values = parameter.new_empty((0, *parameter.shape[sparse_dims:]), dtype=slot.dtype)
    return torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=False)
