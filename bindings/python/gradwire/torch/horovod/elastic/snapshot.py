"""A copy of some Python objects, whose tensors lie in memory that the next copy uses again."""

import io
import pickle
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor, nn

import gradwire as gw
from gradwire.torch.ops import private

_ALIGNMENT = 64


class Snapshot:
    """Its file has the pickle's length in 8 bytes, the pickle, and the tensors' bytes."""

    def __init__(self, path: Path | None = None) -> None:
        """Of None, or read from a file."""
        self._pickled, memory = pickle.dumps(None), np.empty(0, np.uint8)
        if path is not None:
            with path.open("rb") as file:
                self._pickled = file.read(int.from_bytes(file.read(8), "little"))
                memory = np.fromfile(file, np.uint8)
        self._memory = self._used = torch.from_numpy(memory)

    @property
    def nbytes(self) -> int:
        return len(self._pickled) + len(self._used)

    def chunks(self) -> list[Any]:
        """Valid until the next take()."""
        return [len(self._pickled).to_bytes(8, "little"), self._pickled, self._used.numpy().data]

    def take(self, value: object) -> None:
        with io.BytesIO() as file:
            pickler = _Pickler(file)
            pickler.dump(value)
            pickled = file.getvalue()
        if len(self._memory) < pickler.end:
            # An eighth to spare lets a state grow a little with no new pages to fault in.
            self._memory = torch.empty(pickler.end * 9 // 8, dtype=torch.uint8, device="cpu")
        for tensor, start in pickler.tensors:
            _view(self._memory, start, tensor.dtype, tensor.shape).copy_(tensor.detach())
        self._pickled, self._used = pickled, self._memory[: pickler.end]

    def value(self) -> Any:
        """A copy of what was taken. A tensor that was on a GPU comes to this rank's."""
        made: dict[int, Tensor] = {}

        def load(entry: tuple[int, int, torch.dtype, torch.Size, str]) -> Tensor:
            index, start, dtype, shape, device = entry
            if index not in made:
                made[index] = _view(self._used, start, dtype, shape).to(device, copy=True)
            return made[index]

        class Unpickler(pickle.Unpickler):
            persistent_load = staticmethod(load)

        return Unpickler(io.BytesIO(self._pickled)).load()


def _view(memory: Tensor, start: int, dtype: torch.dtype, shape: torch.Size) -> Tensor:
    if shape.numel() == 0:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return memory[start : start + shape.numel() * dtype.itemsize].view(dtype).view(shape)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[tuple[Tensor, int]] = []
        self.end = 0
        self._indices: dict[int, int] = {}

    def persistent_id(self, value: object) -> object:
        if not isinstance(value, Tensor):
            return None
        if private.wraps_other_tensors(value):
            raise gw.InvalidArgument(
                f"an elastic state cannot hold a {type(value).__name__}: its shards are not copied"
            )
        if (
            isinstance(value, nn.Parameter)
            or value.requires_grad
            or value.layout is not torch.strided
            or value.is_quantized
        ):
            return None
        index = self._indices.setdefault(id(value), len(self.tensors))
        if index == len(self.tensors):
            self.tensors.append((value, self.end))
            self.end += -(-value.nbytes // _ALIGNMENT) * _ALIGNMENT
        return index, self.tensors[index][1], value.dtype, value.shape, value.device.type
