"""The training time until the examples' models are good enough. Evaluation is not timed."""

import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from contest import Contender, Row, in_turn
from entrants import Entrant
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer

import gradwire as gw

sys.path.append(str(Path(__file__).resolve().parents[2] / "examples"))
import corpus
import train_cnn
import train_lstm

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


@dataclass(frozen=True)
class Task:
    build: Callable[[], tuple[nn.Module, Optimizer]]
    #: Endless: the loss of each of this rank's batches, computed when it is asked for.
    losses: Callable[[nn.Module], Iterator[Tensor]]
    evaluate: Callable[[nn.Module], float]
    reaches: Callable[[float], bool]
    steps_a_turn: int
    most_turns: int
    largest_norm: float | None = None


def cnn(seed: int, accuracy: float) -> Task:
    train, test = train_cnn.load(FASHION_MNIST)

    def build() -> tuple[nn.Module, Optimizer]:
        model = train_cnn.Network(28, 28, classes=10)
        return model, torch.optim.SGD(model.parameters(), **train_cnn.SGD)

    def losses(model: nn.Module) -> Iterator[Tensor]:
        shuffler = torch.Generator().manual_seed(seed)
        whole = len(train) - len(train) % (train_cnn.BATCH * gw.size())
        while True:
            order = torch.randperm(len(train), generator=shuffler)[:whole]
            for batch in order.view(-1, gw.size(), train_cnn.BATCH)[:, gw.rank()]:
                images, labels = train[batch]
                yield functional.cross_entropy(model(images), labels)

    return Task(
        build, losses, lambda model: train_cnn.accuracy(model, test), accuracy.__le__, 50, 80
    )


def lstm(_seed: int, perplexity: float) -> Task:
    ids, vocabulary = corpus.number(corpus.read_words([]), train_lstm.VOCABULARY)
    train, held_out = map(train_lstm.windows, train_lstm.split(ids))

    def build() -> tuple[nn.Module, Optimizer]:
        model = train_lstm.LanguageModel(len(vocabulary), train_lstm.WIDTH)
        return model, torch.optim.Adam(model.parameters(), train_lstm.LEARNING_RATE)

    def losses(model: nn.Module) -> Iterator[Tensor]:
        while True:
            state = None
            for window in train:
                loss, state = train_lstm.next_word_loss(model, window, state)
                yield loss

    def evaluate(model: nn.Module) -> float:
        return train_lstm.perplexity(model, held_out)

    return Task(
        build, losses, evaluate, perplexity.__ge__, 20, 30, train_lstm.LARGEST_GRADIENT_NORM
    )


class _Learner(Contender):
    def __init__(self, task: Task, entrant: Entrant, seed: int) -> None:
        super().__init__(entrant.name, self._train, least_share=entrant.least_share)
        self.calls = task.steps_a_turn
        torch.manual_seed(seed)
        self.model, optimizer = task.build()
        wrapped, self._optimizer = entrant.distribute(self.model, optimizer, task.largest_norm)
        self._losses = task.losses(wrapped)
        self._steps = itertools.count(1)
        self.qualities: list[float] = []

    def _train(self) -> None:
        optimizer = self._optimizer
        optimizer.zero_grad()
        torch.autograd.backward(next(self._losses))
        optimizer.step()
        if next(self._steps) % self.calls == 0:  # a turn pays for all its updates
            getattr(optimizer, "finish_updates", lambda: None)()


def measure(task: Task, entrants: Sequence[Entrant], seed: int) -> Row:
    """All start from the same weights and see the same batches, a few dozen in each turn."""
    learners = [_Learner(task, entrant, seed) for entrant in entrants]
    for number in range(task.most_turns):
        for learner in in_turn(learners, number):
            if learner.qualities and task.reaches(learner.qualities[-1]):
                continue
            learner.take_turn(1)
            learner.qualities.append(task.evaluate(learner.model))
            learner.model.train()
            if gw.rank() == 0:
                steps = len(learner.qualities) * learner.calls
                print(f"{learner.name}: {learner.qualities[-1]:.4g} at step {steps}", flush=True)
    dense_bytes = sum(parameter.nbytes for parameter in learners[0].model.parameters())
    results = [
        learner.result(dense_bytes)
        | {"qualities": learner.qualities, "reached": task.reaches(learner.qualities[-1])}
        for learner in learners
    ]
    return {"seed": seed, "steps_a_turn": task.steps_a_turn, "contenders": results}
