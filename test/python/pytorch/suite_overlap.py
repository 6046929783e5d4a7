"""overlap_forward: step() does not wait, and no bit of the result shows it."""

import contextlib
import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from toy_training import (
    LARGE,
    Branches,
    Transformer,
    Weights,
    adam,
    assert_close,
    assert_same_bits,
    built,
    distributed,
    inputs,
    loss_of,
    mlp,
    sgd,
    take_step,
    train,
    trained_alone,
    unit_sgd,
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
    "fused SGD": lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.9, fused=True),
    "fused Adagrad": lambda p: torch.optim.Adagrad(p, fused=True),
    "tensor lr": lambda p: torch.optim.Adam(p, lr=torch.tensor(0.01), foreach=False),
}


def is_pending(parameter):
    return type(parameter) is not nn.Parameter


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

    torch.compiler.reset()
    assert_overlap_changes_nothing(mlp, run, torch.optim.AdamW)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("what", ["blocks", "a function", "a function, from the third step"])
def test_whole_graphs_are_compiled_once_and_hold_no_update(what):
    def backend(graph, examples):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, examples)

    def run(model, optimizer):
        torch.compiler.reset()
        graphs.clear()
        if what == "blocks":
            model[1].compile(backend=backend, fullgraph=True)
            forward = model
        else:
            forward = torch.compile(lambda x: model(x), backend=backend, fullgraph=True)
        if "third" in what:
            train(model, optimizer, range(2))
        train(forward, optimizer, range(4))
        pending.append(is_pending(model[1].large.weight))
        return torch.tensor(len(graphs))

    graphs, pending = [], []
    assert_overlap_changes_nothing(
        lambda: nn.Sequential(nn.Linear(8, 8), Branches()), run, torch.optim.AdamW
    )
    assert len(graphs) == 1 and pending == [False, what == "blocks"]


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

    if not overlap:  # gradients that all leave together, and are all waited for, need no order
        monkeypatch.setattr("gradwire.torch.gradients.reducer._reducing_displaces_training", bool)
    model = built(Unusual)
    optimizer = distributed(model, overlap=overlap)
    monkeypatch.setattr(operations, "allreduce", spy)
    train(model, optimizer, [0])
    optimizer.finish_updates()
    assert priorities == {"first.weight": 0, "middle.weight": -1, "last.weight": -2}


def test_an_optimizer_that_counts_its_steps_is_not_split():
    class Counting(torch.optim.SGD):
        def step(self):
            self.steps = getattr(self, "steps", 0) + 1
            self.param_groups[0]["lr"] = 0.1 / self.steps
            super().step()

    with pytest.warns(UserWarning, match="Counting.*updates_parameters_separately"):
        assert_overlap_changes_nothing(mlp, train, Counting)
    with pytest.raises(gw.InvalidArgument, match="LBFGS"):
        distributed(mlp(), torch.optim.LBFGS, overlap=True)


def test_an_optimizer_of_the_scripts_own_overlaps_if_it_says_that_it_can():
    class Signs(torch.optim.Optimizer):
        updates_parameters_separately = True

        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.data -= 0.01 * parameter.grad.sign()

    def run(model, optimizer):
        train(model, optimizer)
        pending.append(is_pending(model[2].weight))

    pending = []
    assert_overlap_changes_nothing(mlp, run, lambda parameters: Signs(parameters, {}))
    assert pending == [False, True]


@pytest.mark.filterwarnings("ignore:.*no overlap")
def test_an_optimizer_that_steps_an_inner_one_updates_each_parameter_once():
    class Outer(torch.optim.Optimizer):
        def __init__(self, inner):
            self.inner = inner

        param_groups = property(lambda self: self.inner.param_groups)
        state = property(lambda self: self.inner.state)

        def step(self):
            self.inner.step()

        def zero_grad(self):
            self.inner.zero_grad()

        def state_dict(self):
            return self.inner.state_dict()

        def load_state_dict(self, state):
            self.inner.load_state_dict(state)

    model = Weights(600_000, 600_000, 600_000)
    optimizer = distributed(model, lambda p: Outer(unit_sgd(p)), overlap=True)
    take_step(model, optimizer, 1)
    assert model.values() == [-1, -1, -1]
    optimizer.load_state_dict(optimizer.gather_state_dict())
    hvd.broadcast_optimizer_state(optimizer, 0)
    take_step(model, optimizer, 1)
    assert model.values() == [-2, -2, -2]


def test_every_method_works_through_a_wrapper_like_lightnings():
    class Forwarding:
        def __init__(self, optimizer):
            self.inner = optimizer
            self.__class__ = type("Wrapper", (Forwarding, type(optimizer)), {})

        def __getattr__(self, name):
            return getattr(self.inner, name)

        def step(self):
            self.inner.step()

    model = Weights(4, LARGE)
    inner = distributed(model, unit_sgd, overlap=True, compression="2bit:0.5")
    optimizer = Forwarding(inner)
    optimizer.set_backward_passes_per_step(2)
    with optimizer.no_sync():
        model(0.3).backward()
    optimizer.synchronize()
    with optimizer.skip_synchronize():
        optimizer.step()
    saved = optimizer.state_dict()
    saved["param_groups"][0]["lr"] = 2
    optimizer.release_residuals()
    optimizer.load_state_dict(saved)
    take_step(model, optimizer, 0.3)
    optimizer.finish_updates()
    assert optimizer.state is inner.state and inner.backward_passes_per_step == 2
    assert model.values() == [-1, -1]


@pytest.mark.filterwarnings("ignore")
def test_an_optimizer_whose_step_runs_collectives():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    hvd.init_process_group()
    try:
        results = []
        for overlap in (False, True):
            model = built(mlp)
            sharded = distributed(
                model, lambda p: ZeroRedundancyOptimizer(p, torch.optim.Adam), overlap=overlap
            )
            results.append(train(model, sharded).state_dict())
        assert_same_bits(*results)
        assert_close(model, trained_alone(built(mlp), torch.optim.Adam))
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("alias", ["state_dict", "data", "numpy"])
def test_an_earlier_alias_of_a_weight_sees_each_update(alias):
    model = Weights(4, LARGE, LARGE)
    kept = {
        "state_dict": lambda: list(model.state_dict().values())[:2],
        "data": lambda: [each.data for each in model.all[:2]],
        "numpy": lambda: [each.detach().numpy() for each in model.all[:2]],
    }[alias]()
    optimizer = distributed(model, unit_sgd, overlap=True)
    for step in (1, 2, 3):
        take_step(model, optimizer, 1)
        assert [float(each[0]) for each in kept] == [-step, -step]
        assert is_pending(model.all[2])


class Extension(nn.Linear):
    def forward(self, x):
        with torch._C.DisableTorchFunctionSubclass():  # as in a C++ extension
            return super().forward(x)


def test_a_module_may_hand_its_weights_to_an_extension():
    assert_overlap_changes_nothing(
        lambda: nn.Sequential(Extension(8, 900), Extension(900, 2)), train
    )


def test_a_use_that_no_module_covers_is_an_error_once():
    def loss(model, step):
        with torch._C.DisableTorchFunctionSubclass():
            return model.all[0].sum()

    model = Weights(LARGE)
    optimizer = distributed(model, unit_sgd, overlap=True)
    train(model, optimizer, [0], loss)
    with pytest.raises(gw.StateError, match=r"'all.0' was used before its update.*view_as"):
        train(model, optimizer, [1], loss)
    train(model, optimizer, [1, 2], loss)
    assert model.values() == [-3]


def test_a_use_finishes_what_has_arrived_and_waits_only_for_what_it_needs():
    early, needed, late = (nn.Parameter(torch.zeros(2)) for _ in range(3))
    batches = []

    def finish(parameters):
        batches.append([id(parameter) for parameter in parameters])
        for parameter in parameters:
            parameter.add_(1)

    first_use = FirstUse(nn.Module(), lambda parameter: parameter is early, lambda _: None, finish)
    first_use.watch([needed, late, early], lambda: None)
    assert needed.shape == (2,) and batches == []
    assert needed.sum() == 2 and needed.sum() == 2
    assert batches == [[id(early)], [id(needed)]]
    first_use.finish_all()
    assert batches[2:] == [[id(late)]]
