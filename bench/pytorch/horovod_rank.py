"""A rank of the Horovod job, which takes its turns when its twin in the main job says so.

It runs under Horovod's own Python and MPI: see guest.py.
"""

import json
import os
import socket
import sys
from collections.abc import Callable

import horovod
import horovod.torch as hvd
import torch
import workloads
from turns import time_samples, training_step


def allreduce(elements: int) -> Callable[[], object]:
    tensor = torch.ones(elements)
    return lambda: hvd.allreduce_(tensor, name=f"{elements}", op=hvd.Sum)


def trainer(model_name: str) -> Callable[[], object]:
    model, optimizer = workloads.fresh(model_name, hvd.rank())
    return training_step(model, hvd.DistributedOptimizer(optimizer, model.named_parameters()))


def main() -> None:
    folder, threads = sys.argv[1:]
    torch.set_num_threads(int(threads))
    hvd.init()
    builders: dict[str, Callable[..., Callable[[], object]]] = {
        "allreduce": allreduce,
        "trainer": trainer,
    }
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(f"{folder}/{hvd.rank()}")
        line = connection.makefile("rw", buffering=1)
        version = f"{horovod.__version__} with PyTorch {torch.__version__}"
        print(json.dumps([os.getpid(), version]), file=line, flush=True)
        for request, *arguments in map(json.loads, line):
            answer = None
            if request in builders:
                step = builders[request](*arguments)
            else:
                hvd.barrier()
                answer = time_samples(step, *arguments)
            print(json.dumps(answer), file=line, flush=True)
    hvd.shutdown()


if __name__ == "__main__":
    main()
