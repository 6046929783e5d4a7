"""A DistributedDataParallel communication hook that sends gradients through gradwire's codecs."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.nn.parallel import DistributedDataParallel

import gradwire as gw
from gradwire.handle import Handle, together
from gradwire.torch.distributed.process_group import ProcessGroup
from gradwire.torch.distributed.work import future_of
from gradwire.torch.gradients.residuals import Residuals
from gradwire.torch.ops import operations
from gradwire.torch.ops.compression import Codec, CompressionChoice, codec_of_parameter
from gradwire.torch.ops.private import GradBucket


class HookState:
    """The codecs and residuals of one model. Save it beside the optimizer's state."""

    def __init__(
        self,
        ddp: DistributedDataParallel,
        compression: CompressionChoice,
        grad_scaler: GradScaler | None,
    ) -> None:
        self._group, self._scaler = _group_of(ddp), grad_scaler
        trained = [(name, p) for name, p in ddp.module.named_parameters() if p.requires_grad]
        self._members = {
            id(parameter): (name, codec_of_parameter(compression, name, parameter))
            for name, parameter in trained
        }
        self._residuals = Residuals(self._group, "ddp")
        self._residuals.track(
            {name: p for name, p in trained if self._members[id(p)][1].keeps_residual}
        )

    def state_dict(self) -> dict[str, Any]:
        """This rank's residuals."""
        return self._residuals.state_dict()

    def gather_state_dict(self) -> dict[str, Any]:
        """Collective. Every rank's residuals, for a checkpoint in one file."""
        return self._residuals.gather_state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Loads what state_dict() or gather_state_dict() gave, on any number of ranks."""
        self._residuals.load_state_dict(state_dict)

    def reduce(self, bucket: GradBucket) -> Handle[Tensor]:
        """Starts averaging a bucket. Its layout changes when DDP rebuilds its buckets, so each
        compressed gradient travels, and keeps its residual, under its parameter's name."""
        buffer, prefix = bucket.buffer(), self._residuals.prefix
        if buffer.is_sparse:
            name, codec = self._members[id(bucket.parameters()[0])]
            return operations.sparse_allreduce(
                self._group, buffer, prefix + name, "average", codec=codec
            )
        scale = 1.0 if self._scaler is None else self._scaler.get_scale()
        handles = []
        for name, codec, start, end in self._runs(bucket):
            part, divisor = buffer[start:end], scale if codec.needs_true_units else 1.0
            handles.append(
                operations.allreduce(
                    self._group, part, part, prefix + name, "average",
                    prescale=1 / divisor, postscale=divisor, codec=codec,
                )
            )  # fmt: skip
        whole = together(handles)

        def deliver() -> Tensor:
            whole.wait()
            return buffer

        return Handle(whole.operations, deliver)

    def _runs(self, bucket: GradBucket) -> list[tuple[str, Codec, int, int]]:
        """Cuts the bucket into operations. Neighbours with one elementwise codec share one."""
        runs: list[tuple[str, Codec, int, int]] = []
        origin = bucket.buffer().storage_offset()
        for parameter, view in zip(bucket.parameters(), bucket.gradients(), strict=True):
            name, codec = self._members[id(parameter)]
            start = int(view.storage_offset() - origin)
            end = start + view.numel()
            if runs and codec.is_elementwise and runs[-1][1].spelling == codec.spelling:
                name, _, start, _ = runs.pop()
            runs.append((name, codec, start, end))
        return runs


def ddp_hook(
    ddp: DistributedDataParallel,
    compression: CompressionChoice = None,
    grad_scaler: GradScaler | None = None,
) -> tuple[HookState, Callable[[HookState, GradBucket], torch.futures.Future[Tensor]]]:
    """Returns the two arguments of `ddp.register_comm_hook`.

    `compression` is as in DistributedOptimizer. With `grad_scaler`, thresholds and residuals are in
    unscaled units.
    """
    return HookState(ddp, compression, grad_scaler), _reduce_bucket


def _reduce_bucket(state: HookState, bucket: GradBucket) -> torch.futures.Future[Tensor]:
    return future_of(state.reduce(bucket))


def _group_of(ddp: DistributedDataParallel) -> gw.Group:
    if not isinstance(ddp, DistributedDataParallel):
        raise gw.InvalidArgument(f"expected a DistributedDataParallel, not {type(ddp).__name__}")
    if isinstance(ddp.process_group, ProcessGroup):
        return ddp.process_group.group
    if ddp.process_group.size() != gw.size():
        raise gw.InvalidArgument(
            f"this DDP spans {ddp.process_group.size()} ranks of another backend, and gradwire "
            f"{gw.size()}: start torch.distributed with gradwire.torch.init_process_group()"
        )
    return gw.world
