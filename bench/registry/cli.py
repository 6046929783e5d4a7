"""The command line of bench/targets and bench/compare."""

import argparse
import fnmatch
import importlib.util
import os
import re
import shlex
import sys
from pathlib import Path

from registry import launch, tables
from registry.case import Case, Verdict
from registry.cases import CASES
from registry.results import Results, read
from registry.running import run_case


def publish(results: Results, page: Path) -> None:
    from registry import plots  # only this needs matplotlib

    text = page.read_text()
    for name, table in tables.all_tables(results).items():
        place = re.search(rf"<!-- table: {name} -->\n(.*?)<!-- end -->", text, re.DOTALL)
        if place is None:
            sys.exit(f"{page} lacks the lines '<!-- table: {name} -->' and '<!-- end -->'")
        text = f"{text[: place.start(1)]}\n{table}\n\n{text[place.end(1) :]}"
    page.write_text(text)
    plots.draw_all(results, page.parent / "images")


def parse_arguments(
    description: str | None, cases: list[Case]
) -> tuple[argparse.Namespace, list[Case]]:
    def path(text: str) -> Path:
        return Path(text).resolve()

    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("names", nargs="*", help="cases, or patterns such as 'allreduce-*'")
    add("--list", action="store_true", help="show the cases and their commands")
    add("--again", action="store_true", help="run cases that have results too")
    add("--no-run", action="store_true", help="only report the results that there are")
    add("--horovod", type=path, metavar="PREFIX", help="an environment with Horovod and MPICH")
    add(
        "--results",
        "--json",
        type=path,
        metavar="FOLDER",
        default=launch.ROOT / "build" / "comparison",
    )
    add("--publish", type=path, metavar="PAGE", help="put the tables in it, the plots beside it")
    add("--program", type=path, default=launch.PROGRAM)
    add("-v", "--verbose", action="store_true", help="show each job's output")
    launch.declare_tries(parser)
    options = parser.parse_args()

    names, chosen = [case.name for case in cases], set()
    for pattern in options.names or ["*"]:
        if not (matches := fnmatch.filter(names, pattern)):
            parser.error(f"no case matches '{pattern}'; the cases are {', '.join(names)}")
        chosen.update(matches)
    if options.horovod and not (options.horovod / "bin" / "horovodrun").exists():
        parser.error(f"{options.horovod} has no Horovod: see docs/benchmarks.md")
    if options.results.is_file():
        parser.error(f"{options.results} is a file, and the results need a folder")
    if options.publish and not options.publish.is_file():
        parser.error(f"{options.publish} is not a file")
    if not (options.list or options.no_run or options.program.is_file()):
        parser.error(f"{options.program} is missing: run scripts/setup")
    return options, [case for case in cases if case.name in chosen]


def show(verdict: Verdict) -> None:
    figure = "unknown" if verdict.figure is None else f"{verdict.figure:.3f}"
    line = f"{verdict.case:<31} {verdict.target.what:<42} {verdict.target.bound():<9}{figure:>9}"
    print(line, " met" if verdict.is_met else " MISSED", flush=True)


def main(description: str | None, *, only_targets: bool) -> int:
    """Returns 0 only if every chosen case has its results, and they meet its targets."""
    known = [case for case in CASES if case.targets or not only_targets]
    options, cases = parse_arguments(description, known)
    if options.list:
        for case in cases:
            print(f"{case.name:<31} {shlex.join(case.command(options.program, options.horovod))}")
            if case.then_balanced:
                print(f"{'':<32}then, on a link as slow as that compute: {case.then_balanced}")
        return 0
    if options.publish and importlib.util.find_spec("matplotlib") is None:
        if launch.python() == Path(sys.executable):
            sys.exit("the plots need matplotlib: run scripts/setup")
        os.execv(launch.python(), [str(launch.python()), *sys.argv])

    options.results.mkdir(parents=True, exist_ok=True)
    is_well = True
    for case in cases:
        file = options.results / f"{case.name}.json"
        if not options.no_run and (only_targets or options.again or not file.exists()):
            run_case(case, file, options)
        rows = read(file)["results"] if file.exists() else None
        verdicts = [target.judge(case.name, rows) for target in case.targets]
        for verdict in verdicts if rows is not None else ():
            show(verdict)
        is_well &= rows is not None and all(verdict.is_met for verdict in verdicts)
    results = Results(options.results)
    if not only_targets:
        for name, table in tables.all_tables(results).items():
            print(f"\n{name}\n\n{table}")
        if not options.names:
            is_well &= all(verdict.is_met for verdict in results.verdicts())
    if options.publish:
        publish(results, options.publish)
    return 0 if is_well else 1
