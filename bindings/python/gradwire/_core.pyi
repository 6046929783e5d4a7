"""The C++ extension: the runtime's own API, with positional arguments and no conveniences.

A tensor is any object with the buffer protocol or DLPack, or a torch.Tensor. It is used in place,
whatever its strides, and its memory is kept alive until the operation ends. A framework plugin
reaches these classes through `gradwire.Group.native`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, final

# Memory that the runtime allocated, with DLPack and the buffer protocol. See gradwire.arrays.wrap.
_Output: TypeAlias = Any

__version__: str

@final
class Compression:
    def __init__(self, spec: str) -> None: ...
    @property
    def enabled(self) -> bool: ...
    @property
    def keeps_residual(self) -> bool: ...

@final
class Handle:
    def done(self) -> bool: ...
    def wait(self) -> None:
        """Blocks until the operation ends, and raises its error."""
    def wait_for(self, seconds: float, /) -> bool: ...
    def output(self) -> _Output:
        """Waits, then gives the result of an operation that had no `out`."""
    def received_splits(self) -> list[int]: ...
    def on_done(self, callback: Callable[[], object], /) -> None:
        """Calls `callback` on the callback thread when the operation ends, or here if it has."""

class Group:
    """The blocking calls return None when they are given `out`. An empty name means no name."""

    def rank(self) -> int: ...
    def size(self) -> int: ...
    def ranks(self) -> list[int]: ...
    def allreduce(
        self,
        tensor: object,
        out: object,
        name: str,
        priority: int,
        op: str,
        prescale: float,
        postscale: float,
        compression: Compression | None,
        /,
    ) -> _Output: ...
    def allreduce_async(
        self,
        tensor: object,
        out: object,
        name: str,
        priority: int,
        op: str,
        prescale: float,
        postscale: float,
        compression: Compression | None,
        /,
    ) -> Handle: ...
    def reduce_scatter_async(
        self,
        tensor: object,
        out: object,
        name: str,
        priority: int,
        op: str,
        prescale: float,
        postscale: float,
        /,
    ) -> Handle: ...
    def broadcast_async(
        self, tensor: object, out: object, name: str, priority: int, root: int, /
    ) -> Handle: ...
    def allgather_async(
        self, tensor: object, out: object, name: str, priority: int, /
    ) -> Handle: ...
    def alltoall_async(
        self, tensor: object, out: object, name: str, priority: int, splits: Sequence[int], /
    ) -> Handle: ...
    def barrier(self) -> None: ...
    def barrier_async(self) -> Handle: ...
    def join(self) -> int: ...
    def compression_state(self, names: Sequence[str] | None, /) -> dict[str, _Output]: ...
    def load_compression_state(self, state: Mapping[str, object], /) -> None: ...
    def release_compression_state(self, names: Sequence[str] | None, /) -> None: ...
    def gather_compression_state(
        self, names: Sequence[str] | None, /
    ) -> list[dict[str, _Output]]: ...
    def load_gathered_compression_state(
        self, states: Sequence[Mapping[str, object]], /
    ) -> None: ...

@final
class Runtime(Group):
    def __init__(self, settings: Mapping[str, str], communicator: int | None) -> None: ...
    def local_rank(self) -> int: ...
    def local_size(self) -> int: ...
    def cross_rank(self) -> int: ...
    def cross_size(self) -> int: ...
    def new_group(self, ranks: Sequence[int], /) -> Group: ...
    def remove_group(self, group: Group, /) -> None: ...
    def stats(self) -> dict[str, Any]: ...
    def info(self) -> dict[str, Any]: ...
    def shutdown(self) -> None: ...
    def abort(self, reason: str, /) -> None: ...

def bfloat16_bits(tensor: object, /) -> _Output:
    """The same memory as int16, which the buffer protocol can describe."""

def leak(thing: object, /) -> None:
    """Keeps `thing` from ever being destroyed."""

def serve_callbacks() -> None:
    """The callback thread's loop. It returns after stop_callbacks()."""

def stop_callbacks() -> None: ...
