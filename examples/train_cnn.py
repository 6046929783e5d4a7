"""Trains a small convolutional network on a data set in MNIST's format.

mpirun -n 2 --bind-to none python examples/train_cnn.py --compression topk:0.01
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

import gradwire as gw
import gradwire.torch as hvd
import mnist
import training
from bad_data import DataError, exit_on_bad_data

BATCH = 64  # on each rank
SMALLEST_IMAGE = 16  # pixels a side that survive two convolutions and poolings
SGD: dict[str, Any] = {"lr": 0.005, "momentum": 0.9, "weight_decay": 1e-5}

Optimizer = torch.optim.Optimizer | hvd.StoreOptimizer


class Network(nn.Module):
    def __init__(self, height: int, width: int, classes: int) -> None:
        super().__init__()
        rows, columns = (((side - 4) // 2 - 4) // 2 for side in (height, width))
        self.conv1 = nn.Conv2d(1, 20, kernel_size=5)
        self.conv2 = nn.Conv2d(20, 50, kernel_size=5)
        self.dense1 = nn.Linear(50 * rows * columns, 500)
        self.dense2 = nn.Linear(500, classes)

    def forward(self, images: Tensor) -> Tensor:
        x = functional.max_pool2d(self.conv1(images), 2).relu()
        x = functional.max_pool2d(self.conv2(x), 2).relu()
        scores: Tensor = self.dense2(self.dense1(x.flatten(1)).relu())
        return scores


class Images:
    """A split as the network takes it: pixels scaled by the training set's mean and spread."""

    def __init__(self, split: mnist.Split, mean: float, spread: float) -> None:
        self.pixels = torch.tensor(split.images)
        self.labels = torch.tensor(split.labels, dtype=torch.int64)
        self.mean, self.spread = mean, spread

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        # As [batch, height, width, 1] in memory, PyTorch's CPU kernels are at their fastest.
        pixels = self.pixels[indices].unsqueeze(3).permute(0, 3, 1, 2)
        return (pixels - self.mean) / self.spread, self.labels[indices]


def load(folder: Path) -> tuple[Images, Images]:
    train, test = mnist.load(folder)
    if min(train.images.shape[1:]) < SMALLEST_IMAGE:
        raise DataError(
            f"the images in {folder} are {train.images.shape[1:]} pixels, "
            f"and the network needs {SMALLEST_IMAGE} a side"
        )
    sample = train.images[:: 1 + len(train.images) // 5000]
    mean, spread = float(np.mean(sample)), float(np.std(sample)) or 1.0
    return Images(train, mean, spread), Images(test, mean, spread)


def train_epoch(
    model: nn.Module, optimizer: Optimizer, data: Images, order: Tensor, epoch: int
) -> float:
    """Returns the mean loss. Every rank has the same `order`, and takes its own part."""
    share = -(-len(order) // hvd.size())  # equal shares, so that all take as many steps
    mine = order[torch.arange(hvd.rank(), share * hvd.size(), hvd.size()) % len(order)]
    model.train()
    total = torch.zeros(())
    for batch in training.progress(torch.split(mine, BATCH), f"epoch {epoch}"):
        images, labels = data[batch]
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(images), labels)
        torch.autograd.backward(loss)
        optimizer.step()
        total += loss.detach() * len(batch)
    return float(hvd.allreduce(total / share, name="loss"))


@torch.no_grad()
def accuracy(model: nn.Module, data: Images) -> float:
    model.eval()
    correct = torch.zeros((), dtype=torch.int64)
    for batch in torch.split(torch.arange(len(data))[hvd.rank() :: hvd.size()], 256):
        images, labels = data[batch]
        correct += (model(images).argmax(dim=1) == labels).sum()
    return int(hvd.allreduce(correct, name="correct", op=hvd.Sum)) / len(data)


def through_allreduce(model: nn.Module, compression: str) -> Optimizer:
    """Every rank updates its own weights with the average gradient."""
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    sgd = torch.optim.SGD(model.parameters(), **SGD)
    return hvd.DistributedOptimizer(sgd, model.named_parameters(), compression=compression)


def through_store(model: nn.Module, compression: str, steps: int) -> Optimizer:
    """The store's shards hold the weights, and run the optimizer and its schedule."""
    kv = gw.KVStore("sync")
    schedule = {"type": "cosine", "decay_steps": steps, "end_lr": SGD["lr"] / 5}
    kv.set_optimizer("sgd", **SGD, schedule=schedule)
    kv.set_gradient_compression(compression)
    return hvd.StoreOptimizer(kv, model)


def main() -> None:
    parser = training.argument_parser(__doc__, epochs=10)
    parser.add_argument(
        "--data",
        type=Path,
        default=Path("/usr/share/datasets/fashion-mnist"),
        help="a folder with the four IDX files, plain or gzipped (default: %(default)s)",
    )
    parser.add_argument(
        "--mode",
        choices=["allreduce", "store"],
        default="allreduce",
        help="store trains on the parameter server, at a falling rate (default: %(default)s)",
    )
    args = parser.parse_args()
    with exit_on_bad_data():
        train, test = load(args.data)

    hvd.init()
    training.share_the_cores()
    torch.manual_seed(args.seed)
    _, height, width = train.pixels.shape
    model = Network(height, width, classes=max(10, 1 + int(train.labels.max())))
    if args.mode == "store":
        steps = args.epochs * -(-len(train) // (BATCH * hvd.size()))
        optimizer = through_store(model, args.compression, steps)
    else:
        optimizer = through_allreduce(model, args.compression)

    shuffler = torch.Generator().manual_seed(args.seed)
    report = training.Report(args.json)
    for epoch in range(1, args.epochs + 1):
        order = torch.randperm(len(train), generator=shuffler)
        loss = train_epoch(model, optimizer, train, order, epoch)
        report.end_period(f"epoch {epoch}", loss=loss, accuracy=accuracy(model, test))


if __name__ == "__main__":
    main()
