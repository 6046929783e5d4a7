"""The models that the comparison trains. Each returns its own loss, on a batch that it holds.

A model with a `max_grad_norm` is clipped to it.
Horovod's ranks import this too, under Python 3.9.
"""

from __future__ import annotations

import csv
import functools
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

PROFILES = Path(__file__).resolve().parents[1] / "profiles"
STANDARD_ELEMENTS = 15e6
STANDARD_SECONDS = 0.502
LEARNING_RATE = 1e-4
GPT2_WORDS, TOUCHED_SHARE = 50257, 0.04


class Stream:
    """Stands for a GPU: it works through its queue while the host goes on, as in gradwire-bench.

    A layer starts once the host has reached it. The whole backward pass is queued at once, and the
    host sees each gradient when its time has come.
    """

    def __init__(self) -> None:
        self._free_at = 0.0

    def forward(self, seconds: float) -> None:
        self._free_at = max(self._free_at, time.perf_counter()) + seconds

    def backward(self, seconds: float) -> None:
        self._free_at += seconds
        if (ahead := self._free_at - time.perf_counter()) > 0:
            time.sleep(ahead)


class Host:
    """Stands for a CPU: the host itself is busy with each layer, so its other work adds on."""

    def __init__(self) -> None:
        self._lateness = 0.0

    def forward(self, seconds: float) -> None:
        # A sleep ends late, and hundreds of them would add up: the next one makes up for it.
        deadline = time.perf_counter() + seconds - self._lateness
        if seconds > self._lateness:
            time.sleep(seconds - self._lateness)
        self._lateness = time.perf_counter() - deadline

    backward = forward


class _Layer(nn.Module):
    def __init__(
        self, device: Stream | Host, elements: int, forward_seconds: float, rows: int = 0
    ) -> None:
        super().__init__()
        rows = rows or math.isqrt(
            elements
        )  # PowerSGD compresses only matrices, and square ones best
        self.weight = nn.Parameter(torch.zeros(rows, round(elements / rows)))
        self.device, self.forward_seconds = device, forward_seconds
        # Reused from step to step, as a GPU's caching allocator would. It is an array here, since
        # a real layer's gradient shares its memory with no other tensor.
        self.gradient = torch.randn(self.weight.shape).numpy()

    def forward(self, x: Tensor) -> Any:
        # view_as() is a real use of the weight, so the layer cannot start before its update.
        return _Wait.apply(x, self.weight.view_as(self.weight), self)


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, layer: _Layer) -> Tensor:
        ctx.layer = layer
        layer.device.forward(layer.forward_seconds)
        return x.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        ctx.layer.device.backward(2 * ctx.layer.forward_seconds)
        ctx.layer.gradient.flat[0] += 0.01  # once clipped in place, it would stay within the limit
        return upstream, torch.from_numpy(ctx.layer.gradient), None


class Replay(nn.Module):
    """The standard replay of a profile: its tensors and their times, with no arithmetic."""

    def __init__(
        self, profile: str, make_device: type[Stream | Host], max_grad_norm: float | None = None
    ) -> None:
        super().__init__()
        self.max_grad_norm = max_grad_norm
        with (PROFILES / f"{profile}.csv").open() as file:
            rows = [(int(r["elements"]), int(r["forward_macs"])) for r in csv.DictReader(file)]
        size_scale = STANDARD_ELEMENTS / sum(elements for elements, _ in rows)
        time_scale = STANDARD_SECONDS / 3 / sum(macs for _, macs in rows)
        device = make_device()
        self.layers = nn.Sequential(
            *(_Layer(device, max(round(n * size_scale), 1), macs * time_scale) for n, macs in rows)
        )

    def forward(self) -> Any:
        return self.layers(torch.zeros(()))


class TiedReplay(Replay):
    """GPT-2's, clipped. Its first tensor is a table that is looked up, and is the head too."""

    def __init__(self) -> None:
        super().__init__("gpt2", Stream, max_grad_norm=1.0)
        table, *rest = cast("list[_Layer]", self.layers)
        # The profile counts the head's time with its last tensor.
        seconds, rest[-1].forward_seconds = rest[-1].forward_seconds, table.forward_seconds
        self.head = _Layer(table.device, table.weight.numel(), seconds, GPT2_WORDS)
        self.layers = nn.Sequential(*rest)
        self.ids = torch.randperm(GPT2_WORDS)[: round(TOUCHED_SHARE * GPT2_WORDS)]

    def forward(self) -> Any:
        return self.head(self.layers(nn.functional.embedding(self.ids, self.head.weight).sum()))


class Table(nn.Embedding):
    """An untied table of 50,000 x 256, of which a rank looks up 2,048 rows."""

    def __init__(self) -> None:
        super().__init__(50_000, 256)
        self.ids = torch.randperm(self.num_embeddings)[:2048]

    def forward(self) -> Tensor:  # type: ignore[override]
        return super().forward(self.ids).square().mean()


class Classifier(nn.Module):
    """A network with one random batch, and its cross-entropy."""

    def __init__(self, network: nn.Module, inputs: Tensor, labels: Tensor) -> None:
        super().__init__()
        self.network, self.inputs, self.labels = network, inputs, labels

    def forward(self) -> Tensor:
        return nn.functional.cross_entropy(self.network(self.inputs).flatten(0, -2), self.labels)


def tiny_tensors() -> nn.Module:
    """400 tensors of 16 or 256 elements."""
    network = nn.Sequential(*(nn.Linear(16, 16) for _ in range(200)))
    for name, parameter in network.named_parameters():
        if name.endswith("weight"):  # or the gradients would vanish into slow subnormal numbers
            nn.init.orthogonal_(parameter)
    return Classifier(network, torch.randn(4, 16), torch.randint(16, (4,)))


def cnn() -> nn.Module:
    """The network of examples/train_cnn.py, on 64 images."""
    network = nn.Sequential(
        *(nn.Conv2d(1, 20, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(20, 50, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(800, 500), nn.ReLU(), nn.Linear(500, 10)),
    )
    return Classifier(network, torch.randn(64, 1, 28, 28), torch.randint(10, (64,)))


def transformer() -> nn.Module:
    """Four of torch.nn's encoder layers of width 256, on 4 sequences of 64 tokens."""
    layer = nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.0, batch_first=True)
    network = nn.Sequential(
        nn.Embedding(1000, 256), nn.TransformerEncoder(layer, 4), nn.Linear(256, 1000)
    )
    return Classifier(network, torch.randint(1000, (4, 64)), torch.randint(1000, (4 * 64,)))


def distilgpt2() -> nn.Module:
    import fine_tuning  # the only one that needs transformers, and a download

    return fine_tuning.FineTune()


def gpt() -> nn.Module:
    import language

    return language.OnOneBatch(language.gpt())


MODELS: dict[str, Callable[[], nn.Module]] = {
    "tiny-tensors": tiny_tensors,
    "cnn": cnn,
    "transformer": transformer,
    "table": Table,
    "gpt": gpt,
    "distilgpt2": distilgpt2,
    "clipped-replay-vgg19": functools.partial(Replay, "vgg19", Stream, 1.0),
    "clipped-replay-resnet50": functools.partial(Replay, "resnet50", Stream, 1.0),
    "clipped-replay-gpt2": TiedReplay,
    **{
        f"{kind}-{profile}": functools.partial(Replay, profile, device)
        for kind, device in (("replay", Stream), ("host-replay", Host))
        for profile in ("vgg19", "resnet50", "gpt2")
    },
}


def least_bytes(model: nn.Module) -> int:
    """What a step must average. Of a table that is only looked up, that is some rows at most."""
    if isinstance(model, Table):
        return model.weight[model.ids].nbytes
    others = [module for module in model.modules() if not isinstance(module, nn.Embedding)]
    return sum(
        {id(p): p.nbytes for each in others for p in each.parameters(recurse=False)}.values()
    )


def fresh(name: str, rank: int) -> tuple[nn.Module, torch.optim.Optimizer]:
    """A model with rank 0's weights and this rank's own batch, and its optimizer."""
    torch.manual_seed(0)
    weights = MODELS[name]().state_dict()
    torch.manual_seed(rank)
    model = MODELS[name]()
    model.load_state_dict(weights)
    sgd = functools.partial(torch.optim.SGD, model.parameters(), LEARNING_RATE)
    return model, getattr(model, "make_optimizer", sgd)()
