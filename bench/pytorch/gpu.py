"""Measures the GPU's speed targets on one rank, and exits non-zero if one is missed."""

import argparse
import copy
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import gradwire.torch as hvd

_BYTES = 256 << 20
_ROUNDS = 3
#: The least share of a copy's bandwidth, in percent. Top-k is held to torch.topk instead.
_LEAST_SHARE = {"threshold": 70, "topk": None}
_LEAST_DENSE_SHARE = 85


@dataclass
class Figure:
    case: str
    value: float
    unit: str
    at_least: float | None = None

    @property
    def is_missed(self) -> bool:
        return self.at_least is not None and self.value < self.at_least


class _Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.before_attention = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.after_attention = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Any:
        q, k, v = self.before_attention(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.after_attention(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class _Gpt2(nn.Module):
    """The smallest GPT-2, with its vocabulary padded as trainers do. It returns its own loss."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(50304, 768), nn.Embedding(1024, 768)
        self.blocks = nn.Sequential(*[_Block(768, 12) for _ in range(12)], nn.LayerNorm(768))
        nn.init.normal_(self.tokens.weight, std=0.02)

    def forward(self, ids: Tensor) -> Tensor:
        states = self.blocks(self.tokens(ids[:, :-1]) + self.positions.weight)
        logits = functional.linear(states, self.tokens.weight)
        return functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())


def _by_turns(actions: Mapping[str, Callable[[], object]], calls: int) -> dict[str, float]:
    """Each action's median seconds a call. The first turn only warms up."""
    seconds: dict[str, list[float]] = {name: [] for name in actions}
    for _ in range(8):
        for name, action in actions.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                action()
            torch.cuda.synchronize()
            seconds[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(each[1:]) for name, each in seconds.items()}


def _run_codecs(program: Path, check: bool) -> list[dict[str, Any]]:
    with tempfile.NamedTemporaryFile(suffix=".json") as report:
        options = ["--device", "cuda", "-e", str(_BYTES), "-c", str(int(check))]
        command = [str(program), "codec", *options, "--json", report.name]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, timeout=120)
        rows: list[dict[str, Any]] = json.loads(Path(report.name).read_text())["results"]
    return rows


def _codec_figures(program: Path) -> list[Figure]:
    rounds = [_run_codecs(program, check=turn == 0) for turn in range(_ROUNDS)]
    magnitudes = torch.randn(_BYTES // 4, device="cuda").abs()
    figures = []
    for rows in zip(*rounds, strict=True):
        codec = rows[0]["compression"]
        kind, _, parameter = codec.partition(":")
        for verb in "encode", "decode":
            share = statistics.median(row[f"{verb}_percent"] for row in rows)
            least = _LEAST_SHARE.get(kind, _LEAST_DENSE_SHARE)
            figures.append(Figure(f"{codec}, {verb}", share, "% of a copy's bandwidth", least))
        if kind == "topk":
            ours = statistics.median(row["encode_us"] for row in rows) / 1e6
            theirs = _torch_top_k_seconds(magnitudes, float(parameter))
            figures.append(Figure(f"{codec}, encode", theirs / ours, "x torch.topk's speed", 3))
    return figures


def _torch_top_k_seconds(magnitudes: Tensor, ratio: float) -> float:
    """Of the selection alone: it is spared the residual, the magnitudes and the sorting."""
    k = int(ratio * len(magnitudes))
    return _by_turns({"": lambda: torch.topk(magnitudes, k, sorted=False)}, calls=3)[""]


def _training_step(model: nn.Module, distributed: bool) -> Callable[[], None]:
    optimizer: torch.optim.Optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    if distributed:
        optimizer = hvd.DistributedOptimizer(
            optimizer, model.named_parameters(), overlap_forward=model, max_grad_norm=1.0
        )
    ids = torch.randint(50257, (8, 1025), device="cuda")

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(ids)
        loss.backward()
        if not distributed:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return step


def _step_figures() -> list[Figure]:
    hvd.init()
    model = _Gpt2().cuda()
    steps = {
        "plain": _training_step(copy.deepcopy(model), distributed=False),
        "ours": _training_step(model, distributed=True),
    }
    seconds = _by_turns(steps, calls=10)
    ratio = seconds["plain"] / seconds["ours"]
    return [
        Figure("GPT-2 step, plain PyTorch", 1e3 * seconds["plain"], "ms"),
        Figure("GPT-2 step, overlap and clipping", ratio, "x plain PyTorch's speed", 1 / 1.03),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="gradwire-bench")
    parser.add_argument("--json", type=Path, help="writes the figures to this file too")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")

    figures = _codec_figures(arguments.program) + _step_figures()
    for figure in figures:
        target = "" if figure.at_least is None else f" (target {figure.at_least:.3g})"
        verdict = "  MISSED" if figure.is_missed else ""
        print(f"{figure.case:34}{figure.value:8.3f} {figure.unit}{target}{verdict}")
    if arguments.json:
        machine = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}
        report = {**machine, "figures": [asdict(figure) for figure in figures]}
        arguments.json.write_text(json.dumps(report, indent=2) + "\n")
    sys.exit(any(figure.is_missed for figure in figures))


if __name__ == "__main__":
    main()
