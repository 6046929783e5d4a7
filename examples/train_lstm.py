"""Trains a word-level LSTM language model on a text file, and reports its perplexity.

mpirun -n 2 --bind-to none python examples/train_lstm.py --text book.txt --compression topk:0.01
"""

import math
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

import corpus
import gradwire.torch as hvd
import training
from bad_data import DataError, exit_on_bad_data

BATCH = 20  # streams of text on each rank, if there is enough of it
WINDOW = 35  # words that a gradient flows back through
HELD_OUT = 20  # one passage in this many measures the perplexity
LARGEST_GRADIENT_NORM = 1.0
LEARNING_RATE = 0.005
VOCABULARY, WIDTH = 10000, 128

State = tuple[Tensor, Tensor] | None


class LanguageModel(nn.Module):
    def __init__(self, words: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, width)
        self.lstm = nn.LSTM(width, width)
        self.decoder = nn.Linear(width, words)
        nn.init.uniform_(self.embedding.weight, -0.1, 0.1)
        self.decoder.weight = self.embedding.weight

    def forward(self, words: Tensor, state: State) -> tuple[Tensor, State]:
        features, (hidden, cell) = self.lstm(self.embedding(words), state)
        return self.decoder(features), (hidden.detach(), cell.detach())


def split(ids: list[int]) -> tuple[Tensor, Tensor]:
    """Holds out passages from all over the text, whose end may differ from the rest."""
    passage = max(1, min(1000, len(ids) // HELD_OUT))
    held_out = torch.arange(len(ids)) // passage % HELD_OUT == HELD_OUT - 1
    text = torch.tensor(ids, dtype=torch.int64)
    return text[~held_out], text[held_out]


def windows(text: Tensor) -> list[Tensor]:
    """This rank's batches, [WINDOW + 1, streams] each. Every rank gets as many."""
    streams = max(1, min(BATCH, len(text) // (hvd.size() * WINDOW)))
    length = len(text) // (hvd.size() * streams)
    mine = text[: hvd.size() * streams * length].view(hvd.size(), streams, length)[hvd.rank()].T
    return [mine[start : start + WINDOW + 1] for start in range(0, length - 1, WINDOW)]


def next_word_loss(model: nn.Module, window: Tensor, state: State) -> tuple[Tensor, State]:
    scores, state = model(window[:-1], state)
    return functional.cross_entropy(scores.flatten(0, 1), window[1:].flatten()), state


def mean_over_ranks(losses: list[Tensor], batches: list[Tensor]) -> float:
    words = torch.tensor([len(window) - 1 for window in batches])
    return float(hvd.allreduce((torch.stack(losses) * words).sum() / words.sum(), name="loss"))


def train_epoch(
    model: nn.Module, optimizer: torch.optim.Optimizer, batches: list[Tensor], epoch: int
) -> float:
    model.train()
    state, losses = None, []
    for window in training.progress(batches, f"epoch {epoch}"):
        optimizer.zero_grad()
        loss, state = next_word_loss(model, window, state)
        torch.autograd.backward(loss)
        optimizer.step()
        losses.append(loss.detach())
    return mean_over_ranks(losses, batches)


@torch.no_grad()
def perplexity(model: nn.Module, batches: list[Tensor]) -> float:
    model.eval()
    state, losses = None, []
    for window in batches:
        loss, state = next_word_loss(model, window, state)
        losses.append(loss)
    return math.exp(mean_over_ranks(losses, batches))


def main() -> None:
    parser = training.argument_parser(__doc__, epochs=3)
    parser.add_argument(
        "--text", type=Path, nargs="+", default=[], help="UTF-8 files (default: Debian's fortunes)"
    )
    parser.add_argument(
        "--vocabulary",
        type=training.positive,
        default=VOCABULARY,
        help="default: %(default)s words",
    )
    parser.add_argument(
        "--width", type=training.positive, default=WIDTH, help="default: %(default)s"
    )
    args = parser.parse_args()

    with exit_on_bad_data():
        ids, vocabulary = corpus.number(corpus.read_words(args.text), args.vocabulary)
        hvd.init()
        train, held_out = split(ids)
        if len(held_out) < 2 * hvd.size():
            raise DataError(
                f"the text has {len(ids)} words, and {hvd.size()} ranks need at least "
                f"{2 * HELD_OUT * hvd.size()}"
            )
    if hvd.rank() == 0:
        print(f"{len(ids)} words, a vocabulary of {len(vocabulary)}", flush=True)

    training.share_the_cores()
    torch.manual_seed(args.seed)
    model = LanguageModel(len(vocabulary), args.width)
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    optimizer = hvd.DistributedOptimizer(
        torch.optim.Adam(model.parameters(), lr=LEARNING_RATE),
        model.named_parameters(),
        compression=args.compression,
        max_grad_norm=LARGEST_GRADIENT_NORM,
    )

    train_batches, held_out_batches = windows(train), windows(held_out)
    report = training.Report(args.json)
    for epoch in range(1, args.epochs + 1):
        loss = train_epoch(model, optimizer, train_batches, epoch)
        report.end_period(
            f"epoch {epoch}", loss=loss, perplexity=perplexity(model, held_out_batches)
        )


if __name__ == "__main__":
    main()
