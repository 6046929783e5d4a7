"""A DistributedDataParallel communication hook that sends gradients through gradwire's codecs."""

import weakref
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.autograd.graph import Node
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

import gradwire as gw
from gradwire.handle import Handle, together
from gradwire.torch.distributed.ddp_norm import DdpNorm
from gradwire.torch.distributed.process_group import ProcessGroup
from gradwire.torch.distributed.work import future_of
from gradwire.torch.gradients import hooks, limit, loss_scale, steps
from gradwire.torch.gradients.limit import GradNormLimit
from gradwire.torch.gradients.notes import GradientNote
from gradwire.torch.gradients.residuals import Residuals
from gradwire.torch.gradients.starvation import Starvation
from gradwire.torch.ops import operations, private, sparse
from gradwire.torch.ops.compression import AUTO, EXACT, Codec, CompressionChoice, codec_of_parameter
from gradwire.torch.ops.private import GradBucket


class HookState(hooks.Owner):
    """The codecs and residuals of one model. Save it beside the optimizer's state."""

    averages_gradients = True

    def __init__(
        self,
        ddp: DistributedDataParallel,
        compression: CompressionChoice,
        grad_scaler: GradScaler | None,
        norm_limit: GradNormLimit | None,
    ) -> None:
        self._group = _group_of(ddp)
        self._scaler = grad_scaler if grad_scaler is not None and grad_scaler.is_enabled() else None
        trained = [(name, p) for name, p in ddp.module.named_parameters() if p.requires_grad]
        self._members = {
            # An empty parameter, such as a table's anchor, has nothing to compress.
            id(p): (
                name,
                codec_of_parameter(compression, name, p.dtype, p.numel()) if p.numel() else EXACT,
            )
            for name, p in trained
        }
        if any(codec is AUTO for _, codec in self._members.values()):
            raise gw.InvalidArgument(
                'compression="auto" follows an optimizer\'s steps: use DistributedOptimizer, or '
                'give ddp_hook "int8" or "int4"'
            )
        self._starvation = Starvation()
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
        #: Those known to hold some of the parameters. None until they have been searched for.
        self._optimizers: weakref.WeakSet[Optimizer] | None = None
        self._parameters, prefix = dict(trained), self._residuals.prefix
        self._limit, self._weight = norm_limit, 1.0
        self._norm = DdpNorm(self._group, prefix, self._parameters)
        self._was_reduced_in_pass = False
        description = "no max_grad_norm" if norm_limit is None else norm_limit.add(self)
        self._agreement = operations.require_same(
            self._group, f"{prefix}(limit)", "ddp_hook", description
        )
        super().__init__()
        self.claim(self._parameters.values(), hooked=False)
        if self._needs_true_units or norm_limit is not None:
            steps.follow(self)

    def grad_norm(self) -> float:
        """The L2 norm of the averaged gradient in the last step taken, before it was clipped."""
        return limit.grad_norm(self._limit)

    def state_dict(self) -> dict[str, Any]:
        """The residuals as of the last step: a whole checkpoint, which one rank may take alone."""
        return self._residuals.state_dict()

    def gather_state_dict(self) -> dict[str, Any]:
        """Collective. Like state_dict(), but rank 0's has every rank's residuals apart."""
        return self._residuals.gather_state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Loads what state_dict() or gather_state_dict() gave, on any number of ranks."""
        self._residuals.load_state_dict(state_dict)

    @property
    def has_own_share(self) -> bool:
        return bool(self._residuals)

    def own_share(self) -> dict[str, Tensor]:
        """What only this rank has."""
        return self._residuals.own()

    def state_dict_with(self, shares: Sequence[Mapping[str, Tensor]]) -> dict[str, Any]:
        """As gather_state_dict() gives it, from every rank's own_share()."""
        return {"gathered": list(shares)}

    def reduce(self, bucket: GradBucket) -> Handle[Tensor]:
        """Starts averaging a bucket. Its layout changes when DDP rebuilds its buckets, so each
        compressed gradient travels, and keeps its residual, under its parameter's name."""
        buffer, prefix = bucket.buffer(), self._residuals.prefix
        self._agreement.wait()
        if buffer.is_sparse:
            name, codec = self._members[id(bucket.parameters()[0])]
            handle = sparse.allreduce(
                self._group, buffer, prefix + name, "average", codec=codec, recurs=True
            )
        else:
            if self._limit is not None:
                self._sketch(bucket)
            scale, handles = loss_scale.of(self._scaler), []
            for name, codec, start, end in self._runs(bucket):
                part = buffer[start:end]
                handles.append(
                    loss_scale.allreduce_unscaled(
                        self._group, part, part, prefix + name, "average", scale, codec=codec
                    )
                )
            handle = together(handles).then(lambda _: buffer)
        if not (bucket.is_last() and (self._needs_true_units or self._limit)):
            return handle
        self._after_last_bucket()
        return together([handle, *self._norm.after_sending()]).then(lambda results: results[0])

    def before_pass(self, roots: Sequence[Node]) -> None:
        self._in_backward, self._was_reduced_in_pass = True, False
        dropped = list(filter(self._was_dropped, self._after_results))
        self._residuals.drop(dropped)
        for name in dropped:
            del self._after_results[name]

    def end_pass(self) -> None:
        self._in_backward = False
        notes, self._before_results = self._before_results, {}
        for name, note in notes.items():
            gradient = self._with_residuals[name].grad
            if not note.is_same(gradient) or note.was_edited(gradient):
                self._delivered.add(name)
        self._residuals.drop(notes.keys() - self._delivered)
        if self._was_reduced_in_pass:
            self._norm.after_results()
        for parameter in self._parameters.values() if self._starvation.is_watching else ():
            name, codec = self._members[id(parameter)]
            if self._was_reduced_in_pass and codec.may_starve and parameter.grad is not None:
                self._starvation.note(name, codec.spelling, parameter.grad)
        if self._open_passes:
            self._after_results = self._note_gradients()

    def after_pass(self) -> None:
        if not self._was_reduced_in_pass:
            return
        if self._optimizers is None:
            self._optimizers = weakref.WeakSet(steps.optimizers_holding(self._members))
        if not self._optimizers:  # nothing tells of an update by hand, so every pass counts
            self._clip(self._scaler, self._members)
            self._commit()

    def before_clipping(self, gradient_ids: set[int]) -> None:
        for name in self._after_results if self._was_reduced_in_pass else ():
            if id(self._with_residuals[name].grad) in gradient_ids:
                limit.refuse_clipping_after_a_codec(name, "ddp_hook")

    def before_step(self, step: steps.Step) -> None:
        is_untold = self._needs_true_units and step.scaler not in (None, self._scaler)
        if is_untold and self._is_stepped_by(step):
            raise gw.StateError(
                "a GradScaler scales this model's gradients, so the codec's thresholds and "
                "residuals are in the wrong units: pass grad_scaler= to ddp_hook"
            )

    def before_update(self, step: steps.Step) -> None:
        if self._is_stepped_by(step):
            if self._optimizers is not None:
                self._optimizers.add(step.optimizer)
            self._clip(step.scaler or self._scaler, step.parameter_ids)

    def after_step(self, step: steps.Step) -> None:
        if self._is_stepped_by(step):
            if self._residuals and step.is_skipped():
                self._residuals.drop()
            self._commit()
            self._starvation.count_step(step.optimizer, self._residuals.own)

    def squared_norm(self, scaler: GradScaler | None, counted: set[int]) -> Tensor:
        """For the limit."""
        unscaled: set[int] = set()
        for optimizer in self._optimizers or ():
            if scaler is not None and private.has_unscaled(scaler, optimizer):
                unscaled |= steps.ids_in(optimizer)
        return self._norm.squared(loss_scale.value_of(scaler), unscaled, counted)

    def describe(self) -> str:
        return f"the DDP model with '{next(iter(self._parameters))}'"

    def _is_stepped_by(self, step: steps.Step) -> bool:
        return not step.parameter_ids.isdisjoint(self._members)

    def _sketch(self, bucket: GradBucket) -> None:
        for parameter, view in zip(bucket.parameters(), bucket.gradients(), strict=True):
            name, codec = self._members[id(parameter)]
            if codec.native is not None:
                # DDP lays a gradient out as its parameter is, which this view does not show.
                strides = torch.empty_like(parameter, device="meta").stride()
                self._norm.before_sending(
                    name,
                    view.as_strided(parameter.shape, strides),
                    adds_to_result=name in self._after_results,
                )

    def _clip(self, scaler: GradScaler | None, stepping: Container[int]) -> None:
        """The first of the model's optimizers to step clips for all, but each skips on its own."""
        if self._limit is not None:
            clip = self._limit.clip_for(self, scaler)
            listed = self._parameters.values()
            clip.apply(each for each in listed if not clip.skips_step or id(each) in stepping)
            self._weight = clip.weight() if self._residuals else 1.0

    def _after_last_bucket(self) -> None:
        if not self._in_backward:
            # Under DDP's join(), a rank that is out of data shadows the others' passes with zeros.
            self._residuals.commit(with_absent=True)
            return
        self._open_passes += 1
        self._was_reduced_in_pass = True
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
            self._residuals.commit(self._weight)
        self._open_passes, self._after_results = 0, {}
        self._norm.end_step()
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
    *,
    max_grad_norm: float | GradNormLimit | None = None,
) -> tuple[HookState, Callable[[HookState, GradBucket], torch.futures.Future[Tensor]]]:
    """Returns the two arguments of `ddp.register_comm_hook`.

    `compression` and `max_grad_norm` are as in DistributedOptimizer. A lossy codec needs the
    `grad_scaler`, if there is one, so that its thresholds and residuals are in unscaled units.
    """
    return HookState(ddp, compression, grad_scaler, limit.limit_of(max_grad_norm)), _reduce_bucket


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
