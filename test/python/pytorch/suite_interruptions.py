"""A signal or an exception, in a wait or in an update, neither loses an update nor repeats it."""

import contextlib
import copy
import signal

import pytest
import torch
from toy_training import LARGE, Weights, distributed, take_step, unit_sgd

import gradwire as gw
import gradwire.torch as hvd

RANKS = (2,)


@contextlib.contextmanager
def rank_1_late_until_a_signal(handler):
    """Rank 1 enters the block only once `handler` has started on rank 0, in a wait there."""

    def handle(_number, frame):
        if gw.Handle.wait.__code__ not in (frame.f_code, frame.f_back.f_code):
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            return
        signal.signal(signal.SIGALRM, before)
        started.append(gw.barrier_async())
        handler()

    started = []
    if hvd.rank() == 1:
        gw.barrier()
        yield
        return
    before = signal.signal(signal.SIGALRM, handle)
    signal.setitimer(signal.ITIMER_REAL, 0.05)
    yield
    started[0].wait()


def interrupt():
    raise KeyboardInterrupt


def until_done(call):
    with contextlib.suppress(KeyboardInterrupt):
        return call()
    return call()


@pytest.mark.parametrize("overlap", [False, True])
def test_an_interrupted_wait_loses_no_update(overlap):
    model = Weights(4, LARGE)
    optimizer = distributed(model, unit_sgd, overlap=overlap)
    take_step(model, optimizer, 1)
    with rank_1_late_until_a_signal(interrupt):
        optimizer.zero_grad()
        with contextlib.suppress(KeyboardInterrupt):
            model(2 * hvd.rank()).backward()
        until_done(optimizer.step)
        until_done(lambda: model(1))
    assert model.values() == [-2, -2]


def test_a_signal_handler_in_a_wait_saves_a_whole_model():
    model, saved = Weights(4, LARGE, LARGE), []
    optimizer = distributed(model, unit_sgd, overlap=True)
    take_step(model, optimizer, 1)
    with rank_1_late_until_a_signal(lambda: saved.append(copy.deepcopy(model).values())):
        take_step(model, optimizer, 1)
        model(1)
    assert saved == ([[-2, -2, -2]] if hvd.rank() == 0 else [])
    assert model.values() == [-2, -2, -2]


@pytest.mark.parametrize("trouble", ["signal", "exception"])
def test_trouble_in_the_middle_of_an_update_neither_loses_nor_repeats_it(trouble):
    class Troubled(torch.optim.Optimizer):
        updates_parameters_separately = True

        @torch.no_grad()
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter -= parameter.grad
                if troubles:
                    troubles.pop()()

    troubles = [interrupt if trouble == "exception" else lambda: signal.raise_signal(signal.SIGINT)]
    model = Weights(4, 4, 4)
    optimizer = distributed(model, lambda parameters: Troubled(parameters, {}), overlap=True)
    take_step(model, optimizer, 1)
    with pytest.raises(KeyboardInterrupt):
        optimizer.finish_updates()
    assert model.values() == [-1, -1, -1]
