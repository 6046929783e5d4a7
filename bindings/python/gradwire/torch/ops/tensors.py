"""The step from a torch.Tensor to the runtime, and back."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from gradwire import _core
from gradwire.errors import InvalidArgument
from gradwire.handle import Handle
from gradwire.torch.ops import private

_T = TypeVar("_T")

_RUNTIME_TYPES = {
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.bool),
    *(torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64),
}
_INTEGERS_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def memory_of(tensor: Tensor) -> Tensor:
    """The same values as a plain, real tensor, in the same memory unless it is_lazy_view()."""
    if type(tensor) is not Tensor:
        if not isinstance(tensor, Tensor):
            raise InvalidArgument(f"expected a torch.Tensor, not {type(tensor).__name__}")
        if private.wraps_other_tensors(tensor):
            raise InvalidArgument(
                f"a {type(tensor).__name__} has no memory of its own to send: pass the plain "
                "tensor inside it, such as a DTensor's to_local()"
            )
        tensor = tensor.detach()  # this also finishes a parameter's deferred update
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj().resolve_neg())
    return tensor.resolve_neg() if tensor.is_neg() else tensor


def bits_of(tensor: Tensor) -> Tensor:
    """memory_of() for an operation with no arithmetic, which so can take any type, as float8."""
    memory = memory_of(tensor)
    if memory.dtype in _RUNTIME_TYPES or memory.is_quantized:
        return memory
    return memory.detach().view(_INTEGERS_BY_SIZE[memory.element_size()])


def is_lazy_view(tensor: Tensor) -> bool:
    """Whether its memory holds the negation or the conjugate of its values."""
    return tensor.is_neg() or tensor.is_conj()


def is_plain_on_host(tensor: Tensor) -> bool:
    """Whether the runtime's blocking call can reduce it as it is."""
    is_real = type(tensor) is Tensor and tensor.is_floating_point()
    return is_real and tensor.is_cpu and not tensor.is_neg()


def output_of(operation: _core.Handle, like: Tensor) -> Tensor:
    """The result that the runtime allocated for an operation on the memory or bits of `like`."""
    output: Tensor = from_dlpack(operation.output())
    return torch.view_as_complex(output) if like.is_complex() else output.view(like.dtype)


def handle_of(operation: _core.Handle, tensor: Tensor, result: Callable[[], _T]) -> Handle[_T]:
    """A handle that result_of() can wait for, whose result lies where `tensor` does."""
    return Handle((operation,), result, gpu=tensor.get_device() if tensor.is_cuda else None)


def result_of(handle: Handle[_T]) -> _T:
    """result_on() the device of the tensors that the operations were given."""
    if handle.gpu is None:
        return handle.wait()
    return result_on(torch.device("cuda", handle.gpu), handle)


def result_on(device: torch.device, handle: Handle[_T]) -> _T:
    """Waits for a result that lies on `device`. On a GPU the current stream waits, not the host."""
    if device.type == "cuda":
        return handle.wait_on(torch.cuda.current_stream(device).cuda_stream)
    return handle.wait()
