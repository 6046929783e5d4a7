"""Whole programs: what happens at exit and on failure."""

import re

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
