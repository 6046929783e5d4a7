"""gradwire.accelerate."""

import itertools

import accelerate
import pytest
import torch
import toy_language as toy
from accelerate.utils import DDPCommunicationHookType, DistributedDataParallelKwargs
from torch.utils.data import DataLoader

import gradwire as gw
import gradwire.torch as hvd
from gradwire.accelerate import Accelerator

RANKS = (2, 3)

pytestmark = pytest.mark.usefixtures("no_trainer_before")


class Run:
    def __init__(self, scaler=None, split=False, clip=None, **options):
        self.accelerator = Accelerator(gradient_accumulation_steps=toy.PASSES, **options)
        self.accelerator.scaler = scaler  # Accelerate makes one only on a GPU
        self.model, self.norms = toy.llama(), []
        self.witness, self.clip = toy.Witness(self.model), clip or torch.nn.Module.parameters
        listed = list(self.model.parameters())
        plain = [toy.adamw(part) for part in ((listed[:5], listed[5:]) if split else [listed])]
        schedulers = [toy.schedule(each, gw.size()) for each in plain]
        self.optimizers = [self.accelerator.prepare(each) for each in plain]  # before the model
        _, self.loader, *self.schedulers = self.accelerator.prepare(
            self.model, DataLoader(toy.passages(), toy.BATCH), *schedulers
        )

    def train(self, first=0, end=toy.STEPS):
        accelerator = self.accelerator
        for batch in itertools.islice(self.loader, first * toy.PASSES, end * toy.PASSES):
            with accelerator.accumulate(self.model):
                accelerator.backward(self.model(**batch).loss)
                if accelerator.sync_gradients:
                    norm = accelerator.clip_grad_norm_(self.clip(self.model), toy.LIMIT)
                    self.norms.append(norm.item())
                for optimizer, scheduler in zip(self.optimizers, self.schedulers, strict=True):
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
        return self

    def check(self):
        batches = self.witness.batches()
        expected, norms = toy.trained_alone(toy.llama(0), toy.passages(), batches, self.clip)
        toy.assert_close(self.model, expected)
        assert self.norms == pytest.approx(norms, rel=1e-4)


@pytest.mark.parametrize(
    "options",
    [{}, {"overlap": False}, {"split": True}, {"scaler": torch.amp.GradScaler("cpu")}],
    ids=str,
)
def test_it_equals_one_process_and_clipping_keeps_the_overlap(options):
    run = Run(**options).train()
    assert run.witness.overlaps == (toy.STEPS - 1) * options.get("overlap", True)
    assert run.accelerator.is_main_process == (gw.rank() == 0)
    run.check()


@pytest.mark.filterwarnings("ignore:clip_grad_norm_ waits")
def test_clipping_some_parameters_leaves_the_others_alone():
    Run(clip=lambda model: model.model.layers.parameters()).train().check()


def test_a_gradient_that_no_optimizer_uses_counts_in_the_norm_as_its_average():
    accelerator, model = Accelerator(overlap=False), torch.nn.Linear(1, 1)
    model, _ = accelerator.prepare(model, torch.optim.SGD([model.weight], 0.1))
    accelerator.backward(model(torch.ones(1)).sum() * gw.rank())
    mean = (gw.size() - 1) / 2
    assert accelerator.clip_grad_norm_(model.parameters(), 9) == pytest.approx(2**0.5 * mean)


@pytest.mark.parametrize("options", [{}, {"overlap": False}, {"local_steps": 2}], ids=str)
@pytest.mark.parametrize("second", ["another model", "the same"])
def test_a_clip_holds_through_a_further_pass(options, second):
    accelerator = Accelerator(**options)
    models = [torch.nn.Linear(1, 1, bias=False) for _ in range(2)]
    *models, first, other = accelerator.prepare(
        *models, *(torch.optim.SGD(each.parameters(), 1) for each in models)
    )
    before = models[0].weight.item()
    accelerator.backward(8 * models[0](torch.ones(1)).sum())
    accelerator.clip_grad_norm_(models[0].parameters(), 0.5)
    accelerator.backward(models[second == "another model"](torch.ones(1)).sum())
    first.step()
    other.step()
    assert before - models[0].weight.item() == pytest.approx(0.5 + (second == "the same"), 1e-4)


def test_a_later_optimizer_takes_the_place_of_the_first_in_clipping():
    run = Run(compression="int4").train(end=1)
    run.optimizers = [run.accelerator.prepare(toy.adamw(run.model.parameters()))]
    before = run.witness.overlaps
    assert run.train(1, 4).witness.overlaps >= before + 2


def test_with_no_codec_the_main_rank_may_save_alone(shared_folder):
    run = Run().train(end=1)
    if run.accelerator.is_main_process:
        run.accelerator.save_state(shared_folder)
    gw.barrier()
    resumed = Run()
    resumed.accelerator.load_state(shared_folder)
    toy.assert_same_bits_everywhere(resumed.model, run.model)


@pytest.mark.parametrize("shares", [True, False])
def test_buffers_become_the_first_ranks_unless_that_is_turned_off(shares):
    handler = DistributedDataParallelKwargs(broadcast_buffers=shares)
    accelerator = Accelerator(kwargs_handlers=[handler])
    model = accelerator.prepare(torch.nn.BatchNorm1d(1))
    model.running_mean.fill_(gw.rank())
    accelerator.synchronize()
    assert model.running_mean.item() == (0 if shares else gw.rank())


def test_the_optimizer_from_before_prepare_is_stopped():
    model = torch.nn.Linear(1, 1)
    plain = torch.optim.SGD(model.parameters(), 0.1)
    _prepared = Accelerator(local_steps=2).prepare(model, plain)
    with pytest.raises(gw.StateError, match="step the one that the trainer has prepared"):
        plain.step()


def test_all_passes_but_the_last_send_nothing():
    run = Run(overlap=False).train(end=1)
    before = gw.stats()["bytes_sent"]
    run.accelerator.gradient_state._set_sync_gradients(False)
    with run.accelerator.no_sync(run.model):
        run.accelerator.backward(run.model(**next(iter(run.loader))).loss)
    assert gw.stats()["bytes_sent"] - before < 20_000  # the loader shares its seed


@pytest.mark.parametrize("options", toy.LOSSY, ids=str)
def test_a_resumed_run_has_the_same_bits(shared_folder, options):
    whole = Run(**options).train(end=3)
    whole.accelerator.save_state(shared_folder)
    gw.barrier()
    whole.train(first=3).accelerator.wait_for_everyone()
    resumed = Run(**options)
    resumed.accelerator.load_state(shared_folder)
    resumed.train(first=3).accelerator.wait_for_everyone()
    toy.assert_same_bits_everywhere(resumed.model, whole.model)


def test_metrics_have_each_sample_of_an_uneven_last_batch_once():
    accelerator = Accelerator()
    loader = accelerator.prepare(DataLoader(torch.arange(13), 2))
    gathered = torch.cat([accelerator.gather_for_metrics(batch) for batch in loader])
    assert gathered.tolist() == list(range(13))


def test_an_optimizer_that_was_not_prepared_is_stopped():
    model = Accelerator().prepare(torch.nn.Linear(1, 1))
    with pytest.raises(gw.StateError, match="would train each rank alone"):
        torch.optim.SGD(model.parameters(), 0.1).step()


@pytest.mark.parametrize("has_group", [False, True])
@pytest.mark.skipif(accelerate.__version__.startswith("1.1."), reason="it finds the ranks itself")
def test_the_stock_accelerator_stops_with_the_cure(has_group):
    hvd.init_process_group() if has_group else hvd.init()
    stock, model = accelerate.Accelerator(), torch.nn.Linear(1, 1)
    _, optimizer = stock.prepare(model, torch.optim.SGD(model.parameters(), 1))
    with pytest.raises(gw.StateError, match=r"train alone: import Accelerator from gradwire\."):
        optimizer.step()
    with pytest.raises(gw.StateError, match="set up for 1 of the job's"):
        Accelerator()


def test_the_stock_accelerator_that_knows_the_ranks_trains():
    hvd.init_process_group()
    accelerator, model = accelerate.Accelerator(cpu=True), torch.nn.Linear(1, 1)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 1))
    before = model.module.bias.item()
    accelerator.backward(model(torch.ones(1)).sum() * gw.rank())
    optimizer.step()
    assert model.module.bias.item() == pytest.approx(before - (gw.size() - 1) / 2)


def test_what_would_reduce_in_its_place_is_refused_by_name(monkeypatch):
    hook = DistributedDataParallelKwargs(comm_hook=DDPCommunicationHookType.FP16)
    with pytest.raises(gw.InvalidArgument, match="comm_hook"):
        Accelerator(kwargs_handlers=[hook])
    with pytest.raises(gw.InvalidArgument, match="DeepSpeed"):
        Accelerator(deepspeed_plugin={})
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    with pytest.raises(gw.InvalidArgument, match="FSDP"):
        Accelerator()


def test_options_are_not_lost_on_an_optimizer_that_is_wrapped_already():
    model = torch.nn.Linear(1, 1)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), 1))
    with pytest.raises(gw.InvalidArgument, match="pass a plain one"):
        Accelerator(compression="int4").prepare(model, optimizer)


def test_the_report_is_logged_with_the_scripts_next_values(monkeypatch):
    accelerator, model, logged = Accelerator(), torch.nn.Linear(1, 1), []
    monkeypatch.setattr(accelerate.Accelerator, "log", lambda _, values: logged.append(values))
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
    for step in range(60):
        accelerator.backward(model(torch.ones(1, device=accelerator.device)).sum())
        optimizer.step()
        optimizer.zero_grad()
        if gw.rank() == 0:
            accelerator.log({"step": step})
    reports = [each for each in logged if "gradwire/step_seconds" in each]
    assert len(reports) == (gw.rank() == 0)
