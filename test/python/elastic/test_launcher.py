"""gradwire-run and gradwire.run, apart from the recovery of a training's state."""

import io
import json
import re
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from unittest import mock

import pytest
from elastic_lab import GRADWIRE_RUN, gradwire_run, needs_open_mpi, run_elastic, starts, told

import gradwire as gw
from gradwire.launcher import flags, hosts, output
from launch import environment, on_hosts, run_code

pytestmark = needs_open_mpi
INIT = "import os, sys, time, gradwire as gw; gw.init(); "
PYTHON = sys.executable


def test_a_host_file_may_be_as_users_save_it(tmp_path):
    text = (
        "\ufeff# ours\r\none slots=2\r\n\r\n  two:1  # spare\r\none slots = 1\r\n10.0.0.3\r\noff:0"
    )
    (tmp_path / "hosts").write_bytes(text.encode())
    launch = flags.parse(["-np", "4", "--hostfile", str(tmp_path / "hosts"), "true"])
    assert launch.slots == {"one": 2, "two": 1, "10.0.0.3": 1}


@pytest.mark.parametrize("name", ["-oProxyCommand=x", "a;b", "$(id)", "a b", "a:x", "a:-1", "`a`"])
def test_a_name_can_be_no_option_and_no_command(name):
    with pytest.raises(gw.InvalidArgument, match="is not a host"):
        hosts.parse([name])


def test_hosts_that_have_the_commit_keep_their_places():
    slots = {"new": 4, "b": 2, "a": 1}
    assert [*hosts.place(slots, 4, first=["a", "gone", "b"]).items()] == [
        ("a", 1), ("b", 2), ("new", 1),
    ]  # fmt: skip
    assert [hosts.host_of(rank, slots) for rank in (3, 4, 6, 7)] == ["new", "b", "a", None]


def test_a_host_that_keeps_failing_is_left_out_for_longer_each_time():
    bans = hosts.Bans(10, 30)
    assert [bans.note_failure("a", now) for now in (0, 1, 2, 20, 50)] == [0, 0, 10, 20, 30]
    assert (bans.allows("a", 79), bans.allows("a", 80), bans.allows("b", 50)) == (False, True, True)
    assert bans.note_failure("a", 10_000) == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-np 2 --gloo true", "--gloo has no meaning here"),
        ("-np 2 --cycle-time-ms 3 true", "--cycle-time-ms has no meaning here"),
        ("-np 0 true", "invalid positive value"),
        ("-np 2", "give the command"),
        ("-np 3 -H a:2 true", "2 slots, for 3 ranks"),
        ("-np 2 --min-np 3 true", "from --min-np to --max-np"),
        ("-np 2 --hostfile /missing true", "cannot read /missing"),
    ],
)
def test_bad_flags_are_refused_by_name(arguments, message):
    with pytest.raises(gw.InvalidArgument, match=message):
        flags.parse(arguments.split())


def test_lines_that_mpirun_has_cut_and_mixed_come_out_whole():
    class Trickle(io.BytesIO):
        def read(self, size):
            return super().read(5)

    mixed = b"[1,0]<stdout>:a[1,1]<stdout>:[b]\nits own\n[1,0]<stdout>:c\n[1,1]<stdout>:end"
    expected = [(1, b"[b]\n"), (None, b"its own\n"), (0, b"ac\n"), (1, b"end\n")]
    for pipe in (io.BytesIO, Trickle):
        assert list(output.lines_by_rank(pipe(mixed), has_space=False)) == expected


@pytest.mark.parametrize("tag", [b"[1,0]<stderr>:", b"[prterun-a-7@1,0]<stderr>: "])
def test_a_line_is_whole_wherever_mpirun_or_the_pipe_cuts_it(tag):
    line = b'a["b", [1,2]: [c] \x1b[0m [\n'
    for cut in range(1, len(line)):
        printed = tag + line[:cut] + tag + line[cut:]
        for end in range(1, len(printed)):
            pipe = mock.Mock(**{"read.side_effect": [printed[:end], printed[end:], b""]})
            assert list(output.lines_by_rank(pipe, has_space=tag.endswith(b" "))) == [(0, line)]


@pytest.mark.parametrize("slots", [[2], [1, 1]])
def test_an_unfinished_line_takes_nothing_from_another_rank_or_stream(slots):
    code = INIT + textwrap.dedent("""
        for piece in (f"rank {gw.rank()} on ", "{}\\n"):
            for pipe, name in ((1, "stdout"), (2, "stderr")):
                os.write(pipe, piece.format(name).encode())
            gw.barrier()
            time.sleep(0.3)
    """)
    places = ",".join(f"host{index}:{count}" for index, count in enumerate(slots))
    job = gradwire_run("-np", 2, "-H", places, PYTHON, "-c", code, under=on_hosts(slots))
    for name, text in (("stdout", job.stdout), ("stderr", job.stderr)):
        lines = sorted(line for line in text.splitlines() if line.startswith("[1,"))
        assert lines == [f"[1,{rank}]<{name}>:rank {rank} on {name}" for rank in (0, 1)], str(job)


def test_arguments_and_variables_reach_other_hosts_as_text(tmp_path):
    words = ["a b", ":", "--mca", "$(touch x);", "'\"", "", "é\n"]
    code = INIT + (
        "import json; print(json.dumps([sys.argv[1:], len(os.sched_getaffinity(0)), "
        "*map(os.getenv, ['GRADWIRE_TEST', 'NCCL_SOCKET_IFNAME'])]))"
    )
    gradwire_run(
        *("-np", 2, "-H", "host0,host1", "--network-interface", "eth0"),
        *("--output-filename", tmp_path, PYTHON, "-c", code, *words),
        under=on_hosts([1, 1]),
        env={"GRADWIRE_TEST": "$HOME `id`"},
    )
    cores = int(subprocess.check_output(["env", "-u", "OMP_NUM_THREADS", "nproc"]))
    seen = json.loads((tmp_path / "rank.1" / "stdout").read_text())
    assert seen == [words, cores, "$HOME `id`", "eth0"]


@pytest.mark.parametrize("elastic", [[], ["--min-np", 1]])
def test_a_scripts_error_is_shown_once_and_not_tried_again(elastic):
    job = gradwire_run("-np", 2, *elastic, PYTHON, "-c", INIT + "1 / 0", check=False)
    assert job.returncode == 1 and job.stderr.count("ZeroDivisionError") == 1, str(job)
    assert "starting again" not in job.stderr


@pytest.mark.parametrize("elastic", [[], ["--min-np", 1]])
def test_the_jobs_status_is_returned(elastic):
    job = gradwire_run("-np", 2, *elastic, PYTHON, "-c", INIT + "sys.exit(7)", check=False)
    assert job.returncode == 7 and "starting again" not in job.stderr, str(job)


def test_a_script_that_always_crashes_is_given_up():
    flags = "-np", 1, "--min-np", 1, "--blacklist-cooldown-range", 1, 1
    job = gradwire_run(*flags, PYTHON, "-c", INIT + "os.kill(os.getpid(), 9)", check=False)
    assert job.returncode == 1 and "6 times with no commit between" in job.stderr, str(job)
    assert "left out for 1 s" in job.stderr, str(job)


def test_a_job_that_commits_between_its_crashes_is_not_given_up():
    code = INIT + textwrap.dedent("""
        from gradwire import launched
        attempt = launched.restarts()
        if attempt < 14 and attempt % 2:
            launched.report(launched.Report.COMMITTED, f"series-0 {attempt}")
            launched.report(launched.Report.READY_TO_RESTART)
            time.sleep(60)
        elif attempt < 14:
            os.kill(os.getpid(), 9)
    """)
    flags = "-np", 1, "--min-np", 1, "--blacklist-cooldown-range", 1, 1
    assert gradwire_run(*flags, PYTHON, "-c", code).stderr.count("starting again") == 14


def is_running(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_ends_every_rank(number):
    code = INIT + "print(f'{os.getpid()}', flush=True); time.sleep(60)"
    with subprocess.Popen(
        [*GRADWIRE_RUN, "-np", "2", PYTHON, "-c", code],
        env=environment(), stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as launcher:  # fmt: skip
        ranks = [int(launcher.stdout.readline().partition(":")[2]) for _ in range(2)]
        launcher.send_signal(number)
        assert launcher.wait(30) == (-number if number == signal.SIGKILL else 128 + number)
    deadline = time.monotonic() + 20 * (number == signal.SIGKILL)
    while any(map(is_running, ranks)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_discovery_script_that_fails_keeps_its_last_list(tmp_path):
    code = INIT + f"gw.rank() or os.remove('{tmp_path}/hosts'); time.sleep(3); print('{{}}')"
    job = run_elastic(tmp_path, "-c", code, hosts=2)
    assert starts(job) == ["01"] and told(job) == [{}], str(job)
    assert len(re.findall("its last list stays: status 1: cat:", job.stderr)) == 1, str(job)


def test_a_new_host_that_cannot_start_the_script_is_left_out(tmp_path):
    (tmp_path / "job.py").write_text(
        textwrap.dedent(f"""
        import socket, sys, time
        assert socket.gethostname() != "host1"
        import gradwire as gw
        from gradwire import launched
        from gradwire.commits.series import Series
        gw.init()
        if launched.restarts() == 0:
            open("{tmp_path}/hosts", "w").write("host0\\nhost1")
            while not launched.is_asked_to_restart():
                time.sleep(0.05)
            Series(launched.state_dir(), "none").restart()
        """)
    )
    job = run_elastic(tmp_path, tmp_path / "job.py", hosts=2, listed=1)
    assert starts(job) == ["0", "01", "01", "01", "0"], str(job)
    assert "host1 has failed to start, so often that it is left out" in job.stderr


def test_run_returns_each_ranks_result_or_raises_its_error():
    code = """
        import pytest, gradwire

        def work(text, times):
            gradwire.init()
            return gradwire.rank(), text * times

        results = gradwire.run(work, ("x" * 100_000,), {"times": 2}, num_proc=2)
        assert results == [(0, "x" * 200_000), (1, "x" * 200_000)]
        with pytest.raises(gradwire.Error, match="can't multiply"):
            gradwire.run(work, ("x", "y"), num_proc=2)
    """
    run_code(None, code)
