"""Learns which file a text is from, by tables that take raw hashes as ids, and exports the model.

mpirun -n 2 --bind-to none python examples/train_text_classifier.py --output model.pt
python examples/classify_text.py model.pt

A text is the sum of three bags: its words, its pairs of neighbours, and its pairs that skip a word.
No vocabulary is built. A pair takes a row only once two steps have seen it.
"""

import sys
from pathlib import Path

import torch
from torch import nn

import classify_text
import gradwire as gw
import gradwire.torch as hvd
import training

BATCH = 64  # on all ranks together


def make_tables(kv: gw.KVStore, width: int, seed: int) -> hvd.ShardedEmbeddingCollection:
    return hvd.ShardedEmbeddingCollection(
        {
            name: hvd.ShardedEmbeddingBag(
                kv, name, None, width, init="normal:0.01", seed=seed, admit_after=1 + (gap > 0)
            )
            for name, gap in classify_text.GAPS.items()
        }
    )


def main() -> None:
    parser = training.argument_parser(__doc__, epochs=3)
    classify_text.add_text_option(parser)
    parser.add_argument("--width", type=training.positive, default=32, help="of a row")
    parser.add_argument("--output", type=training.output_file, default=Path("model.pt"))
    args = parser.parse_args()
    labels, texts, _ = classify_text.read_labelled(args.text)

    hvd.init()
    if len(texts) < hvd.size():
        sys.exit(f"error: {len(texts)} texts are too few for {hvd.size()} ranks")
    training.share_the_cores()
    torch.manual_seed(args.seed)
    with gw.KVStore("sync") as kv:
        tables = make_tables(kv, args.width, args.seed)
        head = nn.Linear(args.width, len(labels))
        optimizer = hvd.StoreOptimizer(kv, nn.ModuleDict({"tables": tables, "head": head}))
        kv.set_optimizer("adamw", lr=0.01)
        kv.set_optimizer("rowwise_adagrad", lr=0.3, keys=list(classify_text.GAPS))
        if args.compression != "none":
            kv.set_gradient_compression(args.compression)
        report = training.Report(args.json)
        for epoch in range(1, args.epochs + 1):
            mine = torch.randperm(len(texts))[: len(texts) // hvd.size() * hvd.size()]
            shares = torch.split(mine[hvd.rank() :: hvd.size()], max(BATCH // hvd.size(), 1))
            total = torch.zeros(())
            for share in training.progress(shares, f"epoch {epoch}"):
                ids, offsets, wanted = classify_text.as_batch([texts[each] for each in share])
                optimizer.zero_grad()
                loss = nn.functional.cross_entropy(head(sum(tables(ids, offsets).values())), wanted)
                torch.autograd.backward(loss)
                optimizer.step()
                total += loss.detach()
            report.end_period(
                f"epoch {epoch}",
                loss=float(hvd.allreduce(total / len(shares), name="loss")),
                thousands_of_rows=sum(kv.row_counts(key).held for key in classify_text.GAPS) / 1e3,
            )
        optimizer.synchronize()
        if hvd.rank() == 0:  # the other ranks' shards go on serving
            plain_head = nn.Linear(args.width, len(labels))  # with none of the optimizer's hooks
            plain_head.load_state_dict(head.state_dict())
            torch.save((tables.to_module(), plain_head, labels), args.output)


if __name__ == "__main__":
    main()
