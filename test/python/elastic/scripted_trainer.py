"""Trains through a plugin, and cuts rank 0's host off: scripted_trainer.py OUTPUT TRAINER."""

import json
import subprocess
import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import gradwire as gw
from gradwire import launched

OUTPUT, STEPS, STEPS_A_SAVE, FAULT_STEP = Path(sys.argv[1]), 8, 2, 5
DATA = [{"values": row} for row in torch.randn(64, 80, generator=torch.Generator().manual_seed(0))]
#: The weights with which each step began.
began = {}


class Model(torch.nn.Linear):
    """It counts its steps in a buffer, which goes into the checkpoint with the weights."""

    def __init__(self):
        super().__init__(80, 80)
        self.register_buffer("step", torch.zeros((), dtype=torch.int64))

    def forward(self, values):
        loss = super().forward(values).square().mean()
        began[step := int(self.step)] = self.weight.detach().clone()
        self.step += 1
        if launched.restarts() == 0:
            torch.save(began, OUTPUT / "began.pt")
            if step == FAULT_STEP and gw.rank() == 0:
                subprocess.run(["netlab", "cut", "host0"], check=True)
        return {"loss": loss}


def with_accelerate():
    from accelerate.utils import ProjectConfiguration

    from gradwire.accelerate import Accelerator

    naming = ProjectConfiguration(str(OUTPUT), automatic_checkpoint_naming=True)
    accelerator, plain = Accelerator(compression="int4", project_config=naming), Model()
    (OUTPUT / "checkpoints" / "checkpoint_0").mkdir(parents=True, exist_ok=True)
    model, optimizer = accelerator.prepare(plain, torch.optim.AdamW(plain.parameters()))
    assert accelerator.resume() == (launched.restarts() > 0)
    while plain.step < STEPS:
        accelerator.backward(model(DATA[gw.rank()]["values"])["loss"])
        optimizer.step()
        optimizer.zero_grad()
        if plain.step % STEPS_A_SAVE == 0:
            accelerator.save_state()


def with_transformers():
    from transformers import TrainingArguments

    from gradwire.transformers import Trainer

    settings = TrainingArguments(
        str(OUTPUT / "saved"), max_steps=STEPS, save_steps=STEPS_A_SAVE, report_to=[],
        per_device_train_batch_size=2, disable_tqdm=True, log_level="error",
    )  # fmt: skip
    trainer = Trainer(Model(), settings, train_dataset=DATA, compression="int4")
    trainer.pop_callback(type(trainer.callback_handler.callbacks[-1]))  # it prints dictionaries
    trainer.train()


def with_lightning():
    import lightning

    from gradwire.lightning import GradwireStrategy

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    saving = lightning.pytorch.callbacks.ModelCheckpoint(OUTPUT, every_n_train_steps=STEPS_A_SAVE)
    lightning.Trainer(
        strategy=GradwireStrategy(compression="int4"), max_steps=STEPS, callbacks=[saving],
        logger=False, enable_progress_bar=False, enable_model_summary=False,
    ).fit(Module(), DataLoader(DATA, 2))  # fmt: skip


globals()[f"with_{sys.argv[2]}"]()
first = min(began)
is_restored = torch.equal(began[first], torch.load(OUTPUT / "began.pt")[first])
print(json.dumps({"first_step": first, "last_step": max(began), "is_restored": is_restored}))
