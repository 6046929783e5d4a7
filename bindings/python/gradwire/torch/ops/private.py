"""Every private name of PyTorch that gradwire touches, so that a new release breaks one file.

scripts/lint refuses such a name anywhere else.
"""

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch._C import _distributed_c10d
from torch.amp import GradScaler
from torch.distributed import distributed_c10d
from torch.optim import Optimizer
from torch.optim import optimizer as torch_optimizer
from torch.utils import _python_dispatch, _pytree

# Tensors

foreach_copy_ = torch._foreach_copy_
foreach_zero_ = torch._foreach_zero_
tree_map_only = _pytree.tree_map_only
#: Counts the writes to a tensor and its views.
version: Callable[[Tensor], int] = operator.attrgetter("_version")
#: In this block no subclass's `__torch_function__` runs.
no_subclass_dispatch = torch._C.DisableTorchFunctionSubclass


def wraps_other_tensors(tensor: Tensor) -> bool:
    """Whether it is of a subclass, as DTensor is, whose values are not in its own storage."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


@contextlib.contextmanager
def outside_forward() -> Iterator[None]:
    """Sets aside what an interrupted forward pass has switched on."""
    has_modes = torch._C._len_torch_dispatch_stack() > 0
    with (
        no_subclass_dispatch(),
        torch._C._DisableAutocast(),
        torch._C._DisableFuncTorch(),
        _python_dispatch._disable_current_modes() if has_modes else contextlib.nullcontext(),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        yield


# Modules

BatchNorm: TypeAlias = nn.modules.batchnorm._BatchNorm


def is_compiled(module: nn.Module) -> bool:
    """Whether `module` is what torch.compile returned."""
    return "_orig_mod" in module._modules


# Optimizers


def note_step_for_scheduler(optimizer: Optimizer) -> None:
    """Or a learning-rate scheduler would warn that it is stepped before its optimizer."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def has_step_pre_hooks(optimizer: Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or torch_optimizer._global_optimizer_pre_hooks)


def found_inf_per_device(scaler: GradScaler, optimizer: Optimizer) -> dict[Any, Tensor]:
    """What the scaler has found in the optimizer's gradients since its last update()."""
    return scaler._found_inf_per_device(optimizer)


# torch.distributed

HashStore = _distributed_c10d.HashStore
GradBucket: TypeAlias = _distributed_c10d.GradBucket


def wrap_new_process_group(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Wraps the one function that every rank passes through in dist.new_group()."""
    distributed_c10d._new_process_group_helper = wrap(distributed_c10d._new_process_group_helper)
