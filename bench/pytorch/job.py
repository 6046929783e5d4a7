"""One job of the comparison: gradwire and its peers take turns. Start it with mpirun.

bench/compare and bench/targets run it; `--list` shows their command lines.
"""

import argparse
import contextlib
import json
import statistics
from collections.abc import Iterator
from pathlib import Path

import entrants
import steps
import torch
import torch.distributed as dist
import workloads
from contest import Row, hosts
from guest import Twin, horovod_twin

import gradwire as gw
import gradwire.torch as hvd

UNITS = {"K": 10, "M": 20}
GOALS = {"cnn": 0.85, "lstm": 350.0}
STANDARD = ["ddp:1", "ddp:4", "ddp:25", "gradwire", "overlap"]


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def size(text: str) -> int:
    count = positive(text.rstrip("KM")) << UNITS.get(text[-1], 0)
    if count % 4:
        raise ValueError(text)
    return count


def parse_arguments() -> argparse.Namespace:
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("--threads", type=positive, default=1, help="PyTorch's, on each rank")
    common.add_argument("--json", type=Path, metavar="FILE")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.set_defaults(horovod=None)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, what: str, rounds: int | None, samples: int) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, parents=[common], help=what)
        if name not in ("converge", "learn", "hsdp"):
            sub.add_argument("--rounds", type=positive, default=rounds, help="turns of each")
        if samples:
            sub.add_argument("--samples", type=positive, default=samples, help="in each turn")
        if name in ("allreduce", "step"):
            sub.add_argument("--horovod", type=Path, metavar="PREFIX", help="its environment")
        if name in ("step", "converge", "learn"):
            sub.add_argument("--with", dest="entrants", nargs="+", type=entrants.parse,
                             default=[*map(entrants.parse, STANDARD)], metavar="ENTRANT",
                             help=entrants.parse.__doc__)  # fmt: skip
        return sub

    command("four-bytes", "an allreduce of 4 bytes, out of place", 20, 5)
    sub = command("allreduce", "allreduces in place", None, 0)
    sub.add_argument("sizes", nargs="+", type=size, help="bytes, as in 4, 256K or 64M")
    sub = command("arrays", "allreduces of NumPy's and PyTorch's memory, beside MPI", None, 0)
    sub.add_argument("sizes", nargs="+", type=size, help="bytes, as in 4, 256K or 64M")
    sub = command("step", "a training step", 3, 2)
    sub.add_argument("models", nargs="+", choices=workloads.MODELS)
    sub = command("converge", "an example's training, until it is good enough", None, 0)
    sub.add_argument("task", choices=GOALS)
    sub.add_argument("--goal", type=float, help=f"the accuracy or perplexity; by default {GOALS}")
    sub.add_argument("--seed", type=int, default=0)
    sub = command("learn", "a language model's loss after so many steps", None, 0)
    sub.add_argument("task", choices=["gpt", "distilgpt2"])
    sub.add_argument("--steps", type=positive, default=1000)
    sub.add_argument("--seed", type=int, default=0)
    sub = command("hsdp", "a sharded model's loss and bytes, dense and with fsdp_hook", None, 0)
    sub.add_argument("--steps", type=positive, default=300)
    sub.add_argument("--seed", type=int, default=0)
    sub = command("trainers", "a step through each plugin, and through the stock trainer", 2, 3)
    sub.add_argument(
        "names", nargs="+", choices=["accelerate", "transformers", "lightning", "finetune"]
    )
    sub = command("embedding", "a step on a large embedding", 15, 10)
    sub.add_argument("--rows", type=positive, default=10**6)
    sub = command("recommender", "a step of a model with 26 tables", 8, 10)
    sub.add_argument(
        "ways",
        nargs="+",
        choices=[
            "collection",
            "prefetch",
            "merged",
            "ddp",
            "ddp-merged",
            "torchrec",
            "torchrec-pipelined",
        ],
    )
    sub = command("report", "what opt.report() says of made-up troubles", None, 0)
    sub.add_argument("--long", action="store_true", help="the link's round trip is the trouble")
    return parser.parse_args()


def measure(options: argparse.Namespace, twin: Twin | None) -> Iterator[Row]:
    # Some of these need mpi4py or the examples' data, which the others do without.
    if options.command == "four-bytes":
        yield {"work": "four-bytes"} | steps.measure_four_bytes(options.rounds, options.samples)
    elif options.command == "step":
        for model in options.models:
            row = steps.measure(model, options.entrants, options.rounds, options.samples, twin)
            yield {"work": model} | row
    elif options.command == "allreduce":
        import allreduce

        for size_bytes in options.sizes:
            yield {"work": "allreduce"} | allreduce.measure(size_bytes, options.rounds, twin)
    elif options.command == "arrays":
        import allreduce

        for row in allreduce.measure_arrays(options.sizes, options.rounds):
            yield {"work": "arrays"} | row
    elif options.command == "hsdp":
        import hsdp

        yield {"work": "hsdp"} | hsdp.measure(options.steps, options.seed)
    elif options.command == "converge":
        import convergence

        goal = GOALS[options.task] if options.goal is None else options.goal
        task = getattr(convergence, options.task)(options.seed, goal)
        row = convergence.measure(task, options.entrants, options.seed)
        yield {"work": f"converge-{options.task}", "goal": goal} | row
    elif options.command == "learn":
        import language

        lesson = getattr(language, options.task)()
        row = language.measure(lesson, options.entrants, options.steps, options.seed)
        yield {"work": f"learn-{options.task}"} | row
    elif options.command == "trainers":
        import trainers

        yield {"work": "trainers"} | trainers.measure(
            options.names, options.rounds, options.samples
        )
    elif options.command == "report":
        import troubles

        for row in troubles.measure(is_long=options.long):
            yield {"work": "report", "contenders": []} | row
    elif options.command == "recommender":
        import recommender

        yield {"work": "recommender"} | recommender.measure(
            options.ways, options.rounds, options.samples
        )
    else:
        import embedding

        yield {"work": "embedding"} | embedding.measure(
            options.rows, options.rounds, options.samples
        )


def show(row: Row) -> None:
    print(", ".join(f"{key} {value}" for key, value in row.items() if key != "contenders"))
    if not row["contenders"]:
        return
    print(f"{'':<36}{'median ms':>11}{'range':>22}{'samples':>9}{'MB on the links':>17}")
    for each in row["contenders"]:
        ms = [1e3 * seconds for seconds in each["seconds"]]
        spread = f"{min(ms):.4g} to {max(ms):.4g}"
        print(
            f"{each['name']:<36}{statistics.median(ms):>11.4g}{spread:>22}{len(ms):>9}"
            f"{each['link_bytes'] / 1e6:>17.3f}",
            flush=True,
        )


def main() -> None:
    options = parse_arguments()
    torch.set_num_threads(options.threads)
    hvd.init()
    entrants.start_gloo()
    guest = horovod_twin(options.horovod, options.threads) if options.horovod else None
    rows = []
    with guest or contextlib.nullcontext() as twin:
        for row in measure(options, twin):
            rows.append(row)
            if gw.rank() == 0:
                show(row)
    if options.json and gw.rank() == 0:
        versions = {"PyTorch": torch.__version__} | ({"Horovod": twin.version} if twin else {})
        report = {"ranks": gw.size(), "hosts": hosts(), "versions": versions, "results": rows}
        options.json.write_text(json.dumps(report) + "\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
