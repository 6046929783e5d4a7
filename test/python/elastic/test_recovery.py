"""Elastic jobs on namespace hosts with no shared disk, under scripted faults."""

import pytest
from elastic_lab import HERE, needs_open_mpi, run_elastic, starts, told

pytestmark = needs_open_mpi


def run(folder, recipe, *faults, **options):
    """Returns the job, the step at which each attempt began, and the final weights' digest."""
    folder.mkdir(exist_ok=True)
    job = run_elastic(folder, HERE / "scripted_job.py", folder, recipe, *faults, **options)
    *attempts, end = told(job)
    assert end["uses"] == [2], str(job)
    assert end["stored"] == ([-2] if recipe == "store" else None), str(job)
    assert [each["is_reset"] for each in attempts] == [False] + [True] * (len(attempts) - 1), str(
        job
    )
    (weights,) = end["weights"]
    return job, [each["step"] for each in attempts], weights


def test_a_kill_of_each_rank_or_in_mid_commit_changes_no_bit(tmp_path):
    calm, _, expected = run(tmp_path / "calm", "int4", "0:3:1:dawdle")
    assert starts(calm) == ["012"], str(calm)
    faults = ["0:5:0:kill", "1:9:1:kill", "2:13:2:kill", "3:18:1:tear"]
    job, steps, weights = run(tmp_path / "killed", "int4", *faults)
    assert weights == expected
    # The commit just before a kill may not have been written yet.
    assert all(at - 3 <= step < at for step, at in zip(steps[1:4], (5, 9, 13), strict=True)), str(
        job
    )
    assert steps[4] in (16, 18) and starts(job) == ["012"] * 5, str(job)


def test_local_steps_go_on_bit_for_bit_after_a_frozen_rank(tmp_path):
    _, _, expected = run(tmp_path / "calm", "local", hosts=2)
    job, _, weights = run(tmp_path / "frozen", "local", "0:9:1:freeze", hosts=2)
    assert weights == expected
    assert "rank 1 gave no sign of life" in job.stderr and "on host1 is lost" in job.stderr, str(
        job
    )


def test_a_store_survives_the_cut_of_the_first_host_and_a_host_added(tmp_path):
    job, steps, _ = run(tmp_path, "store", "0:4:0:add", "1:9:0:cut", listed=2)
    assert starts(job) == ["01", "012", "12"], str(job)
    assert steps[1] == 4 and steps[2] in (6, 8), str(job)


@pytest.mark.parametrize("recipe", ["int4", "local"])
def test_one_host_goes_on_when_two_are_lost_at_once(tmp_path, recipe):
    job, steps, _ = run(tmp_path, recipe, "0:7:0:cut", "0:7:2:cut")
    assert starts(job)[-1] == "1" and steps[-1] in (4, 6), str(job)


def test_with_too_few_hosts_the_job_fails_in_time_and_goes_on_later(tmp_path):
    command = HERE / "scripted_job.py", tmp_path, "int4", "0:5:1:cut"
    flags = ["--elastic-timeout", 2]
    job = run_elastic(tmp_path, *command, hosts=2, least=2, flags=flags, check=False)
    assert job.returncode == 1 and "room for 1 of at least 2 ranks" in job.stderr, str(job)
    assert "the last commit is kept" in job.stderr, str(job)
    first, end = told(run_elastic(tmp_path, *command, hosts=1))
    assert first["step"] in (2, 4) and end["uses"] == [2]


@pytest.mark.parametrize("trainer", ["accelerate", "transformers", "lightning"])
def test_a_trainer_resumes_from_its_checkpoint_though_the_host_that_saved_it_is_lost(
    tmp_path, trainer
):
    job = run_elastic(tmp_path, HERE / "scripted_trainer.py", tmp_path / "own", trainer, hosts=2)
    assert starts(job) == ["01", "1"], str(job)
    (end,) = told(job)
    assert end["first_step"] in (2, 4) and end["is_restored"] and end["last_step"] == 7, str(job)
