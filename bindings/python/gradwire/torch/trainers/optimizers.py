"""The optimizers of one trainer: wraps them, and does for all what the trainer did through DDP."""

import contextlib
import math
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

import gradwire as gw
from gradwire.torch.gradients import hooks
from gradwire.torch.horovod import loners
from gradwire.torch.horovod.optimizer import DistributedOptimizer, LocalStepOptimizer
from gradwire.torch.ops import operations
from gradwire.torch.ops.compression import CompressionChoice
from gradwire.torch.optim.local.optimizer import Local
from gradwire.torch.optim.optimizer import Distributed
from gradwire.torch.optim.slots import parameters_of
from gradwire.torch.report.report import Report
from gradwire.torch.trainers.start import take_first_ranks

Ours = Distributed | Local

_REPORT_STEPS = 50

# A trainer that is run again brings these back.
_wrapped_here: weakref.WeakSet[Ours] = weakref.WeakSet()


@dataclass(frozen=True)
class Options:
    """The arguments that every plugin adds to its trainer's."""

    compression: CompressionChoice = None
    overlap: bool = True
    local_steps: int | None = None

    @property
    def are_lossy(self) -> bool:
        return self.local_steps is not None or self.compression not in (None, "none")


class Optimizers:
    def __init__(self, options: Options, *, shares_buffers: bool = True) -> None:
        self.options, self.shares_buffers = options, shares_buffers
        self.models: list[nn.Module] = []
        self.wrapped: list[Ours] = []

    def add_model(self, model: nn.Module) -> None:
        """Collective. As under DDP, all ranks start from the first one's weights."""
        if getattr(model, "_ddp_params_and_buffers_to_ignore", None):
            raise gw.InvalidArgument("_ddp_params_and_buffers_to_ignore needs DDP, not gradwire")
        if model not in self.models:
            take_first_ranks(
                [*model.parameters(), *(model.buffers() if self.shares_buffers else ())]
            )
            self.models.append(model)
            loners.without_ddp.add(model)

    def models_of(self, optimizer: Optimizer) -> list[nn.Module]:
        held = _ids(parameters_of(optimizer))
        return [model for model in self.models if held & _ids(model.parameters())]

    def add_optimizer(
        self, optimizer: Optimizer, scaler: GradScaler | None, *, may_clip: bool
    ) -> Ours:
        """Collective. Call after its models are added."""
        if not isinstance(optimizer, Ours):
            loners.replaced.add(optimizer)
            optimizer = self._wrap(optimizer, scaler, may_clip=may_clip)
            _wrapped_here.add(optimizer)
        elif optimizer not in _wrapped_here and self.options != Options():
            raise gw.InvalidArgument(
                "this optimizer is one of gradwire's already, and would ignore the plugin's "
                "compression, overlap and local_steps: pass a plain one"
            )
        optimizer.meter.reports_every = _REPORT_STEPS
        held = _ids(parameters_of(optimizer))  # it supersedes any that has no others
        self.wrapped = [*(o for o in self.wrapped if _ids(parameters_of(o)) - held), optimizer]
        return optimizer

    def _wrap(self, optimizer: Optimizer, scaler: GradScaler | None, *, may_clip: bool) -> Ours:
        models, options = self.models_of(optimizer), self.options
        known = _ids(each for model in models for each in model.parameters())
        if loose := [each for each in parameters_of(optimizer) if id(each) not in known]:
            take_first_ranks(loose)
            models.append(nn.ParameterList(loose))
        model = models[0] if len(models) == 1 else nn.ModuleList(models)
        if (steps := options.local_steps) is not None:
            delay = int(options.overlap and steps != 1)
            return LocalStepOptimizer(
                optimizer, model, steps, options.compression, delay_steps=delay
            )
        overlaps = options.overlap and not isinstance(optimizer, torch.optim.LBFGS)
        return DistributedOptimizer(
            optimizer,
            model.named_parameters(),
            options.compression,
            overlap_forward=model if overlaps else None,
            max_grad_norm=math.inf if may_clip else None,
            grad_scaler=scaler,
        )

    @contextlib.contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        held = _ids(model.parameters()) if len(self.wrapped) > 1 else None
        with contextlib.ExitStack() as stack:
            for each in self.wrapped:
                if isinstance(each, Distributed) and (not held or held & _trained(each)):
                    stack.enter_context(each.no_sync())
            yield

    def clip_in_step(self, parameters: Sequence[Tensor], max_norm: float) -> Tensor | None:
        """Collective. As clip_grad_norm_, but the coming steps multiply, and so keep the overlap.

        Gives None, and does nothing, unless the parameters are exactly those of some optimizers.
        """
        wanted = _ids(each for each in parameters if each.requires_grad)
        reducing = [each for each in self.wrapped if isinstance(each, Distributed)]
        chosen = {each: held for each in reducing if (held := _trained(each)) & wanted}
        held_by_them = [key for held in chosen.values() for key in held]
        if not chosen or sorted(held_by_them) != sorted(wanted):
            return None
        clips = [clip for each in chosen if (clip := each.coming_clip()) is not None]
        if len(clips) < len(chosen):
            return None
        norm: Tensor = torch.stack([clip.clipped_norm() for clip in clips]).square().sum().sqrt()
        for clip in clips:
            clip.tighten(max_norm, norm)
        return norm.float()

    def average_unowned(self, parameters: Iterable[Tensor]) -> None:
        """Collective. Under DDP a gradient that no optimizer uses still counts in a norm."""
        for each in parameters if gw.size() > 1 and self.options.local_steps is None else ():
            if each.requires_grad and hooks.owner_of(each) is None:
                gradient = torch.zeros_like(each) if each.grad is None else each.grad.to_dense()
                each.grad = operations.allreduce(gw.world, gradient, None, op="average").wait()

    def report(self) -> Report:
        """Collective. The first optimizer's."""
        if not self.wrapped:
            raise gw.StateError("a report needs an optimizer that has taken some steps")
        return self.wrapped[0].report()

    def new_figures(self) -> dict[str, float]:
        """Those of a report that has come in since the last call, if any. One rank may call it."""
        report = self.wrapped[0].meter.take_report() if self.wrapped else None
        return report.figures() if report else {}

    def synchronize(self, *, buffers: bool) -> None:
        """Afterwards all ranks hold one model. Collective with `buffers`, or under local steps."""
        for each in self.wrapped:
            each.synchronize() if isinstance(each, Local) else each.finish_updates()
        if buffers and self.shares_buffers:
            take_first_ranks(each for model in self.models for each in model.buffers())


def _ids(tensors: Iterable[Tensor]) -> set[int]:
    return set(map(id, tensors))


def _trained(optimizer: Optimizer) -> set[int]:
    return _ids(each for each in parameters_of(optimizer) if each.requires_grad)
