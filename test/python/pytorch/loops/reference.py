"""What a loop must give: one process plays every rank, with no gradwire and no loss scale."""

import copy
import math

import torch

from loops.generator import Setup
from loops.training import MAX_NORM, Training, copied, loss_of


class Refusal(Exception):
    """By this call at the latest, gradwire must have raised an error whose text has these words."""


def let_through(codec, x):
    """What docs/compression.md calls s(x)."""
    kind, _, number = codec.partition(":")
    if kind == "fp16":
        return x.half().float()
    if kind == "topk":
        order = x.abs().flatten().argsort(descending=True, stable=True)
        chosen = torch.zeros(x.numel(), dtype=torch.bool)
        chosen[order[: math.ceil(float(number) * x.numel())]] = True
        return x * chosen.view(x.shape)
    return (x.abs() >= float(number)) * (x.sign() * float(number) if kind == "2bit" else x)


class Reference(Training):
    def __init__(self, setup: Setup, rank: int, size: int):
        super().__init__(setup, rank, size)
        self.build(seed=0)
        self.in_store = setup.through == "StoreOptimizer"
        #: By name and rank: as of the last step, and as they will be if this one is taken.
        self.residuals, self.tentative = {}, {}
        #: By name, the gradient before this step's passes, and what each rank has added since.
        self.local = {}
        self.passes = self.steps = self.skips = 0
        # DDP and the store start every rank from the weights of rank 0.
        self.unequal = setup.unequal_until is not None and setup.through == "DistributedOptimizer"
        #: What the next step must refuse.
        self.refusal = None

    def broadcast(self):
        self.unequal = False

    def zero_grad(self, of="optimizer"):
        super().zero_grad(of)
        self.local, self.tentative, self.passes = {}, {}, 0

    def backward(self, batch, unused=None, overflow=None, no_sync=False):
        trained = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        outputs = [self.model(batch, rank, unused) for rank in range(self.size)]
        for rank, terms in enumerate(outputs):
            loss = loss_of(terms, rank, overflow)
            gradients = torch.autograd.grad(loss, list(trained.values()), allow_unused=True)
            for (name, p), gradient in zip(trained.items(), gradients, strict=True):
                if gradient is not None:
                    start = torch.zeros_like(p) if p.grad is None else p.grad
                    _, added = self.local.setdefault(name, (start, {}))
                    added[rank] = added.get(rank, 0) + gradient.to_dense()
        self.passes += not no_sync
        due = 1 if self.setup.through == "ddp_hook" else self.setup.passes_per_step
        if self.passes >= due and self.in_store and self.setup.compression:
            self._average(lambda _name, _rank, gradient: gradient)  # its codec acts in the step
        elif self.passes >= due:
            self.synchronize()
        return None if self.unequal else copied(outputs[self.rank])

    def synchronize(self):
        self._average(self._sent)
        self.local = {}

    def _average(self, sent):
        for name, (start, added) in self.local.items():
            # A rank with no gradient sends zeros, but nothing through a codec of the store.
            ranks = added if self.in_store and self.setup.compression else range(self.size)
            total = sum(sent(name, rank, start + added.get(rank, 0)) for rank in ranks)
            parameter = self.model.get_parameter(name)
            parameter.grad = (total / self.size).to(parameter.dtype)

    def _sent(self, name, rank, gradient):
        codec = self.codec_of(name)
        if codec is None:
            return gradient
        share = self.size if self.in_store else 1  # there a codec sees a share of the average
        residual = (self.residuals | self.tentative).get((name, rank), 0)
        x = gradient.float() / share + residual
        sent = torch.where(x.isfinite(), let_through(codec, x), x)
        if codec != "fp16":
            self.tentative[name, rank] = x - sent
        return sent * share

    def _note_an_edit(self):
        if self.in_store and self.setup.compression:
            self.refusal = self.refusal or "clip_norm"

    def replace_gradients(self):
        self._note_an_edit()
        super().replace_gradients()

    def clip(self):
        self._note_an_edit()
        if not self.in_store and self.setup.compression not in (None, "fp16"):
            raise Refusal("max_grad_norm")
        overflowed = self._overflowed()
        norm = super().clip()
        return None if overflowed else norm

    def cast(self, part, to):
        super().cast(part, to)
        if self.in_store:
            self.refusal = self.refusal or "was cast"

    def step(self, closure=lambda: None):
        closure()
        if self.setup.scaler:
            self._note_an_edit()
        self.synchronize()
        if self._overflowed():
            self.skips += 1
        elif self.refusal:
            raise Refusal(self.refusal)
        else:
            self._apply_limit()
            self.optimizer.step()
            self.residuals |= self.tentative
            self.steps += 1
        self.tentative = {}
        if self.unequal and self.steps == 2:
            raise Refusal("broadcast_parameters")
        return {"skipped steps": torch.tensor(self.skips)}

    def _apply_limit(self):
        gradients = [p.grad for p in self.model.parameters() if p.grad is not None]
        norm = sum(each.double().square().sum() for each in gradients).sqrt()
        for gradient in gradients if self.setup.limit else ():
            gradient.mul_(min(2 * MAX_NORM / (norm.item() + 1e-6), 1))

    def _overflowed(self):
        gradients = [p.grad for p in self.model.parameters() if p.grad is not None]
        return self.setup.scaler and not all(each.isfinite().all() for each in gradients)

    def delay_rank_1(self):
        pass

    def interrupted_step(self, handler):
        self.step()
        return self.read_weights()

    def read_weights(self):
        return None if self.unequal else super().read_weights()

    def read_gradients(self, on="every rank"):
        if self.in_store and on == "rank 0":
            # The others go on to their step, and so send only what their codec lets through.
            self._average(lambda name, rank, own: self._sent(name, rank, own) if rank else own)
            self.tentative = {}
        return None if self._overflowed() else super().read_gradients(on)

    def replace(self, part):
        super().replace(part)
        for rank in range(0 if self.in_store else self.size):  # a key keeps its residual
            self.residuals.pop((f"{part}.weight", rank), None)

    def save(self):
        residuals = dict(self.residuals)
        if self.setup.checkpoint.startswith("rank 0's") and not self.in_store:
            # Rank 0 saves the sum of the others' residuals, which they then share.
            for name, rank in residuals:
                others = [self.residuals[name, other] for other in range(1, self.size)]
                residuals[name, rank] = sum(others) / len(others) if rank else residuals[name, 0]
        state = self.model.state_dict(), self.optimizer.state_dict(), residuals
        self.checkpoint = copy.deepcopy(state)

    def restore(self, afresh=False):
        if afresh:
            self.build(seed=9)
        if self.checkpoint is not None:
            weights, state, self.residuals = copy.deepcopy(self.checkpoint)
            self.model.load_state_dict(weights)
            self.optimizer.load_state_dict(state)
