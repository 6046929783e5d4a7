"""Makes up a training loop from a seed, spells it as calls, and offers simpler loops like it.

A loop is a Setup and some Rounds, each of which ends in one step. Every choice of their fields is a
loop that a user may write, since calls() leaves out what does not apply. So a failing loop can be
shrunk by putting fields back to their defaults.
"""

import dataclasses
import random
from collections.abc import Iterator
from dataclasses import dataclass

# Every model also has "bias", which is always trained, so that each step has a gradient.
OPTIONAL_PARTS = ("small", "large", "tied", "table")
# The thresholds lie on the grid of the gradients, so that no rounding decides what a codec sends.
CODECS = ("2bit:0.375", "threshold:0.375", "topk:0.25", "fp16")
# How a checkpoint's optimizer state reaches the ranks.
CHECKPOINTS = ("rank 0's", "rank 0's, broadcast", "gathered", "each rank's")


@dataclass(frozen=True)
class Setup:
    through: str = "DistributedOptimizer"
    parts: tuple[str, ...] = ()
    rule: str = "sgd"
    overlap: bool = False
    compression: str | None = None
    passes_per_step: int = 1
    set_to_none: bool = True
    scaler: bool = False
    #: Whether max_grad_norm is given.
    limit: bool = False
    #: When replicas that start unequal are broadcast: "at once", "after a step" or "never".
    unequal_until: str | None = None
    checkpoint: str = CHECKPOINTS[0]


@dataclass(frozen=True)
class Round:
    batch: int = 0
    #: Something done to the model or the optimizer between two steps, and to which part.
    change: str | None = None
    part: str = "small"
    #: Whether zero_grad() is left out, so that the last step's gradients count again.
    keeps_gradients: bool = False
    #: Backward passes that are thrown away, and whose zero_grad() does so.
    dropped: int = 0
    dropped_by: str = "optimizer"
    #: Passes under no_sync(), before those that count.
    unsynced: int = 0
    #: Passes beyond passes_per_step; below zero, the short end of an epoch.
    extra: int = 0
    #: Who leaves `part` out of the forward pass.
    unused_on: str | None = None
    #: The rank on which the gradient of `part` is infinite.
    overflow_on: int | None = None
    synchronize: bool = False
    #: Who reads the gradients before the step.
    logged_on: str | None = None
    #: A call that changes the gradients before the step.
    edit: str | None = None
    #: Whether the last backward pass runs inside step().
    closure: bool = False
    #: What a signal's handler does on rank 0, while it waits for a late rank: "raise" or "save".
    interrupt: str | None = None
    #: What is read after the step.
    read: str | None = None


@dataclass(frozen=True)
class Call:
    """A method of Training, and its arguments."""

    method: str
    arguments: dict

    def __str__(self):
        return f"loop.{self.method}({_spelled(self.arguments)})"


@dataclass(frozen=True)
class Loop:
    setup: Setup
    rounds: tuple[Round, ...]

    def calls(self) -> list[Call]:
        calls = [_call("broadcast")] if self.setup.unequal_until == "at once" else []
        for index, each in enumerate(self.rounds):
            unequal = self.setup.unequal_until == "never"
            unequal |= self.setup.unequal_until == "after a step" and index == 0
            # A change or a skipped step would put off the comparison of the replicas.
            calls += _calls_of(self.setup, Round(each.batch) if unequal else each)
            if self.setup.unequal_until == "after a step" and index == 0:
                calls.append(_call("broadcast"))
        return [*calls, _call("read_weights")]

    def __str__(self):
        return "\n".join(
            [f"loop = start({_spelled(_chosen(self.setup))})", *map(str, self.calls())]
        )


def make_up(seed: int) -> Loop:
    dice = random.Random(seed)

    def sometimes(chance, *choices, otherwise=None):
        return dice.choice(choices) if dice.random() < chance else otherwise

    setup = Setup(
        through=dice.choice(["DistributedOptimizer"] * 2 + ["ddp_hook", "StoreOptimizer"]),
        parts=tuple(part for part in OPTIONAL_PARTS if dice.random() < 0.6),
        rule=dice.choice(["sgd", "momentum", "adagrad", "adamw"]),
        overlap=dice.random() < 0.5,
        compression=sometimes(0.5, *CODECS),
        passes_per_step=dice.choice([1, 1, 2]),
        set_to_none=dice.random() < 0.7,
        scaler=dice.random() < 0.25,
        unequal_until=sometimes(0.15, "at once", "after a step", "never"),
        checkpoint=dice.choice(CHECKPOINTS),
    )
    # A codec's norm is an estimate, which the reference cannot follow to the last bit.
    if setup.through != "StoreOptimizer" and not setup.compression and seed % 2:
        setup = dataclasses.replace(setup, limit=True)
    rounds = [
        Round(
            batch=dice.randrange(8),
            change=sometimes(0.45, *_CHANGES),
            part=dice.choice(setup.parts or OPTIONAL_PARTS),
            keeps_gradients=dice.random() < 0.05,
            dropped=sometimes(0.2, 1, 2, otherwise=0),
            dropped_by=dice.choice(["optimizer", "model"]),
            unsynced=sometimes(0.2, 1, otherwise=0),
            extra=sometimes(0.15, -1, 1, otherwise=0),
            unused_on=sometimes(0.2, "rank 0", "rank 1", "every rank"),
            overflow_on=sometimes(0.3, 0, 1),
            synchronize=dice.random() < 0.1,
            logged_on=sometimes(0.2, "rank 0", "every rank"),
            edit=sometimes(0.25, "clip", "clip", "replace_gradients"),
            closure=dice.random() < 0.08,
            interrupt=sometimes(0.025, "raise", "save"),
            read=sometimes(0.3, "weights", "alias", "gradients", "copy", "slope"),
        )
        for _ in range(dice.randint(2, 4))
    ]
    # A last plain step brings out what the others left in the residuals and the optimizer's state.
    return Loop(setup, (*rounds, Round()))


def simpler(loop: Loop) -> Iterator[Loop]:
    """The loops with one round, one part or one choice less."""
    setup, rounds = loop.setup, loop.rounds
    for index in range(len(rounds)):
        yield Loop(setup, rounds[:index] + rounds[index + 1 :])
    for part in setup.parts:
        fewer = tuple(other for other in setup.parts if other != part)
        yield Loop(dataclasses.replace(setup, parts=fewer), rounds)
    for plainer in _with_a_default(setup):
        yield Loop(plainer, rounds)
    for index, each in enumerate(rounds):
        for plainer in _with_a_default(each):
            yield Loop(setup, (*rounds[:index], plainer, *rounds[index + 1 :]))


_CHANGES = (
    *("freeze", "unfreeze", "cast", "replace", "load_weights", "shift_weights"),
    *("halve_rate", "save", "restore", "restart"),
)


def _calls_of(setup: Setup, round: Round) -> Iterator[Call]:
    part = round.part if round.part in setup.parts else None
    if round.change is not None:
        yield from _change(setup, round.change, part, round.batch)
    # It is left open what a step leaves in the gradients under a scaler or a codec.
    if not round.keeps_gradients or setup.scaler or setup.compression:
        yield _call("zero_grad")

    counted = setup.passes_per_step if setup.through != "ddp_hook" else 1
    for index in range(min(round.dropped, counted)):
        yield _call("backward", batch=round.batch + 4 + index)
    if round.dropped:
        yield _call("zero_grad", of=round.dropped_by)

    options = {}
    if round.unused_on and part and _may_lack_a_gradient(setup, part):
        options["unused"] = (part, round.unused_on)
    for _ in range(round.unsynced):
        yield _call("backward", batch=round.batch + 3, **options, no_sync=True)
    passes = max(counted + round.extra, 1)
    for index in range(passes - 1):
        yield _call("backward", batch=round.batch + 1 + index, **options)
    if round.overflow_on is not None and setup.scaler:
        options["overflow"] = (part or "bias", round.overflow_on)
    # DDP waits in C++, where no handler runs, and GradScaler.step() cannot be called twice.
    interrupt = round.interrupt if setup.through != "ddp_hook" and not setup.scaler else None
    if interrupt:
        yield _call("delay_rank_1")
    elif round.closure and not setup.scaler:
        yield _call("step_with_closure", batch=round.batch, **options)
        return
    yield _call("backward", batch=round.batch, **options)

    # A step that is short of passes has no average yet. Only the optimizer can be asked for one.
    is_short, touches = passes < counted, round.logged_on or round.edit
    if setup.through == "DistributedOptimizer" and (round.synchronize or (is_short and touches)):
        yield _call("synchronize")
        is_short = False
    if round.logged_on and not is_short:
        # An edit, and a scaler, read them on every rank anyway.
        is_shared = setup.through == "StoreOptimizer" and (round.edit or setup.scaler)
        yield _call(
            "read_gradients",
            on="every rank" if is_shared and setup.compression else round.logged_on,
        )
    if round.edit and not is_short:
        yield _call(round.edit)
    yield _call("interrupted_step", handler=interrupt) if interrupt else _call("step")
    if round.read and (round.read, setup.through) != ("gradients", "StoreOptimizer"):
        yield _call(f"read_{round.read}")


def _change(setup: Setup, change: str, part: str | None, batch: int) -> Iterator[Call]:
    if change == "restart":
        yield _call("save")
        yield _call("restore", afresh=True)
    elif change == "load_weights":
        yield _call(change, seed=10 + batch)
    elif change not in ("freeze", "cast", "replace"):
        yield _call(change)
    elif part is None:
        return
    elif change == "freeze":
        if _may_lack_a_gradient(setup, part):
            yield _call(change, part=part)
    elif setup.through == "ddp_hook":
        return  # DDP allows neither of the next two
    elif change == "replace":
        if setup.through != "StoreOptimizer" or setup.rule == "sgd":  # a key keeps its state
            yield _call(change, part=part)
    elif setup.rule == "sgd" and part != "table":  # the other rules keep state of the old type
        # No codec takes float64, and the store keeps float32 masters for bfloat16.
        is_wide = setup.through == "StoreOptimizer" or (batch % 2 and not setup.compression)
        yield _call(change, part=part, to="float64" if is_wide else "bfloat16")


def _may_lack_a_gradient(setup: Setup, part: str) -> bool:
    if setup.through == "ddp_hook" and part == "table":
        return False  # DDP refuses that
    # It is left open whether a zeroed gradient that no pass reached lets its residual out.
    return setup.set_to_none or setup.compression is None


def _with_a_default(record):
    for field in dataclasses.fields(record):
        if field.name in _chosen(record):
            yield dataclasses.replace(record, **{field.name: field.default})


def _chosen(record) -> dict:
    values = {field: getattr(record, field.name) for field in dataclasses.fields(record)}
    return {field.name: value for field, value in values.items() if value != field.default}


def _call(method: str, **arguments) -> Call:
    return Call(method, arguments)


def _spelled(arguments: dict) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in arguments.items())
