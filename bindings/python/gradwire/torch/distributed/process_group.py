"""torch.distributed's collectives over a gradwire group: a ProcessGroup in pure Python."""

# PyTorch's signatures also list overloads for its C++ bindings, which never reach an override.
# mypy: disable-error-code="override, assignment"

import datetime
import threading
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

import gradwire as gw
from gradwire.handle import Handle, together
from gradwire.torch.distributed.work import Backlog, Work, called_from_cpp
from gradwire.torch.ops import operations, private, sparse

BACKEND = "gradwire"

_OPS = {"SUM": "sum", "AVG": "average", "MIN": "min", "MAX": "max", "PRODUCT": "product"}


def op_name(options: Any) -> str:
    """Reads an options object, a ReduceOp, or None."""
    chosen = getattr(options, "reduceOp", options)
    name = "SUM" if chosen is None else getattr(chosen, "op", chosen).name
    if name not in _OPS:
        raise NotImplementedError(f"gradwire does not offer ReduceOp.{name}: use {', '.join(_OPS)}")
    return _OPS[name]


def _root(options: Any) -> int:
    return int(getattr(options, "rootRank", options or 0))


def _only(tensors: Sequence[Tensor] | Tensor) -> Tensor:
    if isinstance(tensors, Tensor):
        return tensors
    if len(tensors) != 1:
        raise gw.InvalidArgument(f"gradwire takes one tensor a rank, not {len(tensors)}")
    return tensors[0]


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    if len({tensor.dtype for tensor in tensors}) > 1:
        raise gw.InvalidArgument(f"the inputs differ in type: {[t.dtype for t in tensors]}")
    parts = [tensor.detach().reshape(-1) for tensor in tensors]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _spread(handle: Handle[Tensor], outputs: Sequence[Tensor]) -> Handle[list[Tensor]]:
    """Fills `outputs`, one after another, from the handle's result."""

    def deliver(result: Tensor) -> list[Tensor]:
        received, sizes = result.reshape(-1), [output.numel() for output in outputs]
        if received.numel() != sum(sizes) or any(o.dtype != received.dtype for o in outputs):
            raise gw.InvalidArgument(
                f"{received.numel()} elements of {received.dtype} arrived, but the outputs hold "
                f"{sizes} of {[output.dtype for output in outputs]}"
            )
        for output, part in zip(outputs, received.split_with_sizes(sizes), strict=True):
            output.detach().copy_(part.view(output.shape))
        return list(outputs)

    return handle.then(deliver)


def _expecting(handle: Handle[Tensor], splits: Sequence[int]) -> Handle[Tensor]:
    """The right total in other shares would put one rank's values in another's place."""

    def check(result: Tensor) -> Tensor:
        if (arrived := handle.received_splits()) != list(splits):
            raise gw.MismatchError(
                f"the ranks sent this one parts of the sizes {arrived}, but its output is split "
                f"into {list(splits)}"
            )
        return result

    return handle.then(check)


def _sizes(tensors: Sequence[Tensor]) -> list[int]:
    return [tensor.numel() for tensor in tensors]


def _name() -> str:
    """async_save() has a thread, whose calls have no place in the order of the training loop's."""
    is_apart = threading.current_thread() is not threading.main_thread()
    is_saving = is_apart and private.is_called_from("torch.distributed.checkpoint")
    return "an asynchronous checkpoint" if is_saving else ""


def _not_offered(what: str) -> Callable[..., NoReturn]:
    def refuse(*_args: Any, **_kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"the gradwire backend does not offer {what}")

    return refuse


@called_from_cpp
class ProcessGroup(dist.ProcessGroup):
    """Operations have no names here, so ranks match them by call order, as every backend does.

    The methods go by the names that torch.distributed and DDP's C++ reducer call.
    """

    def __init__(self, group: gw.Group) -> None:
        super().__init__(group.rank(), group.size())
        self.group = group
        self._backlog = Backlog()
        self._labels = {"name": "", "description": ""}
        #: While PyTorch is making a group, it takes a device for the sign of a backend in C++.
        self.devices: list[torch.device] = []

    @property
    def _device_types(self) -> list[torch.device]:
        return self.devices

    def _get_backend(self, _device: torch.device) -> "ProcessGroup":
        return self

    supports_coalescing = supports_splitting = False

    def getBackendName(self) -> str:
        return BACKEND

    # PyTorch keeps these two in the C++ backends, of which this group has none.
    def _set_group_name(self, name: str) -> None:
        self._labels["name"] = name

    def _set_group_desc(self, description: str) -> None:
        self._labels["description"] = description

    @property
    def group_name(self) -> str:
        return self._labels["name"]

    @property
    def group_desc(self) -> str:
        return self._labels["description"]

    def getGroupName(self) -> str:
        return self.group_name

    def allreduce(self, tensors: Sequence[Tensor] | Tensor, opts: Any = None) -> Work:
        op = op_name(opts)
        listed = [tensors] if isinstance(tensors, Tensor) else tensors
        return self._backlog.add(together([self._allreduce(tensor, op) for tensor in listed]))

    def _allreduce(self, tensor: Tensor, op: str) -> Handle[Tensor]:
        if not tensor.is_sparse:
            return operations.allreduce(self.group, tensor, tensor, _name(), op)
        total = sparse.allreduce(self.group, tensor, op=op)
        return total.then(torch.no_grad()(tensor.copy_))

    def reduce(self, tensors: Sequence[Tensor], opts: Any = None) -> Work:
        tensor, root = _only(tensors), _root(opts)
        total = operations.allreduce(self.group, tensor, None, op=op_name(opts))
        total = self._if_all_give("root", [root], total)
        is_root = root == self.group.rank()
        return self._backlog.add(
            _spread(total, [tensor]) if is_root else total.then(lambda _: [tensor])
        )

    def broadcast(self, tensors: Sequence[Tensor] | Tensor, opts: Any = None) -> Work:
        tensor = _only(tensors)
        return self._backlog.add(
            together([operations.broadcast(self.group, tensor, tensor, _root(opts), _name())])
        )

    def allgather(
        self, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work:
        pairs = zip(map(self._one_a_rank, outputs), inputs, strict=True)
        return self._joined([self._gather_into(outs, _sizes(outs), mine) for outs, mine in pairs])

    def _allgather_base(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.allgather_into_tensor_coalesced([output], [input])

    def allgather_into_tensor_coalesced(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work:
        pairs, size = zip(outputs, inputs, strict=True), self.group.size()
        return self._joined(
            [self._gather_into([output], [input.numel()] * size, input) for output, input in pairs]
        )

    def _gather_into(
        self, outputs: Sequence[Tensor], sizes: Sequence[int], input: Tensor
    ) -> Handle[list[Tensor]]:
        return _spread(
            _expecting(operations.allgather(self.group, _flat([input]), _name()), sizes), outputs
        )

    def gather(
        self, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work:
        mine, root = _only(inputs), _root(opts)
        nothing = [mine.new_empty(0)] * self.group.size()
        wanted = self._one_a_rank(outputs[0]) if root == self.group.rank() else nothing
        received = self._exchange(wanted, self._only_at(root, mine))
        return self._backlog.add(received.then(lambda _: list(outputs[0]) if outputs else []))

    def scatter(
        self, outputs: Sequence[Tensor], inputs: Sequence[Sequence[Tensor]], opts: Any = None
    ) -> Work:
        mine, root = _only(outputs), _root(opts)
        nothing = [mine.new_empty(0)] * self.group.size()
        given = self._one_a_rank(inputs[0]) if root == self.group.rank() else nothing
        received = self._exchange(self._only_at(root, mine), given)
        return self._backlog.add(received.then(lambda _: [mine]))

    def alltoall(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work:
        return self._backlog.add(
            self._exchange(self._one_a_rank(outputs), self._one_a_rank(inputs))
        )

    def _exchange(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> Handle[list[Tensor]]:
        received = operations.alltoall(self.group, _flat(inputs), _sizes(inputs), _name())
        return _spread(_expecting(received, _sizes(outputs)), outputs)

    def alltoall_base(
        self,
        output: Tensor,
        input: Tensor,
        output_splits: Sequence[int],
        input_splits: Sequence[int],
        opts: Any = None,
    ) -> Work:
        size = self.group.size()
        # The two may cut their elements into rows of different lengths.
        rows = output_splits or [len(output) // size] * size
        expected = [count * output.shape[1:].numel() for count in rows]
        sent = [count * input.shape[1:].numel() for count in input_splits]
        received = operations.alltoall(self.group, _flat([input]), sent)
        return self._backlog.add(_spread(_expecting(received, expected), [output]))

    def reduce_scatter(
        self, outputs: Sequence[Tensor], inputs: Sequence[Sequence[Tensor]], opts: Any = None
    ) -> Work:
        parts = self._one_a_rank(inputs[0])
        sizes, op = _sizes(parts), op_name(opts)
        if len(set(sizes)) == 1:
            share = operations.reduce_scatter(self.group, _flat(parts), op=op)
        else:
            total = operations.allreduce(self.group, _flat(parts), None, op=op)
            share = total.then(lambda whole: whole.split_with_sizes(sizes)[self.group.rank()])
        return self._backlog.add(_spread(self._if_all_give("sizes", sizes, share), outputs))

    def _reduce_scatter_base(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_tensor_coalesced([output], [input], opts)

    def reduce_scatter_tensor_coalesced(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any = None
    ) -> Work:
        handles, op = [], op_name(opts)
        for output, input in zip(outputs, inputs, strict=True):
            if input.numel() != output.numel() * self.group.size():
                raise gw.InvalidArgument(
                    f"the input has {input.numel()} elements, not {self.group.size()} times the "
                    f"output's {output.numel()}"
                )
            share = operations.reduce_scatter(self.group, _flat([input]), op=op)
            handles.append(_spread(share, [output]))
        return self._joined(handles)

    def barrier(self, opts: Any = None) -> Work:
        """Like Gloo's, it ends after the group's earlier calls, and raises their errors."""
        if name := _name():
            return self._backlog.add(
                operations.gather_numbers(self.group, [0], name).then(lambda _: [])
            )
        return self._backlog.add_last(self.group.barrier_async())

    def monitored_barrier(self, timeout: datetime.timedelta, wait_all_ranks: bool = False) -> None:
        self.barrier().wait(timeout)

    def send(self, tensors: Sequence[Tensor], dstRank: int, tag: int) -> Work:
        return Work(together([operations.send(self.group, _only(tensors), dstRank, tag)]), {})

    def recv(self, tensors: Sequence[Tensor], srcRank: int | None, tag: int) -> Work:
        """No barrier waits for it, since its sender may come only after that barrier."""
        return Work(together([operations.recv(self.group, _only(tensors), srcRank, tag)]), {})

    def recv_anysource(self, tensors: Sequence[Tensor], tag: int) -> Work:
        return self.recv(tensors, None, tag)

    def _joined(self, handles: Sequence[Handle[list[Tensor]]]) -> Work:
        flattened = together(handles).then(lambda parts: [t for part in parts for t in part])
        return self._backlog.add(flattened)

    def _if_all_give(self, what: str, numbers: list[int], handle: Handle[Tensor]) -> Handle[Tensor]:
        """Compares arguments that the runtime does not see."""

        def check(results: list[Any]) -> Tensor:
            given: list[list[int]] = results[0]
            if any(theirs != numbers for theirs in given):
                raise gw.MismatchError(f"the ranks disagree on this call's {what}: {given}")
            result: Tensor = results[1]
            return result

        both: list[Handle[Any]] = [operations.gather_numbers(self.group, numbers), handle]
        return together(both).then(check)

    def _only_at(self, root: int, tensor: Tensor) -> list[Tensor]:
        return [
            tensor if rank == root else tensor.new_empty(0) for rank in range(self.group.size())
        ]

    def _one_a_rank(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        if len(tensors) != self.group.size():
            raise gw.InvalidArgument(
                f"expected a tensor for each of {self.group.size()} ranks, not {len(tensors)}"
            )
        return tensors

    allreduce_coalesced = allreduce
    # The names of later PyTorch releases.
    all_gather_single = _allgather_base
    all_gather_single_coalesced = allgather_into_tensor_coalesced
    all_to_all_single = alltoall_base
    reduce_scatter_single = _reduce_scatter_base
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced

    allgather_coalesced = _not_offered("all_gather_coalesced: use all_gather")
    gather_single = gather_into_tensor = _not_offered("gathering into one tensor: use gather")
    _start_coalescing = _end_coalescing = _not_offered("coalescing on a device")
