"""Lightning on gradwire: `lightning.Trainer(strategy=GradwireStrategy())`."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import gradwire as gw
from gradwire import launched
from gradwire._extras import importing

with importing("lightning"):
    import lightning
    import torch
    from lightning.fabric.plugins import ClusterEnvironment
    from lightning.pytorch.callbacks import OnExceptionCheckpoint
    from lightning.pytorch.core.optimizer import LightningOptimizer
    from lightning.pytorch.strategies import DDPStrategy
    from lightning.pytorch.utilities import GradClipAlgorithmType
    from lightning.pytorch.utilities.model_helpers import is_overridden
    from torch.optim import Optimizer

    from gradwire.torch.ops.compression import CompressionChoice
    from gradwire.torch.optim.slots import parameters_of
    from gradwire.torch.report.report import Report
    from gradwire.torch.trainers.checkpoints import whole_state_dict
    from gradwire.torch.trainers.optimizers import Optimizers, Options, Ours
    from gradwire.torch.trainers.resuming import Resuming
    from gradwire.torch.trainers.start import join_the_job

__all__ = ["GradwireStrategy"]

_CHECKPOINT = "last.ckpt"


class _Job(ClusterEnvironment):
    """The launcher has placed the ranks, whatever `devices` and `num_nodes` say."""

    creates_processes_externally = True
    main_address, main_port = "", 0
    detect = staticmethod(gw.is_initialized)
    world_size = staticmethod(gw.size)
    global_rank = staticmethod(gw.rank)
    local_rank = staticmethod(gw.local_rank)

    def node_rank(self) -> int:
        hosts = gw.info()["hosts"]
        return list(dict.fromkeys(hosts)).index(hosts[gw.rank()])

    def set_world_size(self, size: int) -> None:
        pass

    def set_global_rank(self, rank: int) -> None:
        pass


class _Synchronizing(lightning.Callback):
    """A strategy's own hooks would come after those of the script, which may save the model."""

    def __init__(self, optimizers: Optimizers) -> None:
        self._optimizers = optimizers

    def on_train_batch_end(self, trainer: lightning.Trainer, *_: object) -> None:
        for logger in trainer.loggers if (figures := self._optimizers.new_figures()) else ():
            logger.log_metrics(figures, trainer.global_step)

    def on_validation_start(self, *_: object) -> None:
        self._optimizers.synchronize(buffers=True)

    def on_train_end(self, *_: object) -> None:
        self._optimizers.synchronize(buffers=True)


class _Resumer:
    """In an elastic job it is the strategy's launcher, which alone sees fit()'s arguments."""

    is_interactive_compatible = True

    def __init__(self) -> None:
        #: Set during fit().
        self.resuming: Resuming | None = None

    def launch(self, function: Callable[..., Any], *args: Any, trainer: Any, **kwargs: Any) -> Any:
        if trainer.state.fn != "fit":
            return function(*args, **kwargs)
        call = inspect.signature(function).bind(*args, **kwargs)
        self.resuming = Resuming.if_elastic()
        try:
            if self.resuming and (folder := self.resuming.last_checkpoint()):
                call.arguments["ckpt_path"] = str(folder / _CHECKPOINT)
            return function(*call.args, **call.kwargs)
        finally:
            self.resuming = None

    def kill(self, signum: int) -> None:
        pass


class GradwireStrategy(DDPStrategy):
    """Collective. Data parallelism in which the optimizers average the gradients, with no DDP.

    Args:
        compression: A codec such as "int4", as for DistributedOptimizer.
        overlap: Whether the next step may begin while this one's results are on their way.
        local_steps: How many steps each rank takes alone, as for LocalStepOptimizer.
    """

    strategy_name = "gradwire"

    def __init__(
        self,
        compression: CompressionChoice = None,
        overlap: bool = True,
        local_steps: int | None = None,
    ) -> None:
        join_the_job(needs_group=True)
        super().__init__(cluster_environment=_Job())
        self._ours = Optimizers(Options(compression, overlap, local_steps))
        self._callback, self._resumer = _Synchronizing(self._ours), _Resumer()

    @property
    def launcher(self) -> Any:
        return self._resumer if launched.state_dir() else None

    @property
    def root_device(self) -> torch.device:
        devices = self.parallel_devices
        assert devices
        needed = min(gw.local_size(), torch.cuda.device_count())
        if devices[0].type == "cuda" and len(devices) < needed:
            raise gw.InvalidArgument(
                f"this host has {gw.local_size()} ranks, and the Trainer gives them only "
                f"{len(devices)} of its GPUs: leave devices= unset"
            )
        return devices[gw.local_rank() % len(devices)]

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": gw.size(), "rank": gw.rank()}

    def report(self) -> Report:
        """Collective, during fit(). Where the recent steps' time went, and what would help most."""
        return self._ours.report()

    def configure_ddp(self) -> None:
        assert self.model is not None
        self._ours.add_model(self.model)

    def setup_optimizers(self, trainer: lightning.Trainer) -> None:
        super().setup_optimizers(trainer)
        callbacks: list[lightning.Callback] = trainer.callbacks  # type: ignore[attr-defined]
        saves_alone = any(isinstance(each, OnExceptionCheckpoint) for each in callbacks)
        if saves_alone and self._ours.options.are_lossy:
            raise gw.InvalidArgument(
                "under a codec or local steps the ranks save together: drop OnExceptionCheckpoint"
            )
        if self._callback not in callbacks:
            callbacks.insert(0, self._callback)
        module = trainer.lightning_module
        may_clip = (
            bool(trainer.gradient_clip_val)
            or not module.automatic_optimization
            or is_overridden("configure_gradient_clipping", module)
        )
        scaler = getattr(self.precision_plugin, "scaler", None)
        # A module with no optimizer gets a stand-in with no parameters.
        self.optimizers = [
            self._ours.add_optimizer(each, scaler, may_clip=may_clip) if each.param_groups else each
            for each in self.optimizers
        ]
        vars(self.precision_plugin)["clip_gradients"] = self._clip_gradients

    def _clip_gradients(
        self,
        optimizer: Optimizer,
        clip_val: float = 0.0,
        gradient_clip_algorithm: GradClipAlgorithmType = GradClipAlgorithmType.NORM,
    ) -> None:
        is_by_norm = clip_val > 0 and gradient_clip_algorithm == GradClipAlgorithmType.NORM
        parameters, precision = parameters_of(optimizer), self.precision_plugin
        if not is_by_norm or self._ours.clip_in_step(parameters, clip_val) is None:
            type(precision).clip_gradients(precision, optimizer, clip_val, gradient_clip_algorithm)

    @contextlib.contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        assert self.model is not None
        with self._ours.no_sync(self.model):
            yield

    def lightning_module_state_dict(self) -> dict[str, Any]:
        self._ours.synchronize(buffers=False)
        return super().lightning_module_state_dict()

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        real = optimizer.optimizer if isinstance(optimizer, LightningOptimizer) else optimizer
        if isinstance(real, Ours) and real.has_own_share:
            getattr(real, "consolidate_state_dict", lambda: None)()  # a sharded optimizer's
            commits = self._resumer.resuming is not None and gw.local_rank() == 0
            return whole_state_dict(real, saves=self.is_global_zero or commits)
        return super().optimizer_state(optimizer)

    def save_checkpoint(self, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        super().save_checkpoint(checkpoint, *args, **kwargs)
        if self._resumer.resuming is not None and "optimizer_states" in checkpoint:
            with self._resumer.resuming.committing() as folder:
                if gw.local_rank() == 0:
                    torch.save(checkpoint, folder / _CHECKPOINT)

    def teardown(self) -> None:
        vars(self.precision_plugin).pop("clip_gradients", None)
        self._ours.models, self._ours.wrapped = [], []
        super().teardown()
