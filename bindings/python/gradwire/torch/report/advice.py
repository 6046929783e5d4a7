"""Predicts a step under each change that a user could make, and chooses one."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gradwire.torch.report.steps import Setup, Steps, slowest

#: Encoding, adding and decoding an element, on one core.
_CODEC_SECONDS = 2e-9
#: Taking an element's change and applying the outer step, in the trainer's own thread.
_ROUND_SECONDS = 4e-9
_FRAGMENT_ELEMENTS = 1 << 16
#: Each codec's bits. A lossy change must gain this many times more than one that is not.
_CODECS = {"int8": (8.25, 1.1), "int4": (4.25, 1.2)}
#: Local steps with int2, and how many times the steps they need for one loss.
_LOCAL_STEPS = {5: 1.4, 20: 1.8}
_LEAST_GAIN = 1.15


@dataclass(frozen=True)
class Change:
    cause: str
    advice: str
    step_seconds: float
    #: Arguments for the optimizer, if they are the change.
    settings: dict[str, Any] = field(default_factory=dict)
    cost: float = 1.0


def best_change(steps: Steps, setup: Setup, ranks: list[int]) -> Change:
    changes = [*_of_the_ranks(steps, ranks), *_of_the_link(steps, setup, len(ranks))]
    best = min(changes, key=lambda change: change.step_seconds * change.cost)
    if best.step_seconds * max(best.cost, _LEAST_GAIN) < steps.step_seconds:
        return best
    if setup.hosts > 1 and steps.waited_seconds > steps.step_seconds / 4:
        advice = "The link holds up the step, but no setting gains more than it costs"
        return Change(_trouble_with_the_link(steps), advice, steps.step_seconds)
    return Change("none", "The network is not the limit", steps.step_seconds)


def _trouble_with_the_link(steps: Steps) -> str:
    # On a long link the bytes of a short burst wait for round trips too.
    return "long link" if 2 * steps.exchange_seconds > steps.bytes_seconds else "slow link"


def _of_the_ranks(steps: Steps, ranks: list[int]) -> Iterator[Change]:
    def with_compute(seconds: float) -> float:
        shorter = steps.step_seconds - (slowest(steps.compute) - seconds)
        return max(shorter, seconds, min(steps.bytes_seconds, steps.step_seconds))

    means = steps.compute.mean(axis=1)
    yield Change(
        "uneven batches",
        "The ranks take turns to be late: give them equal work in each step, as by grouping "
        "sequences of one length",
        with_compute(float(means.max())),
    )
    if len(means) > 1:
        rank = int(means.argmax())
        usual = float(np.median(np.delete(means, rank)))
        mended = steps.compute.copy()
        mended[rank] -= means[rank] - usual
        yield Change(
            "slow rank",
            f"Rank {ranks[rank]} computes for {1e3 * means[rank]:.0f} ms and the others for "
            f"{1e3 * usual:.0f}: bring it up to their speed",
            with_compute(slowest(mended)),
        )


def _of_the_link(steps: Steps, setup: Setup, ranks: int) -> Iterator[Change]:
    busy = steps.step_seconds - steps.waited_seconds
    latency = min(steps.waited_seconds, steps.exchange_seconds)
    exposed = steps.waited_seconds - latency - steps.codec_wait_seconds
    hidden = max(steps.bytes_seconds - exposed, 0)
    dense_bytes = setup.large_bytes + setup.small_bytes
    # An embedding may go by its rows, so no more counts than a ring would need for what was sent.
    measured = steps.bytes_sent * ranks / max(2 * (ranks - 1), 1)
    now_bytes = max(min(dense_bytes / (setup.local_steps or 1) - steps.bytes_saved, measured), 1)

    def share_of_bytes(bits: float) -> float:
        return (setup.large_elements * bits / 8 + setup.small_bytes) / now_bytes

    def with_bytes(share: float) -> float:
        # Overlap keeps the link busy all along. Without it, the bytes may all come at the end.
        at_best, at_worst = max(share * steps.bytes_seconds - hidden, 0), share * max(exposed, 0)
        return busy + latency + (at_best if setup.overlap_off is None else (at_best + at_worst) / 2)

    if setup.local_steps is None and steps.bytes_saved > 0:
        exact = dense_bytes / now_bytes * steps.bytes_seconds
        advice = "The codec takes longer than the bytes that it saves: drop it"
        yield Change("codec", advice, busy + latency + exact, {"compression": None})
    if setup.hosts == 1:
        return
    if setup.overlap_off is not None:
        hides = min(steps.forward_seconds, steps.waited_seconds - latency)
        floor = max(busy, steps.bytes_seconds) + latency
        advice = "Let the next forward pass overlap the exchange"
        yield Change("no overlap", advice, max(steps.step_seconds - hides, floor))
    for codec, (bits, cost) in _CODECS.items():
        if setup.local_steps is None and share_of_bytes(bits) < 0.9:
            seconds = with_bytes(share_of_bytes(bits)) + setup.large_elements * _CODEC_SECONDS
            advice = f'Pass compression="{codec}"'
            yield Change("slow link", advice, seconds, {"compression": codec}, cost)
    paid = max(
        (cost for k, cost in _LOCAL_STEPS.items() if k <= (setup.local_steps or 1)), default=1
    )
    for count, cost in _LOCAL_STEPS.items():
        if count > (setup.local_steps or 1):
            round_seconds = share_of_bytes(2.25) * steps.bytes_seconds
            yield _with_local_steps(steps, setup, count, round_seconds, cost / paid)


def _with_local_steps(
    steps: Steps, setup: Setup, count: int, round_seconds: float, cost: float
) -> Change:
    """`round_seconds` is what the link needs for the bytes of one whole exchange."""
    delay = 1 if setup.is_in_trainer else 2
    fragments = min(max(setup.large_elements // _FRAGMENT_ELEMENTS, 1), count)
    compute = steps.step_seconds - steps.waited_seconds
    compute += setup.large_elements * (_CODEC_SECONDS + _ROUND_SECONDS) / count
    overdue = max(steps.exchange_seconds + round_seconds / fragments - delay * compute, 0)
    waits = overdue / math.ceil(delay * fragments / count) * fragments / count
    settings: dict[str, Any] = {"local_steps": count, "compression": "int2"}
    if not setup.is_in_trainer:
        settings["delay_steps"] = delay
    arguments = ", ".join(f"{name}={value!r}" for name, value in settings.items())
    advice = f"Take local steps, {arguments}, and about {cost:.1f} times as many for one loss"
    seconds = max(compute + waits, round_seconds / count)
    # The loss of a larger model is less sure than that of the one measured.
    return Change(_trouble_with_the_link(steps), advice, seconds, settings, 1.2 * cost)
