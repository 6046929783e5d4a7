"""The model, its data, and the calls of a loop that are plain PyTorch with or without gradwire.

The loss is linear in the weights, so a gradient is its batch's data. Those lie on a grid on which
sums, and averages over two or three ranks, are exact even in bfloat16. A codec therefore decides
here as it does in the reference. Stale weights show in the forward pass's outputs.
"""

import copy
import functools
import zlib

import torch
from torch import nn

from loops.generator import Setup

GRID = 3 / 32
# "large" is above the size up to which gradients are packed together.
SHAPES = {"bias": (3,), "small": (2, 4), "large": (66, 64), "tied": (5,), "table": (6, 2)}
RATE = 0.25
MAX_NORM = 0.125


@functools.cache
def numbers(shape, *key):
    generator = torch.Generator().manual_seed(zlib.crc32(repr(key).encode()))
    return torch.randint(-4, 5, shape, generator=generator) * GRID


def includes(ranks: str, rank: int) -> bool:
    return ranks in ("every rank", f"rank {rank}")


def rule_of(setup: Setup) -> tuple[str, dict]:
    """The optimizer's name in the store, and its options there and in torch.optim."""
    is_dense = "table" not in setup.parts  # sparse gradients allow no Adam and no weight decay
    if setup.rule == "adamw" and is_dense:
        return "adamw", {"lr": RATE, "weight_decay": 0.125}
    if setup.rule == "momentum":
        return "sgd", {"lr": RATE, "momentum": 0.5, "weight_decay": 0.125 * is_dense}
    return ("sgd" if setup.rule == "sgd" else "adagrad"), {"lr": RATE}


def plain_optimizer(setup: Setup, model: nn.Module) -> torch.optim.Optimizer:
    name, options = rule_of(setup)
    classes = {"sgd": torch.optim.SGD, "adagrad": torch.optim.Adagrad, "adamw": torch.optim.AdamW}
    return classes[name](model.parameters(), **options)


class Dot(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = weight

    def forward(self, data, _turn):
        return (self.weight.float() * data).sum()


class Lookup(nn.Embedding):
    def __init__(self, weight):
        super().__init__(*weight.shape, sparse=True, _weight=weight)

    def forward(self, data, turn):
        return (super().forward(torch.tensor([turn % 6, 2 * turn % 6])) * data[:2]).sum()


class Model(nn.ModuleDict):
    def __init__(self, parts, seed):
        super().__init__()
        for part in ("bias", *parts):
            weight = nn.Parameter(numbers(SHAPES[part], "weights", part, seed).clone())
            self[part] = (Lookup if part == "table" else Dot)(weight)
        if "tied" in parts:
            self["twin"] = Dot(self["tied"].weight)

    def forward(self, batch, rank, unused=None):
        """Each module's term of the loss."""
        left_out = unused[0] if unused and includes(unused[1], rank) else None
        return {
            name: module(numbers(SHAPES[part], name, batch, rank), batch + rank)
            for name, module in self.items()
            if (part := "tied" if name == "twin" else name) != left_out
        }


def loss_of(terms, rank, overflow):
    infinite = overflow[0] if overflow and overflow[1] == rank else None
    return sum(term * torch.inf if name == infinite else term for name, term in terms.items())


def copied(tensors):
    return {name: tensor.detach().to_dense().clone() for name, tensor in tensors.items()}


class Training:
    """A call that reads something returns it, as tensors by name, to be compared."""

    def __init__(self, setup: Setup, rank: int, size: int):
        self.setup, self.rank, self.size = setup, rank, size
        self.checkpoint = None

    def build(self, seed):
        self.model = Model(self.setup.parts, seed)
        self.alias = self.model.state_dict()  # as a moving average of the weights might keep it
        self.optimizer = self.make_optimizer()

    def make_optimizer(self):
        return plain_optimizer(self.setup, self.model)

    def codec_of(self, name):
        return None if name.startswith("table") else self.setup.compression

    def zero_grad(self, of="optimizer"):
        getattr(self, of).zero_grad(set_to_none=self.setup.set_to_none)

    def freeze(self, part):
        self.model[part].requires_grad_(False)

    def unfreeze(self):
        self.model.requires_grad_(True)

    def cast(self, part, to):
        self.model[part].to(getattr(torch, to))

    def replace(self, part):
        old = self.model[part].weight
        new = nn.Parameter(old.detach() + 1)
        for module in self.model.values():
            if module.weight is old:
                module.weight = new
        if isinstance(self.optimizer, torch.optim.Optimizer):
            listed = self.optimizer.param_groups[0]["params"]
            listed[[each is old for each in listed].index(True)] = new
            self.optimizer.state.pop(old, None)
            # Adagrad makes its state only when it is built.
            self.optimizer.state.update(plain_optimizer(self.setup, self.model[part]).state)

    def load_weights(self, seed):
        self.model.load_state_dict(Model(self.setup.parts, seed).state_dict())

    def shift_weights(self):
        for parameter in self.model.parameters():
            parameter.data.add_(0.5)

    def step_with_closure(self, **options):
        outputs = {}

        def closure():
            outputs.update(self.backward(**options) or {})

        self.step(closure)
        return outputs or None

    def halve_rate(self):
        self.optimizer.param_groups[0]["lr"] /= 2

    def clip(self):
        dense = [p for name, p in self.model.named_parameters() if not name.startswith("table")]
        return {"norm": nn.utils.clip_grad_norm_(dense, MAX_NORM).detach()}

    def replace_gradients(self):
        for parameter in self.model.parameters():
            if parameter.grad is not None:
                parameter.grad = parameter.grad * 0.5

    def read_weights(self):
        return copied(self.model.state_dict())

    def read_copy(self):
        return copied(copy.deepcopy(self.model).state_dict())

    def read_slope(self):
        """A gradient that is only looked at, and so concerns neither the ranks nor the step."""
        weight = self.model["bias"].weight
        return {"slope": torch.autograd.grad(weight.square().sum(), weight)[0]}

    def read_alias(self):
        return copied(self.alias)

    def read_gradients(self, on="every rank"):
        if not includes(on, self.rank):
            return None
        named = self.model.named_parameters()
        gradients = copied({name: p.grad for name, p in named if p.grad is not None})
        if self.setup.through == "StoreOptimizer":  # which shows zeros where no rank has a gradient
            return {name: each for name, each in gradients.items() if each.any()}
        return gradients
