"""The operations of a set of ranks.

All collectives take these keywords:

- `name`: ranks match operations by name, in any order. Those with no name match by call order.
- `priority`: higher goes first. Where the ranks differ, the highest wins.
- `out`: receives the result, and is returned. `out=tensor` works in place.
"""

import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from gradwire import _core, arrays, spans
from gradwire.compression import CompressionSpec, parse_compression
from gradwire.errors import InvalidArgument
from gradwire.handle import Handle
from gradwire.listeners import after_join

_Array = TypeVar("_Array")
CompressionState = dict[str, NDArray[np.float32]]
_MOST_RANKS = 1 << 20


class Group:
    """Some of the job's ranks. The functions of `gradwire` are the methods of the group of all.

    Any thread may call any method. Leave a tensor alone until its operation has ended.
    """

    def __init__(self, native: _core.Group) -> None:
        self.native = native
        #: How often join() has returned.
        self.joins = 0

    def rank(self) -> int:
        """This process's position in ranks(), or -1 if it is not a member."""
        return self.native.rank()

    def size(self) -> int:
        """The number of ranks."""
        return self.native.size()

    def ranks(self) -> list[int]:
        """The members' ranks in the whole job, ascending."""
        return self.native.ranks()

    def allreduce(
        self,
        tensor: _Array,
        name: str | None = None,
        *,
        op: str = "sum",
        priority: int = 0,
        compression: CompressionSpec = None,
        out: _Array | None = None,
        prescale: float = 1.0,
        postscale: float = 1.0,
    ) -> _Array:
        """Returns postscale * op(prescale * tensor) over the ranks, the same bits on each.

        `op` is "sum", "average", "min", "max" or "product".
        """
        if out is None:
            out = arrays.empty_like(tensor)
        output = self.native.allreduce(
            tensor,
            out,
            name or "",
            priority,
            op,
            prescale,
            postscale,
            parse_compression(compression),
        )
        return arrays.wrap(output, tensor) if out is None else out

    def allreduce_async(
        self,
        tensor: _Array,
        name: str | None = None,
        *,
        op: str = "sum",
        priority: int = 0,
        compression: CompressionSpec = None,
        out: _Array | None = None,
        prescale: float = 1.0,
        postscale: float = 1.0,
        in_norm: bool = False,
    ) -> Handle[_Array]:
        """Starts allreduce(). With `in_norm`, squared_norm_async() may list it by its name."""
        if out is None:
            out = arrays.empty_like(tensor)
        codec = parse_compression(compression)
        native = self.native.allreduce_async(
            tensor, out, name or "", priority, op, prescale, postscale, codec, in_norm
        )
        return _handle(native, tensor, out)

    def squared_norm_async(
        self, members: Iterable[str], name: str | None = None, *, out: Any = None
    ) -> Handle[Any]:
        """The sum of the squares of the results of the latest `in_norm` allreduces of these names.

        They need not have ended: where they cross hosts uncompressed, this ends before their
        results have come back. It gives a float64 scalar with the same bits on every rank, in `out`
        if that is given, which may be on a GPU.
        """
        if out is None:
            out = np.empty((), np.float64)
        names = [members] if isinstance(members, str) else list(members)
        native = self.native.squared_norm_async(names, name or "", out)
        return _handle(native, out, out)

    def add_to_sketch(self, sketch: Any, tensor: Any, seed: int) -> None:
        """Adds `tensor` into `sketch`, SKETCH_SIZE float32 values, on this rank alone.

        Sketches add up as their tensors do, and their norm is within a few percent of those
        tensors' together. Give each tensor its own `seed`, alike on the ranks.
        """
        self.native.add_to_sketch(sketch, tensor, seed % 2**64)

    def broadcast(
        self,
        tensor: _Array,
        root: int = 0,
        name: str | None = None,
        *,
        priority: int = 0,
        out: _Array | None = None,
    ) -> _Array:
        """Returns the tensor of the rank at position `root`."""
        return self.broadcast_async(tensor, root, name, priority=priority, out=out).wait()

    def broadcast_async(
        self,
        tensor: _Array,
        root: int = 0,
        name: str | None = None,
        *,
        priority: int = 0,
        out: _Array | None = None,
    ) -> Handle[_Array]:
        """Starts broadcast()."""
        if out is None:
            out = arrays.empty_like(tensor)
        native = self.native.broadcast_async(tensor, out, name or "", priority, root)
        return _handle(native, tensor, out)

    def allgather(
        self,
        tensor: _Array,
        name: str | None = None,
        *,
        priority: int = 0,
        out: _Array | None = None,
    ) -> _Array:
        """Concatenates along the first dimension, which may differ by rank. A scalar is one row."""
        return self.allgather_async(tensor, name, priority=priority, out=out).wait()

    def allgather_async(
        self,
        tensor: _Array,
        name: str | None = None,
        *,
        priority: int = 0,
        out: _Array | None = None,
    ) -> Handle[_Array]:
        """Starts allgather()."""
        return _handle(self.native.allgather_async(tensor, out, name or "", priority), tensor, out)

    def reduce_scatter(
        self,
        tensor: _Array,
        name: str | None = None,
        *,
        op: str = "sum",
        priority: int = 0,
        out: _Array | None = None,
        prescale: float = 1.0,
        postscale: float = 1.0,
    ) -> _Array:
        """Reduces, and returns this rank's share of the rows. Lower ranks take the odd ones."""
        return self.reduce_scatter_async(
            tensor, name, op=op, priority=priority, out=out, prescale=prescale, postscale=postscale
        ).wait()

    def reduce_scatter_async(
        self,
        tensor: _Array,
        name: str | None = None,
        *,
        op: str = "sum",
        priority: int = 0,
        out: _Array | None = None,
        prescale: float = 1.0,
        postscale: float = 1.0,
    ) -> Handle[_Array]:
        """Starts reduce_scatter()."""
        native = self.native.reduce_scatter_async(
            tensor, out, name or "", priority, op, prescale, postscale
        )
        return _handle(native, tensor, out)

    def alltoall(
        self,
        tensor: _Array,
        splits: Iterable[int] | None = None,
        name: str | None = None,
        *,
        priority: int = 0,
        out: _Array | None = None,
    ) -> _Array:
        """Sends the next splits[r] rows to each rank r (by default, equal shares).

        Returns the rows received, in the order of the ranks.
        """
        return self.alltoall_async(tensor, splits, name, priority=priority, out=out).wait()

    def alltoall_async(
        self,
        tensor: _Array,
        splits: Iterable[int] | None = None,
        name: str | None = None,
        *,
        priority: int = 0,
        out: _Array | None = None,
    ) -> Handle[_Array]:
        """Starts alltoall(). The handle also tells how many rows came from each rank."""
        rows = [] if splits is None else integers("splits", splits)
        native = self.native.alltoall_async(tensor, out, name or "", priority, rows)
        return _handle(native, tensor, out)

    def send(self, tensor: Any, to: int, tag: int = 0, *, priority: int = 0) -> None:
        """Sends to the rank at position `to`, once that has called recv(). No other takes part.

        The n-th send of a tag to a rank meets its n-th recv of that tag from this one.
        """
        self.send_async(tensor, to, tag, priority=priority).wait()

    def send_async(self, tensor: Any, to: int, tag: int = 0, *, priority: int = 0) -> Handle[None]:
        """Starts send()."""
        return Handle((self.native.send_async(tensor, to, tag, priority),), lambda: None)

    def recv(self, out: _Array, source: int | None = None, tag: int = 0) -> _Array:
        """Fills `out` from the rank at position `source`, or from any, and returns it.

        What is sent must have as many elements, of the same type.
        """
        return self.recv_async(out, source, tag).wait()

    def recv_async(self, out: _Array, source: int | None = None, tag: int = 0) -> Handle[_Array]:
        """Starts recv(). The handle also tells the sender."""
        return _handle(self.native.recv_async(out, source, tag), out, out)

    def set_timeout(self, seconds: float) -> None:
        """How long this rank lets the group's operations wait, in place of the job's timeout.

        0 is for ever. As with the job's, running out of it ends the job.
        """
        self.native.set_timeout(seconds)

    def barrier(self) -> None:
        """Blocks until every rank has called it."""
        with spans.waiting():
            self.native.barrier()

    def barrier_async(self) -> Handle[None]:
        """Starts barrier()."""
        return Handle((self.native.barrier_async(),), lambda: None)

    def join(self) -> int:
        """Declares this rank out of data, blocks until every rank has, and returns the last one.

        Meanwhile it adds nothing to the others' operations; an average still divides by size().
        """
        with spans.waiting():
            last = self.native.join()
        self.joins += 1
        after_join.call()
        return last

    def compression_state(self, names: Iterable[str] | None = None) -> CompressionState:
        """Copies of this rank's residuals, flat: all, or those of `names` that exist."""
        return as_numpy(self.native.compression_state(name_list(names)))

    def load_compression_state(self, state: Mapping[str, Any]) -> None:
        """Replaces the residuals that `state` names with its float32 arrays; others are kept."""
        self.native.load_compression_state(state)

    def release_compression_state(self, names: Iterable[str] | None = None) -> None:
        """Frees all residuals, or those of `names`."""
        self.native.release_compression_state(name_list(names))

    def gather_compression_state(
        self, names: Iterable[str] | None = None, *, root: int | None = None
    ) -> list[CompressionState]:
        """Collective. Every rank's compression_state(names): on all ranks, or on `root` alone."""
        states = self.native.gather_compression_state(name_list(names), root)
        return [as_numpy(state) for state in states]

    def load_gathered_compression_state(self, states: Sequence[Mapping[str, Any]]) -> None:
        """Loads what gather_compression_state() returned.

        On as many ranks each takes its own; on another number they are summed and split evenly.
        """
        self.native.load_gathered_compression_state(states)


def integers(what: str, values: Iterable[int], bits: int = 64) -> list[int]:
    """Reads a list, a range or an integer array that has at most a number for each rank."""
    try:
        numbers = [operator.index(value) for value in itertools.islice(values, _MOST_RANKS + 1)]
    except TypeError:
        raise InvalidArgument(f"{what} must be a sequence of integers, not {values!r}") from None
    if len(numbers) > _MOST_RANKS or any(abs(number) >> bits - 1 for number in numbers):
        raise InvalidArgument(f"{what} must be at most {_MOST_RANKS} integers of {bits} bits")
    return numbers


def _handle(native: _core.Handle, tensor: _Array, out: _Array | None) -> Handle[_Array]:
    if out is None:
        return Handle((native,), lambda: arrays.wrap(native.output(), tensor))
    return Handle((native,), lambda: out)


def name_list(names: Iterable[str] | None) -> list[str] | None:
    if names is None:
        return None
    return [names] if isinstance(names, str) else list(names)


def as_numpy(state: Mapping[str, Any]) -> CompressionState:
    return {name: arrays.wrap(residual) for name, residual in state.items()}
