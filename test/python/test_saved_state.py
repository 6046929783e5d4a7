"""What whole jobs keep: residuals saved as the job ends, the memory of a gather, and traces."""

import json

from launch import run_code

PRELUDE = """
import resource, time
import numpy as np
import gradwire as gw
gw.init()
"""

ONE_STEP = """
residuals = gw.ResidualSet(gw.world, "test")
gradient = np.full(3, gw.rank() + 1, np.float32)
gw.allreduce(gradient, residuals.prefix + "w", compression="threshold:9")
"""


def test_one_rank_saves_for_those_that_wait_at_their_exit():
    code = """
    residuals.commit()
    if gw.rank() == 0:
        time.sleep(0.5)
        assert residuals.save().others["w"].tolist() == [5, 5, 5]
    """
    run_code(3, code, PRELUDE + ONE_STEP)


def test_a_save_has_a_deadline_and_names_the_rank_that_has_not_taken_the_step():
    code = """
    if gw.rank() == 0:
        residuals.commit()
        residuals.save()
    time.sleep(60)
    """
    limit = {"GRADWIRE_TIMEOUT_SECONDS": 5}
    job = run_code(2, code, PRELUDE + ONE_STEP, env=limit, check=False)
    assert job.returncode != 0
    assert "waits for rank 1 to take step 1" in job.stderr


def test_gathering_and_saving_take_little_memory_beyond_their_results():
    code = """
    def copies():
        return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / (24 << 10)

    residuals = gw.ResidualSet(gw.world, "test")
    gradient = np.ones(1 << 20, np.float32)
    for name in "abcdef":
        gw.allreduce(gradient, residuals.prefix + name, compression="threshold:9", out=gradient)
    residuals.commit()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    residuals.save()
    assert copies() < 3, copies()
    gw.gather_compression_state(root=0)
    assert gw.rank() == 0 or copies() < 3, copies()
    gw.gather_compression_state()
    assert copies() < gw.size() + 3, copies()
    """
    run_code(6, code, PRELUDE)


def test_a_restart_keeps_the_traces_of_earlier_runs(tmp_path):
    for run in ("first", "second", "third"):
        code = f"gw.allreduce(np.ones(1), '{run}')"
        run_code(None, code, PRELUDE, env={"GRADWIRE_TIMELINE": tmp_path / "trace.json"})
    for file, run in {
        "trace.1.json": "first",
        "trace.2.json": "second",
        "trace.json": "third",
    }.items():
        assert run in {event["name"] for event in json.loads((tmp_path / file).read_text())}
