"""The optimizer's dealings with a torch.amp.GradScaler."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from gradwire.torch.ops import private


def has_unscaled(scaler: GradScaler, optimizer: Optimizer) -> bool:
    """Whether the scaler has been through the optimizer's gradients since its last update()."""
    return bool(private.found_inf_per_device(scaler, optimizer))


def record_overflow(scaler: GradScaler, optimizer: Optimizer, overflow: bool) -> None:
    """Replaces what the scaler found on this rank with what all ranks found."""
    found: dict[Any, Tensor] = private.found_inf_per_device(scaler, optimizer)
    device = next(iter(found), torch.device("cpu"))
    found[device] = torch.full((), float(overflow), dtype=torch.float32, device=device)


def inverse_scale(scale: float) -> Tensor:
    """The factor that the scaler would multiply by, rounded as it rounds."""
    return torch.tensor(1 / scale, dtype=torch.float32, device="cpu")


def would_overflow(gradients: Iterable[tuple[Tensor, bool]], op: str, size: int) -> bool:
    """Whether reducing these local gradients, each with whether it travels as fp16, may give a
    value that is not finite. A deferred step must know before it has the results."""
    for gradient, as_fp16 in gradients:
        values = gradient.coalesce().values() if gradient.is_sparse else gradient
        if values.numel() == 0:
            continue
        limit = torch.finfo(values.dtype).max / size
        if as_fp16:  # summed in float32, and so only as large as the result
            limit = min(limit, torch.finfo(torch.float16).max / (size if op == "sum" else 1))
        lowest, highest = torch.aminmax(values)
        if not -limit <= lowest.item() <= highest.item() <= limit:
            return True
    return False
