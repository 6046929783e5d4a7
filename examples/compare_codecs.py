"""Trains the CNN once for each codec, then tabulates and plots accuracy against bytes sent.

python examples/compare_codecs.py --results build/codecs --plot docs/images/accuracy.svg

A run that is complete in the results folder is not repeated.
"""

import argparse
import itertools
import json
import subprocess
import sys
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

Epochs = list[dict[str, float]]


def train(codec: str, args: argparse.Namespace) -> Epochs:
    report: Path = args.results / f"{codec.replace(':', '-')}.{args.ranks}-ranks.json"
    if not report.exists() or len(json.loads(report.read_text())) < args.epochs:
        print(f"== {codec}", file=sys.stderr)
        launcher = ["mpirun", "-n", str(args.ranks), "--bind-to", "none", sys.executable]
        options = ["--compression", codec, "--epochs", str(args.epochs), "--json", str(report)]
        program = Path(__file__).with_name("train_cnn.py")
        if subprocess.run([*launcher, str(program), *options], check=False).returncode != 0:
            sys.exit(f"error: training with {codec} failed")
    epochs: Epochs = json.loads(report.read_text())
    return epochs[: args.epochs]


def total_bytes(epochs: Epochs) -> list[float]:
    return list(itertools.accumulate(epoch["bytes_sent"] for epoch in epochs))


def table(runs: dict[str, Epochs]) -> str:
    baseline, first = next(iter(runs.items()))
    as_bytes = EngFormatter(unit="B", places=1)
    lines = [f"| Codec | Test accuracy | Sent by a rank | Against `{baseline}` |", "|---" * 4 + "|"]
    for codec, epochs in runs.items():
        sent = total_bytes(epochs)[-1]
        saving = total_bytes(first)[-1] / sent
        lines.append(
            f"| `{codec}` | {epochs[-1]['accuracy']:.1%} | {as_bytes(sent)} | {saving:.1f}x less |"
        )
    return "\n".join(lines)


def plot(runs: dict[str, Epochs], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for (codec, epochs), marker in zip(runs.items(), itertools.cycle("os^Dv")):
        accuracies = [epoch["accuracy"] for epoch in epochs]
        axes.semilogx(total_bytes(epochs), accuracies, marker=marker, markersize=4, label=codec)
    axes.set(xlabel="Sent by one rank (a point for each epoch)", ylabel="Test accuracy")
    axes.xaxis.set_major_formatter(EngFormatter(unit="B"))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "codecs", nargs="*", default=["none", "fp16", "2bit:0.5", "topk:0.01", "threshold:0.05"]
    )
    parser.add_argument(
        "--results", type=Path, required=True, help="a folder for the runs' figures"
    )
    parser.add_argument("--plot", type=Path, help="an SVG or PNG file to draw")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--ranks", type=int, default=2)
    args = parser.parse_args()
    if args.ranks < 2 or args.epochs < 1:
        parser.error("a comparison needs two ranks or more, and one epoch or more")

    args.results.mkdir(parents=True, exist_ok=True)
    runs = {codec: train(codec, args) for codec in args.codecs}
    print(table(runs))
    if args.plot is not None:
        args.plot.parent.mkdir(parents=True, exist_ok=True)
        plot(runs, args.plot)


if __name__ == "__main__":
    main()
