"""Whole programs: what happens at exit and on failure, the manual's code, and the benchmark."""

import json
import re

import launch


def test_the_code_in_the_manual_runs_and_exit_sees_the_last_update():
    manual = (launch.ROOT / "docs" / "pytorch.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    # Registered first, so it runs after gradwire has left the job.
    first = "import atexit\natexit.register(lambda: print('bias', last.bias.tolist()))\n"
    last = """
last = torch.nn.Linear(1_000_000, 2)
torch.nn.init.zeros_(last.bias)
optimizer = hvd.DistributedOptimizer(torch.optim.SGD(last.parameters(), 1), overlap_forward=last)
(last.weight.sum() + last.bias.sum() * (2 * hvd.rank() + 1)).backward()
optimizer.step()
"""
    job = launch.run_python(2, "-c", first + "".join(blocks) + last)
    assert len(blocks) >= 4 and job.stdout.count("bias [-2.0, -2.0]") == 2, job


def test_a_rank_that_leaves_fails_the_others_backward_pass_by_name():
    job = launch.run_code(
        2,
        """
        import torch
        import gradwire.torch as hvd

        hvd.init_process_group()
        ddp = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        if hvd.rank() == 0:
            loss = ddp(torch.ones(2)).sum()
            try:
                loss.backward()
            except RuntimeError as error:
                print("from backward:", error)
                raise
        """,
        check=False,
    )
    assert job.returncode != 0 and re.search("from backward:.*rank 1", job.stdout), job


def test_the_comparison_with_gloo_reports_every_contender(tmp_path):
    program, file = launch.ROOT / "bench" / "pytorch" / "compare.py", tmp_path / "results.json"
    launch.run_python(2, program, "four-bytes", "tiny-tensors", "--rounds", 2, "--json", file)
    latency, tiny = json.loads(file.read_text())["results"]
    assert [len(row["contenders"]) for row in (latency, tiny)] == [2, 6]
    assert latency["speedup"] > 0 and tiny["overlap_speedup"] > 0 and "added_time_ratio" in tiny
    for contender in tiny["contenders"]:
        low, high = contender["quartiles_ms"]
        assert low <= contender["median_ms"] <= high
