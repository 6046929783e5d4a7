"""overlap_forward: step() does not wait, and no bit of the result shows it."""

import contextlib
import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from toy_training import (
    Transformer,
    adam,
    assert_same_bits,
    built,
    distributed,
    inputs,
    loss_of,
    mlp,
    sgd,
    train,
)

import gradwire as gw
import gradwire.torch as hvd
from gradwire.torch.gradients.first_use import FirstUse
from gradwire.torch.ops import operations

RANKS = (2,)

OPTIMIZERS = {
    name: getattr(torch.optim, name)
    for name in (
        *("ASGD", "Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "NAdam"),
        *("RAdam", "RMSprop", "Rprop"),
    )
    if hasattr(torch.optim, name)
} | {
    "nesterov": lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.9, nesterov=True, foreach=True),
    "fused": lambda p: torch.optim.AdamW(p, fused=True),
    "tensor lr": lambda p: torch.optim.Adam(p, lr=torch.tensor(0.01), foreach=False),
}


def assert_overlap_changes_nothing(factory, run, make=sgd, **options):
    """`run(model, optimizer)` may return more results to compare."""
    results = []
    for overlap in (False, True):
        model = built(factory)
        optimizer = distributed(model, make, overlap=overlap, **options)
        more = run(model, optimizer)
        state = optimizer.state_dict()["state"]
        results.append([model.state_dict(), state, None if more is model else more])
    assert_same_bits(*results)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_stock_optimizer_under_a_scheduler(name):
    def run(model, optimizer):
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for step in range(3):
            train(model, optimizer, [step])
            scheduler.step()

    assert_overlap_changes_nothing(mlp, run, OPTIMIZERS[name])


@pytest.mark.parametrize("compression", [None, "topk:0.1"])
def test_a_transformer_with_tied_weights_and_its_evaluation(compression):
    def run(model, optimizer):
        train(model, optimizer)
        with torch.inference_mode():
            evaluated = model.eval()(inputs(9))
        train(model.train(), optimizer)
        return evaluated

    assert_overlap_changes_nothing(Transformer, run, adam, compression=compression)


@pytest.mark.parametrize("when", ["before forward", "after forward", "never"])
@pytest.mark.parametrize("through", ["optimizer", "model"])
@pytest.mark.parametrize("set_to_none", [False, True])
def test_every_way_of_zeroing_gradients(when, through, set_to_none):
    def run(model, optimizer):
        zeroed = optimizer if through == "optimizer" else model
        for step in range(3):
            if when == "before forward":
                zeroed.zero_grad(set_to_none)
            loss = loss_of(model[:3] if step == 1 else model, step)
            if when == "after forward":
                zeroed.zero_grad(set_to_none)
            loss.backward()
            optimizer.step()
        return [parameter.grad.clone() for parameter in model.parameters()]

    assert_overlap_changes_nothing(mlp, run, OPTIMIZERS["nesterov"])


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        ctx.save_for_backward(weight)
        return weight * weight

    @staticmethod
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensors[0] * gradient


class Unusual(nn.Module):
    """Uses its parameters in the reverse of their declared order, and in unusual ways."""

    def __init__(self):
        super().__init__()
        self.last = nn.Linear(80, 80, bias=False)
        self.middle = nn.Linear(80, 80, bias=False)
        self.first = nn.Linear(8, 800, bias=False)

    def forward(self, x):
        x = nn.functional.linear(x, weight=self.first.weight)[:, :80]
        x = checkpoint(lambda x: x @ torch.cat([self.middle.weight]), x, use_reentrant=False)
        return x @ Square.apply(self.last.weight)


def test_parameters_used_outside_their_modules():
    def loss(model, step):
        return model.middle.weight.norm() + loss_of(model, step)

    assert_overlap_changes_nothing(Unusual, train)
    assert_overlap_changes_nothing(Unusual, lambda *both: train(*both, loss=loss))


def test_recurrent_layers_and_autocast():
    def loss(model, step):
        with torch.autocast("cpu", torch.bfloat16):
            hidden = model[0](inputs(step)).float()
        return model[1](hidden)[0].square().mean()

    assert_overlap_changes_nothing(
        lambda: nn.Sequential(nn.Linear(8, 40), nn.LSTM(40, 40)),
        lambda *both: train(*both, loss=loss),
        OPTIMIZERS.get("Adafactor", adam),  # it multiplies matrices, which autocast would round
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("how", ["script", "compile", "compile in place", "compile a function"])
def test_compiled_models(how):
    if how == "script" and not hasattr(torch.jit, "script"):
        pytest.skip("this PyTorch has no TorchScript")

    def run(model, optimizer):
        if how == "compile in place":
            model.compile(backend="eager")
        forward = {
            "script": lambda: torch.jit.script(model),
            "compile": lambda: torch.compile(model, backend="eager"),
            "compile in place": lambda: model,
            "compile a function": lambda: torch.compile(lambda x: model(x), backend="eager"),
        }[how]()
        # TorchScript would switch to other kernels after the first model's steps.
        with torch.jit.optimized_execution(False) if how == "script" else contextlib.nullcontext():
            train(forward, optimizer, range(3))

    assert_overlap_changes_nothing(mlp, run)


@pytest.mark.parametrize(
    "read",
    [
        lambda model, _: copy.deepcopy(model).state_dict(),
        lambda model, _: pickle.loads(pickle.dumps(model)).state_dict(),
        lambda model, _: model[2].weight.data.clone(),
        lambda model, _: model[2].weight.grad.clone(),
        lambda model, _: torch.tensor(list(repr(model[4].bias).encode())),
        lambda model, _: hvd.allgather(model[2].weight).detach(),
        lambda model, _: gw.allgather(model[2].weight),
        lambda model, _: torch.func.grad(lambda x: model(x).sum())(inputs(0)),
        lambda model, optimizer: optimizer.state[model[2].weight]["momentum_buffer"].clone(),
        lambda model, _: model.double().state_dict(),
    ],
)
def test_whatever_reads_the_model_sees_the_update(read):
    assert_overlap_changes_nothing(mlp, lambda *both: read(train(*both), both[1]))


def test_loading_weights_is_not_overwritten_by_a_late_update():
    model, fresh = built(mlp), built(mlp).state_dict()
    train(model, distributed(model, overlap=True))
    model.load_state_dict(fresh)
    assert_same_bits(model.state_dict(), fresh)
    assert all(type(parameter) is nn.Parameter for parameter in model.parameters())


@pytest.mark.parametrize("set_to_none", [False, True])
def test_step_and_zero_grad_return_before_the_other_rank_has_begun(set_to_none):
    model = built(mlp)
    optimizer = distributed(model, OPTIMIZERS["nesterov"], overlap=True)
    train(model, optimizer, [0])
    optimizer.finish_updates()
    if hvd.rank() == 1:
        hvd.barrier()
    train(model, optimizer, [1])
    optimizer.zero_grad(set_to_none)
    model.zero_grad(set_to_none)
    assert next(model.parameters()).device.type == "cpu"
    if hvd.rank() == 0:
        hvd.barrier()
    optimizer.finish_updates()


@pytest.mark.parametrize("overlap", [False, True])
def test_priorities_follow_the_order_of_use(overlap, monkeypatch):
    priorities, allreduce = {}, operations.allreduce

    def spy(group, tensor, out, name, *args, **keywords):
        priorities[name.split("/")[-1]] = keywords["priority"]
        return allreduce(group, tensor, out, name, *args, **keywords)

    model = built(Unusual)
    optimizer = distributed(model, overlap=overlap)
    monkeypatch.setattr(operations, "allreduce", spy)
    train(model, optimizer, [0])
    optimizer.finish_updates()
    assert priorities == {"first.weight": 0, "middle.weight": -1, "last.weight": -2}


def test_an_optimizer_that_counts_its_steps_across_parameters_is_refused():
    class Counting(torch.optim.SGD):
        def step(self):
            self.param_groups[0]["steps"] = self.param_groups[0].get("steps", 0) + 1
            super().step()

    model = built(mlp)
    optimizer = distributed(model, Counting, overlap=True)
    train(model, optimizer, [0])
    with pytest.raises(gw.StateError, match="keeps 'steps' across parameters"):
        optimizer.finish_updates()
    with pytest.raises(gw.InvalidArgument, match="LBFGS"):
        distributed(mlp(), torch.optim.LBFGS, overlap=True)


def test_a_use_that_cannot_be_seen_is_an_error():
    model = built(mlp)
    optimizer = distributed(model, overlap=True)
    train(model, optimizer, [0])
    with torch._C.DisableTorchFunctionSubclass():  # as in a C++ extension
        loss = loss_of(model, 1)
    optimizer.zero_grad()
    with pytest.raises(gw.StateError, match="used before its update"):
        loss.backward()
    optimizer.finish_updates()


def test_a_use_finishes_what_has_arrived_and_waits_only_for_what_it_needs():
    early, needed, late = (nn.Parameter(torch.zeros(2)) for _ in range(3))
    batches = []

    def finish(parameters):
        batches.append([id(parameter) for parameter in parameters])
        for parameter in parameters:
            parameter.add_(1)

    first_use = FirstUse(lambda parameter: parameter is early, finish)
    first_use.watch([needed, late, early])
    assert needed.shape == (2,) and batches == []
    assert needed.sum() == 2 and needed.sum() == 2
    assert batches == [[id(early)], [id(needed)]]
    first_use.finish_all()
    assert batches[2:] == [[id(late)]]
