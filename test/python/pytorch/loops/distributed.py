"""A loop's calls as a user of gradwire writes them, in each of its three ways to train."""

import contextlib
import copy
import math
import signal
import time
from pathlib import Path

import torch
from torch.nn.parallel import DistributedDataParallel

import gradwire as gw
import gradwire.torch as hvd
from loops.generator import Setup
from loops.training import MAX_NORM, RATE, Training, copied, loss_of, plain_optimizer, rule_of

FIRST_SCALE = 1024.0
# Long enough for a wait to look for signals several times.
DELAY_SECONDS = 0.25


class OnRanks(Training):
    #: How often a handler has run inside one of gradwire's waits.
    interrupts = 0

    def __init__(self, setup: Setup, folder: Path):
        super().__init__(setup, hvd.rank(), hvd.size())
        self.folder = folder
        self.scaler = torch.amp.GradScaler("cpu", FIRST_SCALE, enabled=setup.scaler)
        self.is_scaled = False
        self.limit = {"max_grad_norm": 2 * MAX_NORM} if setup.limit else {}
        self.build(seed=self.rank if setup.unequal_until else 0)

    def close(self):
        pass

    def forward(self, *inputs):
        return self.model(*inputs)

    def no_sync(self):
        return self.optimizer.no_sync()

    def broadcast(self):
        hvd.broadcast_parameters(self.model.state_dict(), root_rank=0)
        if isinstance(self.optimizer, torch.optim.Optimizer):
            hvd.broadcast_optimizer_state(self.optimizer, root_rank=0)

    def backward(self, batch, unused=None, overflow=None, no_sync=False):
        with self.no_sync() if no_sync else contextlib.nullcontext():
            terms = self.forward(batch, self.rank, unused)
            self.scaler.scale(loss_of(terms, self.rank, overflow)).backward()
        self.is_scaled = True
        return copied(terms)

    def read_gradients(self, on="every rank"):
        gradients = super().read_gradients(on)
        scale = self.scaler.get_scale() if self.is_scaled else 1
        return gradients and {name: gradient / scale for name, gradient in gradients.items()}

    def clip(self):
        self.scaler.unscale_(self.optimizer)
        return super().clip()

    def step(self, *closure):
        self.scaler.step(self.optimizer, *closure)
        self.scaler.update()
        self.is_scaled = False
        halvings = math.log2(FIRST_SCALE / self.scaler.get_scale()) if self.setup.scaler else 0
        return {"skipped steps": torch.tensor(round(halvings))}

    def delay_rank_1(self):
        if self.rank == 1:
            time.sleep(DELAY_SECONDS)

    def interrupted_step(self, handler):
        """A step and the next forward pass, either of which may have to wait for the late rank."""
        saved = []
        if handler == "raise":
            self._despite_an_interrupt(self.step)
            self._despite_an_interrupt(lambda: self.forward(0, self.rank))
        else:
            self.step()
            with self._when_waiting(lambda: saved.append(self.read_weights())):
                self.forward(0, self.rank)
        return saved[0] if saved else self.read_weights()

    def _despite_an_interrupt(self, call):
        try:
            with self._when_waiting(lambda: signal.default_int_handler(signal.SIGINT, None)):
                call()
        except KeyboardInterrupt:
            call()

    @contextlib.contextmanager
    def _when_waiting(self, action):
        """On rank 0, has a signal's handler do `action` once, if gradwire stands still.

        Anywhere else an exception could tear PyTorch's own step, with or without gradwire.
        """
        places = []

        def tick(_number, frame):
            places.append((frame, frame.f_lasti))
            if places[-3:] == places[-1:] * 3 and "gradwire" in frame.f_globals.get("__name__", ""):
                signal.setitimer(signal.ITIMER_REAL, 0)
                OnRanks.interrupts += 1
                action()

        previous = signal.signal(signal.SIGALRM, tick)
        signal.setitimer(signal.ITIMER_REAL, 0.01 * (self.rank == 0), 0.01)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, previous)

    def saved_state(self, owner):
        """The state of an optimizer or a hook, as this rank will find it in the checkpoint."""
        if self.setup.checkpoint == "each rank's":
            return copy.deepcopy(owner.state_dict())
        if self.setup.checkpoint == "gathered":
            return hvd.broadcast_object(owner.gather_state_dict())
        return hvd.broadcast_object(owner.state_dict() if self.rank == 0 else None)

    def restore(self, afresh=False):
        if afresh:
            self.close()
            self.build(seed=9)
        if self.checkpoint is not None:
            self.load(copy.deepcopy(self.checkpoint))


class ThroughOptimizer(OnRanks):
    def make_optimizer(self):
        return hvd.DistributedOptimizer(
            plain_optimizer(self.setup, self.model),
            self.model.named_parameters(),
            compression=self.codec_of,
            backward_passes_per_step=self.setup.passes_per_step,
            overlap_forward=self.model if self.setup.overlap else None,
            grad_scaler=self.scaler,
            **self.limit,
        )

    def synchronize(self):
        self.optimizer.synchronize()

    def save(self):
        self.checkpoint = self.saved_state(self.optimizer), self.read_weights()

    def load(self, checkpoint):
        state, weights = checkpoint
        broadcasts = self.setup.checkpoint == "rank 0's, broadcast"
        if self.rank == 0 or not broadcasts:
            self.model.load_state_dict(weights)
            self.optimizer.load_state_dict(state)
        if broadcasts:
            self.broadcast()


class ThroughHook(OnRanks):
    def make_optimizer(self):
        self.ddp = DistributedDataParallel(self.model, find_unused_parameters=True)
        self.state, hook = hvd.ddp_hook(self.ddp, self.codec_of, self.scaler, **self.limit)
        self.ddp.register_comm_hook(self.state, hook)
        return super().make_optimizer()

    def forward(self, *inputs):
        return self.ddp(*inputs)

    def no_sync(self):
        return self.ddp.no_sync()

    def save(self):
        state = copy.deepcopy(self.optimizer.state_dict())
        self.checkpoint = self.saved_state(self.state), state, self.read_weights()

    def load(self, checkpoint):
        for owner, state in zip((self.state, self.optimizer, self.model), checkpoint, strict=True):
            owner.load_state_dict(state)


class ThroughStore(OnRanks):
    def make_optimizer(self):
        self.kv, self.rate = gw.KVStore("sync"), RATE
        name, options = rule_of(self.setup)
        self.kv.set_optimizer(name, **options)
        passes = self.setup.passes_per_step
        optimizer = hvd.StoreOptimizer(self.kv, self.model, backward_passes_per_step=passes)
        if self.setup.compression and self.checkpoint is None:  # or else the checkpoint has it
            keys = [name for name, _ in self.model.named_parameters() if self.codec_of(name)]
            self.kv.set_gradient_compression(self.setup.compression, keys=keys)
        return optimizer

    def close(self):
        self.kv.close()

    def halve_rate(self):
        self.rate /= 2
        self.kv.set_learning_rate(self.rate)

    def save(self):
        self.kv.save(self.folder)
        self.checkpoint = self.rate

    def load(self, checkpoint):
        self.kv.load(self.folder)
        self.rate = checkpoint


def start(setup: Setup, folder: Path) -> OnRanks:
    """`folder` is shared by the ranks, and does not exist yet."""
    ways = {
        "DistributedOptimizer": ThroughOptimizer,
        "ddp_hook": ThroughHook,
        "StoreOptimizer": ThroughStore,
    }
    return ways[setup.through](setup, folder)
