"""A small real Llama, its data, and what one process makes of the batches that the ranks saw."""

import copy

import torch
import transformers

import gradwire as gw
import gradwire.torch as hvd

BATCH, PASSES, STEPS, TOKENS = 2, 2, 6, 12
LIMIT, RATE = 0.5, 1e-2


def llama(seed=None):
    """With tied weights and a frozen one. By default each rank's are different."""
    torch.manual_seed(gw.rank() if seed is None else seed)
    config = transformers.LlamaConfig(
        vocab_size=80, hidden_size=64, intermediate_size=96, num_hidden_layers=2,
        num_attention_heads=2, tie_word_embeddings=True, use_cache=False,
    )  # fmt: skip
    model = transformers.LlamaForCausalLM(config)
    model.model.norm.weight.requires_grad_(False)
    return model


def adamw(parameters):
    """Its epsilon keeps rounding errors small."""
    return torch.optim.AdamW([p for p in parameters if p.requires_grad], RATE, eps=1e-3)


def schedule(optimizer, calls_a_step=1):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 1 - n / calls_a_step / STEPS / 2)


def passages(count=None, *, ragged=False):
    """By default, enough for the steps. Each begins with its number."""
    count = count or BATCH * PASSES * STEPS * gw.size()
    ids = torch.randint(80, (count, TOKENS), generator=torch.Generator().manual_seed(1))
    ids[:, 0] = torch.arange(count)
    kept = TOKENS - torch.arange(count) % 7 * ragged
    labels = ids.masked_fill(torch.arange(TOKENS) >= kept[:, None], -100)
    labels[:, 0] = -100  # nothing predicts it, yet some versions of the Trainer would count it
    return [{"input_ids": one, "labels": other} for one, other in zip(ids, labels, strict=True)]


class Witness:
    """Notes which passages a model trains on, and whether updates were pending as it began."""

    def __init__(self, model):
        self.numbers, self.overlaps = [], 0
        self._last = [each for each in model.parameters() if each.requires_grad][-1]
        model.register_forward_pre_hook(self._note, with_kwargs=True, prepend=True)

    def _note(self, model, args, inputs):
        if model.training:
            self.numbers += inputs["input_ids"][:, 0].tolist()
            self.overlaps += type(self._last) is not torch.nn.Parameter

    def batches(self):
        """Each step's passages, of all ranks. Every passage is in one."""
        ranks = torch.tensor(hvd.allgather_object(self.numbers))
        assert sorted(ranks.flatten().tolist()) == list(range(len(passages())))
        return ranks.view(gw.size(), STEPS, -1).transpose(0, 1).flatten(1).tolist()


def trained_alone(model, data, batches, clip=None):
    """Returns a trained copy of the model, and the norms before clipping."""
    model, norms = copy.deepcopy(model), []
    optimizer = adamw(model.parameters())
    scheduler = schedule(optimizer)
    for numbers in batches:
        optimizer.zero_grad()
        model(**torch.utils.data.default_collate([data[n] for n in numbers])).loss.backward()
        clipped = clip(model) if clip else model.parameters()
        norms.append(torch.nn.utils.clip_grad_norm_(clipped, LIMIT).item())
        optimizer.step()
        scheduler.step()
    assert max(norms) > LIMIT
    return model, norms


def assert_close(model, expected):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=2e-5)


def assert_same_bits_everywhere(model, expected):
    for state in hvd.allgather_object(model.state_dict()):
        torch.testing.assert_close(state, expected.state_dict(), rtol=0, atol=0)


#: The options under which each rank has state of its own.
LOSSY = [{"compression": "int4"}, {"compression": "int4", "local_steps": 2}]
