"""Scores the model of train_text_classifier.py on texts that it has not seen, with no gradwire.

python examples/classify_text.py model.pt
"""

import argparse
import hashlib
import re
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

import corpus
from bad_data import exit_on_bad_data

#: Each feature, and how far apart the two words are that make one of its ids.
GAPS = {"words": 0, "pairs": 1, "skips": 2}
TOPICS = ("computers", "food", "law", "linux", "love", "politics", "science", "sports", "startrek")
HELD_OUT = 5  # one text in so many


class Text(NamedTuple):
    ids: dict[str, Tensor]
    label: int


def add_text_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--text",
        type=Path,
        nargs="+",
        default=[corpus.FORTUNES / topic for topic in TOPICS],
        help="a file for each label, with a line of %% between its texts, or else one a line "
        "(default: some of Debian's fortunes)",
    )


def _hashes(words: Sequence[str], gap: int) -> Tensor:
    pairs = (f"{left} {right}".encode() for left, right in zip(words, words[gap:], strict=False))
    digests = (hashlib.blake2b(pair, digest_size=8).digest() for pair in pairs)
    return torch.tensor(
        [int.from_bytes(each, "little", signed=True) for each in digests], dtype=torch.int64
    )


def read_labelled(files: Sequence[Path]) -> tuple[list[str], list[Text], list[Text]]:
    """The labels, the texts to train on, and those held out."""
    texts = []
    for label, file in enumerate(files):
        with exit_on_bad_data():
            content = corpus.read_text([file])
        parts = re.split(r"(?m)^%$" if re.search(r"(?m)^%$", content) else "\n", content)
        for words in filter(None, map(corpus.split_words, parts)):
            texts.append(Text({name: _hashes(words, gap) for name, gap in GAPS.items()}, label))
    if len(files) < 2 or len(texts) < HELD_OUT:
        sys.exit(f"error: give two files or more, with {HELD_OUT} texts or more in all")
    trained_on = [text for index, text in enumerate(texts) if index % HELD_OUT]
    return [file.name for file in files], trained_on, texts[::HELD_OUT]


def as_batch(texts: Sequence[Text]) -> tuple[dict[str, Tensor], dict[str, Tensor], Tensor]:
    """Each feature's ids and the offsets of its bags, and the labels."""
    ids, offsets = {}, {}
    for name in GAPS:
        bags = [text.ids[name] for text in texts]
        ids[name] = torch.cat(bags)
        offsets[name] = torch.tensor([0, *map(len, bags[:-1])]).cumsum(0)
    return ids, offsets, torch.tensor([text.label for text in texts])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a pickle, so only one that you trust")
    add_text_option(parser)
    args = parser.parse_args()
    labels, _, texts = read_labelled(args.text)
    with exit_on_bad_data():
        tables, head, trained_labels = torch.load(args.model, weights_only=False)
    if labels != trained_labels:
        sys.exit(f"error: the model tells {trained_labels} apart: name those files with --text")
    ids, offsets, wanted = as_batch(texts)
    with torch.no_grad():
        right = head(sum(tables(ids, offsets).values())).argmax(dim=1) == wanted
    commonest = max(Counter(wanted.tolist()).values()) / len(texts)
    print(f"accuracy {right.float().mean():.1%} on {len(texts)} held-out texts")
    print(f"the commonest label alone would give {commonest:.1%}")


if __name__ == "__main__":
    main()
