"""Small models, data that differs by rank and step, and the one-process result to compare with."""

import copy

import torch
from torch import nn

import gradwire.torch as hvd

BATCH = 4
LARGE = 5000  # elements of a gradient that travels alone


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def built(factory, *args):
    """The same model on every rank."""
    torch.manual_seed(0)
    return factory(*args)


def mlp():
    """Its middle weight travels alone, and the rest in a pack."""
    return nn.Sequential(
        nn.Linear(8, 80), nn.Tanh(), nn.Linear(80, 80), nn.Tanh(), nn.Linear(80, 2)
    )


class Branches(nn.Module):
    """A trunk, and a small and a large branch that a forward pass may leave out."""

    def __init__(self):
        super().__init__()
        self.trunk = nn.Linear(8, 80)
        self.small = nn.Linear(80, 2)
        self.large = nn.Linear(80, 80)

    def forward(self, x, use=("small", "large")):
        hidden = self.trunk(x).tanh()
        return sum((getattr(self, name)(hidden)[:, :2] for name in use), hidden[:, :2])


class Transformer(nn.Module):
    """torch.nn's encoder between an embedding and a head that is tied to it."""

    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(48, 4, 96, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)
        self.head = nn.Linear(48, 100, bias=False)
        self.embedding = nn.Embedding(100, 48)
        self.embedding.weight = self.head.weight

    def forward(self, x):
        return self.head(self.encoder(self.embedding((x.abs() * 30).long() % 100)))


class Weights(nn.Module):
    """Vectors of zeros. The gradient of `model(g)` is g in every element."""

    def __init__(self, *sizes):
        super().__init__()
        self.all = nn.ParameterList(torch.zeros(size) for size in sizes)

    def forward(self, gradient):
        return sum((each.float() * gradient).sum() for each in self.all)

    def values(self):
        """The one value that all elements of each vector have."""
        return [each.unique().item() for each in self.all]


def unit_sgd(parameters):
    return torch.optim.SGD(parameters, lr=1)


def take_step(model, optimizer, gradient):
    optimizer.zero_grad()
    model(gradient).backward()
    optimizer.step()


def inputs(step, rank=None):
    rank = hvd.rank() if rank is None else rank
    return torch.randn(BATCH, 8, generator=seeded(1000 * step + rank))


def loss_of(model, step, rank=None, **keywords):
    return (model(inputs(step, rank), **keywords) - 0.5).square().mean()


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9, weight_decay=0.01)


def adam(parameters):
    return torch.optim.Adam(parameters, lr=0.01)


def distributed(model, make=sgd, *, overlap=False, **options):
    return hvd.DistributedOptimizer(
        make(model.parameters()),
        model.named_parameters(),
        overlap_forward=model if overlap else None,
        **options,
    )


def train(model, optimizer, steps=range(4), loss=loss_of):
    for step in steps:
        optimizer.zero_grad()
        loss(model, step).backward()
        optimizer.step()
    return model


def trained_alone(model, make=sgd, steps=range(4), loss=loss_of, ranks=None):
    """A copy of the model, trained by one process on the mean of the ranks' losses."""
    ranks = range(hvd.size()) if ranks is None else ranks
    alone = copy.deepcopy(model)

    def joined(model, step):
        return sum(loss(model, step, rank) for rank in ranks) / len(ranks)

    return train(alone, make(alone.parameters()), steps, joined)


def assert_close(model, expected):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=1e-4, atol=1e-5)


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_same_on_all_ranks(value):
    for other in hvd.allgather_object(value):
        assert_same_bits(value, other)
