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
from gradwire.torch.gradients import hooks, loss_scale, steps
from gradwire.torch.gradients.notes import GradientNote
from gradwire.torch.gradients.residuals import Residuals
from gradwire.torch.ops import operations
from gradwire.torch.ops.compression import EXACT, Codec, CompressionChoice, codec_of_parameter
from gradwire.torch.ops.private import GradBucket


class HookState(hooks.Owner):
    """The codecs and residuals of one model. Save it beside the optimizer's state."""

    averages_gradients = True

    def __init__(
        self,
        ddp: DistributedDataParallel,
        compression: CompressionChoice,
        grad_scaler: GradScaler | None,
    ) -> None:
        self._group = _group_of(ddp)
        self._scaler = grad_scaler if grad_scaler is not None and grad_scaler.is_enabled() else None
        trained = [(name, p) for name, p in ddp.module.named_parameters() if p.requires_grad]
        self._members = {
            # An empty parameter, such as a table's anchor, has nothing to compress.
            id(p): (name, codec_of_parameter(compression, name, p) if p.numel() else EXACT)
            for name, p in trained
        }
        self._needs_true_units = any(codec.needs_true_units for _, codec in self._members.values())
        self._with_residuals = {n: p for n, p in trained if self._members[id(p)][1].keeps_residual}
        self._residuals = Residuals(self._group, "ddp")
        self._residuals.track(self._with_residuals)
        # DDP throws the result away for a parameter that no rank used, unless `.grad` is a view.
        self._may_discard = ddp.find_unused_parameters and not ddp.gradient_as_bucket_view
        self._before_results: dict[str, GradientNote] = {}
        self._after_results: dict[str, GradientNote] = {}
        self._delivered: set[str] = set()
        self._in_backward = False
        self._open_passes = 0
        self._has_optimizer: bool | None = None
        super().__init__()
        self.claim([parameter for _, parameter in trained], hooked=False)
        if self._needs_true_units:
            steps.follow(self)

    def state_dict(self) -> dict[str, Any]:
        """The residuals as of the last step: a whole checkpoint, which one rank may take alone."""
        return self._residuals.state_dict()

    def gather_state_dict(self) -> dict[str, Any]:
        """Collective. Like state_dict(), but rank 0's has every rank's residuals apart."""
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
            handle = operations.sparse_allreduce(
                self._group, buffer, prefix + name, "average", codec=codec
            )
        else:
            scale, handles = loss_scale.of(self._scaler), []
            for name, codec, start, end in self._runs(bucket):
                part = buffer[start:end]
                handles.append(
                    loss_scale.allreduce_unscaled(
                        self._group, part, part, prefix + name, "average", scale, codec=codec
                    )
                )
            handle = together(handles).then(lambda _: buffer)
        if bucket.is_last() and self._residuals:
            self._after_last_bucket()
        return handle

    def before_pass(self) -> None:
        self._in_backward = True
        self._residuals.drop(filter(self._was_dropped, self._after_results))

    def end_pass(self) -> None:
        self._in_backward = False
        notes, self._before_results = self._before_results, {}
        for name, note in notes.items():
            gradient = self._with_residuals[name].grad
            if not note.is_same(gradient) or note.was_edited(gradient):
                self._delivered.add(name)
        self._residuals.drop(notes.keys() - self._delivered)
        if not self._open_passes:
            return
        if self._has_optimizer is None:
            self._has_optimizer = steps.any_optimizer_holds(self._members)
        if self._has_optimizer:
            self._after_results = self._note_gradients()
        else:  # nothing tells of an update by hand, so every pass counts
            self._commit()

    def before_step(self, step: steps.Step) -> None:
        if step.scaler not in (None, self._scaler) and self._is_stepped_by(step):
            raise gw.StateError(
                "a GradScaler scales this model's gradients, so the codec's thresholds and "
                "residuals are in the wrong units: pass grad_scaler= to ddp_hook"
            )

    def after_step(self, step: steps.Step) -> None:
        if self._residuals and self._is_stepped_by(step):
            self._has_optimizer = True
            if step.is_skipped():
                self._residuals.drop()
            self._commit()

    def _is_stepped_by(self, step: steps.Step) -> bool:
        return not step.parameter_ids.isdisjoint(self._members)

    def _after_last_bucket(self) -> None:
        if not self._in_backward:
            # Under DDP's join(), a rank that is out of data shadows the others' passes with zeros.
            self._residuals.commit(with_absent=True)
            return
        self._open_passes += 1
        if self._may_discard:
            self._before_results = self._note_gradients()

    def _note_gradients(self) -> dict[str, GradientNote]:
        return {name: GradientNote(each.grad) for name, each in self._with_residuals.items()}

    def _was_dropped(self, name: str) -> bool:
        # Another tensor is no sign of that: DDP moves `.grad` when it rebuilds its buckets.
        note, gradient = self._after_results[name], self._with_residuals[name].grad
        if gradient is None:
            return True
        return (note.was_edited(gradient) or not note.is_same(gradient)) and not gradient.any()

    def _commit(self) -> None:
        # The ranks' commits are matched by count, and one that has joined sees only the passes.
        for _ in range(self._open_passes):
            self._residuals.commit()
        self._open_passes, self._after_results = 0, {}
        self._delivered.clear()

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

    `compression` is as in DistributedOptimizer. A lossy codec needs the `grad_scaler`, if there is
    one, so that its thresholds and residuals are in unscaled units.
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
