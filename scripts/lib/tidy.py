"""Runs clang-tidy, except where the same inputs have passed before, in any checkout.

A pass is remembered under a hash of the tool's version, the flags, the source, every header that
it includes and the configurations that apply to them. Run it from the project's root.
"""

import argparse
import functools
import hashlib
import json
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path.cwd()
SOURCE_SUFFIXES = {".c", ".cpp"}
HEADER_SUFFIXES = {".h", ".hpp"}


@dataclass(frozen=True)
class Unit:
    """One source file, as the build compiles it."""

    source: Path
    directory: Path
    compiler: str
    flags: tuple[str, ...]


def read_units(database: Path) -> dict[Path, Unit]:
    units = {}
    for entry in json.loads(database.read_text()):
        source = Path(entry["file"]).resolve()
        if source.suffix not in SOURCE_SUFFIXES:
            continue
        compiler, *arguments = shlex.split(entry["command"])
        output = arguments.index("-o")
        del arguments[output : output + 2]
        # Warnings are the compiler's job, and clang does not know all of GCC's.
        flags = tuple(
            word
            for word in arguments
            if word not in ("-c", entry["file"]) and not word.startswith("-W")
        )
        units[source] = Unit(source, Path(entry["directory"]), compiler, flags)
    return units


def run(command: list[str], unit: Unit) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, cwd=unit.directory, capture_output=True, text=True, check=False)


@functools.cache
def files_read(unit: Unit) -> frozenset[Path]:
    """The source and all that it includes; nothing if it cannot be preprocessed."""
    result = run([unit.compiler, *unit.flags, "-M", str(unit.source)], unit)
    if result.returncode != 0:
        return frozenset()
    _, *names = shlex.split(result.stdout.replace("\\\n", " "))
    return frozenset(resolve(unit.directory / name) for name in names)


@functools.cache
def resolve(path: Path) -> Path:
    return path.resolve()


@functools.cache
def digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def fingerprint(unit: Unit, version: str) -> str:
    files = files_read(unit)
    folders = {folder for file in files if file.is_relative_to(ROOT) for folder in file.parents}
    configurations = {
        folder / ".clang-tidy"
        for folder in folders
        if folder.is_relative_to(ROOT) and (folder / ".clang-tidy").exists()
    }
    contents = [f"{path} {digest(path)}" for path in {*files, *configurations, Path(__file__)}]

    def portable(text: str) -> str:
        return text.replace(str(ROOT), ".")

    lines = [version, str(unit.source), *unit.flags]
    text = "\n".join([*map(portable, lines), *sorted(map(portable, contents))])
    return hashlib.sha256(text.encode()).hexdigest()


def check(unit: Unit, tool: str, version: str, cache: Path) -> str:
    """Returns "remembered", "passed" or "failed"."""
    stamp = cache / fingerprint(unit, version)
    if stamp.exists():
        return "remembered"
    result = run([tool, "--quiet", str(unit.source), "--", *unit.flags, "-w"], unit)
    # A configuration that does not parse is only reported, and then ignored.
    if result.returncode != 0 or "Error parsing" in result.stderr:
        errors = re.sub(r"(?m)^\d+ warnings? generated\.\n", "", result.stderr)
        print(result.stdout + errors, end="", flush=True)
        return "failed"
    if files_read(unit):
        stamp.touch()
    return "passed"


def select(files: list[Path], units: dict[Path, Unit]) -> list[Unit]:
    """The units of `files`, and for each header among them a unit that includes it."""
    chosen = [units[file] for file in files if file in units]
    for file in files:
        if file in units or file.suffix not in SOURCE_SUFFIXES | HEADER_SUFFIXES:
            continue
        nearest_first = sorted(
            units.values(),
            key=lambda unit: (unit not in chosen, unit.source.stem != file.stem),
        )
        user = next((unit for unit in nearest_first if file in files_read(unit)), None)
        if user is None:
            print(f"not checked, as this build does not compile it: {file.relative_to(ROOT)}")
        elif user not in chosen:
            chosen.append(user)
    return chosen


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tool", default="clang-tidy")
    parser.add_argument("--build", type=Path, required=True)
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("files", type=Path, nargs="+")
    options = parser.parse_args()

    database = options.build / "compile_commands.json"
    if not database.exists():
        sys.exit(f"{database} is missing: run scripts/setup --lint")
    units = read_units(database)
    files = [file.resolve() for file in options.files]
    about = subprocess.check_output([options.tool, "--version"], text=True)
    version = "".join(line for line in about.splitlines() if "version" in line)
    options.cache.mkdir(parents=True, exist_ok=True)

    with ThreadPoolExecutor(options.jobs) as pool:
        list(pool.map(files_read, [units[file] for file in files if file in units]))
        outcomes = list(
            pool.map(
                lambda unit: check(unit, options.tool, version, options.cache),
                select(files, units),
            )
        )
    kinds = ("passed", "remembered", "failed")
    print(", ".join(f"{outcomes.count(kind)} {kind}" for kind in kinds))
    return int("failed" in outcomes)


if __name__ == "__main__":
    sys.exit(main())
