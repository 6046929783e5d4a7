"""One parameter and its key in a store: whose weights are newer, and where its gradient is."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import gradwire as gw
from gradwire.torch.gradients.notes import GradientNote
from gradwire.torch.store import pushes
from gradwire.torch.store.pushes import Kind, Push


@dataclass(slots=True)
class _Shown:
    """The average is in `.grad`, in the place of this rank's own gradient."""

    own: Tensor | None
    average: Tensor
    note: GradientNote
    was_staged: bool


class DenseKey:
    """Its methods expect autograd and the watches to be off."""

    def __init__(self, kv: gw.KVStore, name: str, parameter: Tensor, dtype: torch.dtype) -> None:
        self._kv, self.name, self.parameter, self._dtype = kv, name, parameter, dtype
        # The weights as the store has them. Writes through `.data` show in nothing but the values.
        self._stored = parameter.detach().to(dtype, copy=True)
        #: The weights that are on their way from the store.
        self.update: gw.Handle[Tensor] | None = None
        self._staging: gw.Handle[Any] | None = None
        self._staged: GradientNote | None = None
        self._pushed: GradientNote | None = None
        self._shown: _Shown | None = None
        self._placeholder: Tensor | None = None

    def check(self, parameter: Tensor, shape: tuple[int | None, ...] | None = None) -> None:
        """Raises unless the key can hold `parameter`."""
        shape = tuple(self._stored.shape) if shape is None else shape
        if parameter.shape != shape:
            raise gw.InvalidArgument(
                f"the parameter '{self.name}' has the shape {list(parameter.shape)}, and its key "
                f"in the store {list(shape)}: make a StoreOptimizer with another prefix="
            )
        if torch.promote_types(parameter.dtype, self._dtype) != self._dtype:
            raise gw.StateError(
                f"the parameter '{self.name}' was cast to {parameter.dtype}, which its key in the "
                f"store, of {self._dtype}, cannot hold: cast the model before its keys are made"
            )

    def new_buffer(self) -> Tensor:
        return torch.empty(self._stored.shape, dtype=self._dtype, device=self.parameter.device)

    # The weights

    def was_written(self) -> bool:
        return not _equal(self.parameter, self._stored.to(self.parameter))

    def overwrite(self, priority: int) -> None:
        """Has the store's next update start from the parameter's values."""
        weights = self.new_buffer().copy_(self.parameter)
        self._kv.native.overwrite_async(self.name, weights, priority)
        self._stored = weights

    def take(self, weights: Tensor) -> None:
        self.parameter.copy_(weights)
        self._stored, self.update = weights, None

    # The gradient

    def stage(self, priority: int) -> None:
        """Sends the gradient ahead of the step, which may never come."""
        self._staged = None
        # Passes that outrun the link must not pile their gradients up.
        if self._staging is None or self._staging.done():
            operation = self._kv.native.stage_async(self.name, self._term(), priority)
            self._staging = pushes.handle_of(operation)
            self._staged = GradientNote(self.parameter.grad)

    def unstage(self) -> None:
        self._staged = None

    def add_placeholder(self) -> None:
        """Other ranks may have a gradient. Whatever skips a `.grad` of None would miss theirs."""
        if self.parameter.grad is None and self.parameter.requires_grad:
            self.parameter.grad = self._placeholder = torch.zeros_like(self.parameter)

    def preview(self) -> gw.Handle[Tensor]:
        """Starts fetching the average that a step now would apply."""
        out, is_staged = self.new_buffer(), self._is_as_noted(self._staged)
        kind, term = (Kind.STAGED, None) if is_staged else (Kind.TERM, self._term())
        access = Push(self.name, term, out, kind=kind)
        return gw.Handle((self._kv.native.preview_async(access),), lambda: out)

    def has_pushed_gradient(self) -> bool:
        """Whether `.grad` still is what the last step took from this rank."""
        return self._is_as_noted(self._pushed)

    def last_average(self) -> gw.Handle[Tensor]:
        """Starts fetching the average that the last step applied."""
        out = self.new_buffer()
        return gw.Handle((self._kv.native.pull_sum_async(self.name, out),), lambda: out)

    def show(self, average: Tensor) -> None:
        """Puts the average into `.grad`, until restore()."""
        gradient, was_staged = self.parameter.grad, self._is_as_noted(self._staged)
        if gradient is not None:
            own = None if gradient is self._placeholder else gradient.clone()
            cast = average.to(gradient.dtype)
            gradient.copy_(cast.to_sparse(gradient.sparse_dim()) if gradient.is_sparse else cast)
            self._shown = _Shown(own, average, GradientNote(gradient), was_staged)

    def restore(self) -> bool:
        """Gives `.grad` this rank's own gradient back. Returns whether instead it holds an average
        that the script has edited."""
        shown, placeholder, gradient = self._shown, self._placeholder, self.parameter.grad
        self._shown = self._placeholder = None
        if gradient is None:
            return False
        if shown is None:
            if gradient is placeholder:
                self.parameter.grad = None
            return False
        is_kept = shown.note.is_same(gradient) and not shown.note.was_edited(gradient)
        is_kept = is_kept and _equal(gradient.to_dense(), shown.average.to(gradient.dtype))
        if shown.own is None and (is_kept or not (shown.average.any() or gradient.any())):
            self.parameter.grad = None
        elif is_kept and shown.own is not None:
            gradient.copy_(shown.own)
            self._staged = GradientNote(gradient) if shown.was_staged else None
            self._pushed = GradientNote(gradient) if self._pushed else None
        else:
            return True
        return False

    def prepare_push(self, priority: int, *, is_average: bool, keep_sum: bool) -> Push:
        gradient, term, kind = self.parameter.grad, None, Kind.TERM
        if gradient is not None and is_average:
            term, kind = self.new_buffer().copy_(gradient.to_dense()), Kind.SUM
        elif self._is_as_noted(self._staged) and not self._kv.native.compresses(self.name):
            kind = Kind.STAGED
        elif gradient is not None:
            term = self._term()
        return Push(self.name, term, self.new_buffer(), priority, kind, keep_sum)

    def note_push(self, push: Push, handle: gw.Handle[Any]) -> None:
        out = push.out
        assert out is not None
        self.update, self._staged = handle.then(lambda _: out), None
        self._pushed = None if push.kind is Kind.SUM else GradientNote(self.parameter.grad)

    def _term(self) -> Tensor:
        """A copy, so that `.grad` is never in the store's hands."""
        gradient, term = self.parameter.grad, self.new_buffer()
        if gradient is None:
            return term.zero_()
        return torch.div(gradient.to_dense().to(self._dtype), self._kv.size, out=term)

    def _is_as_noted(self, note: GradientNote | None) -> bool:
        gradient = self.parameter.grad
        return note is not None and note.is_same(gradient) and not note.was_edited(gradient)


def _equal(first: Tensor, second: Tensor) -> bool:
    """NaN equals NaN here."""
    return torch.equal(first, second) or torch.allclose(first, second, 0, 0, equal_nan=True)
