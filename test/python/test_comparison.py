"""bench/compare, and the jobs that it runs. No test here looks at a speed."""

import importlib
import json
import subprocess
import sys

import pytest

from launch import ROOT, on_hosts, run_code

JOB = ROOT / "bench" / "pytorch" / "job.py"
EMPTY_PAGE = (
    "Before\n<!-- table: processors -->\n<!-- end -->\n"
    "<!-- table: allreduce -->\nold\n<!-- end -->\nAfter\n"
)


def compare(folder, *arguments):
    command = [sys.executable, ROOT / "bench" / "compare", "--results", folder, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def keep(folder, part, row, **seconds):
    contenders = [
        {"name": name, "seconds": samples, "link_bytes": 2.1e6} for name, samples in seconds.items()
    ]
    (folder / f"{part}.json").write_text(
        json.dumps({"results": [row | {"contenders": contenders}], "processor": "Z80"})
    )


def keep_allreduce(folder):
    row = {"work": "allreduce", "size_bytes": 1 << 20}
    keep(folder, "allreduce-2-1gbit", row, gradwire=[0.009, 0.01, 0.012], MPI=[0.03], Gloo=[0.008])


def test_a_kept_part_is_not_run_again_and_its_loss_is_published(tmp_path):
    keep_allreduce(tmp_path)
    page = tmp_path / "page.md"
    page.write_text(EMPTY_PAGE + "<!-- table: allreduce-times -->\n<!-- end -->\n")
    job = compare(tmp_path, "allreduce-2-1gbit", "--publish", page)
    assert job.returncode == 0, job
    text = page.read_text()
    assert "| 2 hosts, 1 Gbit | 0.80 |" in text and "| 10.0 ms ±20% | 30.0 ms | 8.00 ms |" in text
    assert "| Z80 | 1 |" in text
    assert text.startswith("Before\n") and "\nAfter\n" in text and "old" not in text
    assert [file.name for file in (tmp_path / "images").iterdir()] == ["allreduce.svg"]


def test_a_page_with_no_place_for_a_table_is_left_alone(tmp_path):
    keep_allreduce(tmp_path)
    (page := tmp_path / "page.md").write_text(EMPTY_PAGE)
    job = compare(tmp_path, "--no-run", "--publish", page)
    assert job.returncode == 1 and "allreduce-times" in job.stderr
    assert page.read_text() == EMPTY_PAGE


def test_ddp_counts_at_its_best_bucket_size(tmp_path):
    seconds = {"DDP, 1 MiB": [0.9], "DDP, 4 MiB": [0.6], "DDP, 25 MiB": [0.7], "gradwire": [0.5]}
    keep(tmp_path, "replay-gpt2-1gbit", {"work": "replay-gpt2", "overlap_speedup": 1.0}, **seconds)
    assert "| gradwire | - | - | 500 ms (1.20x) |" in compare(tmp_path, "--no-run").stdout


def test_a_recipe_is_held_to_the_dense_loss_of_its_own_seeds(tmp_path):
    def keep_run(entrant, name, steps, seed, loss, link_bytes):
        run = {"name": name, "curve": [[0, 5], [steps, loss]], "seconds": [1]}
        row = {"work": "learn-gpt", "steps": steps, "seed": seed}
        report = {"results": [row | {"contenders": [run | {"link_bytes": link_bytes}]}]}
        file = tmp_path / f"learn-gpt-{entrant}-{steps}-seed{seed}.json"
        file.write_text(json.dumps(report | {"processor": "Z80"}))

    for seed, loss in enumerate((2.0, 3.0, 4.0)):
        keep_run("ddp-1", "DDP, 1 MiB", 1000, seed, loss, 9000)
    keep_run("localsgd-20", "local", 1700, 0, 2.1, 1000)
    keep_run("localsgd-20", "local", 1800, 0, 2.01, 1000)
    for link in ("100mbit", "10mbit"):
        keep(tmp_path, f"step-gpt-{link}", {"work": "gpt"}, local=[0.1])
    tables = compare(tmp_path, "--no-run").stdout
    assert "| local | 1,800 | 2.010 | +0.5% | 1.00 | 5.0x |" in tables
    assert "| local | 1,800 | *180 s* | *180 s* |" in tables


@pytest.mark.parametrize(("status", "outcome"), [(1, "FAILED"), (77, "COULD NOT RUN")])
def test_a_case_that_fails_or_is_skipped_is_no_pass_and_leaves_no_results(
    tmp_path, status, outcome
):
    (program := tmp_path / "simulate-scale").write_text(f"#!/bin/sh\nexit {status}\n")
    program.chmod(0o755)
    (old := tmp_path / "simulated-scale.json").write_text("{}")
    job = compare(tmp_path, "simulated-scale", "--again", "--program", program)
    assert job.returncode == 1 and outcome in job.stdout and not old.exists()


@pytest.mark.parametrize(("percent", "verdict"), [(0.5, " met"), (2, "MISSED"), (None, "MISSED")])
def test_kept_results_are_held_to_their_cases_targets(tmp_path, percent, verdict):
    keep(tmp_path, "idle", {"cpu_percent": percent})
    job = compare(tmp_path, "idle")
    assert job.stdout.splitlines()[0].endswith(verdict)
    assert job.returncode == (verdict == "MISSED")


def test_no_two_cases_have_one_name(tmp_path):
    names = [
        line.split()[0]
        for line in compare(tmp_path, "--list").stdout.splitlines()
        if line[0] != " "
    ]
    assert len(set(names)) == len(names) > 100


@pytest.mark.parametrize(
    ("stolen", "kept"), [([9, 2, 1], {"try": 1, "stolen_percent": 2}),
                         ([9, 6, 7], {"try": 1, "stolen_percent": 6})],
)  # fmt: skip
def test_a_disturbed_job_is_repeated_and_the_calmest_kept(tmp_path, monkeypatch, stolen, kept):
    monkeypatch.syspath_prepend(ROOT / "bench")
    launch = importlib.import_module("registry.launch")
    times, result = tmp_path / "stat", tmp_path / "result.json"
    times.write_text("cpu 0 0 0 0 0 0 0 0")
    monkeypatch.setattr(launch, "PROCESSOR_TIMES", times)
    job = f"""
import json, pathlib, sys
times = pathlib.Path({str(times)!r})
number = sum(map(int, times.read_text().split()[1:])) // 100
total = sum({stolen}[: number + 1])
times.write_text(f"cpu {{100 * (number + 1) - total}} 0 0 0 0 0 0 {{total}}")
pathlib.Path(sys.argv[-1]).write_text(json.dumps({{"try": number}}))
"""
    assert launch.run([sys.executable, "-c", job], result, 60, tries=3).returncode == 0
    report = json.loads(result.read_text())
    assert report.pop("processor").endswith("cores")
    assert report == kept


def test_every_kind_of_job_reports_each_contender(tmp_path):
    jobs = {
        "four-bytes --rounds 1": 2,
        "allreduce 4K --rounds 2": 3,
        "step cnn --rounds 1 --with ddp:1 fp16:1 powersgd:1 gradwire overlap:topk:0.01 alone": 6,
        "step clipped-replay-gpt2 --rounds 1 --samples 1 --with ddp:25 overlap unclipped": 3,
        "learn gpt --steps 5 --with overlap:int4 local:2,1:int2 postlocal:2": 3,
        "converge cnn --goal 0.3 --with gradwire:fp16": 1,
        "embedding --rows 5000 --rounds 1": 2,
        "recommender prefetch --rounds 1 --samples 1": 1,
    }
    # One launch serves them all, since importing PyTorch takes longer than any of them.
    run_code(
        2,
        f"""
        import sys
        sys.path.insert(0, {str(JOB.parent)!r})
        import job
        for number, arguments in enumerate({list(jobs)}):
            sys.argv[1:] = [*arguments.split(), "--json", f"{tmp_path}/{{number}}.json"]
            job.main()
        """,
    )
    for number, count in enumerate(jobs.values()):
        (row,) = json.loads((tmp_path / f"{number}.json").read_text())["results"]
        assert len(row["contenders"]) == count
        assert all(min(contender["seconds"]) > 0 for contender in row["contenders"])
        assert all(contender.get("reached", True) for contender in row["contenders"])


def test_a_contender_that_skips_the_link_is_caught():
    program = f"""
import sys
sys.path.insert(0, {str(JOB.parent)!r})
import contest, torch, gradwire as gw
gw.init()
tensor = torch.ones(1 << 16)
honest = contest.Contender("honest", lambda: gw.allreduce(tensor))
thrifty = contest.Contender("thrifty", lambda: gw.allreduce(tensor, compression="fp16"))
contest.run_contest([honest, thrifty], 3, 1)
print("passed", honest.result(tensor.nbytes)["name"], flush=True)
thrifty.result(tensor.nbytes)
"""
    job = run_code(2, program, under=on_hosts([1, 1]), check=False)
    assert "passed honest" in job.stdout and "SkippedLinkError: thrifty put" in job.stderr, job
