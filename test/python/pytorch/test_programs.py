"""Whole programs: what happens at exit and on failure."""

import re

import pytest

import launch


def test_exit_sees_the_last_update():
    # Registered first, so it runs after gradwire has left the job.
    first = "import atexit\natexit.register(lambda: print('bias', last.bias.tolist()))\n"
    last = """
import torch
import gradwire.torch as hvd
hvd.init()
last = torch.nn.Linear(1_000_000, 2)
torch.nn.init.zeros_(last.bias)
optimizer = hvd.DistributedOptimizer(torch.optim.SGD(last.parameters(), 1), overlap_forward=last)
(last.weight.sum() + last.bias.sum() * (2 * hvd.rank() + 1)).backward()
optimizer.step()
"""
    job = launch.run_python(2, "-c", first + last)
    assert job.stdout.count("bias [-2.0, -2.0]") == 2, job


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


def test_a_loaders_workers_know_the_rank_if_forked_and_are_told_the_cure_if_spawned(tmp_path):
    (program := tmp_path / "train.py").write_text("""
import multiprocessing
import gradwire as gw

gw.init()
if __name__ == "__main__":
    worker = multiprocessing.get_context("spawn").Process(target=print)
    worker.start()
    worker.join()
    assert worker.exitcode == 1

    import torch
    import gradwire.torch as hvd

    def place(_batch=None):
        queries = hvd.is_initialized, hvd.rank, hvd.size, hvd.local_rank, hvd.cross_size
        sets = hvd.global_process_set, last
        return [query() for query in queries], [(each.rank(), each.size()) for each in sets]

    last = hvd.add_process_set([1])
    options = {"collate_fn": place, "num_workers": 1, "multiprocessing_context": "fork"}
    assert list(torch.utils.data.DataLoader([0], **options)) == [place()]
    assert hvd.allreduce(torch.ones(()), op=hvd.Sum) == 2
""")
    job = launch.run_python(2, program)
    assert len(re.findall(r"StateError: .*spawned worker.*__main__", job.stderr)) == 2, job


def test_a_plugin_whose_package_is_missing_names_the_extra():
    job = launch.run_code(
        None,
        """
        import importlib, sys
        extras = ("accelerate", "lightning", "transformers")
        sys.modules.update(dict.fromkeys(extras))
        for extra in extras:
            try:
                importlib.import_module(f"gradwire.{extra}")
            except ModuleNotFoundError as error:
                print(str(error).partition(": ")[2])
        """,
    )
    extras = ("accelerate", "lightning", "transformers")
    assert job.stdout.splitlines() == [f"pip install 'gradwire[{extra}]'" for extra in extras]


@pytest.mark.parametrize(
    "group",
    [
        "hvd.init_process_group(timeout=second)",
        "hvd.init_process_group() or dist.new_group(timeout=second)",
    ],
)
def test_a_groups_timeout_ends_the_wait_for_a_late_rank(group):
    job = launch.run_code(
        2,
        f"""
        import datetime, time
        import torch
        import torch.distributed as dist
        import gradwire.torch as hvd

        second = datetime.timedelta(seconds=1)
        group = {group}
        time.sleep(20 * hvd.rank())
        dist.all_reduce(torch.ones(1), group=group)
        """,
        check=False,
    )
    assert re.search(r"after 1 s \(the group's timeout\).* missing on rank 1", job.stderr), job
