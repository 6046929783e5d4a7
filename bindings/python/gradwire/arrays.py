"""Makes results of the caller's kind: NumPy in, NumPy out; PyTorch in, PyTorch out."""

import array
import sys
from typing import Any

import numpy as np

from gradwire import _core


def is_torch(tensor: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(tensor, torch.Tensor)


def empty_like(tensor: Any) -> Any:
    """An uninitialised result from `tensor`'s own library, or None if the runtime must allocate."""
    if isinstance(tensor, np.ndarray):
        return np.empty(tensor.shape, tensor.dtype)
    return sys.modules["torch"].empty_like(tensor) if is_torch(tensor) else None


def wrap(output: Any, like: Any = None) -> Any:
    """Presents memory that the runtime allocated as the kind of array that `like` is.

    Nothing is copied, except into bytes, bytearray and array.array, which cannot borrow memory.
    For None, and for a kind that offers no way to build one, the result is a NumPy array.
    """
    if is_torch(like):
        return sys.modules["torch"].from_dlpack(output)
    if isinstance(like, np.ndarray | np.generic):
        result = _to_numpy(output, like.dtype)
        return result[()] if isinstance(like, np.generic) else result
    cupy = sys.modules.get("cupy")
    if cupy is not None and isinstance(like, cupy.ndarray):
        return cupy.from_dlpack(output)
    if hasattr(like, "__array_namespace__"):
        return like.__array_namespace__().from_dlpack(output)
    if isinstance(like, memoryview | bytes | bytearray):
        return type(like)(output)
    if isinstance(like, array.array):
        return array.array(like.typecode, bytes(output))
    try:
        return np.asarray(memoryview(output))
    except BufferError:
        return output  # NumPy has no bfloat16, but DLPack has


def _to_numpy(output: Any, dtype: np.dtype[Any]) -> Any:
    if dtype.kind == "V":  # the bfloat16 that ml_dtypes adds to NumPy
        output = _core.bfloat16_bits(output)
    return np.asarray(output).view(dtype)
