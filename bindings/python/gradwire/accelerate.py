"""Accelerate on gradwire: `from gradwire.accelerate import Accelerator`."""

import contextlib
import functools
import inspect
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn
from unittest import mock

import numpy as np

import gradwire as gw
from gradwire._extras import importing

with importing("accelerate"):
    import accelerate
    import torch
    from accelerate.optimizer import AcceleratedOptimizer
    from accelerate.utils import DDPCommunicationHookType, parse_flag_from_env
    from torch import Tensor, nn

    from gradwire.torch.ops.compression import CompressionChoice
    from gradwire.torch.report.report import Report
    from gradwire.torch.trainers.checkpoints import whole_state_dict
    from gradwire.torch.trainers.optimizers import Optimizers, Options, Ours
    from gradwire.torch.trainers.resuming import Resuming
    from gradwire.torch.trainers.start import join_the_job

__all__ = ["Accelerator"]

#: What would reduce the gradients in gradwire's place: its arguments, and its variable.
_RIVALS = {
    "DeepSpeed": (("deepspeed_plugin", "deepspeed_plugins"), "ACCELERATE_USE_DEEPSPEED"),
    "FSDP": (("fsdp_plugin",), "ACCELERATE_USE_FSDP"),
    "Megatron-LM": (("megatron_lm_plugin",), "ACCELERATE_USE_MEGATRON_LM"),
    "a ParallelismConfig": (
        ("parallelism_config", "torch_tp_plugin"),
        "ACCELERATE_USE_PARALLELISM_CONFIG",
    ),
}


def start() -> None:
    """Collective. Makes Accelerate find the job, and this rank's GPU or else the CPU."""
    join_the_job(needs_group=False)
    if gw.size() > 1 and not torch.cuda.is_available():
        # Older versions would choose "cpu:0", onto which torch.load cannot map a checkpoint.
        os.environ.update(ACCELERATE_USE_CPU="true", ACCELERATE_TORCH_DEVICE="cpu")


def refuse(rival: str) -> NoReturn:
    raise gw.InvalidArgument(f"gradwire cannot train beside {rival}: use only one of them")


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """Takes accelerate.Accelerator's arguments. Its optimizers average the gradients, with no DDP.

    Args:
        compression: A codec such as "int4", as for DistributedOptimizer.
        overlap: Whether the next step may begin while this one's results are on their way.
        local_steps: How many steps each rank takes alone, as for LocalStepOptimizer.
    """

    def __init__(
        self,
        *args: Any,
        compression: CompressionChoice = None,
        overlap: bool = True,
        local_steps: int | None = None,
        **kwargs: Any,
    ) -> None:
        given = inspect.signature(accelerate.Accelerator).bind(*args, **kwargs).arguments
        for rival, (names, variable) in _RIVALS.items():
            if any(given.get(name) is not None for name in names) or parse_flag_from_env(variable):
                refuse(rival)
        start()
        super().__init__(*args, **kwargs)
        if self.ddp_handler and self.ddp_handler.comm_hook != DDPCommunicationHookType.NO:
            refuse("DDP's comm_hook, for which it has compression=")
        if self.num_processes != gw.size():
            raise gw.StateError(
                f"Accelerate was set up for {self.num_processes} of the job's {gw.size()} ranks: "
                "make gradwire's Accelerator before any other, and before any PartialState"
            )
        self._ours = Optimizers(
            Options(compression, overlap, local_steps),
            shares_buffers=self.ddp_handler is None
            or self.ddp_handler.broadcast_buffers is not False,
        )
        self._prepared: list[AcceleratedOptimizer] = []
        self._is_preparing = False

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        with mock.patch.object(self, "_is_preparing", True):
            prepared = super().prepare(*args, **kwargs)
        self._wrap_optimizers()
        return prepared

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        prepared = super().prepare_model(model, device_placement, evaluation_mode=True)  # no DDP
        if not evaluation_mode:
            self.register_model(model)
        return prepared

    def register_model(self, model: nn.Module) -> None:
        """Collective. The part of prepare_model() that takes DDP's place."""
        self._ours.add_model(model)
        self._wrap_optimizers()

    def prepare_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        prepared = super().prepare_optimizer(*args, **kwargs)
        if prepared not in self._prepared:
            self._prepared.append(prepared)
        self._wrap_optimizers()
        return prepared

    def _wrap_optimizers(self) -> None:
        """Each waits for its model, which may be prepared after it."""
        for each in () if self._is_preparing else self._prepared:
            if self._ours.models_of(each.optimizer):
                ours = self._ours.add_optimizer(each.optimizer, self.scaler, may_clip=True)
                # Under a scaler it keeps the step() of the optimizer that it was made with.
                AcceleratedOptimizer.__init__(each, ours, False, self.scaler)

    def free_memory(self, *objects: Any) -> Any:
        self._ours.models, self._ours.wrapped, self._prepared = [], [], []
        return super().free_memory(*objects)

    def no_sync(self, model: nn.Module) -> contextlib.AbstractContextManager[None]:
        return self._ours.no_sync(model)

    def clip_grad_norm_(
        self, parameters: Iterable[Tensor] | Tensor, max_norm: float, norm_type: float = 2
    ) -> Any:
        """Returns the norm. Where it can, it leaves the multiplication to the optimizer's step."""
        listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        if self.sync_gradients:  # or they are still this rank's own, as under DDP
            norm = self._ours.clip_in_step(listed, max_norm) if norm_type == 2 else None
            if norm is not None:
                return norm
            self._ours.average_unowned(listed)
        return super().clip_grad_norm_(listed, max_norm, norm_type)

    def join_uneven_inputs(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise gw.InvalidArgument(
            "join_uneven_inputs needs DDP: keep even_batches=True, or call gradwire.torch.join()"
        )

    def report(self) -> Report:
        """Collective. Where the recent steps' time went, and the change that would help most."""
        return self._ours.report()

    def new_figures(self) -> dict[str, float]:
        """The numbers of the report that is made every 50 steps, once for each."""
        return self._ours.new_figures()

    def log(self, values: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        super().log({**values, **self.new_figures()}, *args, **kwargs)

    def synchronize(self) -> None:
        """Collective. Afterwards all ranks hold one model, also under local steps."""
        self._ours.synchronize(buffers=True)

    def wait_for_everyone(self) -> None:
        """Scripts call this before they save a model, so it synchronizes too."""
        self.synchronize()
        super().wait_for_everyone()

    def end_training(self) -> None:
        self._ours.synchronize(buffers=False)
        super().end_training()

    @contextlib.contextmanager
    def checkpointing(self, *, saves: bool) -> Iterator[None]:
        """In this block the optimizers of a rank that `saves` give all ranks' state.

        It is collective if the ranks' states differ.
        """
        with contextlib.ExitStack() as stack:
            for each in self._prepared:
                if isinstance(each.optimizer, Ours) and each.optimizer.has_own_share:
                    state = whole_state_dict(each.optimizer, saves=saves)
                    stack.enter_context(mock.patch.object(each, "state_dict", state.copy))
            yield

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        """Collective under a codec, under local steps and in an elastic job."""
        on_each_host = self.project_configuration.save_on_each_node
        saves = self.is_local_main_process if on_each_host else self.is_main_process
        with self.checkpointing(saves=saves):
            folder = super().save_state(*args, **kwargs)
        if self._resuming is not None:
            with (
                self._resuming.committing() as own,
                self._on_each_host(),
                self.checkpointing(saves=self.is_local_main_process),
            ):
                super().save_state(**{**kwargs, "output_dir": str(own)})
        return folder

    def resume(self) -> bool:
        """Collective. In an elastic job, loads the last save_state(). Returns whether it did."""
        folder = self._resuming.last_checkpoint() if self._resuming is not None else None
        if folder is not None:
            with self._on_each_host():
                self.load_state(str(folder))
        if self._resuming is not None and self.project_configuration.automatic_checkpoint_naming:
            saved = Path(self.project_dir).glob("checkpoints/checkpoint_[0-9]*")
            after = [int(path.name.split("_")[1]) + 1 for path in saved]
            following = np.array([max([self.save_iteration, *after])])
            self.project_configuration.iteration = int(gw.allreduce(following, op="max")[0])
        return folder is not None

    @functools.cached_property
    def _resuming(self) -> Resuming | None:
        return Resuming.if_elastic()

    def _on_each_host(self) -> contextlib.AbstractContextManager[object]:
        settings = {"save_on_each_node": True, "automatic_checkpoint_naming": False}
        return mock.patch.dict(vars(self.project_configuration), settings)

    def load_state(self, *args: Any, **kwargs: Any) -> Any:
        """By way of the host's memory, since a GPU has no room for all ranks' state."""
        return super().load_state(*args, **{"map_location": "cpu", **kwargs})
