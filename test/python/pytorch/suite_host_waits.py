"""Where gradwire.torch would make the host wait for a GPU. These tensors only claim to be on one.

The runtime's half of this is GpuHost in test/device/streams_test.cpp, and suite_gpu.py has the
whole on a real GPU.
"""

import sys
from types import SimpleNamespace

import pytest
import torch
from torch import Tensor, nn

import gradwire as gw
import gradwire.torch as hvd
from gradwire.handle import Handle

RANKS = (2,)
READS = ("__bool__", "__float__", "__int__", "cpu", "equal", "item", "nonzero", "numpy", "tolist")


class PretendedGpu:
    """Lists each read of a tensor's values, and each wait for an operation or an event."""

    def __init__(self, monkeypatch):
        self.waits, self.step = [], 0
        self._operations = []
        self._patch = monkeypatch.setattr
        self._patch(Tensor, "is_cuda", property(lambda t: not hasattr(t, "is_down")), raising=False)
        self._patch(Tensor, "is_cpu", property(lambda t: hasattr(t, "is_down")), raising=False)
        self._patch(Tensor, "get_device", lambda _: 0)
        self._patch(torch.cuda, "current_stream", lambda _device: self)
        self._patch(torch.cuda, "synchronize", lambda *_: self._count("synchronize"))
        for name in READS:
            self._watch(Tensor, name, lambda tensor, *_: tensor.is_cuda)
        self._watch(torch, "equal", lambda tensor, _: tensor.is_cuda)
        self._follow_copies()
        self._follow_operations()

    # As a stream.

    cuda_stream = 0

    def wait_stream(self, _other):
        pass

    def record_event(self):
        """One from an earlier step only keeps the host from running several steps ahead."""
        step = self.step
        return SimpleNamespace(synchronize=lambda: step == self.step and self._count("event"))

    def _count(self, what):
        caller = sys._getframe(2)
        # PyTorch keeps an optimizer's step counts on the host. On a GPU result_on() calls wait_on.
        is_exempt = caller.f_globals["__name__"].startswith("torch.optim")
        if not is_exempt and caller.f_code.co_name != "result_on":
            self.waits.append(f"{what} in {caller.f_globals['__name__']}:{caller.f_lineno}")

    def _watch(self, owner, name, waits):
        real = getattr(owner, name)

        def watched(*arguments, **keywords):
            if waits(*arguments):
                self._count(name)
            return real(*arguments, **keywords)

        self._patch(owner, name, watched)

    def _follow_copies(self):
        real = Tensor.to

        def to(tensor, *arguments, **keywords):
            result = real(tensor, *arguments, **keywords)
            if arguments[:1] != ("cpu",):
                return result
            if not keywords.get("non_blocking"):
                self._count("to")
            result = result.clone()
            result.is_down = True
            return result

        self._patch(Tensor, "to", to)

    def _follow_operations(self):
        real_init, real_wait = Handle.__init__, Handle.wait

        def init(handle, *arguments, **keywords):
            real_init(handle, *arguments, **keywords)
            self._operations += handle.operations if handle.gpu is not None else ()

        def is_on_gpu(handle, *_):
            return any(each in self._operations for each in handle.operations)

        self._patch(Handle, "__init__", init)
        self._patch(Handle, "wait_on", lambda handle, _stream: real_wait(handle))
        self._watch(Handle, "wait", is_on_gpu)
        self._watch(Handle, "wait_for", is_on_gpu)


@pytest.fixture
def gpu(monkeypatch):
    return PretendedGpu(monkeypatch)


def waits_before_step(gpu, model, inputs, overlap, scaled=False, **options):
    """In the passes of the steps after the first, in which the ranks compare all their weights."""
    scaler = torch.amp.GradScaler("cpu", enabled=scaled)
    optimizer = hvd.DistributedOptimizer(
        torch.optim.AdamW(model.parameters()),
        model.named_parameters(),
        overlap_forward=model if overlap else None,
        grad_scaler=scaler if scaled else None,
        **options,
    )
    found = []
    for gpu.step in range(5):
        gpu.waits.clear()
        optimizer.zero_grad()
        scaler.scale(model(inputs).square().mean()).backward()
        found += gpu.waits if gpu.step > 0 else []
        scaler.step(optimizer)
        scaler.update()
    optimizer.synchronize()
    return found


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("max_grad_norm", [None, 0.01])
@pytest.mark.parametrize("compression", [None, "fp16", "int4", "topk:0.1"])
def test_the_passes_make_the_host_wait_for_nothing(
    gpu, overlap, scaled, max_grad_norm, compression
):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(20, 700), nn.Tanh(), nn.Linear(700, 500))
    inputs = torch.randn(8, 20) + gw.rank()
    options = {"max_grad_norm": max_grad_norm, "compression": compression}
    assert waits_before_step(gpu, model, inputs, overlap, scaled, **options) == []


def test_finding_the_rows_of_a_table_does_make_it_wait(gpu, monkeypatch):
    monkeypatch.setattr(gw, "local_size", lambda: 1)  # inside a host, GPUs send tables whole
    torch.manual_seed(0)
    waits = waits_before_step(gpu, nn.Embedding(30_000, 32), torch.arange(9) + gw.rank(), False)
    assert any("gradients.rows" in wait for wait in waits)
