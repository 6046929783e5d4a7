"""DistributedOptimizer: checks its arguments, and assembles the optimizer from its parts."""

import collections
import functools
import math
import warnings
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

import gradwire as gw
from gradwire.torch.gradients.bucket import Rules
from gradwire.torch.gradients.layout import Slot, in_canonical_order
from gradwire.torch.gradients.reducer import Reducer, checked_passes
from gradwire.torch.gradients.residuals import Residuals
from gradwire.torch.horovod.process_sets import ProcessSet, global_process_set
from gradwire.torch.horovod.reduce_op import Average, ReduceOp, op_name
from gradwire.torch.ops.compression import Compression, CompressionChoice, codec_of_parameter
from gradwire.torch.optim.optimizer import Distributed
from gradwire.torch.optim.overlap import DeferredStep


def DistributedOptimizer(
    optimizer: Optimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: CompressionChoice = Compression.none,
    backward_passes_per_step: int = 1,
    op: ReduceOp = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | Sequence[Sequence[Tensor]] | None = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
    *,
    overlap_forward: nn.Module | None = None,
    grad_scaler: GradScaler | None = None,
) -> Distributed:
    """Returns an optimizer of the same class whose step() uses the gradients of all ranks.

    Each gradient is sent as soon as the backward pass has produced it, and those that the next
    forward pass needs first overtake the others. Every rank must build its optimizers in the same
    order.

    Args:
        named_parameters: Usually `model.named_parameters()`. Ranks match gradients by these names.
        compression: A codec such as "topk:0.01", a dict, one of `Compression`, or a function from
            a parameter's name to any of those.
        backward_passes_per_step: How many passes accumulate before a gradient is sent.
        gradient_predivide_factor: Divides by this before the sum, and multiplies by it after.
        groups: Lists of parameters to send as one tensor each, or a number of such lists to form.
            `num_groups` is the older name of the number.
        sparse_as_dense: Reduces sparse gradients as dense tensors.
        process_set: The ranks to reduce over. On any other rank the optimizer works alone.
        overlap_forward: The model. step() then returns at once, and each parameter is updated just
            before its next use, with the same result.
        grad_scaler: The GradScaler whose step() drives this optimizer.
    """
    _check_parts(optimizer, overlap_forward, grad_scaler)
    predivide = _checked_predivide(gradient_predivide_factor, op)
    rules = Rules(process_set.group, op_name(op), predivide, sparse_as_dense)
    passes = checked_passes(backward_passes_per_step)
    if named_parameters is None and overlap_forward is not None:
        names = {id(parameter): name for name, parameter in overlap_forward.named_parameters()}
    else:
        names = _checked_names(optimizer, named_parameters)
    slots = _Slots(optimizer, names, compression)
    slots.assign_groups(_checked_groups(num_groups, groups))

    scaler = grad_scaler if grad_scaler is not None and grad_scaler.is_enabled() else None
    reducer = Reducer(rules, Residuals(rules.group, "optimizer"), passes)
    deferred = None
    if overlap_forward is not None and reducer.is_member:
        deferred = DeferredStep(type(optimizer), reducer.order)
        reducer.on_gradient = deferred.first_use.require_finished
        reducer.hook_everything()
        # The scaler reads the gradients while a deferred step's reduction is under way.
        rules.spare_gradients = scaler is not None
    if scaler is not None:
        reducer.loss_scale = scaler.get_scale

    distributed = object.__new__(_distributed_class(type(optimizer)))  # type: ignore[arg-type]
    # A scheduler leaves its own `step` on the instance, which would bypass ours.
    vars(distributed).update({k: v for k, v in vars(optimizer).items() if k != "step"})
    distributed.distribute(optimizer, reducer, slots.of, deferred, scaler)
    return distributed


@functools.cache
def _distributed_class(base: type[Optimizer]) -> type[Distributed]:
    return type(base.__name__, (Distributed, base), {})


class _Slots:
    """Gives each parameter its name, its codec and its explicit group."""

    def __init__(
        self, optimizer: Optimizer, names: dict[int, str], compression: CompressionChoice
    ) -> None:
        self._optimizer, self._names, self._compression = optimizer, names, compression
        self._slots: dict[int, Slot] = {}
        for parameter in _parameters(optimizer):
            if parameter.requires_grad:
                self.of(parameter)  # a bad codec is refused before anything is sent

    def of(self, parameter: Tensor) -> Slot:
        if id(parameter) not in self._names:
            positions = enumerate(_parameters(self._optimizer))
            self._names = {id(p): f"parameter.{index}" for index, p in positions} | self._names
        if id(parameter) not in self._slots:
            name = self._names[id(parameter)]
            codec = codec_of_parameter(self._compression, name, parameter)
            self._slots[id(parameter)] = Slot(name, parameter, codec)
        return self._slots[id(parameter)]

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


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _check_parts(optimizer: object, model: object, scaler: object) -> None:
    if isinstance(optimizer, Distributed):
        raise gw.InvalidArgument("this optimizer is a DistributedOptimizer already")
    if not isinstance(optimizer, Optimizer):
        raise gw.InvalidArgument(f"expected a torch.optim.Optimizer, not {optimizer!r}")
    if model is not None and not isinstance(model, nn.Module):
        raise gw.InvalidArgument(f"overlap_forward must be the model, not {model!r}")
    if model is not None and isinstance(optimizer, torch.optim.LBFGS):
        raise gw.InvalidArgument("LBFGS updates all parameters at once: drop overlap_forward")
    if scaler is not None and not isinstance(scaler, GradScaler):
        raise gw.InvalidArgument(f"grad_scaler must be a torch.amp.GradScaler, not {scaler!r}")


def _checked_predivide(factor: float, op: ReduceOp) -> float:
    if not (math.isfinite(factor) and factor > 0):
        raise gw.InvalidArgument(f"gradient_predivide_factor must be above 0, not {factor!r}")
    if factor != 1 and op_name(op) != "average":
        raise gw.InvalidArgument("gradient_predivide_factor needs op=Average")
    return factor


def _checked_names(
    optimizer: Optimizer, named_parameters: Iterable[tuple[str, Tensor]] | None
) -> dict[int, str]:
    if named_parameters is None:
        return {}
    pairs = list(named_parameters)
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        raise gw.InvalidArgument(
            "named_parameters must be (name, parameter) pairs, as model.named_parameters() gives"
        )
    repeated = [name for name, n in collections.Counter(name for name, _ in pairs).items() if n > 1]
    if repeated:
        raise gw.InvalidArgument(f"named_parameters repeats the names {repeated}")
    names = {id(parameter): str(name) for name, parameter in reversed(pairs)}
    unnamed = [list(p.shape) for p in _parameters(optimizer) if id(p) not in names]
    if unnamed:
        raise gw.InvalidArgument(
            f"named_parameters leaves out {len(unnamed)} of the optimizer's parameters, the first "
            f"of shape {unnamed[0]}"
        )
    return names


def _checked_groups(
    num_groups: int, groups: int | Sequence[Sequence[Tensor]] | None
) -> int | Sequence[Sequence[Tensor]]:
    if num_groups != 0:
        warnings.warn("`num_groups` is deprecated: use `groups`", DeprecationWarning, stacklevel=3)
    chosen = num_groups if groups is None else groups
    if isinstance(chosen, int) and chosen >= 0:
        return chosen
    if isinstance(chosen, list | tuple) and all(
        isinstance(members, list | tuple) and all(isinstance(p, Tensor) for p in members)
        for members in chosen
    ):
        return chosen
    raise gw.InvalidArgument("groups must be a number from 0 up, or lists of parameters")
