"""gradwire.transformers."""

import copy

import peft
import pytest
import torch
import toy_language as toy
import transformers

import gradwire as gw
import gradwire.torch as hvd
from gradwire.transformers import Trainer

RANKS = (2, 3)

pytestmark = pytest.mark.usefixtures("no_trainer_before")


def arguments(path, **changes):
    settings = {
        "per_device_train_batch_size": toy.BATCH, "per_device_eval_batch_size": toy.BATCH,
        "gradient_accumulation_steps": toy.PASSES, "max_steps": toy.STEPS,
        "max_grad_norm": toy.LIMIT, "learning_rate": toy.RATE, "logging_steps": 1,
        "average_tokens_across_devices": True, "save_strategy": "no", "report_to": [],
        "disable_tqdm": True, "dataloader_pin_memory": False,
    }  # fmt: skip
    return transformers.TrainingArguments(str(path), **settings | changes)


class Sum(torch.nn.Linear):
    """Quick to compile."""

    def __init__(self):
        super().__init__(1, 1)

    def forward(self, input_ids, labels):
        return {"loss": (super().forward(input_ids.float().unsqueeze(-1)) - 1).square().mean()}


def with_lora(model):
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=64, task_type="CAUSAL_LM"))


@pytest.mark.parametrize("way", ["plain", "use_cpu", "checkpointing", "LoRA"])
def test_it_equals_one_process_with_the_loss_scaled_by_tokens(shared_folder, way):
    adapt = with_lora if way == "LoRA" else copy.copy
    model, data = adapt(toy.llama()), toy.passages(ragged=True)
    if way == "checkpointing":
        model.gradient_checkpointing_enable()
    witness, optimizer = toy.Witness(model), toy.adamw(model.parameters())
    trainer = Trainer(
        model,
        arguments(shared_folder, use_cpu=way == "use_cpu"),
        train_dataset=data,
        optimizers=(optimizer, toy.schedule(optimizer)),
    )
    trainer.train()
    expected, norms = toy.trained_alone(adapt(toy.llama(0)), data, witness.batches())
    toy.assert_close(model, expected)
    logged = [line["grad_norm"] for line in trainer.state.log_history[:-1]]
    assert logged == pytest.approx(norms, rel=1e-4)
    assert witness.overlaps == toy.STEPS - 1
    assert trainer.is_world_process_zero() == (gw.rank() == 0)


@pytest.mark.parametrize("options", toy.LOSSY, ids=str)
@pytest.mark.skipif(torch.__version__ < "2.6", reason="no Trainer can load its random state")
def test_a_resumed_run_has_the_same_bits_and_its_model_is_a_plain_one(shared_folder, options):
    def train(checkpoint):
        settings = arguments(shared_folder, save_strategy="steps", save_steps=3)
        trainer = Trainer(toy.llama(), settings, train_dataset=toy.passages(), **options)
        trainer.train(checkpoint)
        gw.barrier()
        return trainer.model

    whole = train(None)
    toy.assert_same_bits_everywhere(train(str(shared_folder / "checkpoint-3")), whole)
    saved = transformers.AutoModelForCausalLM.from_pretrained(shared_folder / "checkpoint-6")
    toy.assert_same_bits_everywhere(saved, whole)
    for file in (shared_folder / "checkpoint-6").iterdir():
        assert b"gradwire." not in file.read_bytes(), f"{file.name} pickles a class of ours"


def test_local_steps_end_in_one_model_and_can_train_again(shared_folder):
    trainer = Trainer(
        toy.llama(), arguments(shared_folder), train_dataset=toy.passages(), local_steps=4
    )
    first, second = (trainer.train().training_loss for _ in range(2))
    assert second < first
    toy.assert_same_bits_everywhere(trainer.model, hvd.broadcast_object(trainer.model))


def test_a_model_that_evaluation_has_compiled_still_trains_together(shared_folder):
    settings, data = arguments(shared_folder, torch_compile_backend="eager"), toy.passages()
    trainer = Trainer(Sum(), settings, train_dataset=data, eval_dataset=data, local_steps=4)
    trainer.evaluate()
    trainer.train()
    assert len(set(hvd.allgather_object(trainer.model.weight.item()))) == 1


def test_evaluation_counts_each_sample_once_and_can_stop_early(shared_folder):
    settings = arguments(
        shared_folder, eval_strategy="steps", eval_steps=1, save_strategy="steps", save_steps=1,
        load_best_model_at_end=True, metric_for_best_model="sum", bf16=True, use_cpu=True,
    )  # fmt: skip
    trainer = Trainer(
        toy.llama(),
        settings,
        train_dataset=toy.passages(),
        eval_dataset=toy.passages(13),
        compute_metrics=lambda result: {"sum": int(result.label_ids[:, 1].sum())},
        callbacks=[transformers.EarlyStoppingCallback(2)],
        compression="int8",
    )
    assert trainer.train().global_step == 3
    assert trainer.evaluate()["eval_sum"] == sum(each["labels"][1] for each in toy.passages(13))
    best = transformers.AutoModelForCausalLM.from_pretrained(shared_folder / "checkpoint-1")
    toy.assert_same_bits_everywhere(trainer.model, best)


def test_the_stock_trainer_trains_together_once_ours_is_imported(shared_folder):
    trainer = transformers.Trainer(
        toy.llama(), arguments(shared_folder), train_dataset=toy.passages()
    )
    trainer.train()
    toy.assert_same_bits_everywhere(trainer.model, hvd.broadcast_object(trainer.model))


@pytest.mark.parametrize(
    ("setting", "name"),
    [({"deepspeed": "ds.json"}, "DeepSpeed"), ({"fsdp": "full_shard"}, "FSDP"),
     ({"optim": "galore_adamw_layerwise"}, "galore_adamw_layerwise")],
)  # fmt: skip
def test_what_it_cannot_honour_is_refused_by_name(shared_folder, setting, name):
    with pytest.raises(gw.InvalidArgument, match=name):
        Trainer(toy.llama(), arguments(shared_folder, **setting))


def test_the_report_is_logged_among_the_losses(shared_folder):
    data = [{"input_ids": torch.tensor([gw.rank()]), "labels": torch.zeros(1)}] * 60
    settings = arguments(
        shared_folder, max_steps=60, logging_steps=10, gradient_accumulation_steps=1
    )
    trainer = Trainer(Sum(), settings, train_dataset=data)
    trainer.train()
    (entry,) = [each for each in trainer.state.log_history if "gradwire/steps" in each]
    assert entry["loss"] > 0 and entry["gradwire/step_seconds"] > 0
    assert trainer.report().bytes_sent > 0
