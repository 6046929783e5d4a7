"""Horovod's `Compression`, and one form for all the ways of choosing a tensor's codec."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import torch
from torch import Tensor

import gradwire as gw


class Compressor(Protocol):
    """Horovod's interface for compression written in Python: the compressed tensors are reduced."""

    def compress(self, tensor: Tensor, /) -> tuple[Tensor, Any]: ...
    def decompress(self, tensor: Tensor, context: Any, /) -> Tensor: ...


class NoneCompressor:
    """Sends a tensor as it is."""

    @staticmethod
    def compress(tensor: Tensor) -> tuple[Tensor, None]:
        return tensor, None

    @staticmethod
    def decompress(tensor: Tensor, ctx: None) -> Tensor:
        return tensor


@dataclass(frozen=True)
class _Cast:
    """Sends a floating-point tensor in a narrower type, and any other as it is."""

    dtype: torch.dtype

    def compress(self, tensor: Tensor) -> tuple[Tensor, torch.dtype]:
        return tensor.to(self.dtype) if tensor.is_floating_point() else tensor, tensor.dtype

    def decompress(self, tensor: Tensor, ctx: torch.dtype) -> Tensor:
        return tensor.to(ctx)


_CASTS = {"fp16": _Cast(torch.float16), "bf16": _Cast(torch.bfloat16)}


class Compression:
    """Horovod's names for codecs. Every `compression=` also takes "topk:0.01" and the like."""

    none = NoneCompressor
    fp16 = _CASTS["fp16"]
    bf16 = _CASTS["bf16"]


AnyCompression: TypeAlias = gw.CompressionSpec | Compressor
CompressionChoice: TypeAlias = AnyCompression | Callable[[str], AnyCompression]


@dataclass(frozen=True)
class Codec:
    """How one tensor is compressed: by the runtime, by a Python compressor, or not at all."""

    spelling: str = "none"
    native: gw.Compression | None = None
    custom: Compressor | None = None

    @property
    def is_elementwise(self) -> bool:
        """Whether the result is the same however the elements are ordered or batched."""
        return self.spelling == "none" or self.spelling in _CASTS

    @property
    def needs_true_units(self) -> bool:
        """Whether a loss scale must come off first. fp16, in contrast, needs its protection."""
        return self is AUTO or (self.native is not None and not self.is_elementwise)

    @property
    def keeps_residual(self) -> bool:
        return self is AUTO or (self.native is not None and self.native.keeps_residual)

    @property
    def may_starve(self) -> bool:
        """Whether it can hold an element back for any number of steps."""
        return self.spelling.startswith(("2bit", "threshold", "topk"))

    def in_python(self, what: str) -> Compressor:
        """The same compression for `what`, an operation that the runtime does not compress."""
        if self.custom is not None:
            return self.custom
        if not self.is_elementwise:
            raise gw.InvalidArgument(
                f"{what} cannot be compressed with {self.spelling}; it supports fp16 and bf16"
            )
        return _CASTS.get(self.spelling, NoneCompressor)


EXACT = Codec()
#: Stands for whichever codec its optimizer chooses.
AUTO = Codec("auto")
#: A parameter of no more travels exact under the integer codecs: biases and norms are a thousandth
#: of the bytes, and each of their elements acts on a whole feature.
SMALL_ELEMENTS = 4096


def codec_for(compression: Any, dtype: torch.dtype) -> Codec:
    """Checks `compression`, and returns the codec that it means for a tensor of `dtype`."""
    if compression is NoneCompressor:
        return EXACT
    if isinstance(compression, _Cast):
        # The runtime's codec sums in float32, but Horovod's also takes float64 and integers.
        spelling = "fp16" if compression.dtype == torch.float16 else "bf16"
        if dtype != torch.float32:
            return Codec(f"cast to {spelling}", custom=compression)
        compression = spelling
    elif _is_compressor(compression):
        kind = compression if isinstance(compression, type) else type(compression)
        return Codec(kind.__qualname__, custom=compression)
    native = gw.parse_compression(compression)
    return EXACT if native is None else Codec(str(native), native)


def codec_of_parameter(
    choice: CompressionChoice, name: str, dtype: torch.dtype, elements: int | None
) -> Codec:
    """The same where `choice` may be AUTO's spelling, or a function from a parameter's name to its
    compression. A lazy parameter has no `elements` yet."""
    chosen = choice(name) if callable(choice) and not _is_compressor(choice) else choice
    is_supported = dtype in (torch.float32, torch.float16, torch.bfloat16)
    is_small = elements is not None and elements <= SMALL_ELEMENTS
    if chosen == AUTO.spelling:
        return AUTO if is_supported and not is_small else EXACT
    codec = codec_for(chosen, dtype)
    if codec.native is not None and not is_supported:
        raise gw.InvalidArgument(
            f"the parameter '{name}' is {dtype}, and {codec.spelling} takes float32, float16 and "
            "bfloat16"
        )
    return EXACT if is_small and codec.spelling.startswith("int") else codec


def _is_compressor(value: object) -> bool:
    return hasattr(value, "compress") and hasattr(value, "decompress")
