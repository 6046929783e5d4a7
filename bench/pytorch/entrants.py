"""The ways to train one model on all ranks: DDP on Gloo with its hooks, and gradwire's."""

import functools
import inspect
import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from contest import hosts
from rounds import Rounds
from torch import nn
from torch._C._distributed_c10d import TCPStore
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

import gradwire as gw
import gradwire.torch as hvd

SPARSEST = 1e-4  # the share of the bytes below which a codec cannot have used the links
EXACT_POWER_SGD_STEPS = 2  # the fewest that PyTorch allows
WHOLE_MODEL_MIB = 1024

#: Takes a model that is the same on every rank, its optimizer, and the norm to clip to, if any.
Distribute = Callable[[nn.Module, Optimizer, float | None], tuple[nn.Module, Optimizer]]


@dataclass(frozen=True)
class Entrant:
    name: str
    distribute: Distribute
    least_share: float = 1.0
    warmups: int = 1
    overlaps: bool = False
    #: Ends what the optimizer has in flight; and if told that it is the end, makes one model.
    finish: Callable[[Any, bool], object] = lambda optimizer, is_end: None
    #: The steps in which it exchanges everything once.
    round_steps: int = 1


def start_gloo() -> None:
    """Brings up torch.distributed on Gloo, with rank 0 as its meeting point."""
    if hosts() == 1:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    host = hvd.broadcast_object("127.0.0.1" if hosts() == 1 else socket.gethostname())
    serves = gw.rank() == 0
    store = TCPStore(host, 0, is_master=True, wait_for_workers=False) if serves else None
    port = hvd.broadcast_object(store.port if store is not None else 0)
    store = store or TCPStore(host, port)
    dist.init_process_group("gloo", store=store, rank=gw.rank(), world_size=gw.size())


def wrap_in_ddp(model: nn.Module, bucket_mib: int) -> DistributedDataParallel:
    options: dict[str, Any] = {"bucket_cap_mb": bucket_mib, "gradient_as_bucket_view": True}
    if "init_sync" in inspect.signature(DistributedDataParallel).parameters:
        options["init_sync"] = False  # a broadcast of equal weights only wastes a slow link's time
    return DistributedDataParallel(model, **options)


def _clipping(wrap: Callable[[nn.Module], nn.Module]) -> Distribute:
    def distribute(
        model: nn.Module, optimizer: Optimizer, max_norm: float | None
    ) -> tuple[nn.Module, Optimizer]:
        def clip(*_: object) -> None:
            if max_norm is not None:
                nn.utils.clip_grad_norm_(model.parameters(), max_norm, foreach=True)

        optimizer.register_step_pre_hook(clip)
        return wrap(model), optimizer

    return distribute


def _hooked(bucket_mib: int, hook: Any, make_state: Callable[[], object]) -> Distribute:
    def wrap(model: nn.Module) -> nn.Module:
        wrapped = wrap_in_ddp(model, bucket_mib)
        wrapped.register_comm_hook(make_state(), hook)
        return wrapped

    return _clipping(wrap)


def ddp(bucket_mib: int) -> Entrant:
    return Entrant(f"DDP, {bucket_mib} MiB", _clipping(lambda each: wrap_in_ddp(each, bucket_mib)))


def ddp_fp16(bucket_mib: int) -> Entrant:
    distribute = _hooked(bucket_mib, default_hooks.fp16_compress_hook, lambda: None)
    return Entrant(f"DDP with fp16, {bucket_mib} MiB", distribute, least_share=0.5)


def ddp_power_sgd(rank: int) -> Entrant:
    def make_state() -> object:
        return powerSGD_hook.PowerSGDState(
            None, matrix_approximation_rank=rank, start_powerSGD_iter=EXACT_POWER_SGD_STEPS
        )

    # With several buckets, Gloo's threads start the hook's collectives in no fixed order.
    distribute = _hooked(WHOLE_MODEL_MIB, powerSGD_hook.powerSGD_hook, make_state)
    return Entrant(f"DDP with PowerSGD {rank}", distribute, SPARSEST, EXACT_POWER_SGD_STEPS + 1)


def gradwire(codec: str = "none", *, overlap: bool = False, clips: bool = True) -> Entrant:
    def distribute(
        model: nn.Module, optimizer: Optimizer, max_norm: float | None
    ) -> tuple[nn.Module, Optimizer]:
        # Biases stay exact, as the manual advises and as PowerSGD has them.
        codecs = {name: codec for name, each in model.named_parameters() if each.ndim > 1}
        return model, hvd.DistributedOptimizer(
            optimizer,
            model.named_parameters(),
            codecs.get,
            overlap_forward=model if overlap else None,
            max_grad_norm=max_norm if clips else None,
        )

    name = "gradwire" + ", overlap" * overlap + f", {codec}" * (codec != "none")
    name += "" if clips else ", unclipped"
    share = {"none": 1.0, "fp16": 0.5, "bf16": 0.5}.get(codec, SPARSEST)
    return Entrant(name, distribute, share, 1, overlap, lambda each, _: each.finish_updates())


def local_steps(rounds: Rounds, codec: str) -> Entrant:
    def distribute(
        model: nn.Module, optimizer: Optimizer, max_norm: float | None
    ) -> tuple[nn.Module, Optimizer]:
        return model, hvd.LocalStepOptimizer(
            optimizer,
            model,
            rounds.steps,
            codec,
            outer_lr=rounds.outer_rate,
            outer_momentum=rounds.outer_momentum,
            delay_steps=rounds.delay,
            max_grad_norm=max_norm,
        )

    def finish(optimizer: Any, is_end: bool) -> None:
        if is_end:
            optimizer.synchronize()

    name = f"gradwire, {codec}, {rounds}"
    return Entrant(name, distribute, 0, 1, rounds.delay > 0, finish, rounds.steps)


def _in_rounds(name: str, steps: int, start: Callable[[nn.Module, Optimizer], object]) -> Entrant:
    """A peer whose ranks take `steps` steps alone. `start` hooks it into the optimizer."""

    def distribute(
        model: nn.Module, optimizer: Optimizer, max_norm: float | None
    ) -> tuple[nn.Module, Optimizer]:
        start(model, optimizer)
        return _clipping(lambda each: each)(model, optimizer, max_norm)

    return Entrant(name, distribute, 0, round_steps=steps)


def post_local_sgd(steps: int) -> Entrant:
    """PyTorch's averager of the weights, from the first step on. It then needs no DDP."""

    def start(model: nn.Module, optimizer: Optimizer) -> None:
        averager = PeriodicModelAverager(steps)
        averager.step = 1  # so that a round ends with its average
        optimizer.register_step_post_hook(
            lambda *_: averager.average_parameters(model.parameters())
        )

    return _in_rounds(f"post-local SGD, {steps} steps", steps, start)


def torchft_local_sgd(steps: int) -> Entrant:
    from torchft_peers import start_local_sgd

    start = functools.partial(start_local_sgd, steps=steps)
    return _in_rounds(f"torchft LocalSGD, {steps} steps", steps, start)


def torchft_diloco(rounds: Rounds) -> Entrant:
    from torchft_peers import start_diloco

    start = functools.partial(start_diloco, rounds=rounds)
    return _in_rounds(f"torchft DiLoCo, {rounds}", rounds.steps, start)


def alone() -> Entrant:
    return Entrant("no communication", _clipping(lambda model: model), least_share=0)


def parse(text: str) -> Entrant:
    """ddp:MIB, fp16:MIB, powersgd:RANK, postlocal:STEPS, localsgd:STEPS, diloco:ROUNDS, alone,
    gradwire[:CODEC], overlap[:CODEC], unclipped or local:ROUNDS:CODEC, where ROUNDS is
    STEPS[,DELAY[,OUTER_RATE[,OUTER_MOMENTUM]]]."""
    kind, _, argument = text.partition(":")
    if kind in ("gradwire", "overlap"):
        gw.parse_compression(None if argument in ("", "auto") else argument)
        return gradwire(argument or "none", overlap=kind == "overlap")
    if kind == "local":
        rounds, codec = argument.split(":", 1)
        return local_steps(Rounds.parse(rounds), codec)
    if kind == "diloco":
        return torchft_diloco(Rounds.parse(argument))
    numbered = {
        "ddp": ddp,
        "fp16": ddp_fp16,
        "powersgd": ddp_power_sgd,
        "postlocal": post_local_sgd,
        "localsgd": torchft_local_sgd,
    }
    if kind in numbered and argument.isdigit() and int(argument) > 0:
        return numbered[kind](int(argument))
    if text == "alone":
        return alone()
    if text == "unclipped":
        return gradwire(overlap=True, clips=False)
    raise ValueError(text)
