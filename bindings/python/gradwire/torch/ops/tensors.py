"""The step from a torch.Tensor to the runtime, and back."""

from typing import TypeVar

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from gradwire import _core
from gradwire.errors import InvalidArgument
from gradwire.handle import Handle

_T = TypeVar("_T")


def memory_of(tensor: Tensor) -> Tensor:
    """The same memory as a tensor of a type that the runtime knows."""
    if type(tensor) is not Tensor:
        if not isinstance(tensor, Tensor):
            raise InvalidArgument(f"expected a torch.Tensor, not {type(tensor).__name__}")
        tensor = tensor.detach()  # this also finishes a parameter's deferred update
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def output_of(operation: _core.Handle, like: Tensor) -> Tensor:
    """The result that the runtime allocated for an operation on memory_of(like)."""
    output: Tensor = from_dlpack(operation.output())
    return torch.view_as_complex(output) if like.is_complex() else output


def result_on(device: torch.device, handle: Handle[_T]) -> _T:
    """Waits for a result that lies on `device`. On a GPU the current stream waits, not the host."""
    if device.type == "cuda":
        return handle.wait_on(torch.cuda.current_stream(device).cuda_stream)
    return handle.wait()
