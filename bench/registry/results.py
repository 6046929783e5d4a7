"""Reads the cases' result files, and sums their samples up."""

import json
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from registry.case import Case, Row, Target, Verdict
from registry.cases import CASES
from registry.comparisons import CASES as COMPARISONS
from registry.comparisons import SOONER
from registry.launch import Setting


@dataclass(frozen=True)
class Figure:
    """A median, with the quartiles; of fewer than eight samples, with the extremes."""

    median: float
    low: float
    high: float

    @staticmethod
    def of(samples: Sequence[float]) -> "Figure":
        if len(samples) < 8:
            return Figure(statistics.median(samples), min(samples), max(samples))
        low, median, high = statistics.quantiles(samples)
        return Figure(median, low, high)

    def spread(self) -> str:
        share = max(self.high - self.median, self.median - self.low) / self.median
        return "" if self.low == self.high else f" ±{max(share, 0.005001):.0%}"


class Results:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        files = [(case, folder / f"{case.name}.json") for case in CASES]
        self.reports = [(case, read(file)) for case, file in files if file.exists()]

    def verdicts(self) -> list[Verdict]:
        """On every target, also those whose cases have no results."""
        rows = {case.name: report["results"] for case, report in self.reports}
        found = [
            each.judge(case.name, rows.get(case.name)) for case in CASES for each in case.targets
        ]
        for setting, factors in SOONER.items():
            times = {
                name: each["steps"] * each["step_seconds"]
                for name, each in self.finishers(setting).items()
            }
            ours = [times.pop(name) for name in list(times) if name.startswith("gradwire")]
            peers = {
                "DDP": times.pop("DDP", None),
                "the best other peer": min(times.values(), default=None),
            }
            for (peer, seconds), factor in zip(peers.items(), factors, strict=True):
                target = Target(f"times sooner than {peer}", lambda rows: rows[0]["sooner"], factor)
                row = [{"sooner": seconds / min(ours)}] if ours and seconds else None
                found.append(target.judge(f"learn-gpt, {setting}", row))
        return found

    def rows(self, work: str) -> Iterator[tuple[Setting, Row]]:
        """Of the comparisons. The cases that only have targets measure some of the same work."""
        for case, report in (each for each in self.reports if each[0] in COMPARISONS):
            yield from ((case.setting, r) for r in report["results"] if r.get("work") == work)

    def rungs(self) -> list[tuple[Case, list[Row]]]:
        return [(case, report["results"]) for case, report in self.reports if case.rung]

    def steps(self, setting: Setting, work: str) -> dict[str, Figure]:
        """Each contender's seconds; of DDP's bucket sizes, only the best."""
        row = next((row for where, row in self.rows(work) if where == setting), None)
        best: dict[str, Figure] = {}
        for name, figure in seconds_of(row).items() if row else ():
            kind = without_bucket(name)
            best[kind] = min(best.get(kind, figure), figure, key=lambda each: each.median)
        return best

    def allreduces(self) -> dict[Setting, list[Row]]:
        found: dict[Setting, list[Row]] = {}
        for setting, row in self.rows("allreduce"):
            found.setdefault(setting, []).append(row)
        return found

    def learners(self, task: str) -> dict[str, list[Row]]:
        """Each contender's runs, one for each seed, with their training time and steps."""
        found: dict[str, list[Row]] = {}
        for _, row in self.rows(f"converge-{task}"):
            for run in row["contenders"]:
                turns = [seconds * row["steps_a_turn"] for seconds in run["seconds"]]
                steps = len(turns) * row["steps_a_turn"]
                found.setdefault(without_bucket(run["name"]), []).append(
                    run | {"turns": turns, "steps": steps, "goal": row["goal"]}
                )
        return found

    def recipes(self, task: str) -> list[Row]:
        """Each way of training for some number of steps, with its runs by seed, and their medians.

        `dense_loss` is that of the first recipe, over the same seeds.
        """
        runs: dict[tuple[str, int], dict[int, Row]] = {}
        for _, row in self.rows(f"learn-{task}"):
            for run in row["contenders"]:
                recipe = without_bucket(run["name"]), row["steps"]
                runs.setdefault(recipe, {}).setdefault(row["seed"], run)
        dense = next(iter(runs.values()), {})

        def median_loss(by_seed: dict[int, Row], seeds: set[int]) -> float:
            return float(statistics.median(by_seed[seed]["curve"][-1][1] for seed in seeds))

        return [
            {
                "name": name,
                "steps": steps,
                "runs": [by_seed[seed] for seed in sorted(seeds)],
                "loss": median_loss(by_seed, seeds),
                "dense_loss": median_loss(dense, seeds),
                "link_bytes": statistics.median(by_seed[seed]["link_bytes"] for seed in seeds),
            }
            for (name, steps), by_seed in runs.items()
            if (seeds := by_seed.keys() & dense.keys())
        ]

    def finishers(self, setting: Setting) -> dict[str, Row]:
        """Each contender's shortest recipe that ends within 1% of the first's loss on the GPT.

        Its `step_seconds` are those of a whole run in this setting, or else of a few rounds.
        """
        times = {name: figure.median for name, figure in self.steps(setting, "gpt").items()}
        raced = {
            without_bucket(each["name"]): statistics.median(each["seconds"])
            for where, row in self.rows("learn-gpt")
            for each in row["contenders"]
            if where == setting
        }
        times |= raced
        found: dict[str, Row] = {}
        for each in sorted(self.recipes("gpt"), key=lambda each: each["steps"]):
            name = each["name"]
            if name in times and each["loss"] <= 1.01 * each["dense_loss"]:
                timing = {"step_seconds": times[name], "is_whole_run": name in raced}
                found.setdefault(name, each | timing)
        return found


def read(file: Path) -> Row:
    try:
        report: Row = json.loads(file.read_text())
    except ValueError as error:
        raise SystemExit(f"{file} is damaged ({error}): delete it, and run again") from None
    return report


def seconds_of(row: Row) -> dict[str, Figure]:
    return {each["name"]: Figure.of(each["seconds"]) for each in row["contenders"]}


def without_bucket(name: str) -> str:
    return name.rpartition(", ")[0] if name.endswith(" MiB") else name


def speedup(row: Row) -> float:
    """gradwire's speed over that of the fastest peer."""
    medians = {name: figure.median for name, figure in seconds_of(row).items()}
    ours = medians.pop("gradwire")
    return min(medians.values()) / ours
