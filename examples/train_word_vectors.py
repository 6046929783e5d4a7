"""Learns word vectors from text, in tables that are spread over the ranks.

mpirun -n 2 --bind-to none python examples/train_word_vectors.py --text book.txt --near king three

The model is word2vec's continuous bag of words with negative sampling: the mean vector of a word's
neighbours must tell that word from random ones.
"""

import sys
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

import corpus
import gradwire as gw
import gradwire.torch as hvd
import training
from bad_data import exit_on_bad_data

BATCH = 1024  # on each rank
REACH = 3  # the neighbours on each side
NEGATIVES = 5


class Batch(NamedTuple):
    neighbours: Tensor
    candidates: Tensor  # the true word, then the random ones


class Model(nn.Module):
    def __init__(self, kv: gw.KVStore, words: int, width: int, seed: int) -> None:
        super().__init__()
        self.inputs = hvd.ShardedEmbeddingBag(
            kv, "inputs", words, width, mode="mean", init="normal:0.1", seed=seed
        )
        self.outputs = hvd.ShardedEmbedding(kv, "outputs", words, width, init="zeros")

    def prefetch(self, batch: Batch) -> None:
        self.inputs.prefetch(batch.neighbours)
        self.outputs.prefetch(batch.candidates)

    def forward(self, batch: Batch) -> Tensor:
        context = self.inputs(batch.neighbours).unsqueeze(1)
        scores = (self.outputs(batch.candidates) * context).sum(dim=2)
        is_true = (torch.arange(1 + NEGATIVES) == 0).float().expand_as(scores)
        return functional.binary_cross_entropy_with_logits(scores, is_true) * (1 + NEGATIVES)


def draw_batches(text: Tensor, counts: Tensor) -> list[Batch]:
    """This rank's windows of the text, shuffled. Every rank gets equally many."""
    windows = text.unfold(0, 2 * REACH + 1, 1)
    share = len(windows) // hvd.size()
    mine = windows[hvd.rank() * share + torch.randperm(share)]
    negatives = torch.multinomial(counts**0.75, share * NEGATIVES, replacement=True)
    neighbours = torch.cat([mine[:, :REACH], mine[:, REACH + 1 :]], dim=1)
    candidates = torch.cat([mine[:, REACH : REACH + 1], negatives.view(share, -1)], dim=1)
    return list(map(Batch, torch.split(neighbours, BATCH), torch.split(candidates, BATCH)))


def print_nearest(vectors: Tensor, vocabulary: list[str], words: list[str]) -> None:
    directions = functional.normalize(vectors - vectors.mean(dim=0))
    for word in words:
        if word not in vocabulary:
            print(f"{word}: not in the vocabulary")
            continue
        order = (directions @ directions[vocabulary.index(word)]).argsort(descending=True)
        print(f"{word}: {' '.join(vocabulary[index] for index in order[1:9])}")


def main() -> None:
    parser = training.argument_parser(__doc__, epochs=5)
    parser.add_argument(
        "--text", type=Path, nargs="+", default=[], help="text files (default: Debian's fortunes)"
    )
    parser.add_argument("--words", type=training.positive, default=10_000, help="in the vocabulary")
    parser.add_argument("--width", type=training.positive, default=64, help="of a vector")
    parser.add_argument("--near", nargs="+", default=["three", "man", "would"], metavar="WORD")
    parser.add_argument("--output", type=Path, help="write the vectors here, in word2vec's format")
    args = parser.parse_args()
    if gw.parse_compression(args.compression) is not None:
        parser.error("--compression applies to dense gradients, and this model has only tables")
    with exit_on_bad_data():
        ids, vocabulary = corpus.number(corpus.read_words(args.text), args.words)

    hvd.init()
    if len(ids) < 2 * REACH + hvd.size():
        sys.exit(f"error: a text of {len(ids)} words is too short for {hvd.size()} ranks")
    training.share_the_cores()
    torch.manual_seed(args.seed + hvd.rank())
    text = torch.tensor(ids)
    counts = text.bincount(minlength=len(vocabulary)).float()

    with gw.KVStore("sync") as kv:
        kv.set_optimizer("adagrad", lr=0.2)
        model = Model(kv, len(vocabulary), args.width, args.seed)
        optimizer = hvd.StoreOptimizer(kv, model)
        report = training.Report(args.json)
        for epoch in range(1, args.epochs + 1):
            batches = draw_batches(text, counts)
            total = torch.zeros(())
            for step in training.progress(range(len(batches)), f"epoch {epoch}"):
                optimizer.zero_grad()
                loss = model(batches[step])
                if step + 1 < len(batches):
                    model.prefetch(batches[step + 1])
                torch.autograd.backward(loss)
                optimizer.step()
                total += loss.detach()
            report.end_period(
                f"epoch {epoch}", loss=float(hvd.allreduce(total / len(batches), name="loss"))
            )
        if hvd.rank() != 0:
            return  # this rank's shard goes on serving
        vectors = torch.from_numpy(kv.pull("inputs"))

    print_nearest(vectors, vocabulary, [word.lower() for word in args.near])
    if args.output is not None:
        with exit_on_bad_data(), args.output.open("w", encoding="utf-8") as file:
            print(*vectors.shape, file=file)
            for word, vector in zip(vocabulary, vectors.tolist(), strict=True):
                print(word, *(f"{value:.5f}" for value in vector), file=file)


if __name__ == "__main__":
    main()
