"""The tables of docs/benchmarks.md, in Markdown. One that has no results is empty."""

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence

from registry.case import Row
from registry.comparisons import FAST, GPT_SETTINGS, PROFILES, SLOW
from registry.launch import Setting
from registry.results import Figure, Results, seconds_of, speedup

ABSENT = "-"


def markdown(heads: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 1) -> str:
    lines = [f"| {' | '.join(row)} |" for row in rows]
    rule = "|" + "---|" * labels + "--:|" * (len(heads) - labels)
    return "\n".join([f"| {' | '.join(heads)} |", rule, *lines]) if lines else ""


def three_digits(value: float) -> str:
    return f"{value:,.{max(0, 2 - math.floor(math.log10(value))) if value > 0 else 0}f}"


def size(count: float) -> str:
    unit = min(int(math.log2(count) // 10), 2)
    return f"{count / 1024**unit:g} {('B', 'KiB', 'MiB')[unit]}"


def duration(figure: Figure | None) -> str:
    if figure is None:
        return ABSENT
    scale, unit = next(
        each for each in ((1, "s"), (1e-3, "ms"), (0, "µs")) if figure.median >= each[0]
    )
    return f"{three_digits(figure.median / (scale or 1e-6))} {unit}{figure.spread()}"


def targets(results: Results) -> str:
    verdicts, rows = results.verdicts(), []
    for each in verdicts if any(each.figure is not None for each in verdicts) else ():
        figure = "not measured" if each.figure is None else f"{each.figure:.3f}"
        shown = (
            figure if each.is_met else f"**{figure}{'' if each.figure is None else ', missed'}**"
        )
        rows.append([f"`{each.case}`", each.target.what, each.target.bound(), shown])
    return markdown(["Case", "Figure", "Target", "Measured"], rows, labels=2)


def processors(results: Results) -> str:
    counts = Counter(report["processor"] for _, report in results.reports)
    return markdown(["Processor", "Cases"], ([name, str(count)] for name, count in counts.items()))


def allreduce_summary(results: Results) -> str:
    found = results.allreduces()
    sizes = sorted({row["size_bytes"] for rows in found.values() for row in rows})
    lines = []
    for setting, rows in found.items():
        cells = {row["size_bytes"]: f"{speedup(row):.2f}" for row in rows}
        lines.append([str(setting), *(cells.get(each, ABSENT) for each in sizes)])
    return markdown(["Speed over the fastest peer's", *map(size, sizes)], lines)


def allreduce_times(results: Results) -> str:
    names = ["gradwire", "MPI", "Gloo", "Horovod"]
    lines = []
    for setting, rows in results.allreduces().items():
        for row in rows:
            figures, least = seconds_of(row), 2 * (setting.hosts - 1) * row["size_bytes"]
            sent = {each["name"]: each["link_bytes"] for each in row["contenders"]}
            shares = [f"{sent[n] / least:.2f}" if n in sent and least else ABSENT for n in names]
            on_links = ", ".join(shares) if least >= 1 << 18 else ""
            times = [duration(figures.get(name)) for name in names]
            lines.append(
                [str(setting) * (row is rows[0]), size(row["size_bytes"]), *times, on_links]
            )
    return markdown(["Setting", "Size", *names, "Link bytes over the least"], lines)


def replays(results: Results, setting: Setting) -> str:
    columns = [results.steps(setting, f"replay-{profile}") for profile in PROFILES]

    def cell(column: dict[str, Figure], name: str) -> str:
        if name not in column:
            return ABSENT
        return f"{duration(column[name])} ({column['DDP'].median / column[name].median:.2f}x)"

    names = dict.fromkeys(name for column in columns for name in column)
    lines = [[name, *(cell(column, name) for column in columns)] for name in names]
    return markdown([f"{setting}: a step (speed over DDP's)", *PROFILES.values()], lines)


def ladder(results: Results) -> str:
    lines, ideal = [], []
    for case, rows in results.rungs():
        keys = ("step_ms", "min_step_ms", "max_step_ms")
        steps = [duration(Figure(*(row[key] / 1e3 for key in keys))) for row in rows]
        links = three_digits(statistics.mean(row["link_bytes"] for row in rows) / 1e6)
        lines.append([str(case.rung), *steps, links])
        if "--no-overlap" not in case.arguments:
            ideal = [["The ideal schedule, dense", *(f"{r['ideal_ms']:.0f} ms" for r in rows), ""]]
    return markdown([f"{FAST}: a step", *PROFILES.values(), "MB on the links"], lines + ideal)


def convergence(results: Results, task: str) -> str:
    learners = results.learners(task)
    times = {
        name: Figure.of([sum(run["turns"]) for run in runs])
        for name, runs in learners.items()
        if all(run["reached"] for run in runs)
    }
    lines = []
    for name, runs in learners.items():
        ahead = times["DDP"].median / times[name].median if {"DDP", name} <= times.keys() else None
        lines.append(
            [
                name,
                duration(times[name]) if name in times else "not reached",
                ABSENT if ahead is None else f"{ahead:.1f}x",
                ", ".join(f"{run['steps']}" for run in runs),
                duration(Figure.of([seconds for run in runs for seconds in run["seconds"]])),
                three_digits(statistics.median(run["link_bytes"] for run in runs) / 1e3),
            ]
        )
    heads = [str(SLOW), "Time", "Sooner than DDP", "Steps, by seed", "A step", "kB a step"]
    return markdown(heads, lines)


def recipes(results: Results, task: str, is_pretrained: bool = False) -> str:
    """The first recipe is the measure of the others."""
    found = results.recipes(task)

    def total_bytes(each: Row) -> float:
        return float(each["steps"] * each["link_bytes"])

    def quality(each: Row) -> str:
        start, dense = each["runs"][0]["curve"][0][1], each["dense_loss"]
        if is_pretrained:
            return f"{(start - each['loss']) / (start - dense):.1%}"
        return f"{each['loss'] / dense - 1:+.1%}"

    lines = [
        [
            each["name"],
            f"{each['steps']:,}",
            ", ".join(f"{run['curve'][-1][1]:.3f}" for run in each["runs"]),
            quality(each),
            three_digits(each["link_bytes"] / 1e3),
            f"{total_bytes(found[0]) / total_bytes(each):.1f}x",
        ]
        for each in found
    ]
    measure = "Share of the first's gain" if is_pretrained else "Median over the first"
    return markdown(
        ["", "Steps", "Loss, by seed", measure, "kB a step", "Fewer bytes in all"], lines
    )


def time_to_the_loss(results: Results) -> str:
    columns = [results.finishers(setting) for setting in GPT_SETTINGS]

    def cell(each: Row | None) -> str:
        if each is None:
            return ""
        seconds = f"{each['steps'] * each['step_seconds']:,.0f} s"
        return seconds if each["is_whole_run"] else f"*{seconds}*"

    lines = [
        [name, f"{each['steps']:,}", *(cell(column.get(name)) for column in columns)]
        for name, each in columns[0].items()
    ]
    return markdown(["", "Steps", *(str(setting) for setting in GPT_SETTINGS)], lines)


def embedding(results: Results) -> str:
    lines = [
        [
            each["name"],
            duration(Figure.of(each["seconds"])),
            f"{each['memory_bytes'] / 2**20:.0f}",
            three_digits(each["link_bytes"] / 1e6),
        ]
        for _, row in results.rows("embedding")
        for each in row["contenders"]
    ]
    return markdown(["", "A step", "MiB a rank", "MB a step on the links"], lines)


def all_tables(results: Results) -> dict[str, str]:
    """By the names that mark their places in the page."""
    tables = {
        "processors": processors(results),
        "allreduce": allreduce_summary(results),
        "replays-1gbit": replays(results, FAST),
        "replays-100mbit": replays(results, SLOW),
        "ladder": ladder(results),
        "cnn": convergence(results, "cnn"),
        "lstm": convergence(results, "lstm"),
        "recipes": recipes(results, "gpt"),
        "time-to-the-loss": time_to_the_loss(results),
        "fine-tuning": recipes(results, "distilgpt2", is_pretrained=True),
        "embedding": embedding(results),
        "targets": targets(results),
        "allreduce-times": allreduce_times(results),
    }
    return {name: table for name, table in tables.items() if table}
