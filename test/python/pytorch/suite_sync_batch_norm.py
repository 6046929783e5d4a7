"""SyncBatchNorm, held to BatchNorm1d on the ranks' joined batch."""

import copy

import pytest
import torch
from torch import nn
from toy_training import assert_same_bits, seeded

import gradwire as gw
import gradwire.torch as hvd

RANKS = (3,)
SIZES = [3, 0, 2]


def share(joined):
    return joined.split(SIZES)[hvd.rank()]


def batch(seed=0):
    return torch.randn(sum(SIZES), 4, 5, generator=seeded(seed))


def pair(**options):
    alone, synced = nn.BatchNorm1d(4, **options), hvd.SyncBatchNorm(4, **options)
    for parameter in alone.parameters():
        parameter.data = torch.randn(4, generator=seeded(2))
    synced.load_state_dict(copy.deepcopy(alone.state_dict()))
    return alone, synced


def assert_near(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


def assert_gradients_add_up(synced, alone):
    for parameter, reference in zip(synced.parameters(), alone.parameters(), strict=True):
        if reference.grad is not None:
            assert_near(hvd.allreduce(parameter.grad, op=hvd.Sum), reference.grad)


@pytest.mark.parametrize("options", [{}, {"affine": False, "momentum": None}])
def test_it_is_batch_norm_on_the_joined_batch(options):
    joined = batch().add(100).requires_grad_()
    mine = share(joined.detach()).requires_grad_()
    alone, synced = pair(**options)
    for _ in range(2):
        expected, output = alone(joined), synced(mine)
        expected.backward(batch(1))
        output.backward(share(batch(1)))
    assert_near(output, share(expected))
    assert_near(mine.grad, share(joined.grad))
    assert_near(synced.state_dict(), alone.state_dict())
    assert_gradients_add_up(synced, alone)
    if hvd.rank() == 0:
        assert_near(synced.eval()(joined), alone.eval()(joined))


def test_a_penalty_on_its_gradient_has_the_right_gradient():
    def penalise(layer, x, weights):
        x = x.double().requires_grad_()
        loss = (layer.double()(x).tanh() * weights).sum() + x.pow(3).sum()
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        slope.square().sum().backward()
        return x.grad

    alone, synced = pair()
    expected = penalise(alone, batch(), batch(1))
    assert_near(penalise(synced, share(batch()), share(batch(1))), share(expected))
    assert_gradients_add_up(synced, alone)


def test_a_batch_that_is_empty_everywhere_changes_nothing():
    alone, synced = pair()
    for layer in (alone, synced):
        layer(torch.empty(0, 4, 5, requires_grad=True)).sum().backward()
    assert_same_bits(synced.state_dict(), alone.state_dict())
    assert_same_bits([synced.running_mean, synced.running_var], [torch.zeros(4), torch.ones(4)])
    assert_same_bits([synced.weight.grad, synced.bias.grad], [torch.zeros(4)] * 2)


def test_an_empty_share_needs_no_gradient_of_its_own():
    joined, mine = batch().requires_grad_(), share(batch()).requires_grad_(hvd.rank() != 1)
    alone, synced = pair()
    alone(joined).backward(batch(1))
    synced(mine).backward(share(batch(1)))
    assert_gradients_add_up(synced, alone)
    if hvd.rank() != 1:
        assert_near(mine.grad, share(joined.grad))


def test_statistics_that_were_frozen_stay():
    alone, synced = pair()
    alone.track_running_stats = synced.track_running_stats = False
    assert_near(synced(share(batch())), share(alone(batch())))
    assert_same_bits(synced.state_dict(), alone.state_dict())


@pytest.mark.parametrize("copied", [False, True])
def test_ranks_in_different_layers_are_told_and_keep_their_statistics(copied):
    first = hvd.SyncBatchNorm(4)
    layers = [first, copy.deepcopy(first) if copied else hvd.SyncBatchNorm(4)]
    for _ in range(2):  # before the layers have met, and after
        mine = layers[hvd.rank() % 2]
        before = copy.deepcopy(mine.state_dict())
        with pytest.raises(gw.MismatchError, match="different SyncBatchNorm layers"):
            mine(share(batch()))
        assert_same_bits(mine.state_dict(), before)
        for layer in layers:
            layer(share(batch()))


def test_backward_passes_through_different_calls_are_told():
    layer = hvd.SyncBatchNorm(4)
    outputs = [layer(share(batch(seed)).requires_grad_()) for seed in range(2)]
    with pytest.raises(gw.MismatchError, match="different calls of SyncBatchNorm"):
        outputs[hvd.rank() % 2].sum().backward()


def test_one_rank_may_build_layers_of_its_own():
    if hvd.rank() == 0:
        hvd.SyncBatchNorm(4)
    alone, synced = pair()
    for _ in range(2):
        assert_near(synced(share(batch())), share(alone(batch())))
        if hvd.rank() == 1:
            copy.deepcopy(synced)
