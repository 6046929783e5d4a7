"""Hugging Face's Trainer on gradwire: `from gradwire.transformers import Trainer`."""

import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import gradwire as gw
from gradwire._extras import importing

with importing("transformers"):
    import accelerate  # noqa: F401  (or gradwire.accelerate would name its own extra)
    import torch
    import transformers
    from transformers.training_args import OptimizerNames

    from gradwire.accelerate import Accelerator, refuse, start
    from gradwire.torch.ops.compression import CompressionChoice
    from gradwire.torch.report.report import Report
    from gradwire.torch.trainers.optimizers import Options
    from gradwire.torch.trainers.resuming import Resuming

__all__ = ["Trainer"]


def _after_start(set_up: Callable[..., None]) -> Callable[..., None]:
    """TrainingArguments picks the device and the ranks as it is made, before there is a Trainer."""

    @functools.wraps(set_up)
    def set_up_in_the_job(arguments: transformers.TrainingArguments) -> None:
        for rival, setting in (("DeepSpeed", arguments.deepspeed), ("FSDP", arguments.fsdp)):
            if setting:
                refuse(rival)
        start()
        set_up(arguments)

    return set_up_in_the_job


transformers.TrainingArguments.__post_init__ = _after_start(  # type: ignore[method-assign]
    transformers.TrainingArguments.__post_init__
)


class _Synchronizing(transformers.TrainerCallback):
    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self._accelerator.synchronize()


class Trainer(transformers.Trainer):
    """Takes transformers.Trainer's arguments, and those that gradwire's Accelerator adds.

    It also goes first among the bases of a class, as in `class Mine(Trainer, Seq2SeqTrainer)`.
    """

    accelerator: Accelerator

    def __init__(
        self,
        *args: Any,
        compression: CompressionChoice = None,
        overlap: bool = True,
        local_steps: int | None = None,
        **kwargs: Any,
    ) -> None:
        self._options = Options(compression, overlap, local_steps)
        self._resuming: Resuming | None = None
        super().__init__(*args, **kwargs)
        # First, since the script's own callbacks may save the model.
        self.callback_handler.callbacks.insert(0, _Synchronizing(self.accelerator))

    def create_accelerator_and_postprocess(self) -> None:
        start()
        if self.args.world_size != gw.size():
            raise gw.StateError(
                f"these TrainingArguments know of {self.args.world_size} of the job's {gw.size()} "
                "ranks: import gradwire.transformers before you make them"
            )
        if "layerwise" in (name := OptimizerNames(self.args.optim).value) or "lomo" in name:
            refuse(f"optim='{name}', which steps inside the backward pass")
        if self._options.are_lossy and getattr(self.args, "enable_jit_checkpoint", False):
            refuse("enable_jit_checkpoint under a codec or local steps, whose ranks save together")
        ours = functools.partial(Accelerator, **vars(self._options))
        with mock.patch("transformers.trainer.Accelerator", ours):
            super().create_accelerator_and_postprocess()

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        optimizer = super().create_optimizer(*args, **kwargs)
        # A model that an earlier run has compiled is not prepared again, nor always its optimizer.
        if self.model is not None and self.model_wrapped is not self.model:
            self.accelerator.register_model(self.model)
            self.optimizer = optimizer = self.accelerator.prepare(optimizer)
        return optimizer

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """In an elastic job it goes on from its own last checkpoint, once there is one."""
        self._resuming = Resuming.if_elastic()
        if self._resuming and (folder := self._resuming.last_checkpoint()):
            resume_from_checkpoint = str(next(folder.glob("**/checkpoint-*")))
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def report(self) -> Report:
        """Collective. Where the recent steps' time went, and the change that would help most."""
        return self.accelerator.report()

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            logs.update(self.accelerator.new_figures())
        super().log(logs, *args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        self.accelerator.synchronize()
        return super().evaluation_loop(*args, **kwargs)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        """No public method or callback comes before every checkpoint on every rank."""
        self._save_whole(*args, **kwargs)
        if self._resuming is None:
            return
        best = self.state.best_model_checkpoint
        with self._resuming.committing() as folder:
            on_each_host = {"output_dir": str(folder), "save_on_each_node": True}
            plain = {"save_only_model": False, "push_to_hub": False, "save_total_limit": None}
            with mock.patch.dict(vars(self.args), on_each_host | plain):
                self._save_whole(*args, **kwargs)
            self.state.best_model_checkpoint = best  # not the copy, which does not last
            for file in folder.glob("**/trainer_state.json") if gw.local_rank() == 0 else ():
                self.state.save_to_json(str(file))

    def _save_whole(self, *args: Any, **kwargs: Any) -> None:
        saves = self.args.should_save and not self.args.save_only_model
        with self.accelerator.checkpointing(saves=saves):
            super()._save_checkpoint(*args, **kwargs)

    def _load_optimizer_and_scheduler(self, *args: Any, **kwargs: Any) -> None:
        """By way of the host's memory, since a GPU has no room for all ranks' state."""
        load = torch.load

        def load_on_host(file: Any, **options: Any) -> Any:
            return load(file, **{**options, "map_location": "cpu"})

        with mock.patch("torch.load", load_on_host):
            super()._load_optimizer_and_scheduler(*args, **kwargs)
