"""The plots of docs/benchmarks.md. One that has no results is not drawn."""

import itertools
from collections.abc import Callable
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from registry.case import Row
from registry.comparisons import GPT_SETTINGS, SLOW
from registry.results import Results, seconds_of
from registry.tables import size

GREY = "#9aa0a6"
QUALITIES = {"cnn": "CNN: test accuracy", "lstm": "LSTM: held-out perplexity"}


def allreduce(results: Results) -> Figure | None:
    if not (found := results.allreduces()):
        return None
    figure = Figure(figsize=(10, 2.4 * -(-len(found) // 4) + 0.4), layout="constrained")
    for index, (setting, rows) in enumerate(found.items()):
        axes = figure.add_subplot(-(-len(found) // 4), 4, index + 1)
        for name, marker in zip(("gradwire", "MPI", "Gloo", "Horovod"), "os^x", strict=True):
            times = {r["size_bytes"]: t for r in rows if (t := seconds_of(r).get(name))}
            rates = [count / time.median / 1e6 for count, time in times.items()]
            if times:
                on_top = 3 if name == "gradwire" else 2
                axes.plot(list(times), rates, marker=marker, ms=4, label=name, zorder=on_top)
        ticks = [4, 4 << 10, 1 << 20, 256 << 20]
        axes.set(title=str(setting), xscale="log", ylim=0, ylabel="" if index % 4 else "MB/s")
        axes.set_xticks(ticks, [size(tick) for tick in ticks])
        axes.minorticks_off()
    figure.axes[0].legend(frameon=False)
    return figure


def convergence(results: Results) -> Figure | None:
    tasks = {task: learners for task in QUALITIES if (learners := results.learners(task))}
    if not tasks:
        return None
    figure = Figure(figsize=(4.5 * len(tasks), 3.2), layout="constrained")
    for index, (task, learners) in enumerate(tasks.items()):
        axes = figure.add_subplot(1, len(tasks), index + 1)
        for name, (run, *_) in learners.items():
            style = "-" if name.startswith("gradwire") else "--"
            axes.semilogx(
                [*itertools.accumulate(run["turns"])], run["qualities"], style, label=name
            )
        axes.axhline(run["goal"], color=GREY, linewidth=0.8)
        axes.set(title=QUALITIES[task], xlabel=f"Seconds of training, {SLOW}")
        axes.legend(frameon=False)
    return figure


def _losses(axes: Axes, finishers: dict[str, Row], cost_of_a_step: Callable[[Row], float]) -> None:
    """Of each contender's median seed. Ours are solid."""
    for index, (name, each) in enumerate(finishers.items()):
        run = min(each["runs"], key=lambda run: abs(run["curve"][-1][1] - each["loss"]))
        steps, losses = zip(*run["curve"][1:], strict=True)
        style = {"ls": "-", "lw": 2} if name.startswith("gradwire") else {"ls": "--", "lw": 1}
        costs = [step * cost_of_a_step(each) for step in steps]
        axes.semilogx(costs, losses, marker="o", ms=3, color=f"C{index}", label=name, **style)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.minorticks_off()


def loss_by_time(results: Results) -> Figure | None:
    columns = [results.finishers(setting) for setting in GPT_SETTINGS]
    if not all(columns):
        return None
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    panels = figure.subplots(1, len(columns), sharey=True)
    for axes, setting, column in zip(panels, GPT_SETTINGS, columns, strict=True):
        _losses(axes, column, lambda each: each["step_seconds"])
        axes.set(title=str(setting), xlabel="Seconds of training")
    panels[0].set(ylabel="A small GPT's held-out loss")
    handles, names = panels[0].get_legend_handles_labels()
    figure.legend(handles, names, frameon=False, loc="outside lower center", ncols=3)
    return figure


def loss_by_bytes(results: Results) -> Figure | None:
    if not (finishers := results.finishers(GPT_SETTINGS[0])):
        return None
    figure = Figure(figsize=(9, 3), layout="constrained")
    axes = figure.add_subplot(xlabel="MB on the links", ylabel="Held-out loss")
    _losses(axes, finishers, lambda each: each["link_bytes"] / 1e6)
    figure.legend(frameon=False, loc="outside right center")
    return figure


def draw_all(results: Results, folder: Path) -> None:
    # Text stays text, and the same results give the same files.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "gw", "font.size": 8}):
        for draw in (allreduce, convergence, loss_by_time, loss_by_bytes):
            if (figure := draw(results)) is not None:
                folder.mkdir(exist_ok=True)
                figure.savefig(folder / f"{draw.__name__}.svg", metadata={"Date": None})
