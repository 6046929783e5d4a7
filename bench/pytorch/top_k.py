"""Times top-k encoding with its residual on a GPU, beside torch.topk's selection alone."""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import torch

_BYTES = 256 << 20
_RATIO = 0.01


def _ours(program: Path) -> float:
    with tempfile.NamedTemporaryFile(suffix=".json") as report:
        options = ["--device", "cuda", "--compression", f"topk:{_RATIO}", "-c", "0"]
        command = [str(program), "codec", *options, "-e", str(_BYTES), "--json", report.name]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, timeout=300)
        return float(json.loads(Path(report.name).read_text())["results"][0]["encode_us"])


def _theirs(magnitudes: torch.Tensor) -> float:
    times = []
    for _ in range(13):
        torch.cuda.synchronize()
        start = time.perf_counter()
        torch.topk(magnitudes, int(_RATIO * len(magnitudes)), sorted=False)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times[2:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="gradwire-bench")
    program = parser.parse_args().program
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    magnitudes = torch.randn(_BYTES // 4, device="cuda").abs()
    rounds = [(_ours(program), _theirs(magnitudes)) for _ in range(3)]
    ours, theirs = (statistics.median(times) for times in zip(*rounds, strict=True))
    print(f"top-k {ours:.0f} us, torch.topk {theirs:.0f} us: {theirs / ours:.2f}x")


if __name__ == "__main__":
    main()
