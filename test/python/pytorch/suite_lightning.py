"""gradwire.lightning."""

import lightning
import pytest
import torch
import toy_language as toy
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader

import gradwire as gw
import gradwire.torch as hvd
from gradwire.lightning import GradwireStrategy

RANKS = (2, 3)

pytestmark = pytest.mark.usefixtures("no_trainer_before")


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.llama = toy.llama()

    def training_step(self, batch):
        return self.llama(**batch).loss

    def validation_step(self, batch):
        self.log("rank", float(self.global_rank), sync_dist=True, batch_size=1)

    def configure_optimizers(self):
        optimizer = toy.adamw(self.parameters())
        return [optimizer], [{"scheduler": toy.schedule(optimizer), "interval": "step"}]


class Manual(Module):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.manual_backward(self.llama(**batch).loss / toy.PASSES)
        if (index + 1) % toy.PASSES == 0:
            self.clip_gradients(self.optimizers(), toy.LIMIT)
            self.optimizers().step()
            self.optimizers().zero_grad()
            self.lr_schedulers().step()


def trainer(**settings):
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    usual = {
        "accumulate_grad_batches": toy.PASSES, "gradient_clip_val": toy.LIMIT, "max_epochs": 1,
        "enable_checkpointing": False,
    }  # fmt: skip
    return lightning.Trainer(**quiet | usual | settings)


def loss_scaling():
    precision = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    precision.autocast_context_manager = lambda: torch.autocast("cpu", enabled=False)
    return precision


def loader(count=None):
    return DataLoader(toy.passages(count), toy.BATCH)


@pytest.mark.parametrize("way", ["plain", "no overlap", "manual", "scaler"])
def test_it_equals_one_process_and_clipping_keeps_the_overlap(way):
    module, settings = Manual() if way == "manual" else Module(), {}
    if way == "manual":
        settings = {"accumulate_grad_batches": 1, "gradient_clip_val": None}
    if way == "scaler":
        settings = {"plugins": [loss_scaling()]}
    witness = toy.Witness(module.llama)
    fitter = trainer(strategy=GradwireStrategy(overlap=way != "no overlap"), **settings)
    fitter.fit(module, loader())
    expected, _ = toy.trained_alone(toy.llama(0), toy.passages(), witness.batches())
    toy.assert_close(module.llama, expected)
    assert witness.overlaps == (toy.STEPS - 1) * (way in ("plain", "manual"))
    assert (fitter.world_size, fitter.is_global_zero) == (gw.size(), gw.rank() == 0)


@pytest.mark.parametrize("options", toy.LOSSY, ids=str)
def test_a_resumed_run_has_the_same_bits(shared_folder, options):
    def train(checkpoint):
        module, saver = Module(), ModelCheckpoint(shared_folder, "{epoch}", save_top_k=-1)
        fitter = trainer(
            strategy=GradwireStrategy(**options), max_epochs=2, precision="bf16-mixed",
            enable_checkpointing=True, callbacks=[saver],
        )  # fmt: skip
        fitter.fit(module, loader(len(toy.passages()) // 2), ckpt_path=checkpoint)
        return module

    whole = train(None)
    toy.assert_same_bits_everywhere(train(shared_folder / "epoch=0.ckpt"), whole)
    state = torch.load(shared_folder / "epoch=1.ckpt", weights_only=True)["state_dict"]
    torch.testing.assert_close(state, whole.state_dict(), rtol=0, atol=0)


def test_logged_values_are_averaged_and_all_ranks_stop_early_with_one_model():
    module = Module()
    module.on_validation_start = lambda: toy.assert_same_bits_everywhere(
        module.llama, hvd.broadcast_object(module.llama)
    )
    fitter = trainer(
        strategy=GradwireStrategy(local_steps=4),
        max_epochs=9,
        callbacks=[EarlyStopping("rank", patience=1)],
    )
    fitter.fit(module, loader(), loader(6))
    assert fitter.current_epoch == 2
    assert fitter.validate(module, loader(6), verbose=False) == [{"rank": (gw.size() - 1) / 2}]
    toy.assert_same_bits_everywhere(module.llama, hvd.broadcast_object(module.llama))


def test_under_local_steps_a_hook_sees_unscaled_gradients():
    module, largest = Module(), []
    module.on_before_optimizer_step = lambda _: largest.append(
        module.llama.lm_head.weight.grad.abs().max()
    )
    strategy = GradwireStrategy(local_steps=2)
    trainer(strategy=strategy, plugins=[loss_scaling()]).fit(module, loader())
    assert len(largest) == toy.STEPS and 0 < max(largest) < 10


def test_the_stock_trainer_stops_with_the_cure():
    hvd.init_process_group()
    with pytest.raises(gw.StateError, match=r"train alone: pass strategy=gradwire\.lightning"):
        trainer().fit(Module(), loader())


@pytest.mark.filterwarnings("ignore:clip_grad_norm_ waits")
def test_the_stock_trainer_with_a_distributed_optimizer_equals_one_process():
    class Wrapping(Module):
        def configure_optimizers(self):
            (plain,), schedulers = super().configure_optimizers()
            hvd.broadcast_parameters(self.state_dict(), root_rank=0)
            optimizer = hvd.DistributedOptimizer(plain, backward_passes_per_step=toy.PASSES)
            schedulers[0]["scheduler"] = toy.schedule(optimizer)
            return [optimizer], schedulers

    hvd.init()
    module = Wrapping()
    witness = toy.Witness(module.llama)
    trainer().fit(module, DataLoader(toy.passages()[gw.rank() :: gw.size()], toy.BATCH))
    expected, _ = toy.trained_alone(toy.llama(0), toy.passages(), witness.batches())
    toy.assert_close(module.llama, expected)


def test_the_report_is_logged(tmp_path):
    class Small(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch):
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    logger = CSVLogger(tmp_path, name="", version="")
    run = trainer(strategy=GradwireStrategy(), logger=logger, accumulate_grad_batches=1)
    run.fit(Small(), DataLoader(torch.ones(60 * gw.size(), 1)))
    assert gw.rank() != 0 or "gradwire/link_wait_seconds" in (tmp_path / "metrics.csv").read_text()
