"""A GradScaler's scale, which must come off a gradient before a lossy codec sees it."""

import inspect

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

import gradwire as gw
from gradwire.handle import Handle
from gradwire.torch.ops import operations, private
from gradwire.torch.ops.compression import Codec


def of(scaler: GradScaler | None) -> Tensor | None:
    """The scale, on its device, or None if nothing is scaled."""
    return None if scaler is None else private.loss_scale(scaler)


def value_of(scaler: GradScaler | None) -> float:
    """The same as a number, which waits for a GPU."""
    scale = of(scaler)
    return 1.0 if scale is None else scale.item()


def allreduce_unscaled(
    group: gw.Group,
    tensor: Tensor,
    out: Tensor,
    name: str,
    op: str,
    scale: Tensor | None,
    *,
    codec: Codec,
    priority: int = 0,
    predivide: float = 1.0,
    in_norm: bool = False,
) -> Handle[Tensor]:
    """An allreduce of a scaled gradient. The result is scaled too."""
    factor = None
    if scale is not None and codec.needs_true_units:
        if scale.is_cpu:
            predivide *= scale.item()
        else:  # reading it would wait for the GPU. update() may change it before the result is in
            factor = scale.to(tensor.device, copy=True)
            tensor = torch.div(tensor.detach(), factor, out=out.detach())
    handle = operations.allreduce(
        group, tensor, out, name, op,
        prescale=1 / predivide, postscale=predivide, codec=codec, priority=priority,
        in_norm=in_norm,
    )  # fmt: skip
    return handle if factor is None else handle.then(lambda total: total.detach().mul_(factor))


def calling_scaler() -> GradScaler | None:
    """The scaler whose step() is running. It leaves no other trace on most optimizers."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code is GradScaler.step.__code__:
            scaler: GradScaler = frame.f_locals["self"]
            return scaler if scaler.is_enabled() else None
        frame = frame.f_back
    return None


def step_is_skipped(optimizer: Optimizer) -> bool:
    """A scaler calls a fused optimizer's step() even after an infinity, and tells it so."""
    return bool(getattr(optimizer, "found_inf", False))
