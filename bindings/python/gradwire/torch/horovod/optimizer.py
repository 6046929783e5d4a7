"""The optimizers' signatures, of which DistributedOptimizer's is Horovod's, and their checks."""

import collections
import math
import warnings
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

import gradwire as gw
from gradwire.torch.gradients.accumulation import checked_passes
from gradwire.torch.gradients.bucket import Rules
from gradwire.torch.gradients.limit import GradNormLimit, limit_of
from gradwire.torch.horovod.process_sets import ProcessSet, global_process_set
from gradwire.torch.horovod.reduce_op import Average, ReduceOp, op_name
from gradwire.torch.ops.compression import Compression, CompressionChoice
from gradwire.torch.optim.local.exchange import Outer
from gradwire.torch.optim.local.optimizer import Local, take_local_steps
from gradwire.torch.optim.local.rounds import Recipe
from gradwire.torch.optim.optimizer import Distributed, distribute
from gradwire.torch.optim.slots import Slots, parameters_of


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
    max_grad_norm: float | GradNormLimit | None = None,
    grad_scaler: GradScaler | None = None,
    check_replicas: bool = True,
) -> Distributed:
    """Returns an optimizer of the same class whose step() uses the gradients of all ranks.

    Each gradient is sent as soon as the backward pass has produced it, and those that the next
    forward pass needs first overtake the others. After backward(), `.grad` is the average. Every
    rank must build its optimizers in the same order.

    Args:
        named_parameters: Usually `model.named_parameters()`. Ranks match gradients by these names.
        compression: A codec such as "int4" or "auto", a dict, one of `Compression`, or a function
            from a parameter's name to any of those.
        backward_passes_per_step: How many passes accumulate before a gradient is sent.
        gradient_predivide_factor: Divides by this before the sum, and multiplies by it after.
        groups: Lists of parameters to send as one tensor each, or a number of such lists to form.
            `num_groups` is the older name of the number.
        sparse_as_dense: Reduces sparse gradients as dense tensors.
        process_set: The ranks to reduce over. On any other rank the optimizer works alone.
        overlap_forward: The model. step() then returns at once, and each parameter is updated just
            before its next use, with the same result.
        max_grad_norm: step() first clips the averaged gradient to this L2 norm, as clip_grad_norm_
            would, but keeps the overlap. A GradNormLimit takes one norm over several optimizers.
        grad_scaler: The GradScaler whose step() drives this optimizer.
        check_replicas: Whether step() raises an error if the ranks' weights differ.
    """
    _check_parts(optimizer, overlap_forward, grad_scaler)
    predivide = _checked_predivide(gradient_predivide_factor, op)
    scaler = grad_scaler if grad_scaler is not None and grad_scaler.is_enabled() else None
    rules = Rules(
        process_set.group, op_name(op), predivide, sparse_as_dense, scaler, bool(check_replicas),
        limit_of(max_grad_norm),
    )  # fmt: skip
    passes = checked_passes(backward_passes_per_step)
    names = _checked_names(optimizer, named_parameters)
    slots = Slots(optimizer, names, overlap_forward, compression)
    slots.assign_groups(_checked_groups(num_groups, groups))
    return distribute(optimizer, rules, slots, passes, overlap_forward)


def LocalStepOptimizer(
    optimizer: Optimizer,
    model: nn.Module,
    local_steps: int = 5,
    compression: CompressionChoice = None,
    outer_lr: float = 1.0,
    outer_momentum: float = 0.0,
    delay_steps: int = 0,
    *,
    max_grad_norm: float | GradNormLimit | None = None,
    grad_scaler: GradScaler | None = None,
    process_set: ProcessSet = global_process_set,
) -> Local:
    """Collective. Returns an optimizer of the same class with which each rank steps alone.

    Every `local_steps` steps the ranks' changes are averaged, for one fragment of the model after
    another. Call its synchronize() before the ranks need one model, as to evaluate or export it.

    Args:
        compression: What the changes travel in; as in DistributedOptimizer.
        outer_lr: What the averaged change is multiplied by.
        outer_momentum: Nesterov's, on that change. 0.9, with an `outer_lr` of 0.7, is DiLoCo.
        delay_steps: How many steps an exchange has before its result is waited for and applied.
        max_grad_norm: step() first clips this rank's own gradient to this L2 norm.
        grad_scaler: As in DistributedOptimizer. Here any scaler works without being named.
        process_set: The ranks to average over. On any other rank the optimizer works alone.
    """
    _check_parts(optimizer, None, grad_scaler)
    if not isinstance(model, nn.Module):
        raise gw.InvalidArgument(f"the second argument must be the model, not {model!r}")
    recipe = Recipe(local_steps, delay_steps, Outer(outer_lr, outer_momentum), compression)
    return take_local_steps(optimizer, model, process_set.group, recipe, limit_of(max_grad_norm))


def _check_parts(optimizer: object, model: object, scaler: object) -> None:
    if isinstance(optimizer, Distributed):
        raise gw.InvalidArgument("this optimizer is a DistributedOptimizer already")
    if isinstance(optimizer, Local):
        raise gw.InvalidArgument("this optimizer is a LocalStepOptimizer already")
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
    unnamed = [list(p.shape) for p in parameters_of(optimizer) if id(p) not in names]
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
