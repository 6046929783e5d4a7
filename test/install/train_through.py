"""Trains through one plugin, with nothing but its extra installed: train_through.py EXTRA."""

import sys

import torch

import gradwire.torch as hvd

STEPS = 20


class Model(torch.nn.Linear):
    def forward(self, values):
        return {"loss": super().forward(values).square().mean()}


def accelerate(model, data):
    from gradwire.accelerate import Accelerator

    accelerator = Accelerator(compression="int4")
    optimizer, loader = torch.optim.AdamW(model.parameters()), torch.utils.data.DataLoader(data, 8)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for batch in loader:
        accelerator.backward(model(**batch)["loss"])
        optimizer.step()
        optimizer.zero_grad()
    accelerator.synchronize()


def transformers(model, data):
    from transformers import TrainingArguments

    from gradwire.transformers import Trainer

    settings = TrainingArguments("out", max_steps=STEPS, learning_rate=1e-3, save_strategy="no")
    Trainer(model, settings, train_dataset=data, compression="int4").train()


def lightning(model, data):
    from lightning import LightningModule, Trainer

    from gradwire.lightning import GradwireStrategy

    class Module(LightningModule):
        def training_step(self, batch):
            return self.model(**batch)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    module = Module()
    module.model = model
    trainer = Trainer(strategy=GradwireStrategy(compression="int4"), max_epochs=1, barebones=True)
    trainer.fit(module, torch.utils.data.DataLoader(data, 8))


torch.manual_seed(0)
model, rows = Model(80, 80), torch.randn(2 * 8 * STEPS, 80)
before = model(rows)["loss"].item()
globals()[sys.argv[1]](model, [{"values": row} for row in rows])
model.cpu()
first, second = hvd.allgather(model.weight.detach()[None])
assert torch.equal(first, second) and model(rows)["loss"] < 0.9 * before
print("both ranks have learnt the same")
