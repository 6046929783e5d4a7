"""Batch normalisation over the batches of all ranks."""

import itertools
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

import gradwire as gw
from gradwire.handle import Handle
from gradwire.torch.ops import operations, private
from gradwire.torch.ops.tensors import result_of

# The passes stand still until these few numbers are back, so they overtake the gradients.
_PRIORITY = 1

_calls = itertools.count()


class SyncBatchNorm(private.BatchNorm):
    """Like torch.nn.BatchNorm1d, 2d or 3d on the ranks' joined batch. A share may be empty.

    In training every rank must run the same layers, forward and backward. Evaluation is local.
    """

    _built: ClassVar[int] = 0

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)
        self._take_a_number()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._take_a_number()  # a copy is another layer

    def _take_a_number(self) -> None:
        self._number, self._has_met = SyncBatchNorm._built, False
        SyncBatchNorm._built += 1

    def _check_input_dim(self, input: Tensor) -> None:
        if input.ndim < 2 or input.shape[1] != self.num_features:
            raise gw.InvalidArgument(
                f"expected an input of shape [batch, {self.num_features}, ...], not "
                f"{list(input.shape)}"
            )

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        if not self.training or gw.size() == 1:
            return super().forward(input)
        values = input.to(torch.promote_types(input.dtype, torch.float32))
        facts, moments = self._meet(values)
        counts, wants_gradient, calls = list(zip(*facts, strict=True))[:3]
        count = sum(counts)
        if count == 0:
            return super().forward(input)
        if count == 1:
            raise gw.InvalidArgument("batch norm needs 2 values a channel over all ranks, not 1")
        mean, variance = (each.to(values.dtype) for each in _merged(moments, count))
        self._track(count, mean, variance)

        centred = values - _per_channel(mean, values)
        if any(wants_gradient) and not centred.requires_grad:
            centred.requires_grad_()  # the others' backward pass needs this rank's share
        # The sums over all ranks are known by now. Autograd must still see where they came from.
        dims = _all_but_channels(values)
        mine = torch.stack([centred.sum(dims), centred.square().sum(dims)])
        known = torch.stack([torch.zeros_like(variance), variance * count])
        shift, mean_square = _Total.apply(mine, lambda _: known, calls[0]) / count
        gain = torch.rsqrt(mean_square - shift.square() + self.eps)
        gain = gain if self.weight is None else gain * self.weight
        offset = -shift * gain if self.bias is None else self.bias - shift * gain
        output = torch.addcmul(_per_channel(offset, values), centred, _per_channel(gain, values))
        return output.to(input.dtype)

    def _meet(self, values: Tensor) -> tuple[list[list[int]], Tensor]:
        """What each rank says of this call, and the count, mean and variance of its channels."""
        count = values.numel() // self.num_features
        mine = values.new_zeros((1, 3, self.num_features), dtype=torch.float64)
        if count:
            moments = torch.var_mean(values.detach(), _all_but_channels(values), correction=0)
            mine[0, 0], (mine[0, 2], mine[0, 1]) = count, moments
        # Layers are told apart by the order in which they were built. One rank may have built
        # more, before or after these, so at the first meeting that may be counted from either end.
        from_the_end = self._number if self._has_met else self._number - SyncBatchNorm._built
        wants_gradient = values.requires_grad and torch.is_grad_enabled()
        facts, everyones = _exchange(
            [count, wants_gradient, next(_calls), self._number, from_the_end],
            operations.allgather(gw.world, mine, priority=_PRIORITY),
        )
        numbers, from_the_ends = list(zip(*facts, strict=True))[3:]
        if len(set(numbers)) > 1 and len(set(from_the_ends)) > 1:
            raise gw.MismatchError(
                f"the ranks are in different SyncBatchNorm layers, numbered {list(numbers)} in the "
                "order of building: every rank must build and run the same layers in the same order"
            )
        self._number, self._has_met = numbers[0], True
        return facts, everyones

    def _track(self, count: int, mean: Tensor, variance: Tensor) -> None:
        batches = self.num_batches_tracked
        if self.running_mean is None or self.running_var is None or batches is None:
            return
        if not self.track_running_stats:  # switched off since, to freeze them
            return
        batches.add_(1)
        weight = 1 / int(batches) if self.momentum is None else self.momentum
        unbiased = variance * (count / (count - 1))
        self.running_mean.lerp_(mean.to(self.running_mean.dtype), weight)
        self.running_var.lerp_(unbiased.to(self.running_var.dtype), weight)


class _Total(torch.autograd.Function):
    """A sum over the ranks, which `add_up` works out. Its gradient is such a sum too."""

    @staticmethod
    def forward(ctx: Any, mine: Tensor, add_up: Callable[[Tensor], Tensor], call: int) -> Tensor:
        ctx.call = call
        return add_up(mine)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        def add_up(mine: Tensor) -> Tensor:
            started = operations.allreduce(gw.world, mine.contiguous(), None, priority=_PRIORITY)
            calls, total = _exchange([ctx.call], started)
            if any(call != [ctx.call] for call in calls):
                raise gw.MismatchError(
                    "the ranks' backward passes are in different calls of SyncBatchNorm: every "
                    "rank's loss must depend on the same ones"
                )
            return total

        return _Total.apply(gradient, add_up, ctx.call), None, None


def _exchange(facts: list[int], started: Handle[Tensor]) -> tuple[list[list[int]], Tensor]:
    """The facts travel on the host, so that reading them does not wait for a GPU's result."""
    gathered = operations.gather_numbers(gw.world, facts, priority=_PRIORITY)
    return gathered.wait(), result_of(started)


def _merged(moments: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Merging centred moments avoids the cancellation in E[x²] - E[x]²."""
    counts, means, variances = moments.unbind(1)
    mean = (counts * means).sum(0) / count
    return mean, (counts * (variances + (means - mean) ** 2)).sum(0) / count


def _all_but_channels(tensor: Tensor) -> list[int]:
    return [0, *range(2, tensor.ndim)]


def _per_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.view(1, -1, *[1] * (like.ndim - 2))
