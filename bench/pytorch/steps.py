"""The time of a training step, and gradwire's standing against DDP at its best bucket size."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
import torch.distributed as dist
import workloads
from contest import Contender, Row, hosts, run_contest
from entrants import Entrant
from guest import Guest, Twin
from turns import training_step

import gradwire as gw
import gradwire.torch as hvd


def measure(
    model_name: str, entrants: Sequence[Entrant], rounds: int, samples: int, twin: Twin | None
) -> Row:
    contenders: list[Contender] = [Guest(twin, "trainer", model_name)] if twin else []
    losses = []
    for entrant in entrants:
        model, optimizer = workloads.fresh(model_name, gw.rank())
        if entrant.least_share == 1 and hasattr(model, "losses"):
            losses.append(model.losses)
        limit = getattr(model, "max_grad_norm", None)
        wrapped, optimizer = entrant.distribute(model, optimizer, limit)
        drain = functools.partial(entrant.finish, optimizer, True) if entrant.overlaps else None
        step = training_step(wrapped, optimizer)
        contenders.append(
            Contender(
                entrant.name, step, drain, entrant.least_share, entrant.warmups, entrant.round_steps
            )
        )
    run_contest(contenders, rounds, samples)
    row = _row(contenders, workloads.least_bytes(model))
    if losses:  # of the exact contenders, over the steps that all have taken
        row["loss_spread"] = float(np.ptp(list(zip(*losses, strict=False)), axis=1).max())
    return row


def measure_four_bytes(rounds: int, samples: int) -> Row:
    value = torch.zeros(1)
    contenders = [
        Contender("DDP, all_reduce", lambda: dist.all_reduce(value), calls=100),
        Contender("gradwire", lambda: hvd.allreduce(value, name="value", op=hvd.Sum), calls=100),
    ]
    run_contest(contenders, rounds, samples)
    return _row(contenders, value.nbytes)


def _row(contenders: Sequence[Contender], dense_bytes: int) -> Row:
    """A machine's speed drifts, so each ratio is a median over samples of the same round."""
    row: Row = {"contenders": [contender.result(dense_bytes) for contender in contenders]}
    samples = {contender.name: np.array(contender.seconds) for contender in contenders}
    peers = [seconds for name, seconds in samples.items() if name.startswith("DDP, ")]
    for name, key in (("gradwire", "speedup"), ("gradwire, overlap", "overlap_speedup")):
        if peers and name in samples:
            row[key] = min(float(np.median(seconds / samples[name])) for seconds in peers)
    unclipped = samples.get("gradwire, overlap, unclipped")
    if unclipped is not None and "gradwire, overlap" in samples:
        row["over_unclipped"] = float(np.median(samples["gradwire, overlap"] / unclipped))
    for each in row["contenders"]:
        if each["name"] == "gradwire" and hosts() > 1:
            row["bytes_ratio"] = each["link_bytes"] / (2 * (hosts() - 1) * dense_bytes)
    if peers and {"gradwire", "no communication"} <= samples.keys():
        local = samples["no communication"]
        added = min(float(np.median(seconds - local)) for seconds in peers)
        ours = float(np.median(samples["gradwire"] - local))
        row["added_time_ratio"] = ours / added if added > 0 else None  # or noise has swamped it
    return row
