"""Follows an optimizer's parameters, and gives each its name, its codec and its explicit group."""

import itertools
import operator
import weakref
from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

import gradwire as gw
from gradwire.torch.gradients.auto import Auto
from gradwire.torch.gradients.layout import GRADIENT_DTYPE, Slot, in_canonical_order
from gradwire.torch.ops import private
from gradwire.torch.ops.compression import AUTO, EXACT, CompressionChoice, codec_of_parameter

_gradient_dtype = operator.attrgetter(GRADIENT_DTYPE)


class Slots:
    """A script may add, replace, unfreeze, cast or move parameters at any time, with no word."""

    def __init__(
        self,
        optimizer: Optimizer,
        names: dict[int, str],
        model: nn.Module | None,
        compression: CompressionChoice,
    ) -> None:
        """`names` goes by the parameters' ids. `model` has the names of any that come later."""
        self._optimizer = weakref.ref(optimizer)
        self._model, self._compression = model, compression
        self._listed = parameters_of(optimizer)
        self._names = {id(p): names[id(p)] for p in self._listed if id(p) in names}
        self._slots: dict[int, Slot] = {}
        self._trained: list[Tensor] = []
        self._strided: list[Tensor] = []
        self._frozen: list[Tensor] = []
        self._fingerprint: list[object] = []
        self._forms: list[object] = []
        self._is_reported = False
        #: Chooses for the slots that are `is_auto`, once the optimizer has set it.
        self.auto: Auto | None = None
        self._chosen = EXACT
        self.has_tables = self.has_auto = self.needs_true_units = False
        self._rebuild(self._listed)

    def follow(self, optimizer: Optimizer) -> None:
        self._optimizer = weakref.ref(optimizer)

    @property
    def optimizer(self) -> Optimizer | None:
        return self._optimizer()

    def first_name(self) -> str:
        return self._names[id(self._listed[0])] if self._listed else ""

    def assign_groups(self, groups: int | Sequence[Sequence[Tensor]]) -> None:
        if isinstance(groups, int):
            slots = in_canonical_order(self._slots.values()) if groups else []
            for position, slot in enumerate(slots):
                slot.group = position * groups // len(slots)
            return
        for index, members in enumerate(groups):
            for slot in (self._slots[id(p)] for p in members if id(p) in self._slots):
                if slot.group is not None:
                    raise gw.InvalidArgument(f"the parameter '{slot.name}' is twice in `groups`")
                slot.group = index

    def changed(self, forms: bool) -> list[Slot] | None:
        """The slots, or None if they are as at the last call. It runs twice a step."""
        optimizer = self._optimizer()
        listed = self._listed if optimizer is None else parameters_of(optimizer)
        is_same = len(listed) == len(self._listed) and all(map(operator.is_, listed, self._listed))
        if (
            not is_same
            or (self.auto is not None and self.auto.codec is not self._chosen)
            or any(map(_is_trainable, self._frozen))
            or (forms and self._has_new_forms())
        ):
            self._rebuild(listed)
        was_reported, self._is_reported = self._is_reported, True
        return None if was_reported else list(self._slots.values())

    def _has_new_forms(self) -> bool:
        # A new shape or device comes with new memory, and addresses are quicker to compare.
        fingerprint = self._take_fingerprint()
        if fingerprint == self._fingerprint:
            return False
        if self._take_forms() != self._forms:
            return True
        self._fingerprint = fingerprint
        for parameter in self._trained:
            private.reconnect_gradient_hooks(parameter)
        return False

    def _take_fingerprint(self) -> list[object]:
        with private.no_subclass_dispatch():
            return [*map(Tensor.data_ptr, self._strided), *map(_gradient_dtype, self._trained)]

    def _take_forms(self) -> list[object]:
        return [
            (slot.dtype, slot.parameter.device, slot.is_lazy or slot.parameter.shape)
            for slot in self._slots.values()
        ]

    def _rebuild(self, listed: list[Tensor]) -> None:
        names = self._names_of(listed)
        self._chosen = EXACT if self.auto is None else self.auto.codec
        parameters = {id(p): p for p in listed if not is_table(p)}
        slots = {
            key: self._slots.get(key) or Slot(names[key], parameter, EXACT, is_lazy(parameter))
            for key, parameter in parameters.items()
            if key in self._slots or _is_trainable(parameter)
        }
        for slot in slots.values():
            if hasattr(slot.parameter, "device_mesh"):
                raise gw.InvalidArgument(
                    f"the parameter '{slot.name}' is a DTensor, whose gradient its own mesh "
                    "reduces: use the plain optimizer, after hvd.init_process_group()"
                )
            elements = None if slot.is_lazy else slot.parameter.numel()
            codec = codec_of_parameter(self._compression, slot.name, slot.dtype, elements)
            slot.is_auto = codec is AUTO
            slot.codec = self._chosen if slot.is_auto else codec
        self._listed, self._names, self._slots = listed, names, slots
        self._trained = [slot.parameter for slot in slots.values()]
        self._strided = list(filter(private.has_own_memory, self._trained))
        self._frozen = [parameter for key, parameter in parameters.items() if key not in slots]
        self._fingerprint, self._forms = self._take_fingerprint(), self._take_forms()
        self.needs_true_units = any(s.is_auto or s.codec.needs_true_units for s in slots.values())
        self.has_auto = any(slot.is_auto for slot in slots.values())
        self.has_tables, self._is_reported = any(map(is_table, listed)), False

    def _names_of(self, listed: list[Tensor]) -> dict[int, str]:
        names = {id(p): self._names[id(p)] for p in listed if id(p) in self._names}
        taken = set(names.values())
        named = () if self._model is None else self._model.named_parameters()
        in_model = {id(parameter): name for name, parameter in named}
        # A replacement takes the name of the parameter that had its place.
        replaced = [self._names.get(id(parameter)) for parameter in self._listed]
        for index, parameter in enumerate(listed):
            if id(parameter) not in names:
                known = (in_model.get(id(parameter)), *replaced[index : index + 1])
                numbered = (f"parameter.{number}" for number in itertools.count(index))
                name = next(n for n in itertools.chain(known, numbered) if n and n not in taken)
                names[id(parameter)] = name
                taken.add(name)
        return names


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return list(itertools.chain.from_iterable(group["params"] for group in optimizer.param_groups))


def is_table(parameter: Tensor) -> bool:
    """Whether it only stands for a sharded table, which its store trains."""
    return getattr(parameter, "gradwire_anchor", False)


def _is_trainable(parameter: Tensor) -> bool:
    return parameter.requires_grad or parameter.grad is not None
