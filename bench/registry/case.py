"""What a case and a target are."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from registry.launch import Setting, script_command

JOB = "pytorch/job.py"

Row = dict[str, Any]
Measure = Callable[[list[Row]], float]


@dataclass(frozen=True)
class Target:
    what: str
    #: Computes its figure from the results in the job's JSON.
    measure: Measure
    at_least: float | None = None
    at_most: float | None = None

    def judge(self, case: str, rows: list[Row] | None) -> "Verdict":
        try:
            figure = None if rows is None else self.measure(rows)
        except TypeError:  # a null: this machine could not measure it
            figure = None
        return Verdict(case, self, figure)

    def bound(self) -> str:
        return f">= {self.at_least:g}" if self.at_most is None else f"<= {self.at_most:g}"


@dataclass(frozen=True)
class Verdict:
    case: str
    target: Target
    figure: float | None

    @property
    def is_met(self) -> bool:
        figure, least, most = self.figure, self.target.at_least, self.target.at_most
        if figure is None:
            return False
        return (least is None or figure >= least) and (most is None or figure <= most)


@dataclass(frozen=True)
class Case:
    name: str
    setting: Setting
    #: For `script`, or else for gradwire-bench. They name the peers too.
    arguments: str
    targets: Sequence[Target] = ()
    #: A Python program under bench/, and the virtual environment that it needs.
    script: str | None = None
    environment: str = "venv"
    variables: tuple[str, ...] = ()
    with_horovod: bool = False
    #: Its row in the table of what each feature adds.
    rung: str | None = None
    #: It runs once, beside the hosts.
    launches_itself: bool = False
    #: simulate-scale takes gradwire-bench's place, and needs no launcher.
    simulated: bool = False
    #: The arguments of a second job, which is the one judged. The first chooses its link's rate.
    then_balanced: str | None = None

    def command(self, program: Path, horovod: Path | None = None) -> list[str]:
        if self.simulated:
            return [str(program.with_name("simulate-scale")), *self.arguments.split()]
        launcher = self.setting.lab() if self.launches_itself else self.setting.launcher()
        variables = ["env", *self.variables] if self.variables else []
        started = [str(program)]
        if self.script:
            started = script_command(self.script, program, self.environment)
        guest = ["--horovod", str(horovod)] if horovod and self.with_horovod else []
        return [*launcher, *variables, *started, *self.arguments.split(), *guest]


def lowest(key: str) -> Measure:
    return lambda rows: min(float(row[key]) for row in rows)


def highest(key: str) -> Measure:
    return lambda rows: max(float(row[key]) for row in rows)


def ratio(numerator: str, denominator: str) -> Measure:
    return lambda rows: float(rows[0][numerator]) / float(rows[0][denominator])


def over_gloo(at_least: float, *, overlap: bool = False) -> Target:
    what, key = (" with overlap", "overlap_speedup") if overlap else ("", "speedup")
    return Target(f"speed{what} over Gloo's best", lowest(key), at_least=at_least)
