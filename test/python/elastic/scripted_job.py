"""An elastic job that brings faults upon itself: scripted_job.py FOLDER RECIPE [FAULT...].

A fault is ATTEMPT:STEP:RANK:KIND, and comes just before that step's commit, if it has one.
"""

import hashlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader

import gradwire as gw
import gradwire.torch as hvd
from gradwire import launched
from gradwire.commits import folder

SAMPLES, BATCH, EPOCHS, STEPS_A_COMMIT = 61, 2, 2, 2
HOME, RECIPE, FAULTS = Path(sys.argv[1]), sys.argv[2], sys.argv[3:]


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def kill_while_writing():
    def write_a_part(path, chunks):
        path.write_bytes(bytes(next(iter(chunks))))
        kill()

    folder._write_new = write_a_part


def add_a_host():
    with (HOME / "hosts").open("a") as listing:
        print(f"host{gw.size()}", file=listing)
    deadline = time.monotonic() + 60
    while not launched.is_asked_to_restart():
        assert time.monotonic() < deadline
        time.sleep(0.05)


KINDS = {
    "kill": kill,
    "tear": kill_while_writing,
    "freeze": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "cut": lambda: subprocess.run(["netlab", "cut", socket.gethostname()], check=True),
    "add": add_a_host,
    "dawdle": lambda: time.sleep(2 * float(os.environ["GRADWIRE_PEER_TIMEOUT_SECONDS"])),
}


def tell(**facts):
    if gw.rank() == 0:
        print(json.dumps(facts), flush=True)


@hvd.elastic.run
def train(state):
    tell(step=state.step, is_reset=bool(resets))
    while state.sampler.epoch < EPOCHS:
        for index, batch in enumerate(DataLoader(data, BATCH, sampler=state.sampler)):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
            uses = np.zeros(SAMPLES, np.float32)
            uses[state.sampler.get_indices(index, BATCH)] = 1
            if RECIPE == "store":
                state.store.push("uses", uses)
            state.uses += gw.allreduce(uses, "uses", op="sum")
            state.sampler.record_batch(index, BATCH)
            state.step += 1
            for fault in FAULTS:
                if fault.startswith(f"{launched.restarts()}:{state.step}:{gw.rank()}:"):
                    KINDS[fault.rpartition(":")[2]]()
            if state.step % STEPS_A_COMMIT == 0:
                state.commit()
        state.sampler.set_epoch(state.sampler.epoch + 1)


hvd.init()
data = torch.randn(SAMPLES, 80, generator=torch.Generator().manual_seed(0))
torch.manual_seed(gw.rank())
model = torch.nn.Sequential(torch.nn.Linear(80, 80), torch.nn.Tanh(), torch.nn.Linear(80, 80))
adamw, more, resets = torch.optim.AdamW(model.parameters(), 1e-2), {}, []
if RECIPE == "local":
    optimizer = hvd.LocalStepOptimizer(adamw, model, 3, delay_steps=1, compression="int4")
else:
    optimizer = hvd.DistributedOptimizer(
        adamw, model.named_parameters(), compression="int4", overlap_forward=model
    )
if RECIPE == "store":
    more["store"] = gw.KVStore()
    more["store"].init("uses", np.zeros(SAMPLES, np.float32))
    more["store"].set_optimizer("sgd", lr=1, rescale_grad=1)
sampler, no_uses = hvd.elastic.ElasticSampler(data), np.zeros(SAMPLES, np.float32)
state = hvd.elastic.TorchState(model, optimizer, sampler=sampler, step=0, uses=no_uses, **more)
state.register_reset_callbacks([lambda: resets.append(gw.size())])
train(state)
optimizer.synchronize()
weights = hashlib.sha256(b"".join(each.numpy().tobytes() for each in model.state_dict().values()))
tell(
    uses=sorted(set(state.uses.tolist())),
    stored=sorted(set(state.store.pull("uses").tolist())) if more else None,
    weights=sorted(set(hvd.allgather_object(weights.hexdigest()))),
)
